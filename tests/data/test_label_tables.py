"""Datasets whose labels are in tables, lists or file names are read as people publish them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from painted import RGB, TWO, offered, paint, run_on, save, swatch, write_table

from orchestrator import InputError
from orchestrator.data.sources.kinds import guess_data, read_path
from orchestrator.spec.loading import load_spec


def read(path="data", overrides={}, **data):  # noqa: B006
    spec = {"data": guess_data(Path(path)) | data, "model": "auto"}
    settings = load_spec(spec, overrides)[0].data
    return read_path(Path(settings.path), settings, None)


def labels(contents, split=None):
    """Gives each file's label, by its path from the working folder."""
    return {
        str(Path(file).relative_to(Path.cwd())): label
        for part in contents.parts
        for file, label in zip(part.images, part.labels, strict=True)
        if split in (None, part.split)
    }


def refusal(path="data", **data):
    with pytest.raises(InputError) as caught:
        read(path, **data)
    return caught.value


def write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(lines if isinstance(lines, str) else "\n".join(lines) + "\n")


def draw(files):
    for file, colour in files.items():
        save(file, swatch(colour, file))
    return files


def names(files):
    return [(Path(file).name, label) for file, label in files.items()]


def ids(files):
    return [(Path(file).stem, label) for file, label in files.items()]


def numbered(folder, count=8, shift=0):
    return draw({f"{folder}/{n}.png": TWO[(n + shift) % 2] for n in range(count)})


def coco(rows):
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f"{p}.png"} for n, (p, _) in enumerate(rows)],
            "annotations": [{"image_id": n, "category_id": c[0]} for n, (_, c) in enumerate(rows)],
            "categories": [{"id": colour[0], "name": colour} for colour in TWO],
        }
    )


FORMS = {
    "labels.csv": lambda rows: ["id,label", *map(",".join, rows)],
    "no_usual_names.csv": lambda rows: ["scan;finding", *map(";".join, rows)],
    "pandas.csv": lambda rows: [",uid,kind", *(f"{n},{p},{c}" for n, (p, c) in enumerate(rows))],
    "boxes.csv": lambda rows: [
        "file,x,y,w,h,kind",
        *(f"{p}.png,{n % 3},{n % 2},{n % 4},{n % 5},{c}" for n, (p, c) in enumerate(rows)),
    ],
    "captions.tsv": lambda rows: ["ref\ttext\tkind", *(f"{p}\tof {p}\t{c}" for p, c in rows)],
    "bare.csv": lambda rows: [f"{p}.png,{c}" for p, c in rows],
    "label_first.csv": lambda rows: [f"{c},{p}.png" for p, c in rows],
    "runs_of_spaces.csv": lambda rows: [f"my images/{p}.png   {c}    mono" for p, c in rows],
    "tabs.txt": lambda rows: [f"{p}\t{c}\t0\t3\t7\t6" for p, c in rows],
    "comments.txt": lambda rows: ["#id class", "# 2 classes", *map(" ".join, rows)],
    "header.txt": lambda rows: ["image label", *(f"{p}.png {c}" for p, c in rows)],
    "meta/counted.txt": lambda rows: [f"{n} {p}.png {c}" for n, (p, c) in enumerate(rows)],
    "prefixed.csv": lambda rows: ["Path,y", *(f"set-v1/my images/{p}.png,{c}" for p, c in rows)],
    "metadata.jsonl": lambda rows: [json.dumps({"file_name": p, "label": c}) for p, c in rows],
    "records.json": lambda rows: json.dumps([{"ref": p, "kind": c} for p, c in rows]),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "labels": rows}),
    "mapping.json": lambda rows: json.dumps(dict(rows)),
    "by_class.json": lambda rows: json.dumps({c: [p for p, x in rows if x == c] for c in TWO}),
    "coco.json": coco,
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_is_read_by_itself_or_found_in_its_folder(name):
    files = paint("data/my images")
    write(f"data/{name}", FORMS[name](ids(files)))
    assert labels(read()) == labels(read(f"data/{name}")) == files


@pytest.mark.parametrize("table", ["bare.csv", "labels.csv", "records.json"])
def test_a_run_reads_new_data_as_it_read_its_own(table):
    write(f"data/{table}", FORMS[table](ids(paint("data/images", 10))))
    write(f"new/{table}", FORMS[table](ids(files := paint("new/more", 3))))
    paint("sorted/{}", 2)
    run = run_on()
    for path, count in (("new", 6), (f"new/{table}", 6), ("sorted", 4)):
        scores = run.evaluate(path)
        assert (scores.accuracy, scores.count) == (1, count)
    assert [each.label for each in run.predict(f"new/{table}")] == list(files.values())


