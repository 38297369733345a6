"""Decides whether a source's labels are classes, sets of tags or numbers, and reads them as such.

A reader hands on each label as it is spelt. Under `task: auto`, labels are tags only if images
plainly combine them, and labels that look like measurements are refused until the task is stated.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import compress

import numpy as np

from orchestrator.data.flags import FLAGS, flag_meanings
from orchestrator.data.images import Label, SourceContents, SourcePart, TrainingReadOptions
from orchestrator.data.labels import distinct_values, quoted, values_of
from orchestrator.data.numeric_labels import as_number, doubt_classes, with_numbers
from orchestrator.data.tag_lists import TAGS_OR_CLASSES, with_lists_parsed, with_tags_split
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.spec.data import DataSpec, TaskChoice

# Fewer pictures than this with several labels are mistakes in a table of classes.
_LEAST_TAGGED_SHARE, _LEAST_TAGGED = 0.05, 4
# Raters also disagree about some pictures, so rows are surely tags only from this share on.
_SURELY_TAGGED_SHARE = 0.3


def with_task(
    contents: SourceContents,
    data: DataSpec,
    what: str,
    task: TaskChoice,
    earlier: TrainingReadOptions | None = None,
) -> SourceContents:
    """Settles the task, and gives every label its form. Later data has the `earlier` task."""
    task = earlier.task if earlier else task
    contents = _with_columns_named(with_lists_parsed(contents, data, task, earlier), what, task)
    if task == "regression":
        return with_numbers(contents, data, what, earlier)
    if contents.label_columns:
        contents = _flagged(contents, what, task, earlier)
    elif not any(isinstance(label, tuple) for label in contents.labels()):
        if task == "auto" and not (data.class_names or data.tag_separator or contents.classes):
            contents = doubt_classes(contents, what)
        if task != "multiclass":
            contents = with_tags_split(contents, data, what, task, earlier)
    tagged = contents.relabelled(_as_tags)
    if task != "multiclass":
        merged = replace(tagged, parts=list(map(_one_row_a_picture, tagged.parts)))
        if task == "multilabel" or _has_sets(contents) or _rows_are_tags(tagged, merged, what):
            return replace(merged, task="multilabel")
    for part in tagged.parts:
        for name, tags in zip(part.names, part.labels, strict=True):
            if len(tags) != 1:
                raise _not_one_class(what, name, tags, contents)
    return tagged.relabelled(lambda tags: tags[0])


def _with_columns_named(contents: SourceContents, what: str, task: TaskChoice) -> SourceContents:
    """Takes lists of numbers for columns, and one column for a plain label unless it is a tag."""
    labels = set(contents.labels())
    if contents.label_columns:
        if len(contents.label_columns) > 1 or task in ("multilabel", "regression"):
            return contents
        return replace(contents.relabelled(lambda cells: cells[0]), label_columns=None)
    if any(isinstance(each, str) for each in labels) or len(widths := set(map(len, labels))) != 1:
        return contents
    numbers = [as_number(cell) for cell in distinct_values(labels)]
    width = widths.pop()
    if None in numbers and task != "regression":
        return contents
    # A list of the numbers of tags has no fractions, and none of its numbers twice.
    is_vector = any(each and each % 1 for each in numbers) or any(
        len(set(x)) < width for x in labels
    )
    is_vector |= width > 1 and set(numbers) <= {0, 1}
    if not is_vector and task != "regression":
        if task == "auto" and width > 1 and not contents.classes:
            raise AmbiguousError.between(
                f"{what}: each label is a list of {width} whole numbers.",
                {
                    "predicts the numbers": ["task=regression"],
                    **TAGS_OR_CLASSES,
                },
            )
        return contents
    names = list(map(str, range(width)))
    has_names = contents.classes is not None and len(contents.classes) == width
    return replace(contents, label_columns=contents.classes if has_names else names)


def _flagged(
    contents: SourceContents, what: str, task: TaskChoice, earlier: TrainingReadOptions | None
) -> SourceContents:
    """Gives each image the names of the columns in which it has a 1."""
    columns = contents.label_columns or []
    values = {cell.lower() for cell in distinct_values(contents.labels())}
    flags = flag_meanings(values)
    if flags is None:
        if "" in values and flag_meanings(values - {""}):
            raise InputError(
                f"{what}: the columns {some_of(columns)} have empty cells; fill in 0 or 1"
            )
        if task == "auto":
            doubt_classes(contents, what)
        odd = quoted(values - FLAGS.keys())
        raise InputError(f"{what}: the columns {some_of(columns)} must hold 0 or 1, and not {odd}")
    if earlier and earlier.task == "multilabel":
        renamed = earlier.reading.class_names
        if not renamed and (missing := set(earlier.classes).difference(columns)):
            raise InputError(f"{what} has no column for the tags {quoted(missing)}")
    named = contents.relabelled(
        lambda row: tuple(compress(columns, (flags[x.lower()] for x in row)))
    )
    return replace(named, classes=columns, label_columns=None)


def _as_tags(label: Label) -> tuple[str, ...]:
    return tuple(sorted(set(values_of(label)) - {""}))


def _one_row_a_picture(part: SourcePart) -> SourcePart:
    """Joins the tags of all the rows that name one picture."""
    if not isinstance(part.images, list) or len(set(part.images)) == len(part.images):
        return part
    first_rows: dict[object, int] = {}
    tags: dict[int, set[str]] = defaultdict(set)
    for row, (picture, label) in enumerate(zip(part.images, part.labels, strict=True)):
        tags[first_rows.setdefault(picture, row)].update(label)
    labels = [tuple(sorted(each)) for each in tags.values()]
    return replace(part.taken(np.array(list(tags)), part.split), labels=labels)


def _has_sets(contents: SourceContents) -> bool:
    labels = contents.labels()
    sets = sum(isinstance(each, tuple) and len(each) != 1 for each in labels)
    return sets > _LEAST_TAGGED_SHARE * len(labels)


def _rows_are_tags(rows: SourceContents, merged: SourceContents, what: str) -> bool:
    """Tells whether the several rows of a picture are its tags, and not opinions of its class."""
    labels = merged.labels()
    tagged = sum(len(tags) > 1 for tags in labels)
    if tagged < max(_LEAST_TAGGED, _LEAST_TAGGED_SHARE * len(labels)):
        return False
    rows_each = set(Counter(name for part in rows.parts for name in part.names).values())
    if tagged >= _SURELY_TAGGED_SHARE * len(labels) and len(rows_each) > 1:
        return True
    question = (
        f"{what}: {tagged:,} of the {len(labels):,} pictures have rows with different labels."
    )
    raise AmbiguousError.between(question, TAGS_OR_CLASSES)


def _not_one_class(what: str, name: str, tags: Label, contents: SourceContents) -> InputError:
    column = contents.reading.label_column
    found = f"'{column}' is empty for {name}" if isinstance(column, str) else f"{name} has no label"
    if tags:
        found = f"{name} has the labels {quoted(values_of(tags))}"
    return InputError(
        f"{what}: {found}. Give each image one class or, if images have any number of tags, set "
        f"task: multilabel"
    )
