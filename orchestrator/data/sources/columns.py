"""Works out which column of a CSV means what, from its name and from its values."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from orchestrator.data.images import SplitName
from orchestrator.data.sources.names import (
    are_splits,
    is_only_a_split,
    split_named,
    splits_among,
    words,
)
from orchestrator.data.sources.table import CsvTable, plain
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

USUAL_LABELS = ("label", "labels", "class", "classname", "target")
# These are the label only where no column has a usual name.
_OTHER_LABELS = ("y", "category", "species", "breed", "diagnosis", "dx", "emotion", "digit")
LABEL_NAMES = (*USUAL_LABELS, *_OTHER_LABELS[1:])
GROUP_NAMES = tuple(
    f"{group}{end}" for group in ("group", "patient", "subject", "video") for end in ("", "id")
)
_PATHS = tuple(
    f"{thing}{what}" for thing in ("file", "image", "img", "picture", "photo")
    for what in ("", "path", "name", "file", "filename")
)  # fmt: skip
_PATHS += ("path", "paths")
_SPLITS = ("split", "set", "subset", "partition")
_PIXEL = re.compile(r"(pixel|px|p)?\d+|\d+x\d+")
_LEAST_PIXELS = 4
_MOST_SPLIT_VALUES = 8
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0", ""), False),
}

Cells = Mapping[int, Sequence[str]]
"""The values of each column that holds no pixels, by its position."""


class CsvColumns:
    """Finds the columns of one CSV.

    A column that the spec names comes first, then the one that the training data had, and then
    one that has a usual name.
    """

    def __init__(self, file: Path, data: DataSpec, trained: ReadOptions, *, labelled: bool) -> None:
        self.data, self.trained = data, trained
        self.table = self._find_table(file, labelled)
        self.path = self._named("path_column", _PATHS)
        self.pixels = [] if self.path is not None else self._pixels_in_order()
        if self.path is None and len(self.pixels) < _LEAST_PIXELS:
            raise InputError(f"{file}: which column has the paths? Name it in data.path_column")

    def name(self, index: int | None) -> str | None:
        """Returns a column's name as the header spells it."""
        return None if index is None else self.table.header[index]

    def label(self, cells: Cells, *, is_needed: bool) -> int | None:
        """Finds the column of the labels, or refuses with the columns that it could be."""
        # Beside an x, a y is a coordinate.
        has_x = "x" in map(plain, self.table.header)
        found = self._named("label_column", USUAL_LABELS, _OTHER_LABELS[has_x:])
        is_chosen = bool(self.data.label_column or self.trained.label_column)
        if found is None and not is_needed:
            return None
        if found is not None and (is_chosen or not holds_splits(cells[found])):
            return found
        question = f"{self.table.path}: which column has the labels?"
        if found is not None:
            question += f" The values of '{self.name(found)}' are the names of splits."
        others = [index for index in cells if index != self.path and self.name(index)]
        if not (possible := [i for i in others if len(set(cells[i])) < len(cells[i])] or others):
            raise InputError(f"{question} Name it in data.label_column")
        raise self._choose(question, "label_column", possible, cells)

    def group(self, label: int | None, split: int | None) -> int | None:
        """Finds the column whose rows must share a split, if there is one."""
        found = self._named("group_column", GROUP_NAMES)
        return None if found in (label, split) else found

    def split(self, cells: Cells, label: int | None) -> int | None:
        """Finds the split column by its name, by its values, or as a flag such as is_valid."""
        found = self._named("split_column", _SPLITS)
        if self.data.split_column is False or (found is not None and found != label):
            return found
        others = {index: each for index, each in cells.items() if index not in (label, self.path)}
        flags = [i for i, each in others.items() if flagged_split(self.table.header[i], each)]
        possible = [i for i, each in others.items() if holds_splits(each)] + flags
        if len(possible) == 1 and not flags:
            return possible[0]
        if len(possible) == 1 and _is_surely_a_split(self.table.header[flags[0]], cells[flags[0]]):
            return possible[0]
        if possible:
            names = " or ".join(f"'{self.name(index)}'" for index in possible)
            question = f"{self.table.path}: does {names} give the splits?"
            raise self._choose(question, "split_column", possible, cells, "makes the splits here")
        return None

    def splits_in(self, index: int, values: Sequence[str], lines: Sequence[int]) -> list[SplitName]:
        """Reads the split column."""
        if marked := flagged_split(self.table.header[index], values):
            other: SplitName = "test" if marked == "train" else "train"
            return [marked if _FLAGS[value.lower()] else other for value in values]
        splits = splits_among(set(values))
        for value, line in zip(values, lines, strict=True):
            if value not in splits:
                raise InputError(
                    f"{self.table.path}:{line}: the split '{value}' is not train, val or test. If "
                    f"'{self.name(index)}' is no split column, set data.split_column: false"
                )
        return [splits[value] for value in values]

    def _named(self, key: str, *usual: Collection[str]) -> int | None:
        if (stated := getattr(self.data, key)) is False:
            return None
        header, trained = self.table.header, getattr(self.trained, key)
        for names in [[plain(stated)]] if stated else ([trained and plain(trained)], *usual):
            found = [index for index, name in enumerate(header) if plain(name) in names]
            if len(found) == 1:
                return found[0]
            if found:
                rivals = " or ".join(f"'{header[index]}'" for index in found)
                raise InputError(
                    f"{self.table.path}: is it {rivals}? Name the column in data.{key}"
                )
        if stated:
            raise InputError(
                f"{self.table.path} has no column '{stated}' (data.{key}), only {some_of(header)}"
            )
        return None

    def _choose(
        self, question: str, key: str, possible: list[int], cells: Cells, none: str | None = None
    ) -> AmbiguousError:
        choices = {
            f"takes '{self.name(index)}', which has {some_of(sorted(set(cells[index])))}": [
                f"data.{key}={self.name(index)}"
            ]
            for index in possible[:_MOST_SPLIT_VALUES]
        }
        return AmbiguousError.between(
            question, choices | ({none: [f"data.{key}=false"]} if none else {})
        )

    def _find_table(self, file: Path, labelled: bool) -> CsvTable:
        def names(key: str, usual: Sequence[str]) -> set[str]:
            chosen = filter(None, (getattr(self.data, key), getattr(self.trained, key)))
            return {*map(plain, chosen), *usual}

        labels = names("label_column", USUAL_LABELS + _OTHER_LABELS)
        paths = names("path_column", _PATHS)

        def has_images(row: list[str]) -> bool:
            return bool(paths & set(map(plain, row))) or len(_pixel_columns(row)) >= _LEAST_PIXELS

        def has_labels(row: list[str]) -> bool:
            return len(row) > 1 and bool(labels & set(map(plain, row)))

        # Half a header is enough to say which column is missing.
        tests: list[Callable[[list[str]], bool]] = [has_images]
        if labelled:
            tests = [lambda row: has_images(row) and has_labels(row), has_images, has_labels]
        for is_header in tests:
            if table := CsvTable.find(file, is_header):
                return table
        raise InputError(
            f"{file} has no header that names {'a label column, and ' * labelled}a path column or "
            f"pixel0, pixel1, ...; add one, or set data.label_column and data.path_column"
        )

    def _pixels_in_order(self) -> list[int]:
        """Sorting the columns as text, as pandas may, puts pixel10 before pixel2."""
        header = self.table.header
        stated = (self.data.label_column, self.data.group_column, self.data.split_column)
        others = {plain(name) for name in (*stated, self.trained.label_column) if name}
        placed = [index for index in _pixel_columns(header) if plain(header[index]) not in others]
        named = sorted(placed, key=lambda i: [int(n) for n in re.findall(r"\d+", header[i])])
        order = self.data.column_order or self.trained.column_order
        if order == "unknown" and named != placed:
            raise AmbiguousError.between(
                f"{self.table.path} has its pixel columns out of order, and this run did not "
                f"record the order that it was trained with.",
                {
                    "sorts them by their numbers": ["data.column_order=name"],
                    "takes them as they stand": ["data.column_order=position"],
                },
            )
        return placed if order == "position" else named


