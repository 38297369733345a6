"""Parquet files, alone or in a folder as Hugging Face publishes them."""

from pathlib import Path

import numpy as np
import pytest
from packed import COLOURS, class_label, counts, made, offered, png, read, write_parquet

from orchestrator import InputError
from orchestrator.errors import AmbiguousError

CARD = """---
dataset_info:
- config_name: other
  features:
  - {name: image, dtype: image}
  - {name: label, dtype: {class_label: {names: {'0': x, '1': y, '2': z}}}}
- config_name: colours
  features:
  - name: image
    dtype: image
  - name: label
    dtype:
      class_label:
        names:
          0: red
          '1': green
          2: blue
---
# Colours
"""


@pytest.mark.parametrize(
    "names",
    [
        "data/{split}-0000{n}-of-00002-5f1c9a07e3b2d4c6.parquet",
        "default/{split}/000{n}.parquet",
        "colours.{split}.{n}.parquet",
        "split={split}/part-0000{n}-1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed-c000.snappy.parquet",
        "shard_00{n}_{split}.parquet",
    ],
)
def test_splits_come_from_the_names_of_files_or_folders(names):
    shards = [("train", 0), ("train", 1), ("validation", 0), ("test", 0)]
    for index, (split, n) in enumerate(shards):
        write_parquet(f"hub/{names.format(split=split, n=n)}", range(10 * index, 10 * index + 10))
    made("hub/README.md").write_text("# Colours")
    made("hub/banner.png").write_bytes(png(0))
    contents = read("hub")
    assert counts(contents) == {"train": 20, "validation": 10, "test": 10}
    assert (contents.classes, contents.reading.path_column) == (COLOURS, "image")
    assert contents.parts[0].names[1] == f"{names.format(split='train', n=0)}[1]"


def test_a_lone_file_is_trained_on_whatever_its_name():
    assert counts(read(write_parquet("test.parquet", range(9)))) == {"train": 9}


@pytest.mark.parametrize("missing", [[-1] * 5, [None] * 5, None])
def test_unlabelled_images_are_left_out_with_a_note(missing):
    write_parquet("hub/train.parquet", range(6), label=[0, 1, 2, -1, None, 2])
    write_parquet("hub/test.parquet", range(10, 15), label=missing)
    write_parquet("hub/extra.parquet", range(20, 25))
    assert counts(contents := read("hub")) == {"train": 4}
    assert contents.notes == [
        "Left out, as named for no split: extra*.",
        "Left out, as unlabelled: 5 test images.",
        "Left out, as unlabelled: 2 train images.",
    ]


def test_minus_one_without_class_names_is_not_guessed_at():
    assert read(write_parquet("signs.parquet", range(2), {}, label=[-1, 1])).labels() == ["-1", "1"]
    write_parquet("some.parquet", range(3), {}, label=[-1, 0, 1])
    with pytest.raises(AmbiguousError, match="may mark unlabelled") as error:
        read("some.parquet")
    found = [read("some.parquet", setting).labels() for setting in offered(error)]
    assert found == [["0", "1"], ["-1", "0", "1"]]


def test_class_names_come_from_the_card_of_the_right_config():
    write_parquet("hub/colours/train-00000-of-00001.parquet", range(6), features={})
    made("hub/README.md").write_text(CARD, newline="\r\n")
    for path in ("hub", "hub/colours", "hub/colours/train-00000-of-00001.parquet"):
        assert counts(read(path)) == {"train": 6}
    assert read(write_parquet("hub/mine.parquet", range(2), {}, note=["", ""])).classes is None


def test_classes_that_share_a_name_stay_apart():
    write_parquet("a.parquet", range(3), {"label": class_label(["crane", "cat", "crane"])})
    assert read("a.parquet").labels() == ["crane (0)", "cat", "crane (2)"]


@pytest.mark.parametrize(
    "feature",
    [
        {"feature": class_label(COLOURS), "_type": "Sequence"},
        {"feature": class_label(COLOURS), "_type": "List"},
        [class_label(COLOURS)],
    ],
)
def test_a_list_of_labels_becomes_a_tuple_of_names(feature):
    write_parquet("a.parquet", range(3), {"tags": feature}, label=None, tags=[[0, 2], [], [1]])
    contents = read("a.parquet")
    assert (contents.labels(), contents.classes) == ([("red", "blue"), (), ("green",)], COLOURS)


def test_numbers_vectors_and_several_columns_are_handed_on_as_text():
    columns = {"age": [0.25, 31.0], "hot": [[0, 1], [1, 0]], "a": [True, False], "b": [0, 1]}
    write_parquet("a.parquet", range(2), {}, label=None, **columns)
    with pytest.raises(AmbiguousError, match="which column has the labels") as error:
        read("a.parquet")
    settings = ["data.label_column=hot", "data.label_column=a", *offered(error)]
    found = [read("a.parquet", setting) for setting in settings]
    assert [(each.labels(), each.label_columns) for each in found] == [
        ([("0", "1"), ("1", "0")], None),
        (["1", "0"], None),
        (["0.25", "31.0"], None),
        ([("1", "0"), ("0", "1")], ["a", "b"]),
    ]


