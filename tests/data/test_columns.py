"""Which column of a CSV means what, where its pictures are, and how its labels are spelt."""

from pathlib import Path

import pytest
from painted import TWO, dataset_at, offered, paint, rows_of, run_on, save, swatch, write_table

from orchestrator import InputError


@pytest.fixture
def rows():
    return list(paint("pictures", 16).items())


def refusal(path="list.csv", **data):
    with pytest.raises(InputError) as caught:
        dataset_at(path, **data)
    return caught.value


def names_in(dataset, split):
    return {name for name, (each, _) in rows_of(dataset).items() if each == split}


@pytest.mark.parametrize(
    ("column", "usual", "rare", "split"),
    [
        ("is_valid", False, True, "validation"),
        ("IsTest", 0, 1, "test"),
        ("is_training_image", 1, 0, "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("data set", "train", "valid", "validation"),
    ],
)
def test_a_split_column_is_known_by_its_values(rows, column, usual, rare, split):
    table = [(*row, usual if index % 4 else rare) for index, row in enumerate(rows)]
    write_table("list.csv", f"path,label,{column}", table)
    assert names_in(dataset_at("list.csv"), split) == {path for path, _ in rows[::4]}
    assert len(names_in(dataset_at("list.csv", split_column=False), split)) == 3


def test_a_flag_that_may_mark_the_usable_rows_is_refused(rows):
    write_table("list.csv", "path,label,is_valid", [(*r, n % 4 > 0) for n, r in enumerate(rows)])
    datasets = (dataset_at("list.csv", each) for each in offered(refusal()))
    assert [len(each.validation) for each in datasets] == [24, 3]


def test_split_names_are_not_taken_for_classes(rows):
    table = [(*row, "train" if index % 4 else "test") for index, row in enumerate(rows)]
    write_table("list.csv", "path,colour,category", table)
    error = refusal()
    assert "the names of splits" in str(error)
    dataset = dataset_at("list.csv", offered(error)[0])
    assert (dataset.decoded.classes, len(dataset.test)) == (["green", "red"], 8)


def test_a_coordinate_is_no_label_and_a_number_is_one_class_however_it_is_spelt(rows):
    table = [(p, n, n % 4, f"{TWO.index(c)}{'.0' * (n % 3 == 0)}") for n, (p, c) in enumerate(rows)]
    write_table("list.csv", "filename,x,y,species", table)
    found = rows_of(dataset_at("list.csv"))
    assert {name: TWO[int(label)] for name, (_, label) in found.items()} == dict(rows)


@pytest.mark.parametrize(
    "other", ["Light Red", "light_red", "LIGHT RED", "light red.", "\uff4cight red"]
)
def test_words_that_are_spelt_two_ways_are_merged_or_kept_as_the_user_says(rows, other):
    spelt = [
        (p, c if c == "green" else ("light red", other)[n % 2]) for n, (p, c) in enumerate(rows)
    ]
    write_table("list.csv", "path,label", spelt)
    merged, kept = offered(refusal())
    assert [len(dataset_at("list.csv", each).decoded.classes) for each in (merged, kept)] == [2, 3]


@pytest.mark.parametrize("missing", ["NaN", "#N/A"])
def test_a_missing_value_among_numbers_is_no_class(rows, missing):
    numbered = [(path, TWO.index(colour)) for path, colour in rows[1:]]
    write_table("list.csv", "path,label", [(rows[0][0], missing), *numbered])
    assert "stands for a missing value" in str(refusal())


def test_several_rows_for_each_picture_are_refused_as_classes(rows):
    write_table("list.csv", "path,label", [*rows, *((path, "blue") for path, _ in rows[:20])])
    with pytest.raises(InputError, match="exactly one class"):
        dataset_at("list.csv", {"task": "multiclass"})


def write_namesakes(table, folder, shift):
    listed = [(f"{index}.png", TWO[(index + shift) % 2]) for index in range(20)]
    for name, colour in listed:
        save(f"{folder}/{name}", swatch(colour, (folder, name)))
    write_table(table, "filename,label", listed)
    return listed


@pytest.mark.parametrize(
    ("first", "table", "second"),
    [
        ("images", "test.csv", "test_images"),
        ("train", "test.csv", "test"),
        ("images/train", "val_labels.csv", "images/val"),
        (".", "march.csv", "march_photos"),
    ],
)
def test_each_csv_gets_its_own_pictures_among_namesakes(first, table, second):
    write_namesakes("train.csv", first, 0)
    listed = write_namesakes(table, second, 1)
    run = run_on("train.csv")
    scores = run.evaluate(table)
    assert (scores.accuracy, scores.count) == (1, 20)
    assert [(each.path, each.label) for each in run.predict(table)] == listed
    assert run_on("train.csv", test_path=table).result.test.accuracy == 1


def test_namesakes_that_nothing_tells_apart_are_refused():
    write_namesakes("train.csv", "images", 0)
    run = run_on("train.csv")
    write_namesakes("more.csv", "later", 1)
    with pytest.raises(InputError, match="in several folders") as caught:
        run.evaluate("more.csv")
    assert run.evaluate("more.csv", overrides=offered(caught.value)[1]).accuracy == 1


def test_pictures_that_are_missing_are_not_replaced_by_the_training_pictures():
    listed = write_namesakes("train.csv", "train", 0)
    write_table("test.csv", "filename", [[name] for name, _ in listed])
    with pytest.raises(InputError, match="only in the training folder"):
        run_on("train.csv").predict("test.csv")


def test_the_splits_of_one_csv_may_lie_in_folders_of_their_own():
    listed = [(*row, "train") for row in write_namesakes("list.csv", "train", 0)]
    listed += [(*row, "test") for row in write_namesakes("list.csv", "test", 1)]
    write_table("list.csv", "filename,label,split", listed)
    assert run_on("list.csv").result.test.accuracy == 1
    Path("test").rename(".gone"), Path("train").rename("images")
    assert "the very files that are trained on" in str(refusal())


@pytest.mark.parametrize("other", ["train_depth", "train_labels", "images_small", "unlabeled"])
def test_the_usual_picture_folder_goes_before_namesakes_and_its_gaps_are_named(other):
    write_namesakes("train.csv", other, 1), write_namesakes("train.csv", "images", 0)
    assert dataset_at("train.csv").decoded.reading.picture_folder == "images"
    Path("images/3.png").unlink(), Path("images/4.png").unlink(), Path("images/5.png").unlink()
    assert "3 of the 20 pictures" in str(refusal("train.csv"))


@pytest.mark.parametrize(
    ("first", "table", "second"),
    [("images", "valid.csv", "test_images"), ("train", "test.csv", "val"), (".", "new.csv", "b2")],
)
def test_later_data_never_falls_back_on_the_training_pictures(first, table, second):
    write_namesakes("train.csv", first, 0), write_namesakes(table, second, 1)
    run = run_on("train.csv")
    for use in (run.evaluate, run.predict):
        with pytest.raises(InputError, match="in several folders"):
            use(table)


def test_a_folder_that_is_named_for_the_csv_is_not_passed_over_for_namesakes():
    write_namesakes("train.csv", "images", 0), write_namesakes("test.csv", "test_images", 1)
    for file in Path("test_images").iterdir():
        file.rename(file.with_suffix(".jpg"))
    with pytest.raises(InputError, match="its own folder lacks"):
        run_on("train.csv").predict("test.csv")


def test_all_splits_of_a_csv_may_lie_in_its_own_folder():
    write_namesakes("test.csv", "test_images", 1)
    listed = write_namesakes("train.csv", "train_images", 0)
    splits = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
    write_table(
        "train.csv", "file,label,split", [(*r, s) for r, s in zip(listed, splits, strict=True)]
    )
    result = run_on("train.csv").result
    assert (result.validation.count, result.test.count, result.test.accuracy) == (4, 4, 1)
    assert dataset_at("test.csv").decoded.reading.picture_folder == "test_images"


def test_paths_that_begin_with_splits_keep_them():
    held_out = paint("test/{}", 3)
    write_table("list.csv", "path,label", (paint("train/{}") | held_out).items())
    assert names_in(dataset_at("list.csv"), "test") == held_out.keys()
