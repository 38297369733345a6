"""Labels are read as classes, tags or numbers, and doubtful ones are refused."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from painted import RGB, dataset_at, glowing, offered, paint, save, tagged_pictures

from orchestrator import InputError, check, init
from orchestrator.data.images import LEFT_OUT
from orchestrator.data.sampling import random_bits, strata, stratified_split, with_every_tag
from orchestrator.errors import AmbiguousError


def write_csv(header, rows, file="labels.csv"):
    with Path(file).open("w", newline="") as opened:
        csv.writer(opened).writerows([header, *rows])
    return file


def table_of(labels, column="label", repeats=3):
    """Writes a table in which each of these labels has a few pictures."""
    rows = [(f"{index}.png", label) for index, label in enumerate(list(labels) * repeats)]
    for index, (file, _) in enumerate(rows):
        save(file, glowing([0, 0, 0], index))
    return write_csv(["file", column], rows)


def tags_in(dataset):
    decoded = dataset.decoded
    assert decoded.task == "multilabel"
    rows = zip(decoded.names(), decoded.pool.labels, strict=True)
    return {name: sorted(np.array(decoded.classes)[flags]) for name, flags in rows}


@pytest.mark.parametrize(
    "spell", [";".join, " | ".join, ", ".join, " ".join, "\n".join, repr, np.array]
)
def test_tags_in_one_cell(spell):
    tags = tagged_pictures(24)
    file = write_csv(["file", "tags"], [(name, spell(each)) for name, each in tags.items()])
    assert tags_in(dataset_at(file)) == tags


def test_signed_flags_under_a_header_that_does_not_name_the_paths():
    tags = tagged_pictures(24)
    rows = [
        " ".join([name, *("1" if x in each else "-1" for x in RGB)]) for name, each in tags.items()
    ]
    Path("attributes.txt").write_text("\n".join(["24", " ".join(RGB), *rows]))
    assert tags_in(dataset_at("attributes.txt")) == tags


def test_tags_in_several_rows():
    tags = {name: each for name, each in tagged_pictures(24).items() if each}
    rows = [(name, tag) for _ in range(2) for name, each in tags.items() for tag in each]
    assert tags_in(dataset_at(write_csv(["file", "label"], rows))) == tags


def test_one_picture_with_two_rows_is_a_mistake_among_classes():
    rows = [*paint("{}", 10).items(), ("red/0.png", "green")]
    decoded = dataset_at(write_csv(["file", "label"], rows)).decoded
    assert (decoded.task, decoded.audit.conflicts.count) == ("multiclass", 1)


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (1.0, 0.0), (True, False), (1, -1)])
def test_tags_in_arrays_of_flags(yes, no):
    flags = [[index >> bit & 1 for bit in range(3)] for index in range(24)]
    images = [glowing(each, index) for index, each in enumerate(flags)]
    np.savez("data.npz", x=images, y=np.where(flags, yes, no), class_names=list(RGB))
    decoded = dataset_at("data.npz").decoded
    assert (decoded.classes, decoded.pool.labels.tolist()) == (list(RGB), flags)


def test_folders_tag_a_picture_by_repeating_it():
    paint("data/{}", 8)
    for index in range(3):
        shutil.copy(f"data/red/{index}.png", f"data/green/also{index}.png")
    tags = tags_in(dataset_at("data", {"task": "multilabel"}))
    assert (tags["red/0.png"], tags["red/5.png"]) == (["green", "red"], ["red"])
    splits = dataset_at("data", {"task": "multilabel"}).decoded.splits
    assert np.count_nonzero(splits != LEFT_OUT) == len(tags) - 3


@pytest.mark.parametrize("first", ["[hot dog, café]", '["hot dog", "caf\\u00e9"]'])
def test_the_items_of_a_list_stay_whole(first):
    assert dataset_at(table_of([first, "['café']", "nan"])).decoded.classes == ["café", "hot dog"]


def test_folders_in_brackets_are_classes():
    paint("data/{}", colours=["[0, 10]", "[10, 20]"])
    assert dataset_at("data").decoded.classes == ["[0, 10]", "[10, 20]"]


def test_a_test_set_in_another_unit_is_refused():
    rows = [(f"{index}.png", f"{index}.5 kg") for index in range(20)]
    table_of(range(20), repeats=1)
    write_csv(["file", "label"], rows[:15])
    write_csv(["file", "label"], [(file, "3 lb") for file, _ in rows[15:]], "held.csv")
    with pytest.raises(InputError, match="in lb, and the training data in kg"):
        dataset_at("labels.csv", {"task": "regression"}, test_path="held.csv")


def test_raters_who_disagree_are_not_taken_for_tags():
    rows = [row for row in paint("{}", 10).items() for _ in range(3)]
    rows[:24:3] = [(file, "blue") for file, _ in rows[:24:3]]
    with pytest.raises(AmbiguousError, match="8 of the 20 pictures have rows with different"):
        dataset_at(write_csv(["file", "label"], rows))


def test_one_cell_with_two_labels_does_not_make_all_of_them_tags():
    with pytest.raises(InputError, match="has the labels 'cat', 'dog'"):
        dataset_at(table_of(["cat", "dog"] * 15 + ["cat;dog"], repeats=1))


@pytest.mark.parametrize(
    ("labels", "stated", "task", "first"),
    [
        (["[1, 0, 1]", "[0, 1, 0]"], "auto", "multilabel", [1, 0, 1]),
        (["1 0 1", "0 1 0"], "auto", "multilabel", [1, 0, 1]),
        (["16 0", "7"], "auto", "multilabel", [1, 0, 1]),
        (["[0, 1]", "[1, 0]"], "auto", "multiclass", 1),
        (["[0.6, 0.75]", "[1.5 2. ]"], "regression", "regression", [0.6, 0.75]),
        (["cat dog", "dog fox", "cat fox"], "multilabel", "multilabel", [1, 1, 0]),
        (["a b", "a", "b c", "a c", "x, y"], "multilabel", "multilabel", [1, 1, 0, 0, 0]),
        (["cat;dog", "dog", "nan"], "auto", "multilabel", [1, 1]),
    ],
)
def test_lists_inside_cells(labels, stated, task, first):
    decoded = dataset_at(table_of(labels), {"task": stated}).decoded
    assert (decoded.task, decoded.pool.labels[0].tolist()) == (task, first)


@pytest.mark.parametrize("spell", ["{}", "{} kg", "${}"])
@pytest.mark.parametrize("gap", [[], ["NA"], ["unknown"]])
def test_a_unit_or_a_gap_does_not_make_classes_of_measurements(spell, gap):
    file = table_of([*(spell.format(index + 0.5) for index in range(25)), *gap], repeats=1)
    with pytest.raises(AmbiguousError, match="look like measurements"):
        dataset_at(file)


@pytest.mark.parametrize(
    "names",
    [
        ["hot dog", "not hot dog"],
        ["tench, Tinca tinca", "crane", "crane, the bird", "goldfish"],
        ["ace of spades", "two of spades", "ace of hearts", "two of hearts", "joker"],
        ["shark", "tiger", "tiger shark", "white shark", "golden retriever"],
        ["mild demented", "very mild demented", "non demented"],
        ["apple", "banana", "rotten apple", "rotten banana"],
        ["mask", "no mask", "helmet", "no helmet"],
        ["[golden retriever]", "[tabby cat]", "[0-10]"],
        ["1", "2", "30"],
    ],
)
def test_the_names_of_classes_are_not_taken_apart(names):
    decoded = dataset_at(table_of(names)).decoded
    assert (decoded.task, set(decoded.classes)) == ("multiclass", set(names))


@pytest.mark.parametrize(
    ("labels", "column", "tasks"),
    [
        (["animal|cat", "animal|dog", "plant|fern"], "label", ["multilabel", "multiclass"]),
        (["a", "b", "c", "a b", "b c", "a c"], "label", ["multilabel", "multiclass"]),
        (["[3, 9]", "[4, 7]", "[3, 7]"], "label", ["regression", "multilabel", "multiclass"]),
        ([0, 0.5, 1], "label", ["regression", "multiclass"]),
        (["0,5", "1,5", "0", "1"], "label", ["regression", "multiclass", "multilabel"]),
        ([20, 30, 40], "age", ["regression", "multiclass"]),
        ([index**2 for index in range(30)] + [4] * 6, "target", ["regression", "multiclass"]),
    ],
)
def test_labels_with_two_readings_are_refused_and_each_offer_works(labels, column, tasks):
    file = table_of(labels, column)
    with pytest.raises(AmbiguousError) as refusal:
        dataset_at(file, label_column=column)
    choices = offered(refusal.value)
    assert [dataset_at(file, each, label_column=column).decoded.task for each in choices] == tasks


def test_many_uneven_whole_numbers_are_classes_with_a_note():
    decoded = dataset_at(table_of([*range(30), *[7] * 9], repeats=1)).decoded
    assert "If they are measurements, set task: regression" in decoded.audit.notes[0]


def test_init_makes_a_regression_of_fractions_but_asks_about_folders():
    plan = check(init(table_of([0.25, 0.5, 2])))
    assert (plan.data.task, plan.data.classes) == ("regression", ["label"])
    paint("data/{}", colours=["0.5", "1.5"])
    with pytest.raises(AmbiguousError, match="look like measurements"):
        init("data")


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        (["-1.5", "2e3", "7"], [-1.5, 2000, 7]),
        (["1.5 kg", "2 kg", "7kg"], [1.5, 2, 7]),
        (["0,5", "1,250", "7"], [0.5, 1.25, 7]),
        (["1,234.5", "2,000", "7"], [1234.5, 2000, 7]),
    ],
)
def test_numbers_as_people_spell_them(labels, numbers):
    decoded = dataset_at(table_of(labels), {"task": "regression"}).decoded
    assert decoded.pool.labels[:3, 0].tolist() == numbers


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (
            ["1.5", "old"],
            "regression",
            r"1\.png has the label 'old', but a regression needs a number",
        ),
        (["1.5", "nan"], "regression", "has the label 'nan'"),
        (["1.5", ""], "regression", r"1\.png has an empty label"),
        (["1 200", "12 500"], "regression", "has the label '1 200'"),
        (["1.200 €", "950 €"], "regression", "the point in 1.200 may mark decimals or thousands"),
        (["1,250", "7"], "regression", "may mark decimals or thousands"),
        (["2.5", "2.50"], "regression", "nothing to learn"),
        (["cat", "dog", ""], "auto", r"'label' is empty for 2\.png"),
    ],
)
def test_labels_that_do_not_suit_the_task_are_named(labels, task, message):
    with pytest.raises(InputError, match=message):
        dataset_at(table_of(labels), {"task": task})


@pytest.mark.parametrize("seed", range(4))
def test_a_tag_of_three_images_is_in_every_split(seed):
    flags = np.zeros((200, 7), bool)
    flags[::2, 0], flags[3:, 1] = True, True  # The second tag is absent from three images.
    for tag in range(2, 7):
        flags[10 * tag : 10 * tag + 3, tag] = True
    np.savez("data.npz", x=[glowing([0, 0, 0], index) for index in range(200)], y=flags)
    dataset = dataset_at("data.npz", split_seed=seed)
    for split in (dataset.train, dataset.validation, dataset.test):
        labels = split.pool.labels[split.rows]
        assert labels.any(axis=0).all()
        assert not labels.all(axis=0).any()
    assert 20 <= len(dataset.test) <= 26


@given(st.integers(0, 10**6), st.integers(4, 60), st.integers(1, 12))
def test_training_keeps_every_tag_and_groups_stay_whole(seed, images, tags):
    rng = np.random.default_rng(seed)
    flags, groups = rng.random((images, tags)) < 0.1, np.arange(images) // rng.integers(1, 3)
    _, taken = stratified_split(strata(flags), max(1, images // 5), seed, groups)
    stay, go = with_every_tag(flags, groups, taken, random_bits(images, seed))
    assert len(stay) + len(go) == images
    assert min(len(stay), len(go)) > 0
    assert not set(groups[stay]) & set(groups[go])
    if len(set(groups[go])) > 1:
        rare = flags[:, flags.mean(axis=0) <= 0.5]
        assert (rare[stay].any(axis=0) == rare.any(axis=0)).all()


def test_each_split_of_a_regression_spans_the_numbers():
    values = np.arange(200) ** 2 + 0.5
    np.savez("data.npz", x=[glowing([0, 0, 0], index) for index in range(200)], y=values)
    test = dataset_at("data.npz", {"task": "regression"}).test
    assert np.bincount(test.rows // 20).tolist() == [2] * 10
