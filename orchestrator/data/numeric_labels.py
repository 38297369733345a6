"""Reads labels as the numbers of a regression, and notices numbers that are no classes."""

import math
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from orchestrator.data.images import SourceContents, TrainingReadOptions
from orchestrator.data.labels import MISSING, distinct_values, quoted, values_of
from orchestrator.data.sources.names import words
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.runs.records.data import is_imbalanced
from orchestrator.spec.data import DataSpec

_MEASURES = {
    *("age", "year", "count", "amount", "price", "score", "percent", "angle", "temperature"),
    *("length", "width", "height", "depth", "area", "volume", "weight", "mass", "distance"),
    *("speed", "duration"),
}
_CLASS_WORDS = {"class", "id", "index", "category", "species", "code", "group"}
# Classes with numbers for names are common, so only more of them than this are looked into.
_FEW_VALUES = 20
_WITHOUT_GAPS = 0.9
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
SPACED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\s\d{3})+")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_WITH_UNIT = re.compile(r"([$€£¥]?)\s*([-+]?[\d.,]*\d)\s*(\D*)")
_ANY_TARGET = {"value", "label", "labels", "target", "y"}
_CHOICES = {
    "predicts the number": ["task=regression"],
    "takes each as a class": ["task=multiclass"],
}


class MeasurementsError(AmbiguousError):
    """The labels are surely measurements, which `init` may go on to make a regression of."""


def as_number(cell: str) -> float | None:
    """Reads a finite number, also with a decimal comma, or returns None."""
    with suppress(ValueError):
        number = float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
        return number if math.isfinite(number) and "_" not in cell else None
    return None


def with_numbers(
    contents: SourceContents, data: DataSpec, what: str, earlier: TrainingReadOptions | None
) -> SourceContents:
    """Makes each label a tuple of plainly spelt numbers, in the order of the targets' names."""
    column = str(contents.reading.label_column or "")
    has_name = column and not column.isdecimal()  # The columns without a header have numbers.
    names = contents.label_columns or [column if has_name else "value"]
    targets = earlier.classes if earlier else names
    if len(names) == len(targets) == 1:
        both = {names[0].casefold(), targets[0].casefold()}
        if len(both - _ANY_TARGET) == 2 and not data.label_column:
            raise AmbiguousError.between(
                f"{what} has the column '{names[0]}', and the model predicts '{targets[0]}'.",
                {"takes them for the same": [f"data.label_column={names[0]}"]},
            )
        names = targets
    if missing := set(targets).difference(names):
        raise InputError(f"{what} has no column for the targets {quoted(missing)}")
    unit, cells = _without_unit(distinct_values(contents.labels()))
    if unit and earlier and (known := earlier.reading.label_unit) and known != unit:
        raise InputError(f"{what} has its numbers in {unit}, and the training data in {known}")
    order, has_thousands = list(map(names.index, targets)), _has_thousands(cells.values(), what)
    numbers = {
        cell: as_number(bare.replace(",", "") if has_thousands else bare)
        for cell, bare in cells.items()
    }
    for part in contents.parts:
        for name, row in zip(part.names, map(values_of, part.labels), strict=True):
            if len(row) != len(names):
                raise InputError(f"{what}: {name} has {len(row)} numbers, and not {len(names)}")
            if odd := [row[index] for index in order if numbers[row[index]] is None]:
                found = f"the label '{odd[0]}'" if odd[0] else "an empty label"
                raise InputError(f"{what}: {name} has {found}, but a regression needs a number")
    plain = contents.relabelled(lambda row: tuple(repr(numbers[values_of(row)[i]]) for i in order))
    reading = contents.reading.updated(label_unit=unit or None)
    return replace(
        plain, task="regression", classes=list(targets), label_columns=None, reading=reading
    )


