"""A table or a list of labels is read as people publish it, and its rows find their pictures."""

import json
from pathlib import Path

import pytest
from label_reading import draw, ids, labels, names, read, refusal, write
from painted import RGB, TWO, offered, paint, run_on, write_table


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


def test_columns_that_compete_are_refused():
    rows = [(p, c, n % 2, int(n < 3)) for n, (p, c) in enumerate(names(paint("data")))]
    write_table("data/list.csv", "file,colour,wet,dark", rows)
    assert [read(overrides=each).labels()[0] for each in offered(refusal())] == ["red", ("0", "1")]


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
