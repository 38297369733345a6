"""Decides whether a source's labels are classes, sets of tags or numbers, and reads them as such.

A reader hands on each label as it is spelt. Under `task: auto`, labels are tags only if images
plainly combine them, and labels that look like measurements are refused until the task is stated.
"""

from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from typing import cast

import numpy as np

from orchestrator.data.flags import FLAGS, flag_meanings
from orchestrator.data.images import Label, SourceContents, SourcePart, TrainingReadOptions
from orchestrator.data.labels import distinct_values, quoted, values_of
from orchestrator.data.numeric_labels import as_number, doubt_classes, with_numbers
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.spec.data import DataSpec, TaskChoice

# The names of classes often have the last two in them, and hardly ever the first two.
_SEPARATORS = (";", "|", ",", " ")
# With those, this share of the compound labels must consist of words that other labels have too.
_RECOMBINED = 0.8
# Fewer pictures than this with rows that disagree are mistakes in a table of classes.
_LEAST_TAGGED_SHARE, _LEAST_TAGGED = 0.05, 4

Cells = tuple[str, ...]


def with_task(
    contents: SourceContents,
    data: DataSpec,
    what: str,
    task: TaskChoice,
    earlier: TrainingReadOptions | None = None,
) -> SourceContents:
    """Settles the task, and gives every label its form. Later data has the `earlier` task."""
    task = earlier.task if earlier else task
    contents = _with_columns_named(contents, task)
    if task == "regression":
        return with_numbers(contents, what, earlier)
    if contents.label_columns:
        contents = _flagged(contents, what, task, earlier)
    elif not any(isinstance(label, tuple) for label in contents.labels()):
        if task == "auto" and not (data.class_names or data.tag_separator or contents.classes):
            contents = doubt_classes(contents, what)
        contents = contents if task == "multiclass" else _split(contents, data, what, task, earlier)
    tagged = contents.relabelled(_as_tags)
    has_sets = any(isinstance(each, tuple) and len(each) != 1 for each in set(contents.labels()))
    if task != "multiclass":
        merged = replace(tagged, parts=list(map(_one_row_a_picture, tagged.parts)))
        if task == "multilabel" or has_sets or _combines_rows(merged):
            return replace(merged, task="multilabel")
    for part in tagged.parts:
        for name, tags in zip(part.names, part.labels, strict=True):
            if len(tags) != 1:
                raise _not_one_class(what, name, tags, contents)
    return tagged.relabelled(lambda tags: tags[0])


def _with_columns_named(contents: SourceContents, task: TaskChoice) -> SourceContents:
    """Takes lists of numbers for columns, and one column for a plain label unless it is a tag."""
    labels = set(contents.labels())
    if contents.label_columns:
        if len(contents.label_columns) > 1 or task in ("multilabel", "regression"):
            return contents
        return replace(contents.relabelled(lambda cells: cells[0]), label_columns=None)
    if any(isinstance(each, str) for each in labels) or len(widths := set(map(len, labels))) != 1:
        return contents
    numbers = [as_number(cell) for cell in distinct_values(labels)]
    # A list of the numbers of tags has no fractions, and none of its numbers twice.
    is_vector = None not in numbers and (
        any(each and each % 1 for each in numbers) or any(len(set(x)) < len(x) for x in labels)
    )
    if not (is_vector or task == "regression"):
        return contents
    names = list(map(str, range(width := widths.pop())))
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


def _split(
    contents: SourceContents,
    data: DataSpec,
    what: str,
    task: TaskChoice,
    earlier: TrainingReadOptions | None,
) -> SourceContents:
    """Splits each label into its tags, if the labels are lists."""
    labels = cast("set[str]", set(contents.labels())) - {""}
    if labels and None not in (lists := {each: _python_list(each) for each in labels}).values():
        return contents.relabelled(lambda label: lists.get(label) or ())
    separator = data.tag_separator or (earlier.reading.tag_separator if earlier else None)
    # A folder's name, or a name that the source itself lists as a class, is a single class.
    if not separator and (
        task == "multilabel" or not (contents.reading.layout or contents.classes)
    ):
        known = {*(earlier.classes if earlier else ()), *(data.class_names or ())}
        separator = _find_separator(labels - known, what, task)
    if not separator:
        return contents
    split = contents.relabelled(lambda label: _pieces(label, separator))
    return replace(split, reading=contents.reading.updated(tag_separator=separator))


def _find_separator(labels: Collection[str], what: str, task: TaskChoice) -> str | None:
    for separator in _SEPARATORS:
        lists = {label: _pieces(label, separator) for label in labels}
        if not (compound := [label for label, tags in lists.items() if len(tags) > 1]):
            continue
        uses, lengths = Counter(chain.from_iterable(lists.values())), defaultdict(set)
        for tags in lists.values():
            for tag in tags:
                lengths[tag].add(len(tags))
        # "ace of spades" and "animal|cat" are classes, as each word has its fixed place.
        is_combined = any(len(each) > 1 for each in lengths.values())
        recombined = sum(all(uses[tag] > 1 for tag in lists[label]) for label in compound)
        is_rare_in_names = separator in _SEPARATORS[:2]
        if is_combined and (is_rare_in_names or recombined >= _RECOMBINED * len(compound)):
            return separator
        if task == "multilabel" and (separator != " " or is_combined):
            return separator
        if is_rare_in_names and max(uses.values()) > 1:
            raise AmbiguousError.between(
                f"{what}: the labels {quoted(compound)} may be lists of tags.",
                {"splits them": ["task=multilabel"], "takes each as a class": ["task=multiclass"]},
            )
    return None


def _pieces(label: str, separator: str) -> Cells:
    return tuple(dict.fromkeys(filter(None, map(str.strip, label.split(separator)))))


def _python_list(label: str) -> Cells | None:
    """Reads a list as pandas writes it into a CSV, such as ['cat', 'dog']."""
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if label[0] + label[-1] == "[]" and isinstance(items := literal_eval(label), list):
            return tuple(map(str, items))
    return None


def _as_tags(label: Label) -> Cells:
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


def _combines_rows(merged: SourceContents) -> bool:
    labels = merged.labels()
    tagged = sum(len(tags) > 1 for tags in labels)
    return tagged >= max(_LEAST_TAGGED, _LEAST_TAGGED_SHARE * len(labels))


def _not_one_class(what: str, name: str, tags: Label, contents: SourceContents) -> InputError:
    column = contents.reading.label_column
    found = f"'{column}' is empty for {name}" if isinstance(column, str) else f"{name} has no label"
    if tags:
        found = f"{name} has the labels {quoted(values_of(tags))}"
    return InputError(
        f"{what}: {found}. Give each image one class or, if images have any number of tags, set "
        f"task: multilabel"
    )
