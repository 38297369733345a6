"""What `audit` finds: planted label errors and near duplicates, and MNIST's verified errors."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

import orchestrator
from orchestrator.api.specs import load_spec_or_data
from orchestrator.auditing.features import backbone_features
from orchestrator.auditing.near_duplicates import find_pairs
from orchestrator.data.dataset import load_dataset
from orchestrator.data.decoding import quietly
from orchestrator.data.images import LEFT_OUT
from orchestrator.spec.data import DataSpec
from orchestrator.workflows.audit import AuditWorkflow

NOISE, PLANTED_OF_EACH_KIND = 0.05, 30
# Seed 0 was used in development.
SEEDS = (1, 2, 3, 4, 5)
# People verified these for Northcutt, Athalye and Mueller (2021), "Pervasive Label Errors in Test
# Sets Destabilize Machine Learning Benchmarks".
MNIST_ERRORS = {
    *(947, 1621, 1901, 2130, 2462, 2597, 2654, 3520),
    *(3558, 5937, 6651, 6783, 8527, 9679, 9729),
}


def cropped(picture, side, random):
    left, top = random.uniform(0, 1 - side, 2)
    return picture.crop(tuple(np.array([left, top, left + side, top + side]) * (picture.size * 2)))


def turned(picture, random):
    rotated = picture.rotate(8, Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(cropped(rotated, 0.85, random)).enhance(0.8)


CHANGES = {
    "Mirrored": lambda picture, random: ImageOps.mirror(picture),
    "Cropped to 90% a side": lambda picture, random: cropped(picture, 0.9, random),
    "Cropped to 75% a side": lambda picture, random: cropped(picture, 0.75, random),
    "Cropped to 60% a side": lambda picture, random: cropped(picture, 0.6, random),
    "Turned by 8 degrees, cropped and darkened": turned,
}


def planted_label_errors(workflow):
    labels, classes = workflow.decoded.pool.labels, len(workflow.decoded.classes)
    true, used = labels.copy(), np.flatnonzero(workflow.splits != LEFT_OUT)
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        changed = random.choice(used, round(NOISE * len(used)), replace=False)
        labels[changed] = (true[changed] + random.integers(1, classes, len(changed))) % classes
        suspects = [each.path for each in workflow.run()[0].label_errors]
        labels[:] = true
        paths = {workflow.names[row] for row in changed}
        top, listed = (len(paths.intersection(each)) for each in (suspects[: len(paths)], suspects))
        print(
            f"Seed {seed}: {top / len(paths):.1%} of the top {len(paths)} are changed labels; "
            f"{listed / len(paths):.1%} of those are among all {len(suspects)} suspects"
        )


def planted_near_duplicates(workflow, folder, scratch):
    """The changed pictures are a dataset of their own, so the others' features stay cached."""
    random, rows = np.random.default_rng(1), np.flatnonzero(workflow.splits != LEFT_OUT)
    chosen = random.choice(
        len(rows), (len(CHANGES), min(PLANTED_OF_EACH_KIND, len(rows) // 10)), replace=False
    )
    for kind, change in enumerate(CHANGES.values()):
        (scratch / f"kind{kind}").mkdir()
        for at in chosen[kind]:
            with Image.open(folder / workflow.names[rows[at]]) as picture:
                change(picture, random).save(scratch / f"kind{kind}" / f"{at}.jpg", quality=90)
    size = {"data.size": workflow.shape[1:], "data.channels": workflow.shape[0]}
    planted = AuditWorkflow(load_spec_or_data(scratch, size)[0], quietly)
    cpu, side = torch.device("cpu"), workflow.input_size
    features = [
        backbone_features(workflow.dataset, rows, side, cpu, quietly),
        backbone_features(planted.dataset, np.arange(chosen.size), side, cpu, quietly),
    ]
    copy_of = {int(Path(name).stem): len(rows) + row for row, name in enumerate(planted.names)}
    labels = workflow.decoded.pool.labels[np.concatenate([rows, rows[list(copy_of)]])]
    pairs = set(map(tuple, np.sort(find_pairs(torch.cat(features), labels, quietly).T).tolist()))
    for name, originals in zip(CHANGES, chosen.tolist(), strict=True):
        found = sum((each, copy_of[each]) in pairs for each in originals)
        print(f"{name}: {found} of {len(originals)} found")


def photos(folder, scratch):
    started = time.perf_counter()
    result = orchestrator.audit(folder)
    print(
        f"{folder.name} as it is: {len(result.label_errors)} suspects and "
        f"{len(result.near_duplicates)} sets of near duplicates in {result.images:,} images, in "
        f"{time.perf_counter() - started:.0f} s. {' '.join(result.notes)}"
    )
    planted_label_errors(workflow := AuditWorkflow(load_spec_or_data(folder, {})[0], quietly))
    planted_near_duplicates(workflow, folder, scratch)


def mnist(scratch):
    test, test_file = load_dataset(DataSpec(source="mnist")).test, scratch / "digits.npz"
    np.savez(test_file, x=test.pool.images[test.rows], y=test.pool.labels[test.rows])
    whole = {"data": {"source": "mnist"}, "model": "auto"}
    for name, data in (("MNIST's test set alone", test_file), ("All of MNIST", whole)):
        started = time.perf_counter()
        result = orchestrator.audit(data)
        suspects = [x.index for x in result.label_errors if data is test_file or x.split == "test"]
        print(
            f"{name}: {len(MNIST_ERRORS.intersection(suspects[:50]))} of the {len(MNIST_ERRORS)} "
            f"verified errors are in the top 50 of {len(suspects)} test suspects; "
            f"{len(result.near_duplicates)} sets of near duplicates; "
            f"{time.perf_counter() - started:.0f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="Folders of photos in class folders, or mnist.")
    for each in parser.parse_args().data:
        with tempfile.TemporaryDirectory() as name:
            mnist(Path(name)) if each == "mnist" else photos(Path(each), Path(name))
