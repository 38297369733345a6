"""Small pictures that are smooth and all different, as photos are."""

import numpy as np
from PIL import Image


def write_photos(folder, count, suffix="jpg", side=120):
    """Half are reddish and half bluish, in a folder for each. Returns the files."""
    files = []
    for index in range(count):
        patches = np.random.default_rng(index).integers(150, size=(5, 5, 3), dtype=np.uint8)
        patches[..., 2 * (index % 2)] += 100
        files.append(file := folder / ("red", "blue")[index % 2] / f"{index:04}.{suffix}")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(patches).resize((side, side), Image.Resampling.BICUBIC).save(file)
    return files
