"""What would make a score dishonest: copies of a picture, across splits or under two labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from orchestrator.data.images import SPLITS, Contents, Indices, Part
from orchestrator.data.pictures import Header
from orchestrator.errors import InputError, some_of
from orchestrator.runs.records.data import Audit, Listed

MAX_CLASSES = 5_000
_MOST_LISTED = 1_000
_LEFT_OUT = -1
# A picture that is in several splits stays only in the last of these.
_RISING_TRUST = [SPLITS.index(split) for split in ("train", "validation", "test")]


def class_name(label: str) -> str:
    """macOS spells an accent as two characters, and a file's name need not be text at all."""
    return unicodedata.normalize("NFC", label.encode(errors="replace").decode())


def find_classes(contents: Contents, what: str) -> list[str]:
    """Those of the training split, which all other splits must keep to."""
    found: dict[str, set[str]] = defaultdict(set)
    for part in contents.parts:
        found[part.split] |= set(map(class_name, set(part.labels)))
    if not found["train"]:
        raise InputError(f"{what} has no training images")
    classes = list(dict.fromkeys(map(class_name, contents.classes or ())))
    classes = classes or sorted(found["train"], key=_naturally)
    for split, names in found.items():
        if unknown := names.difference(classes):
            listed = some_of([f"'{name}'" for name in sorted(unknown)])
            raise InputError(f"{what}: the {split} split has classes that training lacks: {listed}")
    if len(classes) < 2:
        raise InputError(
            f"{what} has only the class '{classes[0]}'; a classifier needs two or more"
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{what} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    return classes


def label_numbers(parts: Iterable[Part], classes: Sequence[str]) -> Indices:
    labels = [label for part in parts for label in part.labels]
    positions = {name: index for index, name in enumerate(classes)}
    numbers = {label: positions[class_name(label)] for label in set(labels)}
    return np.array([numbers[label] for label in labels], np.int64)


class Copies:
    """Images whose decoded pixels are the same, and the groups that must share a split."""

    def __init__(self, fingerprints: Sequence[bytes], groups: Sequence[str | None]) -> None:
        self.sets = _shared(fingerprints)
        self.named_groups = _shared(groups)
        self.groups = _merged([*self.sets, *self.named_groups], len(fingerprints))

    def without_leaks(self, splits: Indices) -> Indices:
        kept = splits.copy()
        for rows in self.sets:
            home = max(splits[rows].tolist(), key=_RISING_TRUST.index)
            kept[rows] = np.where(splits[rows] == home, home, _LEFT_OUT)
        return kept

    def audit(
        self,
        names: Sequence[str],
        labels: Indices,
        splits: Indices,
        headers: Counter[Header],
        skipped: list[list[str]],
        notes: list[str],
    ) -> Audit:
        def differing(sets: list[list[int]], values: Indices) -> Listed:
            mixed = (rows for rows in sets if len(set(values[rows])) > 1)
            # One name for each value, which is enough to find them.
            return _listed([list({values[r]: names[r] for r in rows}.values()) for rows in mixed])

        sizes = Counter((header.height, header.width) for header in headers.elements())
        return Audit(
            sizes=len(sizes),
            smallest=min(sizes, key=np.prod),
            largest=max(sizes, key=np.prod),
            copies=sum(len(rows) - 1 for rows in self.sets),
            leaks=differing(self.sets, splits),
            conflicts=differing(self.sets, labels),
            straddling=differing(self.named_groups, splits),
            skipped=_listed(skipped),
            notes=notes,
        )


def lookalike_classes(classes: Sequence[str]) -> list[str]:
    alike = _shared([name.casefold() if len(name) > 1 else None for name in classes])
    pairs = [" and ".join(f"'{classes[index]}'" for index in each) for each in alike]
    return [f"These are separate classes, though only case differs: {some_of(pairs)}."] * bool(
        pairs
    )


def _listed(examples: list[list[str]]) -> Listed:
    return Listed(count=len(examples), examples=examples[:_MOST_LISTED])


def _shared(keys: Sequence[Hashable]) -> list[list[int]]:
    """The positions of each key that is there more than once."""
    counts = Counter(keys)
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        if key is not None and counts[key] > 1:
            positions[key].append(position)
    return list(positions.values())


def _merged(sets: list[list[int]], count: int) -> Indices:
    """A number for each position, the same for all that the sets tie together."""
    if not sets:
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ties = np.array([(rows[0], row) for rows in sets for row in rows]).T
    graph = coo_array((np.ones(ties.shape[1]), ties), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _naturally(name: str) -> tuple[list[str | int], str]:
    """2 comes before 10."""
    pieces = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
