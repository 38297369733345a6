"""Datasets whose classes are colours, so that a wrong label or split is plain to see."""

import re
import shlex
import zlib
from itertools import compress
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator import submit
from orchestrator.data.dataset import load_dataset
from orchestrator.spec.loading import load_spec, parse_override

RGB = {"red": (210, 50, 50), "green": (50, 190, 50), "blue": (50, 50, 210)}
TWO = ("red", "green")


def swatch(colour, seed, side=8):
    """The noise follows from the seed, and makes every picture differ from all others."""
    noise = np.random.default_rng(zlib.crc32(str(seed).encode())).normal(0, 14, (side, side, 3))
    return (noise + RGB.get(colour, (128,) * 3)).clip(0, 255).astype(np.uint8)


def blotches(seed, side=48):
    """A smooth picture, which JPEG and resizing leave much as it is."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side))


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def paint(pattern, count=6, colours=TWO):
    """Writes pictures into the folder that `pattern` gives for each colour, and returns them."""
    files = {}
    for colour in colours:
        for index in range(count):
            file = f"{pattern.format(colour)}/{'' if '{}' in pattern else colour[0]}{index}.png"
            save(file, swatch(colour, file))
            files[file] = colour
    return files


def glowing(levels, seed):
    """A picture whose red, green and blue are as bright as these three levels from 0 to 1."""
    noise = np.random.default_rng(seed).normal(0, 14, (8, 8, 3))
    return (noise + 50 + 150 * np.array(levels)).clip(0, 255).astype(np.uint8)


def tagged_pictures(count=96, folder="pictures", first=0):
    """Writes pictures with every combination of the three colours, and returns their tags."""
    tags = {}
    for index in range(first, first + count):
        flags = [index >> bit & 1 for bit in range(3)]
        save(file := f"{folder}/{index}.png", glowing(flags, index))
        tags[file] = sorted(compress(RGB, flags))
    return tags


def measured_pictures(count=120, folder="pictures", first=0):
    """Writes pictures whose red shows a price near 5,000, and whose blue a mass under 0.01."""
    numbers = {}
    for index in range(first, first + count):
        red, blue = np.random.default_rng([1, index]).random(2).tolist()
        save(file := f"{folder}/{index}.png", glowing([red, 0, blue], index))
        numbers[file] = round(4000 + 2000 * red, 1), round(blue / 100, 5)
    return numbers


def write_table(path, header, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in [[header], *rows]))


def spec_for(path="data", **data):
    source = {".csv": "csv", ".txt": "csv", ".npz": "npz"}.get(Path(path).suffix, "folder")
    return {
        "data": {"source": source, "path": str(path), **data},
        "model": {"layers": [{"dense": "classes"}]},
        "train": {"epochs": 5, "batch_size": 8, "optimizer": {"name": "adamw", "lr": 0.01}},
        "resources": {"device": "cpu"},
    }


def dataset_at(path="data", overrides={}, **data):  # noqa: B006
    spec, _ = load_spec(spec_for(path, **data), overrides)
    return load_dataset(spec.data, spec.task)


def run_on(path="data", **data):
    return submit(spec_for(path, **data))


def rows_of(dataset):
    """Gives the split and the class of each image that is used, by its name."""
    decoded, names = dataset.decoded, dataset.decoded.names()
    return {
        names[row]: (split, decoded.classes[decoded.pool.labels[row]])
        for split in ("train", "validation", "test")
        for row in getattr(dataset, split).rows
    }


def sizes(dataset):
    return len(dataset.train), len(dataset.validation), len(dataset.test)


def offered(error):
    """The settings of each choice in a refusal, as the command line would take them."""
    lines = re.findall(r"^  (--set .*?)  ", str(error), re.MULTILINE)
    return [dict(map(parse_override, shlex.split(line)[1::2])) for line in lines]
