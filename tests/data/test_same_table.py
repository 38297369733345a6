"""A table gives the same labels and splits, whichever kind of file it is saved in."""

import json

import pytest
from packed import made, offered, png, read, write_archive, write_parquet
from painted import write_table

from orchestrator.data.label_kinds import with_task
from orchestrator.errors import AmbiguousError
from orchestrator.spec.data import DataSpec

ROWS = range(6)
KINDS = ["a", "b", "a", "b", "a", "b"]
SPLITS = ["train"] * 4 + ["test"] * 2


def write_pictures(folder="set"):
    for row in ROWS:
        made(f"{folder}/p{row}.png").write_bytes(png(row))
    return [f"p{row}.png" for row in ROWS]


@pytest.fixture(params=["csv", "folder", "zip", "parquet", "shard"])
def saved(request):
    """Gives a function that saves six pictures with some columns, and returns their path."""

    def save(**columns):
        if request.param == "parquet":
            return write_parquet("a.parquet", ROWS, {}, **{"label": None} | columns)
        files = {f"p{row}.png": png(row) for row in ROWS}
        if request.param == "shard":
            for row in ROWS:
                files[f"p{row}.json"] = json.dumps({k: each[row] for k, each in columns.items()})
            return write_archive("a.tar", dict(sorted(files.items())))
        cells = (["" if cell is None else cell for cell in each] for each in columns.values())
        rows = zip(write_pictures(), *cells, strict=True)
        write_table("set/a.csv", ",".join(["file", *columns]), rows)
        if request.param == "zip":
            return write_archive("a.zip", files | {"a.csv": made("set/a.csv").read_bytes()})
        return "set" if request.param == "folder" else "set/a.csv"

    return save


def settled(path, *settings):
    return with_task(read(path, *settings), DataSpec(source="folder", path="set"), "it", "auto")


@pytest.mark.parametrize(
    "columns",
    [
        {"cell_type": KINDS, "site": list("xxxyyy")},
        {"finding": KINDS, "width": [8, 8, 9, 9, 8, 8], "text": [f"of {row}" for row in ROWS]},
        {"a": [1, 0] * 3, "b": [0, 1] * 3},
        {"a": [1, -1] * 3, "b": [-1, 1] * 3},
        {"a": ["yes", "no"] * 3, "b": ["no", "yes"] * 3},
    ],
)
def test_labels_are_found_without_a_usual_name(saved, columns):
    assert settled(saved(**columns)).labels() == KINDS


def test_captions_of_which_a_few_repeat_are_not_taken_for_classes(saved):
    with pytest.raises(AmbiguousError, match=r"data\.label_column=text"):
        read(saved(text=[f"photo {min(row, 4)}" for row in ROWS]))


def test_two_usual_names_are_refused_with_a_setting_for_each(saved):
    path = saved(label=KINDS, target=KINDS[::-1])
    with pytest.raises(AmbiguousError, match="is it 'label' or 'target'") as error:
        read(path)
    assert [read(path, each).labels() for each in offered(error)] == [KINDS, KINDS[::-1]]


@pytest.mark.parametrize("missing", [None, ""])
@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"label": KINDS[:4]}, KINDS[:4]),
        ({"tags": ["a;b", "", "a", "b"]}, [("a", "b"), (), ("a",), ("b",)]),
        ({"a": list("1010"), "b": list("1001")}, [("a", "b"), (), ("a",), ("b",)]),
    ],
)
def test_unlabelled_test_rows_are_left_out_and_untagged_ones_stay(saved, columns, labels, missing):
    columns = {name: [*each, missing, missing] for name, each in columns.items()}
    contents = settled(saved(**columns, split=SPLITS))
    assert contents.labels() == contents.labels("train") == labels
    assert "Left out, as unlabelled: 2 test images." in contents.notes


def test_tags_of_one_and_minus_one_with_numbered_splits_beside_them():
    files = write_pictures("set/faces/faces")
    tags = zip(files, [1, -1] * 3, [1, 1, -1] * 2, strict=True)
    write_table("set/attributes.csv", "image_id,Bald,Young", tags)
    write_table("set/parts.csv", "image_id,partition", zip(files, "000012", strict=True))
    contents = settled("set")
    assert (contents.labels("validation"), contents.labels("test")) == ([("Bald", "Young")], [()])
    write_table("set/parts.csv", "image_id,partition", zip(files, "001122", strict=True))
    assert len(settled("set").labels("train")) == 6  # Parts of equal size are folds.
