"""`data.leave_out` drops the listed images, and nothing else changes."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import digits, tiny
from painted import dataset_at, paint, rows_of, spec_for, write_table

from orchestrator import InputError, check, compare, resume, submit
from orchestrator.data.decoding import quietly
from orchestrator.launchers.job_package import pack_spec
from orchestrator.spec.loading import load_spec


def left_out_by(text, path="data", file="list.txt", **data):
    """Returns the names that a list removes, and checks that all others keep their splits."""
    before = dataset_at(path, **data)
    Path(file).write_bytes(text.encode())
    after = dataset_at(path, leave_out=file, **data)
    is_gone = before.splits() != after.splits()
    assert (after.splits()[is_gone] == -1).all()
    return [before.decoded.distinct_names()[row] for row in np.flatnonzero(is_gone)]


@pytest.mark.parametrize(
    "text",
    [
        "green/3.png\nred/1.png\n",
        "\ufeff# Blurred\r\n\r\n  green\\3.png \r\n./red/1.png\r\nred/1.png",
        'data/green/3.png\n"{cwd}/data/red/1.png"\n',
        "path,split,label\ngreen/3.png,train,green\nred/1.png,test,red\n",
        "green/3.png\nred/1.png\n# blurred, path\n",
        "# wrong label, path, and so on\ngreen/3.png\nred/1.png\n",
        "Note;Path\nblurred;green/3.png\n;red/1.png\n",
    ],
)
def test_a_list_is_read_as_people_save_it(text):
    paint("data/{}", 20)
    assert left_out_by(text.format(cwd=Path.cwd())) == ["green/3.png", "red/1.png"]


def test_every_kind_of_source_is_listed_by_the_names_that_results_give():
    write_table("labels.csv", "path,label", paint("data/{}", 10).items())
    images, labels = digits(40)
    np.savez("d.npz", x=images, y=labels)
    with zipfile.ZipFile("a.zip", "w") as archive:
        for file in Path("data").rglob("*.png"):
            archive.write(file)
    assert left_out_by("data/red/1.png", "labels.csv") == ["data/red/1.png"]
    assert left_out_by("d.npz:x[7]", "d.npz") == ["d.npz:x[7]"]
    assert left_out_by("red/1.png", "a.zip", source="archive") == ["a.zip/data/red/1.png"]


def test_a_list_inside_the_folder_is_not_taken_for_labels_or_splits():
    paint("data/{}", 10)
    text = "path,split\n" + "".join(f"red/{index}.png,test\n" for index in range(3))
    assert len(left_out_by(text, file="data/test.csv")) == 3


def test_a_copy_of_the_list_keeps_its_original_from_being_read_as_labels():
    paint("data/{}", 10)
    for file in ("data/fix.csv", "fix.csv"):
        Path(file).write_text("path,label\nred/1.png,green\n")
    assert sum(dataset_at("data", leave_out="fix.csv").decoded.left_out.values()) == 1


def test_a_list_moves_no_image_to_another_fold():
    paint("data/{}", 12)
    assert left_out_by("red/1.png", folds=3, fold=2) == ["red/1.png"]


def test_a_name_that_the_test_folder_has_too_must_say_which_is_meant():
    paint("data/{}", 10)
    paint("held/{}", 3)
    assert left_out_by("test/red/1.png", test_path="held") == ["test/red/1.png"]
    assert left_out_by("held/red/1.png", test_path="held") == ["test/red/1.png"]
    with pytest.raises(InputError, match=r"may be test/red/1\.png, train/red/1\.png"):
        left_out_by("red/1.png", test_path="held")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"red/1.png\nred/99.png\nblue/1.png", r"list.txt:2: 'red/99.png' matches no image, nor"),
        (b"backup/red/1.png", "matches no image"),
        (b"1.png", "may be green/1.png, red/1.png"),
        ("red/1.png".encode("utf-16"), "not UTF-8"),
        (None, "cannot read"),
    ],
)
def test_a_wrong_list_is_refused(content, message):
    paint("data/{}", 10)
    if content:
        Path("list.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"data.leave_out: .*{message}"):
        check(spec_for(leave_out="list.txt"))


def test_a_split_cannot_be_emptied():
    paint("data/{}", 10)
    tested = [name for name, (split, _) in rows_of(dataset_at()).items() if split == "test"]
    with pytest.raises(InputError, match="leaves none of the 2 test images"):
        left_out_by("\n".join(tested))


def test_the_result_says_that_test_images_are_left_out_and_the_run_outlives_its_list():
    Path("list.txt").write_text("test[947]\ntest[1621]\n")
    run = submit(tiny({"data.leave_out": "list.txt", "data.test": True, "train.epochs": 1}))
    (note,) = run.result.notes
    assert "took 2 of the 10,000 test images" in note
    assert "too optimistic" in note
    Path("list.txt").unlink()
    scores = run.evaluate()
    assert (run.result.test.count, scores.count, scores.notes) == (9998, 9998, [note])
    assert resume(run, epochs=2).result.test.count == 9998


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_run_compares_with_one_without_the_list_if_it_validates_on_the_same_images(split):
    paint("data/{}", 15)
    name = next(name for name, (own, _) in rows_of(dataset_at()).items() if own == split)
    Path("list.txt").write_text(name)
    runs = [submit(spec_for()), submit(spec_for(leave_out="list.txt"))]
    assert compare(runs).entries[1].is_comparable == (split == "train")
    assert bool(runs[1].result.notes) == (split == "validation")


def test_a_job_carries_its_list():
    Path("list.txt").write_text("train[5]\n")
    spec, origin = load_spec(tiny({"data.leave_out": "list.txt"}))
    sent = pack_spec(spec, origin, files := {}, quietly, with_data=True)
    Path("list.txt").unlink()
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(content)
    assert Path(sent.load()[0].data.leave_out).read_text() == "train[5]\n"
