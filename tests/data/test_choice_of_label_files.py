"""Among the tables and lists in a folder, those with its labels and its splits are found."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from label_reading import draw, ids, labels, names, numbered, read, refusal, write
from painted import TWO, offered, paint, save, write_table


def test_a_competition_has_unlabelled_test_pictures_with_the_same_ids():
    files = numbered("data/train_images")
    numbered("data/test_images", shift=1)
    rows = [(name, ("m", "f")[int(name) < 3], colour) for name, colour in ids(files)]
    write_table("data/train.csv", "image_id,sex,target", rows)
    write_table("data/test.csv", "image_id,sex", [row[:2] for row in rows])
    write_table("data/sample_submission.csv", "image_id,target", [(r[0], "red") for r in rows])
    contents = read()
    assert labels(contents) == labels(contents, "train") == files
    assert all(name in " ".join(contents.notes) for name in ("test.csv", "sample_submission.csv"))
    write_table("data/test.csv", "image_id,sex,target", [(*row[:2], 0) for row in rows])
    assert labels(read()) == files


@pytest.mark.parametrize(
    ("table", "folder"),
    [
        ("{}.csv", "{}"),
        ("labels/{}_labels.csv", "images/{}"),
        ("{}/_classes.csv", "{}"),
        ("{}/metadata.csv", "{}"),
        ("{}/metadata.parquet", "{}"),
        ("{}.txt", "{}/images"),
    ],
)
def test_a_table_for_each_split_gives_the_splits(table, folder):
    expected = {}
    for shift, (name, split) in enumerate({"train": "train", "valid": "validation"}.items()):
        expected[split] = numbered(f"data/{folder.format(name)}", shift=shift)
        file, rows = f"data/{table.format(name)}", names(expected[split])
        if file.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist([{"file": p, "label": c} for p, c in rows]), file)
        elif file.endswith(".txt"):
            write(file, map(" ".join, rows))
        else:
            write_table(file, "file_name,label", rows)
    for contents in (read(), read(label_file=table.format("train"))):
        assert {split: labels(contents, split) for split in expected} == expected


def test_a_table_of_labels_goes_before_one_of_facts_about_the_same_pictures():
    rows = ids(paint("data/Training_Input"))
    flags = [(name, float(c == "red"), float(c == "green")) for name, c in rows]
    write_table("data/Training_GroundTruth.csv", "image,MEL,NV", flags)
    write_table("data/Training_Metadata.csv", "image,scan_type", [(p, p[1]) for p, _ in rows])
    assert read().label_columns == ["MEL", "NV"]


def test_a_list_of_classes_is_not_taken_for_the_labels_of_numbered_pictures():
    files = numbered("data")
    write("data/classes.txt", ["1 cat", "2 dog"])
    assert "no labels for its pictures were found in classes.txt" in str(refusal())
    write("data/labels.txt", map(" ".join, ids(files)))
    assert labels(read()) == files


def test_a_file_of_splits_beside_the_labels():
    rows = ids(paint("data/images"))
    write_table("data/labels.csv", "id,kind", rows)
    write("data/parts.json", json.dumps({"train": [p for p, _ in rows[1:]], "test": ["r0"]}))
    assert labels(read(), "test") == {"data/images/r0.png": "red"}


def test_a_metadata_file_of_facts_gives_way_to_labels_and_does_not_replace_classes():
    files = paint("data/images")
    write_table("data/metadata.csv", "file,camera", [(p, int(p[1]) % 2) for p, _ in names(files)])
    write_table("data/labels.csv", "file,label", names(files))
    assert labels(read()) == files
    rows = [
        (p.removeprefix("sorted/"), p[-5])
        for p in paint("sorted/{}/2023") | paint("sorted/{}/2024")
    ]
    write_table("sorted/metadata.csv", "file,camera", rows)
    assert "a column 'camera' that may be the label" in str(refusal("sorted"))


def test_a_row_for_each_box_and_splits_from_lists_of_ids():
    files = paint("data/VOC/JPEGImages")
    draw({"data/example.png": "blue"})
    rows = [(p, kind, n, n + 4) for n, (p, c) in enumerate(names(files)) for kind in (c, c, "dust")]
    write_table("data/test.csv", "filename,cell_type,xmin,xmax", rows)
    stems = [name for name, _ in ids(files)]
    lists = {"train": stems[:7], "val": stems[7:10], "trainval": stems[:10], "test": stems[10:]}
    for name, listed in lists.items():
        write(f"data/VOC/ImageSets/Main/{name}.txt", listed)
    contents = read()
    assert [len(contents.labels(s)) for s in ("train", "validation", "test")] == [21, 9, 6]
    assert contents.labels("test") == ["green", "green", "dust"] * 2
    write("data/VOC/ImageSets/Main/test.txt", stems[5:])
    assert len(read(overrides=offered(refusal())[0]).labels("train")) == 36


def test_lists_beside_masks_and_beside_their_union():
    files = draw({f"data/images/{c}_{n}.jpg": c for c in TWO for n in range(6)})
    for name, _ in ids(files):
        save(f"data/annotations/trimaps/{name}.png", np.eye(8, dtype=np.uint8))
    lines = [f"{name} {TWO.index(c) + 1} 1 {TWO.index(c) + 5}" for name, c in ids(files)]
    write("data/annotations/list.txt", ["#Image CLASS-ID SPECIES BREED", *lines])
    write("data/annotations/trainval.txt", lines[::2])
    write("data/annotations/test.txt", lines[1::2])
    assert labels(read(), "test") == {p: str(TWO.index(c) + 1) for p, c in [*files.items()][1::2]}


def test_a_list_labels_the_validation_pictures_beside_class_folders():
    paint("data/train/{}/images"), paint("data/test/images")
    files = paint("data/val/images")
    write("data/val/val_annotations.txt", (f"{p}\t{c}\t0\t3\t6\t7" for p, c in names(files)))
    write_table("data/sample_submission.csv", "id,label", ids(files))
    contents = read()
    assert (labels(contents, "validation"), contents.labels("test")) == (files, [])


def test_tables_that_compete_are_refused():
    rows = names(paint("data/images"))
    write_table("data/first.csv", "file,label", rows)
    write_table("data/second.csv", "file,label", [(p, c.upper()) for p, c in rows])
    found = [read(overrides=each).labels()[0] for each in offered(refusal())]
    assert found == ["red", "RED"]
    assert "there is no third.csv" in str(refusal(label_file="third.csv"))


def test_a_table_that_contradicts_class_folders_is_read_once_it_is_named():
    files = paint("data/monday") | paint("data/tuesday")
    write("data/truth.txt", (f"{p.removeprefix('data/')} {c}" for p, c in files.items()))
    assert labels(read(overrides=offered(refusal())[1])) == files
