"""`init` and `submit` train a download as it is, with no setting."""

import base64
import json
from pathlib import Path

import pytest
from painted import RGB, TWO, glowing, paint, save, swatch, write_table
from test_heic_and_cut_jpegs import TURNED_HEIC

from orchestrator import init, submit

COUNT = 14


def photos(name):
    """Saves pictures under the names that a pattern gives, and returns each one's colour."""
    colours = {name.format(n=n, colour=TWO[n % 2]): TWO[n % 2] for n in range(2 * COUNT)}
    for file, colour in colours.items():
        save(f"set/{file}", swatch(colour, file))
    return colours


def write_lines(file, lines):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(f"{line}\n" for line in lines))


def ids_without_extensions():
    rows = [(Path(file).stem, colour) for file, colour in photos("train/a{n:03x}.jpg").items()]
    write_table("set/labels.csv", "id,breed", rows)


def one_hot_columns():
    rows = [
        (Path(f).name, int(c == "red"), int(c == "green"))
        for f, c in photos("train/x{n}.jpg").items()
    ]
    write_table("set/train/_classes.csv", "filename, red, green", rows)


def validation_labels_in_a_list():
    photos("train/{colour}/images/{n}.JPEG")
    photos("test/images/test_{n}.JPEG")
    listed = photos("val/images/val_{n}.JPEG").items()
    write_lines(
        "set/val/val_annotations.txt", (f"{Path(f).name}\t{c}\t0\t0\t7\t7" for f, c in listed)
    )


def unlabelled_test_folder():
    photos("train/{colour}/{n}.png")
    photos("test/test/{n}.png")


def labels_in_file_names():
    photos("train/{colour}.{n}.jpg")
    photos("test1/{n}.jpg")


def heic_and_a_jpeg_without_its_end():
    photos("{colour}/{n}.jpg")
    cut = Path("set/red/0.jpg")
    cut.write_bytes(cut.read_bytes()[:-2])
    Path("set/red/phone.heic").write_bytes(base64.b64decode(TURNED_HEIC))


def list_without_a_header():
    write_lines("set/train.txt", map(" ".join, photos("images/{n}.png").items()))


def json_lines():
    rows = ({"file_name": file, "label": colour} for file, colour in photos("{n}.png").items())
    write_lines("set/metadata.jsonl", map(json.dumps, rows))


@pytest.mark.parametrize(
    "publish",
    [
        ids_without_extensions,
        one_hot_columns,
        validation_labels_in_a_list,
        unlabelled_test_folder,
        labels_in_file_names,
        heic_and_a_jpeg_without_its_end,
        list_without_a_header,
        json_lines,
    ],
)
def test_the_model_names_the_colour_of_new_pictures(publish):
    publish()
    run, new = submit(init("set")), paint("new/{}", 3)
    assert sorted(run.result.classes) == ["green", "red"]
    assert {each.path: each.label for each in run.predict("new")} == new


def test_pixels_in_one_cell():
    usages = ["Training"] * 20 + ["PublicTest"] * 6 + ["PrivateTest"] * 8
    cells = [" ".join(map(str, swatch(TWO[n % 2], n)[..., 0].ravel())) for n in range(34)]
    write_table(
        "set/faces.csv", "emotion,pixels,Usage", zip([0, 1] * 17, cells, usages, strict=True)
    )
    result = submit(init("set")).result
    assert (result.validation.count, result.test.count, result.test.accuracy) == (6, 8, 1)


def test_a_repository_with_a_row_for_each_box_and_lists_of_ids():
    rows = []
    for n in range(48):
        flags = [(1 + n % 7) >> bit & 1 for bit in range(3)]
        save(f"set/VOC/JPEGImages/scan_{n}.jpg", glowing(flags, n), quality=95)
        rows += [
            (f"scan_{n}.jpg", tag, n, n + 5) for tag, flag in zip(RGB, flags, strict=True) if flag
        ] * 2
    write_table("set/test.csv", "filename,cell_type,xmin,xmax", rows)
    splits = {"train": (0, 28), "val": (28, 38), "trainval": (0, 38), "test": (38, 48)}
    for name, span in splits.items():
        write_lines(f"set/VOC/ImageSets/Main/{name}.txt", (f"scan_{n}" for n in range(*span)))
    result = submit(init("set")).result
    assert (result.task, result.classes) == ("multilabel", ["blue", "green", "red"])
    assert (result.test.count, result.test.metrics["mean_average_precision"]) == (10, 1)


@pytest.mark.slow
def test_a_repository_with_fractions_in_a_table_without_a_header():
    levels = {f"images/cell{n}.png": n % 4 / 3 for n in range(60)}
    for n, (file, level) in enumerate(levels.items()):
        save(f"set/src/data/{file}", glowing([level] * 3, n))
    write_lines(
        "set/src/data/labels.csv", (f"{f}  {level:<20} mono" for f, level in levels.items())
    )
    result = submit(init("set")).result
    assert (result.task, result.classes) == ("regression", ["value"])
    assert result.test.metrics["r2"] > 0.8