@pytest.mark.parametrize("start", ["{}/data/a/b/c/", "/home/me/c/", "C:\\c\\", "./c/", "../a/b/c/"])
def test_paths_may_start_elsewhere(start):
    files = paint("data/a/b/c")
    rows = [(start.format(Path.cwd()) + name, colour) for name, colour in names(files)]
    write_table("data/meta/labels.csv", "path,label", rows)
    for contents in (read(), read("data/meta/labels.csv")):
        assert [Path(each).resolve() for each in labels(contents)] == [
            *map(Path.resolve, map(Path, files))
        ]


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


def test_columns_of_flags_are_handed_on_together_also_where_a_split_lacks_one():
    for split, colours in (("train", RGB), ("valid", ("blue", "red"))):
        rows = names(paint(f"data/{split}", 3, colours))
        flags = [(name, *(f" {int(c == each)}" for each in colours)) for name, c in rows]
        write_table(f"data/{split}/_classes.csv", ", ".join(["filename", *colours]), flags)
    contents = read()
    assert contents.label_columns == contents.reading.label_column == list(RGB)
    assert labels(contents, "validation")["data/valid/b0.png"] == ("0", "0", "1")
    some = read("data/train/_classes.csv", label_column=["blue", "red"])
    assert (some.label_columns, some.labels()[0]) == (["blue", "red"], ("0", "1"))


def test_a_flag_for_the_split_is_no_tag():
    rows = [(p, n % 2, int(n > 4), int(n % 4 == 0)) for n, p in enumerate(paint("images"))]
    write_table("list.csv", "path,cloudy,wet,is_valid", rows)
    contents = read("list.csv")
    assert (contents.label_columns, len(contents.labels("validation"))) == (["cloudy", "wet"], 3)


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


def test_lists_and_empty_cells_are_handed_on_as_they_are():
    tags = [["wet", "dark"], [], None, ["dark"]]
    records = zip(names(paint("data", 2)), tags, strict=True)
    write("data/a.jsonl", (json.dumps({"file_name": p, "tags": t}) for (p, _), t in records))
    assert read().labels() == [("wet", "dark"), (), "", ("dark",)]


def test_a_label_may_have_spaces_in_a_list():
    rows = [(path, "dark red" if c == "red" else c) for path, c in paint("images").items()]
    write("list.txt", map(" ".join, rows))
    assert labels(read("list.txt")) == dict(rows)


def test_the_first_rows_of_a_list_are_kept_when_their_pictures_are_missing():
    write("list.txt", ["x98 red", "x99 green", *map(" ".join, ids(paint("images")))])
    assert read("list.txt").parts[0].names[:3] == ["x98", "x99", "r0"]


def test_a_repository_with_unnamed_columns_and_a_picture_in_its_manual():
    files = paint("data/src/cells/data/images")
    draw({"data/doc/images/overview.png": "blue"})
    lines = (f"images/{p}  {0.25 * (c == 'red')}     mono" for p, c in names(files))
    write("data/src/cells/data/labels.csv", lines)
    contents = read()
    assert labels(contents) == {p: "0.25" if c == "red" else "0.0" for p, c in files.items()}
    assert "data.label_column can name '3'" in contents.notes[0]
    assert set(read(overrides={"data.label_column": "3"}).labels()) == {"mono"}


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


def test_ids_find_their_pictures_in_several_parts():
    files = draw({f"data/skin_images_part_{n // 7}/s{n}.jpg": TWO[n % 2] for n in range(10)})
    rows = [(f"L{n // 2}", p, c, "histo") for n, (p, c) in enumerate(ids(files))]
    write_table("data/skin.csv", "lesion_id,image_id,dx,dx_type", rows)
    assert labels(read()) == labels(read("data/skin.csv")) == files


def test_an_id_with_several_files_is_refused():
    files = paint("data/images")
    write_table("data/labels.csv", "id,label", ids(files))
    draw({"data/images/r1.jpg": "green"})
    assert "'r1' may be any of data/images/r1.jpg, data/images/r1.png" in str(refusal())
    assert labels(read(exclude=["*.jpg"])) == files
    assert len(read(exclude=["*/r1.*"]).labels()) == 11


