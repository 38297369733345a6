"""Knows the usual names of label columns, and tells by their values which others may be one."""

import re
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.data.flags import FLAGS, flag_meanings
from orchestrator.data.sources.names import plain, split_named, words
from orchestrator.data.sources.tables.split_columns import SPLIT_NAMES, count_if_few, holds_splits

USUAL_LABELS = ("label", "labels", "class", "classname", "target")
# These are the label only where no column has a usual name.
_OTHER_LABELS = ("category", "species", "breed", "diagnosis", "dx", "emotion", "digit")
LABEL_NAMES = (*USUAL_LABELS, *_OTHER_LABELS)
GROUP_NAMES = tuple(
    f"{group}{end}" for group in ("group", "patient", "subject", "video") for end in ("", "id")
)
_BOX = (
    r"(b?box|roi)?([xywh]|[xy](min|max|\d|cent(er|re))|(min|max|c|cent(er|re))[xy]"
    r"|left|top|right|bottom)|b?box(es)?|boundingbox|area|iscrowd"
)
ABOUT_THE_FILE = re.compile(
    r".*(width|height|size|licen[cs]e|author|photographer|source|url|date|format|channels)"
)
_BOOKKEEPING = re.compile(
    rf"{_BOX}|unnamed\d*|index|idx|k?fold|time(stamp)?|(file|image|mime)type|notes?|comments?"
)
_LABEL_WORDS = {"label", "labels", "class", "classes", "category", "categories", "tag", "tags"}
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)

Cells = Mapping[int, Iterable[str]]
"""The values of each column that holds no pixels, by its position.

A column can be iterated over many times. It may be read from its file each time, so a rule stops
as early as it can.
"""


def other_label_names(header: Sequence[str]) -> Sequence[str]:
    """Returns the less usual names for the labels. Beside an x, a y is a coordinate."""
    return _OTHER_LABELS if "x" in map(plain, header) else (*_OTHER_LABELS, "y")


def label_options(
    header: Sequence[str], cells: Cells, path: int | None, *, has_names: bool
) -> tuple[list[list[int]], list[int]]:
    """Returns the likeliest columns or sets of columns for the labels, and any that are less so.

    `path` is the column that names the pictures.
    """
    pictures = None if path is None else len(set(cells[path]))
    cells = {
        index: values
        for index, values in cells.items()
        if index != path
        and plain(header[index]) not in (*GROUP_NAMES, *SPLIT_NAMES)
        and not holds_splits(values)
    }
    if not has_names:
        return _by_position(cells, path or 0)
    flags = _flag_columns(header, cells)
    single = [
        index
        for index, values in cells.items()
        if index not in flags and _may_be_label(header[index], values, pictures)
    ]
    named = [index for index in single if _hints_at_label(header[index])]
    best = [[index] for index in named or single] + [flags] * bool(flags)
    return best, [index for index in single if [index] not in best]


def has_label_word(name: str) -> bool:
    """Tells whether a column's name is such as tags, class_id or Finding Labels."""
    return not _LABEL_WORDS.isdisjoint(words(name))


def are_one_hot(cells: Cells, columns: list[int]) -> bool:
    """Tells whether each row that is not empty has a 1 in exactly one of the columns."""
    rows = set(zip(*(cells[index] for index in columns), strict=True))
    return all(sum(FLAGS.get(cell.lower(), 0) for cell in row) == 1 for row in filter(any, rows))


def are_flags(values: Iterable[str]) -> bool:
    """Tells whether the values are all true or false, apart from empty ones of unlabelled rows."""
    return bool(flag_meanings(count_if_few(values).keys() - {""}))


def may_be_captions(name: str, values: Iterable[str]) -> bool:
    """Tells whether a column is text that seldom repeats, and its name does not say otherwise."""
    if _hints_at_label(name) or _are_measurements(name, values) or are_flags(values):
        return False
    return 2 * _count_distinct(values) > _count(values)


def _by_position(cells: Cells, path: int) -> tuple[list[list[int]], list[int]]:
    """Takes the column after the path, or all of them if they are a row of 0 and 1."""
    columns = sorted(cells, key=lambda index: (index < path, abs(index - path)))
    is_flagged = len(columns) > 1 and all(map(are_flags, cells.values()))
    if is_flagged and (len(columns) > 2 or are_one_hot(cells, columns)):
        return [sorted(columns)], []
    # A column before the path may only number the rows.
    columns = [i for i in columns if i > path or _count_distinct(cells[i]) < _count(cells[i])]
    return [columns[:1]] * bool(columns), columns[1:]


def _flag_columns(header: Sequence[str], cells: Cells) -> list[int]:
    """Finds the columns of 0 and 1 that stand for a class or a tag each, if there are several."""
    flags = [index for index, values in cells.items() if header[index] and are_flags(values)]
    if len(flags) > 1 and not are_one_hot(cells, flags):
        # Between other tags, `train` is a vehicle.
        ends = flags[0], flags[-1]
        flags = [i for i in flags if not _is_split_flag(header[i], is_outer=i in ends)]
    return flags if len(flags) > 1 else []


def _is_split_flag(name: str, *, is_outer: bool) -> bool:
    return bool(split_named(name)) and (is_outer or words(name)[0] == "is")


def _hints_at_label(name: str) -> bool:
    return has_label_word(name) or words(name)[-1:] == ["type"]


def _may_be_label(name: str, values: Iterable[str], pictures: int | None) -> bool:
    spelt = plain(name)
    if not spelt or ABOUT_THE_FILE.fullmatch(spelt) or _BOOKKEEPING.fullmatch(spelt):
        return False
    if len(count_if_few(values)) == 1 or (split_named(name) and are_flags(values)):
        return False
    if _hints_at_label(name):
        return True
    if next(iter(values)).startswith(("{", "[{", "[[")):
        return False
    # A value of its own for each picture is an id or a caption, unless it is a measurement.
    return _are_measurements(name, values) or _count_distinct(values) < (pictures or _count(values))


def _are_measurements(name: str, values: Iterable[str]) -> bool:
    return words(name)[-1:] != ["id"] and all(map(_NUMBER.fullmatch, filter(None, values)))


def _count(values: Iterable[str]) -> int:
    return sum(1 for _ in values)


def _count_distinct(values: Iterable[str]) -> int:
    """Keeps only hashes, as a column of captions or embeddings may not fit in memory."""
    return len(set(map(hash, values)))