def doubt_classes(contents: SourceContents, what: str) -> SourceContents:
    """Refuses labels that look like measurements, and adds a note on those that merely may be."""
    found = distinct_values(contents.labels())
    found = {cell for cell in found if cell not in ("", "NA") and not MISSING.fullmatch(cell)}
    # A few sizes or ages with a unit, such as 250ml and 500ml, are the names of classes.
    cells = set(_without_unit(found)[1].values()) if len(found) > _FEW_VALUES else found
    grouped = {
        cell for cell in cells if _THOUSANDS.fullmatch(cell) or SPACED_THOUSANDS.fullmatch(cell)
    }
    values = [as_number(re.sub(r"[,\s]", "", cell) if cell in grouped else cell) for cell in cells]
    numbers = {each for each in values if each is not None}
    # Among many numbers, a word such as "unknown" stands for a missing value.
    if not numbers or values.count(None) * _FEW_VALUES > len(numbers):
        return contents
    question = f"{what}: the labels {quoted(cells)} look like measurements."
    if any("," in cell and (as_number(cell) or 0) % 1 for cell in cells):
        choices = _CHOICES | {"splits them into tags": ["task=multilabel"]}
        raise AmbiguousError.between(question, choices)
    column, counts = contents.reading.label_column, Counter(contents.labels()).values()
    named = set(words(column)) if isinstance(column, str) else set()
    is_folder = contents.reading.layout and not contents.reading.label_pattern
    has_fractions, is_many = any(each % 1 for each in numbers), len(numbers) > _FEW_VALUES
    if named & _CLASS_WORDS and not has_fractions:
        return contents
    if not is_folder and (has_fractions or (named & _MEASURES and is_many)):
        raise MeasurementsError.between(question, _CHOICES)
    # The classes of a dataset are numbered without gaps, or else are about equally large.
    has_gaps = len(numbers) < _WITHOUT_GAPS * (max(numbers) - min(numbers) + 1)
    is_uneven = is_many and (is_imbalanced(counts) or sum(counts) < 2 * len(counts))
    is_doubtful = (named & _MEASURES and len(numbers) > 2) or (
        is_uneven and has_gaps and not is_folder
    )
    if has_fractions or contents.label_columns or is_doubtful:
        raise AmbiguousError.between(question, _CHOICES)
    note = (
        f"The {len(numbers):,} different numbers among the labels are taken as classes. If they "
        f"are measurements, set task: regression."
    )
    return replace(contents, notes=contents.notes + [note] * is_uneven)


def _without_unit(cells: Collection[str]) -> tuple[str, dict[str, str]]:
    """Returns the unit that all numbers have, such as kg or $, and each cell without it."""
    matches = {cell: _WITH_UNIT.fullmatch(cell) for cell in cells}
    units = {match[1] + match[3] for match in matches.values() if match}
    unit = units.pop() if len(units) == 1 else ""
    return unit, {cell: match[2] if match and unit else cell for cell, match in matches.items()}


def _has_thousands(cells: Collection[str], what: str) -> bool:
    """Tells whether commas group thousands, which only 1,234.5 or 1,234,567 shows for sure."""
    with_commas = [cell for cell in cells if "," in cell]
    dotted = [cell for cell in cells if "." in cell]
    # Beside 950 or 12,50, the number 1.200 is most likely not 1.2.
    others = (cell for cell in cells if "." not in cell and not _THOUSANDS.fullmatch(cell))
    is_odd = any("," in cell or abs(as_number(cell) or 0) >= 100 for cell in others)
    if dotted and is_odd and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
        raise _unclear_separator("point", dotted, what)
    if not (with_commas and all(map(_THOUSANDS.fullmatch, with_commas))):
        return False
    if all(map(_DECIMAL_COMMA.fullmatch, with_commas)) and not dotted:
        raise _unclear_separator("comma", with_commas, what)
    return True


def _unclear_separator(name: str, cells: list[str], what: str) -> InputError:
    return InputError(
        f"{what}: the {name} in {some_of(sorted(cells))} may mark decimals or thousands; save the "
        f"labels with a decimal point, and no other separator"
    )
