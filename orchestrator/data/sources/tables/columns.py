"""Finds the columns of labels, splits and groups, by the same rules in every kind of table."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from orchestrator.data.images import SplitName
from orchestrator.data.sources.names import plain, splits_among
from orchestrator.data.sources.tables.label_columns import (
    GROUP_NAMES,
    USUAL_LABELS,
    Cells,
    label_options,
    may_be_captions,
    other_label_names,
)
from orchestrator.data.sources.tables.split_columns import (
    SPLIT_NAMES,
    flagged_splits,
    holds_splits,
    is_surely_a_split,
    numbered_splits,
)
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

_MOST_CHOICES, _ROWS_SHOWN, _LONGEST_SHOWN = 8, 1000, 40


@dataclass
class Columns:
    """Finds the columns of one table, and gives them by their positions in its header.

    A column that the spec names comes first, then the one that the training data had, and then
    one that has a usual name. Failing those, the values decide.
    """

    source: Path
    header: Sequence[str]
    data: DataSpec
    trained: ReadOptions
    has_names: bool = True
    """Whether the header is the table's own, and not the numbers of its columns."""
    path: int | None = None
    """The column that names the pictures, if there is one."""
    notes: list[str] = field(default_factory=list)

    def name(self, index: int | None) -> str | None:
        """Returns a column's name as the header spells it."""
        return None if index is None else self.header[index]

    def named(self, key: str, *usual: Collection[str]) -> int | None:
        """Finds the column for a key of the spec by name. Earlier sets of `usual` names win."""
        if (stated := getattr(self.data, key)) is False:
            return None
        if stated:
            return self._stated(stated, key)
        trained = getattr(self.trained, key)
        for names in ([plain(trained)] if isinstance(trained, str) else [], *usual):
            if (found := self._one_of(names, key)) is not None:
                return found
        return None

    def named_labels(self, usual: Sequence[Collection[str]] = (USUAL_LABELS,)) -> list[int]:
        """Finds the column or columns of the labels by their names alone, if that is possible."""
        chosen = self.data.label_column or self.trained.label_column
        if isinstance(chosen, list) and (
            self.data.label_column or set(map(plain, chosen)) <= set(map(plain, self.header))
        ):
            return [self._stated(name, "label_column") for name in chosen]
        found = self.named("label_column", *usual, other_label_names(self.header))
        return [] if found is None or found == self.path else [found]

    def labels(self, cells: Cells, usual: Sequence[Collection[str]] = (USUAL_LABELS,)) -> list[int]:
        """Finds the column or columns of the labels, or refuses with those that it could be."""
        named = self.named_labels(usual)
        is_chosen = self.data.label_column or self.trained.label_column
        if named and (is_chosen or not holds_splits(cells[named[0]])):
            return named
        taken = {plain(name) for name in (self.data.group_column, self.data.split_column) if name}
        free = {i: each for i, each in cells.items() if plain(self.header[i]) not in taken}
        best, others = label_options(self.header, free, self.path, has_names=self.has_names)
        if len(best) == 1 and not named and not self._may_be_captions(best[0], cells):
            if others:
                self.notes.append(
                    f"The labels are column {self._quoted(best[0])} of {self.source.name}; "
                    f"data.label_column can name {self._quoted(others)} instead."
                )
            return best[0]
        question = f"{self.source}: which column has the labels?"
        if named:
            question += f" The values of {self._quoted(named)} are the names of splits."
        possible = best + [[index] for index in others + named]
        if not (possible := possible or [[i] for i in cells if i != self.path and self.name(i)]):
            raise InputError(f"{question} It has pictures, but no labels")
        raise self.ambiguous(question, "label_column", possible, cells)

    def split(self, cells: Cells, labels: list[int]) -> int | None:
        """Finds the split column by its name, by its values, or as a flag such as is_valid."""
        found = self.named("split_column", SPLIT_NAMES)
        if self.data.split_column is False or (found is not None and found not in labels):
            return found
        others = {i: each for i, each in cells.items() if i not in (*labels, self.path)}
        flags = [i for i, each in others.items() if flagged_splits(self.header[i], each)]
        if not (possible := [i for i, each in others.items() if holds_splits(each)] + flags):
            return None
        if len(possible) == 1 and all(is_surely_a_split(self.header[i], cells[i]) for i in flags):
            return possible[0]
        names = " or ".join(f"'{self.name(index)}'" for index in possible)
        question = f"{self.source}: does {names} give the splits?"
        choices = [[index] for index in possible]
        raise self.ambiguous(question, "split_column", choices, cells, "makes the splits here")

    def splits_in(
        self, index: int, values: Sequence[str], lines: Sequence[int] = ()
    ) -> list[SplitName]:
        """Reads the split column. An error names the row's line, if the table has `lines`."""
        name = self.header[index]
        splits = flagged_splits(name, values) or numbered_splits(name, values)
        splits = splits or splits_among(set(values))
        for row, value in enumerate(values):
            if value not in splits:
                where = f"{self.source}:{lines[row]}" if lines else self.source
                raise InputError(
                    f"{where}: the split '{value}' is not train, val or test. If '{name}' is no "
                    f"split column, set data.split_column: false"
                )
        return [splits[value] for value in values]

    def group(self, labels: list[int], split: int | None) -> int | None:
        """Finds the column whose rows must share a split, if there is one, and notes that."""
        found = self.named("group_column", GROUP_NAMES)
        if found in (None, *labels, split, self.path):
            return None
        self.notes.append(
            f"Rows with the same '{self.name(found)}' share a split that is made here."
        )
        return found

    def reading(self, labels: list[int], split: int | None, group: int | None) -> ReadOptions:
        """Records the columns by their names, so that later data is read alike."""
        names = [self.header[index] for index in labels]
        return ReadOptions(
            label_column=names if len(names) > 1 else next(iter(names), None),
            path_column=self.name(self.path),
            group_column=self.name(group),
            split_column=self.name(split),
        )

    def ambiguous(
        self,
        question: str,
        key: str,
        possible: list[list[int]],
        cells: Cells | None = None,
        without: str | None = None,
    ) -> AmbiguousError:
        """Builds the refusal that offers each of the `possible` sets of columns for a key.

        It shows some of their `cells`. `without` is the outcome of using no such column.
        """
        choices = {}
        for columns in possible[:_MOST_CHOICES]:
            names, outcome = [self.header[i] for i in columns], f"takes {self._quoted(columns)}"
            if cells:
                shown = {each[:_LONGEST_SHOWN] for each in islice(cells[columns[0]], _ROWS_SHOWN)}
                outcome += f", which {'have' if names[1:] else 'has'} {some_of(sorted(shown))}"
            setting = json.dumps(names, ensure_ascii=False) if names[1:] else names[0]
            choices[outcome] = [f"data.{key}={setting}"]
        if without:
            choices[without] = [f"data.{key}=false"]
        return AmbiguousError.between(question, choices)

    def _stated(self, name: str, key: str) -> int:
        header = self.header
        found = header.index(name) if header.count(name) == 1 else self._one_of([plain(name)], key)
        if found is None:
            raise InputError(
                f"{self.source} has no column '{name}' (data.{key}), only "
                f"{some_of(header) or 'pictures'}"
            )
        return found

    def _one_of(self, names: Collection[str], key: str) -> int | None:
        found = [index for index, name in enumerate(self.header) if plain(name) in names]
        if len(found) > 1:
            rivals = " or ".join(f"'{self.header[index]}'" for index in found)
            question = f"{self.source}: for data.{key}, is it {rivals}?"
            raise self.ambiguous(question, key, [[index] for index in found])
        return found[0] if found else None

    def _may_be_captions(self, columns: list[int], cells: Cells) -> bool:
        return self.has_names and any(may_be_captions(self.header[i], cells[i]) for i in columns)

    def _quoted(self, columns: list[int]) -> str:
        return some_of([f"'{self.name(index)}'" for index in columns])
