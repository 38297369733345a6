"""A run keeps its images and splits, whatever happens to its data folder or to the cache."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, untimed, write_pictures
from painted import dataset_at, paint, spec_for, write_table
from PIL import Image

from orchestrator import InputError, check, compare, load_run, resume, submit

LONGER = {"train.schedule": "constant", "train.epochs": 2}


def add_pictures():
    paint("data/{}/new", 1), paint("data/blue", 2, ["blue"]), paint("data/test", 1)
    Path("data/red/broken.png").write_text("no picture")


def move_pictures():
    Path("data/red/0.png").rename("data/green/was red.png")
    Path("data/green").rename("data/lime")


@pytest.mark.parametrize("change", [add_pictures, move_pictures])
@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_resumes_on_its_own_images_after_the_folder_has_changed(
    change, has_cache, empty_cache
):
    paint("data/{}", 20)
    submit(spec_for(), overrides=LONGER, out="run")
    expected = resume(shutil.copytree("run", "twin"), epochs=4).result
    change()
    if not has_cache:
        shutil.rmtree(empty_cache)
    result = resume("run", epochs=4).result
    assert (untimed(result.history), result.test) == (untimed(expected.history), expected.test)


def test_a_run_resumes_from_the_cache_alone_and_else_counts_what_is_missing(empty_cache):
    paint("data/{}", 20)
    submit(spec_for(), overrides=LONGER, out="run")
    Path("data/red/3.png").unlink()
    assert len(resume("run", epochs=3).history) == 3
    shutil.rmtree(empty_cache)
    with pytest.raises(InputError, match="lacks 1 of the run's 40 images"):
        resume("run", epochs=4)
    assert load_run("run").predict("data/red/0.png")[0].label == "red"


def test_a_run_on_a_csv_resumes_after_rows_were_removed_and_added(empty_cache):
    rows = list(paint("pictures", 20).items())
    write_table("list.csv", "path,label", rows)
    first = submit(spec_for("list.csv"), overrides=LONGER)
    write_table("list.csv", "path,label", [*rows[3:], ("pictures/new.png", "")])
    shutil.rmtree(empty_cache)
    assert first.evaluate() == first.result.test
    assert len(resume(first, epochs=3).history) == 3


@pytest.mark.parametrize("name", ["pixels", "columns.npy"])
def test_damage_to_the_cache_is_noticed_and_mended(name, empty_cache):
    paint("data/{}", 20)
    run, before = submit(spec_for()), check(spec_for()).data
    file = empty_cache / before.cache_key / name
    intact = file.read_bytes()
    file.write_bytes(intact[:-1000] + bytes(1000) if name == "pixels" else intact[:-8] + b"\1" * 8)
    assert run.evaluate() == run.result.test
    assert (check(spec_for()).data, file.read_bytes()) == (before, intact)


def test_the_same_files_at_another_size_are_the_same_data():
    paint("data/{}", 20)
    runs = [submit(spec_for(size=size)) for size in (8, 6)]
    assert all(entry.is_comparable for entry in compare(runs).entries)
    paint("data/{}", 21)
    assert not all(each.is_comparable for each in compare([runs[0], submit(spec_for())]).entries)


def test_a_stored_run_on_a_folder_keeps_its_splits():
    """A new run would refuse its subfolders, find its JPEG copy, and draw its classes by lot."""
    files = write_pictures(Path("data"), 50, "abcdefghij")
    for index, file in enumerate(files):
        (year := file.parent / str(2023 + index // 10 % 2)).mkdir(exist_ok=True)
        files[index] = file.rename(year / file.name)
    shutil.copy(files[0], files[0].with_name("copy.png"))
    Image.open(files[1]).save(files[1].with_name("copy.jpg"))
    with pytest.raises(InputError, match="the same subfolders"):
        dataset_at()

    stored = load_run(shutil.copytree(ROOT / "tests/stored_runs/format-1/folder", "run")).result
    run = resume("run", overrides={"data.path": "data"})
    for scores in (run.evaluate(), run.evaluate(shutil.copytree("data", "copy"))):
        assert scores.confusion == stored.test.confusion
        assert scores.loss == pytest.approx(stored.test.loss, rel=1e-4)
    longer = resume("run", epochs=3).result
    assert (longer.history[:2], longer.validation.count) == (
        stored.history,
        stored.validation.count,
    )