def holds_splits(values: Sequence[str]) -> bool:
    """Tells whether most of the values name splits, and several different ones."""
    counts = Counter(values)
    if len(counts) > _MOST_SPLIT_VALUES:
        return False
    splits = splits_among(counts)
    # PublicTest is a split beside Training, but test_tube is none beside bullet_train.
    is_plain = are_splits(splits) or any(map(is_only_a_split, splits))
    return (
        is_plain
        and len(set(splits.values())) > 1
        and 2 * sum(counts[each] for each in splits) > len(values)
    )


def flagged_split(name: str, values: Sequence[str]) -> SplitName | None:
    """Returns the split that a column of true and false marks, as is_valid does."""
    split = split_named(name)
    flags = {_FLAGS.get(value.lower()) for value in set(values)} if split else set()
    return split if flags == {True, False} else None


def _is_surely_a_split(name: str, values: Sequence[str]) -> bool:
    """A column `valid` may as well mark the usable rows, and then it is mostly true."""
    share = sum(_FLAGS[value.lower()] for value in values) / len(values)
    is_plausible = share >= 0.3 if split_named(name) == "train" else share < 0.5
    rest = set(words(name)) - {"is", "in", "for", "image", "set"}
    return is_plausible and len(rest) == 1 and words(name) != ["valid"]


def _pixel_columns(row: list[str]) -> list[int]:
    """A row of pixel values is no header, and is told by its repeats."""
    found = [index for index, name in enumerate(row) if _PIXEL.fullmatch(plain(name))]
    return found if len({row[index] for index in found}) == len(found) else []
