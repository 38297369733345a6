"""Finds the lists that people write into one cell, such as `cat;dog` and `[1, 0, 1]`."""

import re
from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import cast

from orchestrator.data.images import SourceContents, TrainingReadOptions
from orchestrator.data.labels import MISSING, quoted
from orchestrator.data.numeric_labels import SPACED_THOUSANDS, as_number
from orchestrator.errors import AmbiguousError
from orchestrator.spec.data import DataSpec, TaskChoice

TAGS_OR_CLASSES = {
    "takes the labels as tags": ["task=multilabel"],
    "takes each label as a class": ["task=multiclass"],
}
# The names of classes often have the last two in them, and hardly ever the first two.
_SEPARATORS = (";", "|", ",", " ")
# With those, this share of the compound labels must consist of words that other labels have too.
_RECOMBINED = 0.8
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LIST = re.compile(r"\[[^][]*]")


def with_lists_parsed(
    contents: SourceContents, data: DataSpec, task: TaskChoice, earlier: TrainingReadOptions | None
) -> SourceContents:
    """Makes tuples of the labels if all are lists in brackets, or numbers with spaces between."""
    labels = set(contents.labels())
    is_class = task == "multiclass" and (not earlier or labels.issubset(earlier.classes))
    if is_class or data.tag_separator or not _may_be_lists(contents, task):
        return contents
    if not all(isinstance(each, str) for each in labels):
        return contents
    cells = {each for each in cast("set[str]", labels) if not _is_empty(each)}
    lists = {}
    if all(map(_LIST.fullmatch, cells)):
        lists = {cell: _items(cell[1:-1]) for cell in cells}
        # [daisy] and [0-10] are names of classes.
        if task == "auto" and all(items == (cell[1:-1],) for cell, items in lists.items()):
            return contents
    elif any(len(cell.split()) > 1 and not SPACED_THOUSANDS.fullmatch(cell) for cell in cells):
        lists = {cell: tuple(cell.split()) for cell in cells}
        if None in map(as_number, set(chain.from_iterable(lists.values()))):
            return contents
    return contents.relabelled(lambda cell: lists.get(cell, ())) if lists else contents


def _items(text: str) -> tuple[str, ...]:
    """Python and JSON put commas between the items of a list, and NumPy only spaces."""
    with suppress(SyntaxError, ValueError):
        if text.lstrip().startswith(("'", '"')):
            return tuple(map(literal_eval, _QUOTED.findall(text)))
    if "," not in text and None not in map(as_number, text.split()):
        return tuple(text.split())
    return tuple(filter(None, map(str.strip, text.split(","))))


def _is_empty(label: str) -> bool:
    """pandas writes nan where there are no tags."""
    return not label or bool(MISSING.fullmatch(label) and not label.startswith("#"))


def with_tags_split(
    contents: SourceContents,
    data: DataSpec,
    what: str,
    task: TaskChoice,
    earlier: TrainingReadOptions | None,
) -> SourceContents:
    """Splits each label into its tags, if there is a separator between them."""
    separator = data.tag_separator or (earlier.reading.tag_separator if earlier else None)
    if not separator and _may_be_lists(contents, task):
        known = {"", *(earlier.classes if earlier else ()), *(data.class_names or ())}
        labels = cast("set[str]", set(contents.labels())) - known
        separator = _find_separator(labels, what, task)
        if separator == " " and not _spaces_divide_tags(contents, labels, what, task):
            note = "The labels with spaces are taken whole. If their words are tags, set "
            advice = "task: multilabel." if task == "auto" else 'data.tag_separator: " ".'
            return replace(contents, notes=[*contents.notes, note + advice])
    if not separator:
        return contents
    split = contents.relabelled(lambda label: _pieces(label, separator))
    return replace(split, reading=contents.reading.updated(tag_separator=separator))


def _may_be_lists(contents: SourceContents, task: TaskChoice) -> bool:
    """A folder's name, or a name that the source itself lists as a class, is a single class."""
    return task == "multilabel" or not (contents.reading.layout or contents.classes)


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
        is_recombined = recombined >= _RECOMBINED * len(compound)
        is_rare_in_names = separator in _SEPARATORS[:2]
        if is_combined and (is_rare_in_names or is_recombined):
            return separator
        # A comma in a few labels may only be punctuation.
        is_likely = is_rare_in_names or (separator == "," and 4 * len(compound) > len(labels))
        if task == "multilabel" and (is_likely or is_combined or is_recombined):
            return separator
        if is_rare_in_names and max(uses.values()) > 1:
            question = f"{what}: the labels {quoted(compound)} may be lists of tags."
            raise AmbiguousError.between(question, TAGS_OR_CLASSES)
    return None


def _spaces_divide_tags(
    contents: SourceContents, labels: Collection[str], what: str, task: TaskChoice
) -> bool:
    """`apple` and `rotten apple` look just like tags, so the words alone are not enough."""
    if task == "multilabel":
        # Where rows or folders can give a picture several tags, a tag may have several words.
        names = [name for part in contents.parts for name in part.names]
        return len(set(names)) == len(names) and not contents.reading.layout
    if str(contents.reading.label_column).casefold() == "tags":
        return True
    if len(labels) >= 2 * len({word for label in labels for word in label.split()}):
        question = f"{what}: the labels {quoted(labels)} may be lists of tags."
        raise AmbiguousError.between(question, TAGS_OR_CLASSES)
    return False


def _pieces(label: str, separator: str) -> tuple[str, ...]:
    if _is_empty(label):
        return ()
    pieces = label.split(None if separator == " " else separator)
    return tuple(dict.fromkeys(filter(None, map(str.strip, pieces))))
