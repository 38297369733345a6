"""Makes the data and the runs that the pages take for granted."""

import re
import shutil
from pathlib import Path

import numpy as np
from helpers import ROOT, tiny
from packed import write_parquet
from painted import blotches, measured_pictures, save, tagged_pictures, write_table

from orchestrator import example, submit

FLOWERS = ("daisy", "dandelion", "roses", "sunflowers", "tulips")
NET = """
from torch import nn

def net(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))
"""


def draw_photos(folder, classes=FLOWERS, count=16, first_seed=0):
    """Each class has its own tint. The pictures are large enough to be treated as photos."""
    for label, name in enumerate(classes):
        tint = [150 * (label + 1 >> bit & 1) for bit in range(3)]
        for index in range(count):
            pattern = np.array(blotches([first_seed + index, label], side=72))
            save(f"{folder}/{name}/{index}.jpg", (0.4 * pattern + tint).astype(np.uint8))


def write_data():
    draw_photos("photos")
    draw_photos("more-photos", first_seed=100)
    draw_photos("cells", ("defective", "sound"), count=100)
    shutil.make_archive("photos", "zip", base_dir="photos")
    shutil.copy("more-photos/roses/0.jpg", "new.jpg")
    Path("leave_out.txt").write_text("roses/1.jpg\n")

    write_parquet("cifar10/plain_text/train-00000-of-00001.parquet", range(60))
    write_parquet("cifar10/plain_text/test-00000-of-00001.parquet", range(60, 75))
    faces = measured_pictures(60, "faces").items()
    write_table("faces.csv", "file,price,age", ((file, *numbers) for file, numbers in faces))
    tagged = tagged_pictures(64, "BCCD_Dataset/images").items()
    rows = ((Path(file).name, tag) for file, tags in tagged for tag in tags)
    write_table("BCCD_Dataset/labels.csv", "filename,cell_type", rows)


def write_specs():
    shutil.copytree(ROOT / "specs", "specs")
    Path("experiments").mkdir()
    for file in map(Path, ("cnn.yaml", "experiments/cnn.yaml", "experiments/mlp.yaml")):
        file.write_text(example(file.stem))


def write_runs():
    submit(tiny({"data.test": True}), out="runs/first")
    for name in ("photos", "cells"):
        submit(tiny({"data": {"source": "folder", "path": name}}), out=f"runs/{name}")
    Path("net.py").write_text(NET)
    submit(tiny({"model": {"module": "net.py:net"}}), out="runs/theirs")


def copy_for_page(folder, text):
    """Copies the files into the working folder, except those that the page's `text` writes."""
    written = {folder / path for path in re.findall(r"""(?:--out |out=["'])([\w./-]+)""", text)}

    def left_out(parent, names):
        return [name for name in names if Path(parent, name) in written]

    shutil.copytree(folder, ".", ignore=left_out, dirs_exist_ok=True)
