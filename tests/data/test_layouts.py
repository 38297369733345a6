"""Folders as people publish them are read as they were meant, or else refused."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, tiny_file
from painted import (
    RGB,
    TWO,
    dataset_at,
    offered,
    paint,
    rows_of,
    save,
    sizes,
    spec_for,
    write_table,
)

from orchestrator import InputError, check, init, list_cache, submit
from orchestrator.errors import AmbiguousError


def refusal(**data):
    with pytest.raises(InputError) as caught:
        dataset_at(**data)
    return caught.value


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("train_v2/{}", "test_v2/{}", "test"),
        ("TrainingSet/{}", "ValidationSet/{}", "validation"),
        ("{}/train", "{}/test", "test"),
        ("{}/Train/images", "{}/Val/images", "validation"),
        ("set/cifar_train/images/{}", "set/cifar_test/{}", "test"),
        ("training/{}", "evaluation/{}", "test"),
    ],
)
def test_splits_are_found_however_they_are_spelt_and_nested(train, held_out, split):
    paint(f"data/{train}", 10)
    expected = paint(f"data/{held_out}", 3)
    found = {f"data/{n}": label for n, (s, label) in rows_of(dataset_at()).items() if s == split}
    assert found == expected


def test_wrapped_splits_beside_an_unlabelled_test_folder():
    paint("data/leaves/leaves/train/{}", 10, RGB), paint("data/leaves/leaves/valid/{}", 3, RGB)
    paint("data/test/test", 2, RGB)
    dataset = dataset_at()
    assert (dataset.decoded.classes, sizes(dataset)) == (["blue", "green", "red"], (27, 9, 3))
    assert "test/test/b0.png" in dataset.decoded.audit.notes[0]


@pytest.mark.parametrize("folder", ["test", "test/test", "test/images", "test/unknown", "seg_pred"])
def test_unlabelled_pictures_beside_the_training_split_are_left_out(folder):
    files = paint("data/train/{}", 10)
    paint(f"data/{folder}")
    assert {f"data/{name}": label for name, (_, label) in rows_of(dataset_at()).items()} == files


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{}/images", "{}/masks"),
        ("images/{}", "ground_truth/{}"),
        ("{}", None),
        ("{}", "{}/masks"),
        ("{}/fish", "{}/fish GT"),
    ],
)
def test_masks_are_left_out_unless_the_spec_keeps_everything(images, masks):
    files = paint(f"data/{images}", 10)
    for index, (file, colour) in enumerate(files.items()):
        folder = f"data/{(masks or images).format(colour)}"
        mask = np.random.default_rng(index).integers(0, 2, (8, 8), np.uint8) * 255
        save(f"{folder}/{Path(file).stem}{'' if masks else '_mask'}.png", mask)
    dataset = dataset_at()
    assert {f"data/{name}": label for name, (_, label) in rows_of(dataset).items()} == files
    assert "Left out, as masks" in dataset.decoded.audit.notes[0]
    assert sum(sizes(dataset_at(exclude=[], layout="CLASS"))) == 40


@pytest.mark.parametrize("inside", ["{}", "train/{}"])
def test_an_archive_that_holds_its_own_copy_is_read_once(inside):
    paint(f"data/{inside}", 10)
    if "train" in inside:
        paint("data/test/{}")
    before = rows_of(dataset_at())
    shutil.copytree(shutil.copytree("data", "copy"), "data/flowers")
    assert rows_of(dataset_at()) == before


@pytest.mark.parametrize("top", ["data", "data/archive"])
def test_a_class_that_is_a_copy_of_the_others_is_refused(top):
    for file, colour in paint(top + "/{}", 10).items():
        Path(f"{top}/everything").mkdir(exist_ok=True)
        shutil.copy(file, f"{top}/everything/{colour}{Path(file).name}")
    error = refusal()
    assert "20 of the 20 images of the class 'everything'" in str(error)
    left_out, kept, tags = (dataset_at(overrides=each).decoded for each in offered(error))
    assert (left_out.classes, kept.classes) == (["green", "red"], ["everything", "green", "red"])
    assert tags.pool.labels.sum(axis=0).tolist() == [40, 20, 20]


@pytest.mark.parametrize(
    "names",
    [
        ("valid", "not_valid"),
        ("valid", "invalid"),
        ("mask", "no_mask"),
        ("freight_train", "passenger_train"),
        ("train", "bus", "test_tube"),
        ("ALL", "AML"),
        ("ground_truth_images", "aerial_images"),
        ("mask_images", "no_mask_images", "incorrect_images"),
    ],
)
def test_classes_may_have_names_that_look_like_something_else(names):
    paint("data/{}", 6, names)
    assert set(dataset_at().decoded.classes) == set(names)


@pytest.mark.parametrize(
    ("folders", "meant"),
    [
        ("old_train/23 old_train/24 fast_train/23 fast_train/24", "fast_train old_train"),
        ("colour/a colour/b grey/a grey/b", "a b"),
        ("part1/a part1/b part2/c part2/d", "a b c d"),
        ("a b test", "a b"),
        ("a b my_test", "a b"),
        ("a a/test b b/test", "a b"),
        ("colon/a colon/b lung/c lung/d lung/e", "a b c d e"),
        ("small/a small/b large/A large/B", "A B"),
        ("a b test/a test/b", "a b"),
        ("a b unlabeled", "a b"),
        ("leaves/a leaves/b leaves/c cover", "a b c"),
        ("train/a train/b train_aug/a train_aug/b test/a test/b", "a b"),
        ("v1/train/a v1/train/b v1/test/a v2/train/a v2/train/b v2/test/a", "a b"),
        ("cats_train cats_test dogs_train dogs_test", None),
    ],
)  # fmt: skip
def test_a_folder_with_two_readings_is_refused_with_a_setting_for_each(folders, meant):
    paint("data/{}", 5, folders.split())
    readings = []
    for settings in offered(refusal()):
        with suppress(AmbiguousError):  # Classes that differ in case need one more answer.
            readings.append(dataset_at(overrides=settings).decoded.classes)
    assert meant.split() in readings if meant else len(readings[0]) == 4


def test_a_metadata_file_goes_before_the_folders_but_keeps_their_splits():
    files = paint("data/train/batch1") | paint("data/train/batch2") | paint("data/test/batch3", 2)
    rows = [(file.removeprefix("data/"), colour) for file, colour in files.items()]
    write_table("data/metadata.csv", "file_name,label", rows)
    found = rows_of(dataset_at())
    assert {name: label for name, (_, label) in found.items()} == dict(rows)
    assert {name for name, (split, _) in found.items() if split == "test"} == dict(rows[-4:]).keys()
    assert check(init("data")).data.classes == ["green", "red"]
    write_table("data/metadata.csv", "file_name,label", [(name, f"{x}!") for name, x in rows])
    assert dataset_at().decoded.classes == ["green!", "red!"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("labels.csv", lambda rows: "image,kind\n" + "".join(f"{p},{c}\n" for p, c in rows)),
        ("lists/all.txt", lambda rows: "".join(f"{p} {TWO.index(c)}\n" for p, c in rows)),
        ("truth.json", lambda rows: json.dumps(dict(rows))),
        ("metadata.jsonl", lambda rows: "\n".join(json.dumps({"f": p, "y": c}) for p, c in rows)),
    ],
)
def test_a_label_file_that_contradicts_the_folders_is_not_ignored(name, write):
    files = paint("data/monday") | paint("data/tuesday")
    rows = [(file.removeprefix("data/"), colour) for file, colour in files.items()]
    (file := Path("data", name)).parent.mkdir(exist_ok=True)
    file.write_text(write(rows))
    assert f"{name} gives the pictures labels" in str(error := refusal())
    assert dataset_at(overrides=offered(error)[0]).decoded.classes == ["monday", "tuesday"]
    file.write_text(write([(path, TWO["monday" in path]) for path, _ in rows]))
    assert dataset_at().decoded.classes == ["monday", "tuesday"]


def test_a_metadata_file_that_covers_only_a_part_is_refused():
    rows = [(file.removeprefix("data/train/"), c) for file, c in paint("data/train/{}").items()]
    paint("data/test/{}", 3)
    write_table("data/train/metadata.csv", "file,label,patient", [(*r, r[0][-5]) for r in rows])
    error = refusal()
    assert "lists only 12 of the 18 pictures" in str(error)
    assert len(dataset_at(overrides=offered(error)[0]).test) == 6


def test_a_metadata_file_without_labels_adds_its_splits_to_the_folders_classes():
    files = {file.removeprefix("data/"): colour for file, colour in paint("data/{}").items()}
    write_table("data/metadata.csv", "file_name,is_test", [(name, "1" in name) for name in files])
    found = rows_of(dataset_at())
    assert {name: label for name, (_, label) in found.items()} == files
    assert {name for name in found if found[name][0] == "test"} == {"green/1.png", "red/1.png"}


@pytest.mark.parametrize("line", ["{}/{}", "images/{}/{}.png 7"])
def test_lists_that_are_named_as_splits_give_the_splits(line):
    paint("data/images/{}")
    Path("data/meta").mkdir()
    for name, numbers in (("train", range(4)), ("test", (4, 5))):
        lines = (line.format(c, n).replace(" 7", f" {TWO.index(c)}") for c in TWO for n in numbers)
        Path(f"data/meta/{name}.txt").write_text("\n".join(lines))
    tested = {name for name, (split, _) in rows_of(dataset_at()).items() if split == "test"}
    assert tested == {f"images/{colour}/{number}.png" for colour in TWO for number in (4, 5)}


def test_a_label_file_that_swaps_the_folders_names_is_refused():
    rows = [(file.removeprefix("data/"), TWO[c == "red"]) for file, c in paint("data/{}").items()]
    write_table("data/labels.csv", "file,label", rows)
    assert "gives the pictures labels" in str(refusal())


def test_evaluate_keeps_to_a_stated_layout():
    paint("data/{}/rgb", 10), paint("data/{}/depth", 10)
    paint("new/{}/rgb", 4, ["red"]), paint("new/{}/depth", 4, ["red"])
    assert submit(spec_for(layout="CLASS/rgb")).evaluate("new").count == 4


def test_a_split_in_another_range_is_refused():
    for split, top in (("train", 65535), ("test", 16383)):
        for index in range(8):
            values = np.random.default_rng([top, index]).integers(0, top, (8, 8), np.uint16)
            save(f"data/{split}/{TWO[index % 2]}/{index}.png", values)
    assert "the brightest pixels are 254 in train and 64 in test" in str(refusal())


def test_a_table_with_the_patients_is_not_ignored_and_credits_are():
    rows = [(file.removeprefix("data/"), colour) for file, colour in paint("data/{}").items()]
    write_table("data/LICENSE.txt", "file,by", [(p, f"author{len(p) % 2}") for p, _ in rows])
    write_table("data/sizes.csv", "file,width", [(p, 8 + n % 2) for n, (p, _) in enumerate(rows)])
    assert sum(sizes(dataset_at())) == 12
    write_table("data/list.csv", "file,label,patient", [(*r, n // 2) for n, r in enumerate(rows)])
    assert "gives the pictures groups" in str(error := refusal())
    assert dataset_at(overrides=offered(error)[1]).decoded.reading.group_column == "patient"


@pytest.mark.parametrize("name", ["2024_05", "007", "1.10", "1e3", "0x10", "true"])
def test_a_name_that_looks_like_a_number_stays_as_written(name):
    paint(name + "/{}")
    Path("spec.yaml").write_text(
        f"data: {{source: folder, path: {name}, class_names: {{red: {name}}}}}\n"
        f"model: {{layers: [dense: classes]}}\ntrain: {{class_weights: {{{name}: 2}}, epochs: 1}}"
    )
    run = submit("spec.yaml")
    assert set(run.result.classes) == {name, "green"}
    assert run.evaluate().count == 1


def test_check_shows_what_was_decided():
    paint("data/{}/train"), paint("data/{}/test")
    assert "Read with layout: CLASS/SPLIT" in cli("check", tiny_file(spec_for())).stdout


def test_init_refuses_data_of_which_it_can_read_no_picture():
    write_table("labels.csv", "path,label", [(f"{n}.png", TWO[n % 2]) for n in range(6)])
    with pytest.raises(InputError, match="none of the 6 pictures"):
        init("labels.csv")
    assert not Path("labels.yaml").exists()


def test_runs_and_specs_inside_the_data_folder_do_not_change_it(empty_cache, monkeypatch):
    paint("data/{}")
    monkeypatch.chdir("data")
    for attempt in range(2):
        run = submit(tiny_file(spec_for("."), f"spec{attempt}.yaml"))
        save(run.path / "plot.png", np.zeros((8, 8), np.uint8))
    assert (len(list_cache()), run.result.classes) == (1, ["green", "red"])