def test_two_columns_of_classes_are_ambiguous():
    features = {"fine_label": class_label(COLOURS), "coarse_label": class_label(["warm", "cold"])}
    labels = {"label": None, "fine_label": [0, 1, 2], "coarse_label": [0, 1, 1]}
    write_parquet("a.parquet", range(3), features, **labels)
    with pytest.raises(AmbiguousError) as error:
        read("a.parquet")
    found = [read("a.parquet", setting).labels() for setting in offered(error)]
    assert found == [COLOURS, ["warm", "cold", "cold"]]


@pytest.mark.parametrize("names", ["{0}/{1}-0.parquet", "{0}/{1}/0.parquet", "d/{0}_{1}.parquet"])
def test_several_configs_are_ambiguous(names):
    for config, size in (("large", 6), ("small", 3)):
        for first, split in ((0, "train"), (30, "test")):
            write_parquet(f"hub/{names.format(config, split)}", range(first, first + size))
    with pytest.raises(AmbiguousError, match="2 sets of train files") as error:
        read("hub")
    found = [counts(read("hub", setting)) for setting in offered(error)]
    assert found == [{"train": size, "test": size} for size in (6, 3, 9)]


@pytest.mark.parametrize("form", ["bytes", "paths", "struct of paths", "mixed"])
def test_pictures_may_be_plain_bytes_or_paths(form):
    for index in range(6):
        made(f"set/images/{index}.png").write_bytes(png(index))
    column = {
        "bytes": [png(i) for i in range(6)],
        "paths": [f"images\\{i}.png" for i in range(6)],
        "struct of paths": [{"bytes": None, "path": f"images/{i}.png"} for i in range(6)],
        "mixed": [
            {"bytes": png(i) if i % 2 else None, "path": f"images/{i}.png"} for i in range(6)
        ],
    }
    file = write_parquet("set/a.parquet", range(6), image=None, scan=column[form], note=["x"] * 6)
    assert counts(read(file)) == {"train": 6}


def test_two_columns_of_pictures_are_ambiguous():
    write_parquet("a.parquet", range(2), image=None, left=[png(0), png(1)], right=[png(2)] * 2)
    with pytest.raises(AmbiguousError, match=r"data\.path_column=right"):
        read("a.parquet")
    assert counts(read("a.parquet", "data.path_column=left")) == {"train": 2}


@pytest.mark.parametrize(
    ("column", "held_out"),
    [
        ({"split": ["train"] * 4 + ["test"] * 2}, "test"),
        ({"usage": ["Training"] * 4 + ["PublicTest"] * 2}, "test"),
        ({"is_valid": [False] * 4 + [True] * 2}, "validation"),
    ],
)
def test_columns_give_splits_and_groups(column, held_out):
    taken = np.arange(6).astype("datetime64[ns]")
    write_parquet("a.parquet", range(6), taken=taken, patient_id=[7, 7, 8, None, 9, 9], **column)
    assert counts(contents := read("a.parquet")) == {"train": 4, held_out: 2}
    assert contents.parts[0].groups == ["7", "7", "8", ""]
    contents = read("a.parquet", "data.split_column=false", "data.group_column=false")
    assert (counts(contents), contents.parts[0].groups) == ({"train": 6}, None)


def test_bad_files_are_explained():
    whole = write_parquet("whole.parquet", range(20)).read_bytes()
    contents = {
        "damaged, cut short or not a Parquet file": [b"", whole[:-40], b"PAR1" + whole[500:]],
        "only a Git LFS pointer": [b"version https://git-lfs.github.com/spec/v1\noid sha256:0"],
    }
    for message, each in ((message, each) for message, some in contents.items() for each in some):
        Path("bad.parquet").write_bytes(each)
        with pytest.raises(InputError, match=f"bad.parquet is {message}"):
            read("bad.parquet")
    for message, columns in {
        "has no column of pictures": {"image": [1, 2]},
        "names pictures that are not beside it": {"image": ["0.png", "1.png"]},
        "has the label 3, but only 3 classes": {"label": [0, 3]},
        "has pictures, but no labels": {"label": None},
        "has no labelled images": {"label": [-1, -1]},
    }.items():
        with pytest.raises(InputError, match=message):
            read(write_parquet("odd.parquet", range(2), **columns))
    with pytest.raises(InputError, match="has no column 'kind'"):
        read("whole.parquet", "data.label_column=kind")
