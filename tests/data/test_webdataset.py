"""WebDataset shards, and how they are told from other tar files."""

import json
from pathlib import Path

import pytest
from packed import (
    COLOURS,
    class_folders,
    counts,
    data_spec,
    made,
    offered,
    png,
    read,
    samples,
    write_archive,
)

from orchestrator import InputError, list_cache
from orchestrator.errors import AmbiguousError


@pytest.mark.parametrize("names", ["set-{0}-000{1}.tar", "{0}/{1}.tar", "{0}_{1}.tar.gz"])
def test_a_folder_of_shards_has_its_splits_in_their_names(names, empty_cache):
    for index, shard in enumerate([("train", 0), ("train", 1), ("val", 0)]):
        write_archive(f"set/{names.format(*shard)}", samples(range(6 * index, 6 * index + 6)))
    assert counts(contents := read("set")) == {"train": 12, "validation": 6}
    assert contents.parts[0].names[1] == f"{names.format('train', 0)}/1.png"
    assert bool(list_cache()) == names.endswith(".gz")  # Plain shards are read where they lie.


@pytest.mark.parametrize(
    ("ending", "label"),
    [
        ("cls", "{}\n"),
        ("txt", "\ufeff{}\r\n"),
        ("json", '"{}"'),
        ("json", '{{"label": "{}", "width": 8, "boxes": [[0, 1]]}}'),
    ],
)
def test_the_label_may_be_in_any_of_the_usual_files(ending, label):
    files = samples(range(9), ending, lambda index: label.format(COLOURS[index % 3]))
    # The files of one sample need not be neighbours, as after tar on a folder.
    unordered = dict(sorted(files.items(), key=lambda item: item[0][::-1]))
    assert counts(read(write_archive("a.tar", unordered))) == {"train": 9}


def test_cls_goes_first_and_classnames_txt_names_it():
    files = samples(range(7), label=lambda index: str(index % 3 if index < 6 else -1))
    files |= samples(range(7), "json", lambda i: json.dumps({"label": 9, "tags": ["a", str(i)]}))
    write_archive("set/train/0.tar", files)
    made("set/classnames.txt").write_text("\n".join(COLOURS) + "\n")
    assert (counts(contents := read("set")), contents.classes) == ({"train": 6}, COLOURS)
    assert read("set", "data.label_column=tags").labels()[1] == ("a", "1")


def test_unlabelled_shards_and_samples_are_left_out_with_notes():
    write_archive("set/train.tar", samples(range(6)) | {"7.cls": "red", "._0.png": b"clutter"})
    write_archive("set/test.tar", {f"{index}.png": png(index) for index in range(10, 13)})
    assert counts(contents := read("set")) == {"train": 6}
    assert contents.notes == [
        "Left out, as they have no picture: train.tar/7.",
        "Left out, as unlabelled: 3 test images.",
    ]


def test_captions_and_second_pictures_are_ambiguous():
    with pytest.raises(AmbiguousError, match=r"data\.label_column=txt"):
        read(write_archive("captions.tar", samples(range(6), "txt", "photo {}".format)))
    write_archive("a.tar", samples(range(6)) | {f"{i}.depth.png": png(0) for i in range(6)})
    with pytest.raises(AmbiguousError, match="several pictures for one key") as error:
        read("a.tar")
    assert counts(read("a.tar", offered(error)[1])) == {"train": 6}


def test_a_tar_of_class_folders_is_no_shard():
    pictures = class_folders(range(9))
    assert data_spec(write_archive("plain.tar", pictures)).source == "archive"
    boxes = {name.replace(".png", ".txt"): "0 0.5 0.5 1 1" for name in pictures}
    with pytest.raises(AmbiguousError, match="takes the folders as the classes") as error:
        read(write_archive("boxes.tar", pictures | boxes))
    assert counts(read("boxes.tar", offered(error)[0])) == {"train": 9}


@pytest.mark.parametrize("kept", [6 * 1024, 6 * 1024 + 100, 6 * 1024 + 600])
def test_a_shard_that_is_cut_short_is_refused(kept):
    Path("a.tar").write_bytes(write_archive("a.tar", samples(range(9))).read_bytes()[:kept])
    with pytest.raises(InputError, match=r"a\.tar is damaged, cut short"):
        read("a.tar")


def test_a_bad_label_file_is_named():
    with pytest.raises(InputError, match=r"a\.tar/0\.json is not JSON"):
        read(write_archive("a.tar", samples(range(3), "json")))
