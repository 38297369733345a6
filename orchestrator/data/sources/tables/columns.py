"""Works out which column of a table means what, from its name and from its values."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.data.images import SplitName
from orchestrator.data.sources.names import (
    are_splits,
    is_only_a_split,
    split_named,
    splits_among,
    words,
)
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.data.sources.tables.label_columns import Cells, label_options
from orchestrator.data.sources.tables.pixel_columns import (
    PIXEL_CELLS,
    is_header_of_pixels,
    pixel_cell,
    pixel_columns,
)
from orchestrator.data.sources.tables.table import Table, plain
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
_MOST_SPLIT_VALUES = 8
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0", ""), False),
}


class CsvColumns:
    """Finds the columns of one table.

    A column that the spec names comes first, then the one that the training data had, and then
    one that has a usual name. Failing those, the values decide.
    """

    def __init__(
        self, file: Path, data: DataSpec, trained: ReadOptions, pictures: PictureIndex
    ) -> None:
        self.data, self.trained = data, trained
        self.table = self._find_table(file, pictures)
        self.notes: list[str] = []
        self.path = self._named("path_column", _PATHS)
        self.pixel_cell = pixel_cell(self.table, self.path, pictures, bool(data.path_column))
        """The column that has a whole image in each cell, as numbers between spaces."""
        self.pixels: list[int] = []
        if self.pixel_cell is not None:
            self.path, self.pixels = None, [self.pixel_cell]
        elif self.path is None and self.table.has_names:
            stated = (data.label_column, data.group_column, data.split_column, trained.label_column)
            others = {plain(name) for each in stated for name in _listed(each)}
            self.pixels = pixel_columns(
                self.table, others, data.column_order or trained.column_order
            )
        if self.path is None and not self.pixels:
            self.path = self._path_by_values(pictures)

    def name(self, index: int | None) -> str | None:
        """Returns a column's name as the header spells it."""
        return None if index is None else self.table.header[index]

    def labels(self, cells: Cells, *, is_needed: bool) -> list[int]:
        """Finds the column or columns of the labels, or refuses with those that it could be."""
        if (found := self._named_labels()) or not is_needed:
            is_chosen = bool(self.data.label_column or self.trained.label_column)
            if not found or is_chosen or not holds_splits(cells[found[0]]):
                return found
        stated = (self.data.group_column, self.data.split_column)
        taken = {plain(name) for name in stated if name}
        free = {i: each for i, each in cells.items() if plain(self.table.header[i]) not in taken}
        best, others = possible_labels(self.table, free, self.path)
        if len(best) == 1 and not found:
            if others:
                self.notes.append(
                    f"The labels are column {self._quoted(best[0])} of {self.table.path.name}; "
                    f"data.label_column can name {self._quoted(others)} instead."
                )
            return best[0]
        question = f"{self.table.path}: which column has the labels?"
        if found:
            question += f" The values of '{self.name(found[0])}' are the names of splits."
        possible = best + [[index] for index in others + found]
        if not (possible := possible or [[i] for i in cells if i != self.path and self.name(i)]):
            raise InputError(f"{question} It has none but the pictures'")
        raise self._choose(question, "label_column", possible, cells)

    def group(self, labels: list[int], split: int | None) -> int | None:
        """Finds the column whose rows must share a split, if there is one."""
        found = self._named("group_column", GROUP_NAMES)
        return None if found in (*labels, split, self.path) else found

    def split(self, cells: Cells, labels: list[int]) -> int | None:
        """Finds the split column by its name, by its values, or as a flag such as is_valid."""
        found = self._named("split_column", _SPLITS)
        if self.data.split_column is False or (found is not None and found not in labels):
            return found
        others = {i: each for i, each in cells.items() if i not in (*labels, self.path)}
        flags = [i for i, each in others.items() if flagged_split(self.table.header[i], each)]
        possible = [i for i, each in others.items() if holds_splits(each)] + flags
        if len(possible) == 1 and not flags:
            return possible[0]
        if len(possible) == 1 and _is_surely_a_split(self.table.header[flags[0]], cells[flags[0]]):
            return possible[0]
        if possible:
            names = " or ".join(f"'{self.name(index)}'" for index in possible)
            question = f"{self.table.path}: does {names} give the splits?"
            choices = [[index] for index in possible]
            raise self._choose(question, "split_column", choices, cells, "makes the splits here")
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
        if stated:
            return self._stated(stated, key)
        trained = getattr(self.trained, key)
        for names in ([plain(trained)] if isinstance(trained, str) else [], *usual):
            if (found := self._one_of(names, key)) is not None:
                return found
        return None

    def _stated(self, name: str, key: str) -> int:
        header = self.table.header
        found = header.index(name) if header.count(name) == 1 else self._one_of([plain(name)], key)
        if found is None:
            raise InputError(
                f"{self.table.path} has no column '{name}' (data.{key}), only {some_of(header)}"
            )
        return found

    def _one_of(self, names: Collection[str], key: str) -> int | None:
        header = self.table.header
        found = [index for index, name in enumerate(header) if plain(name) in names]
        if len(found) > 1:
            rivals = " or ".join(f"'{header[index]}'" for index in found)
            raise InputError(f"{self.table.path}: is it {rivals}? Name the column in data.{key}")
        return found[0] if found else None

    def _named_labels(self) -> list[int]:
        header = list(map(plain, self.table.header))
        chosen = self.data.label_column or self.trained.label_column
        if isinstance(chosen, list) and (
            self.data.label_column or set(map(plain, chosen)).issubset(header)
        ):
            return [self._stated(name, "label_column") for name in chosen]
        found = self._named("label_column", USUAL_LABELS, other_label_names(self.table))
        return [] if found is None or found == self.path else [found]

    def _path_by_values(self, pictures: PictureIndex) -> int:
        question = f"{self.table.path}: which column has the paths?"
        if not self.table.sample():
            raise InputError(f"{self.table.path} has no rows under its header")
        if not (found := self.table.picture_columns(pictures)):
            raise InputError(
                f"{question} None names a picture near it; set data.path_column and "
                f"data.picture_folder"
            )
        cells = dict(enumerate(zip(*self.table.sample(), strict=True)))
        if len({cells[index] for index in found}) > 1:
            raise self._choose(question, "path_column", [[index] for index in found], cells)
        return found[0]

    def _quoted(self, columns: list[int]) -> str:
        return some_of([f"'{self.name(index)}'" for index in columns])

    def _choose(
        self,
        question: str,
        key: str,
        possible: list[list[int]],
        cells: Cells,
        none: str | None = None,
    ) -> AmbiguousError:
        choices = {}
        for columns in possible[:_MOST_SPLIT_VALUES]:
            names = [self.table.header[index] for index in columns]
            setting = json.dumps(names, ensure_ascii=False) if names[1:] else names[0]
            values = some_of(sorted(set(cells[columns[0]])))
            outcome = f"takes {self._quoted(columns)}, which {'have' if names[1:] else 'has'}"
            choices[f"{outcome} {values}"] = [f"data.{key}={setting}"]
        return AmbiguousError.between(
            question, choices | ({none: [f"data.{key}=false"]} if none else {})
        )

    def _find_table(self, file: Path, pictures: PictureIndex) -> Table:
        def names(key: str, usual: Sequence[str]) -> set[str]:
            chosen = _listed(getattr(self.data, key)) + _listed(getattr(self.trained, key))
            # A number is the name of a column without a header, and may be any row's value.
            return {*(plain(name) for name in chosen if not name.isdecimal()), *usual}

        labels = names("label_column", USUAL_LABELS + _OTHER_LABELS)
        paths = names("path_column", _PATHS + PIXEL_CELLS)

        def has_images(row: Sequence[str]) -> bool:
            return bool(paths & set(map(plain, row))) or is_header_of_pixels(row)

        def has_labels(row: Sequence[str]) -> bool:
            return len(row) > 1 and bool(labels & set(map(plain, row)))

        table = (
            Table.by_header(file, lambda row: has_images(row) and has_labels(row))
            or Table.by_header(file, has_images)
            or Table.by_pictures(file, pictures)
            # Half a header is enough to say which column is missing.
            or Table.by_header(file, has_labels)
        )
        if table is None:
            raise InputError(
                f"{file} names no pictures that are near it, and has no header with a path column "
                f"or pixel0, pixel1, ...; add one, or set data.path_column and data.picture_folder"
            )
        return table


def other_label_names(table: Table) -> Sequence[str]:
    """Returns the less usual names for the labels. Beside an x, a y is a coordinate."""
    return _OTHER_LABELS["x" in map(plain, table.header) :]


def possible_labels(
    table: Table, cells: Cells, path: int | None
) -> tuple[list[list[int]], list[int]]:
    """Returns the likeliest columns or sets of columns for the labels, and any that are less so."""
    free = {
        index: values
        for index, values in cells.items()
        if index != path
        and plain(table.header[index]) not in (*GROUP_NAMES, *_SPLITS)
        and not holds_splits(values)
    }
    return label_options(table, free, path, len(set(cells[path])) if path is not None else None)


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


def _listed(names: str | list[str] | bool | None) -> list[str]:
    return names if isinstance(names, list) else [names] if isinstance(names, str) else []
