"""Seeded random layouts, each of which must be read correctly or refused."""

import random
import shutil
from pathlib import Path

import numpy as np
from painted import (
    dataset_at,
    rows_of,
    save,
    write_table,
)

from orchestrator import InputError

SPELLINGS = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("seg_train", "seg_valid", "seg_test"),
    ("train_v2", "val_v2", "test_v2"),
    ("TrainSet", "DevSet", "TestSet"),
    ("train2017", "val2017", "test2017"),
    ("train-images", "valid-images", "holdout"),
]
CLASS_NAMES = [
    ["cat", "dog"],
    ["0", "1", "2"],
    ["valid", "invalid"],
    ["bus", "car", "train"],
    ["test_tube", "bullet_train", "beaker"],
    ["with_mask", "mask"],
]


def write_random_layout(rng):
    """Returns the split, if the layout has splits, and the class of every labelled picture."""
    classes, spelling = rng.choice(CLASS_NAMES), rng.choice(SPELLINGS)
    splits = dict(zip(("train", "validation", "test"), spelling, strict=True))
    splits = {
        s: splits[s] for s in rng.choice([(), ("train", "test"), ("train", "validation"), splits])
    }
    wrappers = rng.choice(["", "", "archive/", "leaves/leaves/", "Plant Data/v1/"])
    has_table = rng.random() < 0.25
    order = rng.choice(["{split}/{name}", "{split}/{split}/{name}", "{name}/{split}"])
    below = rng.choice(["", "", "", "/images", "/{year}"])
    truth = {}
    for split, folder in (splits or {None: None}).items():
        for label in classes:
            for index in range(4):
                name = (
                    rng.choice(["batch1", "batch2"] if index % 2 else ["box", "crate"])
                    if has_table
                    else label
                )
                levels = (order if splits else "{name}") + below
                inside = levels.format(split=folder, name=name, year=2023 + index % 2)
                truth[f"{wrappers}{inside}/{len(truth)}.png"] = split, label
    files = list(truth)
    if below == "/images" and rng.random() < 0.5:
        files += [file.replace("/images/", "/masks/") for file in truth]
    for folder in rng.sample(["docs", "samples", "unlabeled", "test/test", ".cache", "."], 2):
        is_taken = folder == "test/test" and "test" in splits
        if rng.random() < 0.4 and not is_taken:
            files += [f"{rng.choice(['', wrappers])}{folder}/other{n}.png" for n in range(3)]
    for file in files:
        noise = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (4, 4), np.uint8)
        save(Path("data", file), noise // 128 * 255 if "/masks/" in file else noise)
    if has_table:
        rows = [(file.removeprefix(wrappers), label) for file, (_, label) in truth.items()]
        write_table(
            f"data/{wrappers}{rng.choice(['metadata.csv', 'labels.csv'])}", "file,label", rows
        )
    if rng.random() < 0.15:
        shutil.copytree(shutil.copytree("data", "copy"), "data/data")
    return truth


def test_every_generated_layout_is_read_correctly_or_refused(monkeypatch, tmp_path):
    read = 0
    for seed in range(300):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        truth = write_random_layout(random.Random(seed))
        try:
            found = rows_of(dataset_at())
        except InputError:
            continue
        read += 1
        assert found.keys() == truth.keys(), seed
        for name, (split, label) in truth.items():
            assert found[name][1] == label, (seed, name)
            assert split in (None, "train", found[name][0]), (seed, name)
            is_published = any(each == found[name][0] for each, _ in truth.values())
            assert split != "train" or found[name][0] == "train" or not is_published, (seed, name)
    # Refusing everything would pass the checks above.
    assert read > 120
