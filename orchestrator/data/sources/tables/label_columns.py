"""Works out which columns may hold the labels, in a table where none has a usual name."""

import re
from collections.abc import Mapping, Sequence

from orchestrator.data.sources.names import split_named, words
from orchestrator.data.sources.tables.table import Table, plain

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
_ONES, _ZEROS = {"1", "1.0", "true"}, {"0", "0.0", "false"}

Cells = Mapping[int, Sequence[str]]
"""The values of each column that holds no pixels, by its position."""


def label_options(
    table: Table, cells: Cells, path: int | None, pictures: int | None
) -> tuple[list[list[int]], list[int]]:
    """Returns the likeliest columns or sets of columns for the labels, and any that are less so.

    `cells` lacks the columns that are known to be something else. `pictures` counts the different
    values in the column `path`.
    """
    if not table.has_names:
        return _by_position(cells, path or 0)
    flags = _flag_columns(table.header, cells)
    single = [
        index
        for index, values in cells.items()
        if index not in flags and _may_be_label(table.header[index], values, pictures)
    ]
    named = [index for index in single if _hints_at_label(table.header[index])]
    best = [[index] for index in named or single] + [flags] * bool(flags)
    return best, [index for index in single if [index] not in best]


def has_label_word(name: str) -> bool:
    """Tells whether a column's name is such as tags, class_id or Finding Labels."""
    return not _LABEL_WORDS.isdisjoint(words(name))


def are_one_hot(cells: Cells, columns: list[int]) -> bool:
    """Tells whether each row has a 1 in exactly one of the columns."""
    rows = set(zip(*(cells[index] for index in columns), strict=True))
    return all(sum(value.lower() in _ONES for value in row) == 1 for row in rows)


def are_flags(values: Sequence[str]) -> bool:
    """Tells whether the values are all 0 or 1, however those are spelt."""
    return {value.lower() for value in set(values)} <= _ONES | _ZEROS


def _by_position(cells: Cells, path: int) -> tuple[list[list[int]], list[int]]:
    """Takes the column after the path, or all of them if they are a row of 0 and 1."""
    columns = sorted(cells, key=lambda index: (index < path, abs(index - path)))
    is_flagged = len(columns) > 1 and all(map(are_flags, cells.values()))
    if is_flagged and (len(columns) > 2 or are_one_hot(cells, columns)):
        return [sorted(columns)], []
    # A column before the path may only number the rows.
    columns = [i for i in columns if i > path or len(set(cells[i])) < len(cells[i])]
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


def _may_be_label(name: str, values: Sequence[str], pictures: int | None) -> bool:
    distinct, spelt = set(values), plain(name)
    if not spelt or ABOUT_THE_FILE.fullmatch(spelt) or _BOOKKEEPING.fullmatch(spelt):
        return False
    if len(distinct) == 1 or (are_flags(values) and split_named(name)):
        return False
    if _hints_at_label(name):
        return True
    if values[0].startswith(("{", "[{", "[[")):
        return False
    # A value of its own for each picture is an id or a caption, unless it is a measurement.
    is_measured = words(name)[-1:] != ["id"] and all(map(_NUMBER.fullmatch, distinct - {""}))
    return is_measured or len(distinct) < (pictures or len(values))