def test_tables_that_compete_are_refused():
    rows = names(paint("data/images"))
    write_table("data/first.csv", "file,label", rows)
    write_table("data/second.csv", "file,label", [(p, c.upper()) for p, c in rows])
    found = [read(overrides=each).labels()[0] for each in offered(refusal())]
    assert found == ["red", "RED"]
    assert "there is no third.csv" in str(refusal(label_file="third.csv"))


def test_columns_that_compete_are_refused():
    rows = [(p, c, n % 2, int(n < 3)) for n, (p, c) in enumerate(names(paint("data")))]
    write_table("data/list.csv", "file,colour,wet,dark", rows)
    assert [read(overrides=each).labels()[0] for each in offered(refusal())] == ["red", ("0", "1")]


def test_a_table_that_contradicts_class_folders_is_read_once_it_is_named():
    files = paint("data/monday") | paint("data/tuesday")
    write("data/truth.txt", (f"{p.removeprefix('data/')} {c}" for p, c in files.items()))
    assert labels(read(overrides=offered(refusal())[1])) == files


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"file": "r0.png", "label": 1}\n{"file"\n', "a.jsonl:2: this is not JSON"),
        ("a.json", b"[" * 100_000, "too deeply nested"),
        ("a.json", b"7", "names no pictures"),
        ("a.txt", b"", "names no pictures"),
        ("a.txt", b"r0.png caf\xe9\n", "not UTF-8"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
    ],
)
def test_a_damaged_table_says_why(name, content, message):
    paint("data", 1)
    Path("data", name).write_bytes(content)
    assert message in str(refusal(label_file=name))
    assert name in str(refusal())


@pytest.mark.parametrize("name", ["{}.{}.jpg", "{}_{}.jpg", "{} ({}).png", "{}{}.png"])
def test_labels_in_file_names(name):
    files = draw({f"data/train/{name.format(c, n)}": c for c in TWO for n in range(4)})
    draw({f"data/test1/{name.format('test', n)}": "red" for n in range(4)})
    assert labels(read()) == files


@pytest.mark.parametrize("prefixes", [("IMG", "DSC"), ("patientA", "patientB"), ("p01", "p02")])
def test_prefixes_of_cameras_and_patients_are_no_labels(prefixes):
    draw({f"data/{prefix}_{n}.jpg": "red" for prefix in prefixes for n in range(4)})
    assert "has no class folders" in str(refusal())


def test_abbreviations_in_file_names_are_labels_only_once_that_is_stated():
    files = draw({f"data/{prefix}_{n}.jpg": prefix for prefix in ("AK", "BCC") for n in range(4)})
    assert labels(read(overrides=offered(refusal())[0])) == files


def test_a_stated_pattern():
    files = draw({f"data/part{n % 2}/{20 + n}_1_0_2017.jpg": str(20 + n) for n in range(4)})
    assert labels(read(label_pattern=r"^(\d+)_")) == files
    for pattern, message in (("(", "not a regular"), ("x", "one group"), ("(x)", "fits no")):
        assert message in str(refusal(label_pattern=pattern))


def test_a_run_reads_labels_in_the_names_of_new_files():
    draw({f"data/{c}.{n}.png": c for c in TWO for n in range(10)})
    draw({"new/red.77.png": "red", "new/green.78.png": "green"})
    scores = run_on().evaluate("new")
    assert (scores.accuracy, scores.count) == (1, 2)


def test_pixels_in_one_cell_with_a_public_and_a_private_test():
    images = np.random.default_rng(0).integers(0, 256, (4, 200, 200))
    usage = ["Training", "Training", "PublicTest", "PrivateTest"]
    rows = [(n % 2, " ".join(map(str, x.ravel())), usage[n]) for n, x in enumerate(images)]
    write_table("faces.csv", "emotion,pixels,Usage", rows)
    found = {part.split: part.images[..., 0].tolist() for part in read("faces.csv").parts}
    expected = {"train": images[:2], "validation": images[2:3], "test": images[3:]}
    assert found == {split: each.tolist() for split, each in expected.items()}
    write_table("faces.csv", "emotion,pixels,Usage", [*rows, (0, "1 2 3 4", "Training")])
    assert "faces.csv:6: 4 pixels" in str(refusal("faces.csv"))


def test_a_folder_may_hold_a_table_of_pixels_in_place_of_pictures():
    images = np.arange(32).reshape(2, 4, 4) * 8
    rows = [(n, " ".join(map(str, image.ravel()))) for n, image in enumerate(images)]
    write_table("data/faces/faces.csv", "emotion,pixels", rows)
    assert read().parts[0].images[..., 0].tolist() == images.tolist()
