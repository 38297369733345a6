"""Finds what would make a score dishonest: copies across splits or under two labels."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from orchestrator.data.duplicates import connected
from orchestrator.data.images import LEFT_OUT, SPLITS, Indices, Labels
from orchestrator.data.pictures import ImageHeader
from orchestrator.errors import AmbiguousError, InputError
from orchestrator.runs.records.data import Audit, AuditFinding, ReadOptions
from orchestrator.spec.data import DataSpec

_MOST_LISTED = 1_000
# Fewer copies than this under other labels are single mistakes, however small their class is.
_LEAST_COPIED = 4
_FEW_WITH_TAGS = 0.05
# A picture that is in several splits stays only in the last of these.
_RISING_TRUST = [SPLITS.index(split) for split in ("train", "validation", "test")]


class DuplicateGroups:
    """Holds the images that are copies of one another, and the groups that must share a split."""

    def __init__(self, copies: Indices, groups: Sequence[str | None]) -> None:
        """`copies` has the same number for all copies, and `groups` the source's own groups."""
        self.sets = _shared(copies.tolist())
        self.named_groups = _shared(groups)
        ties = [(rows[0], row) for rows in (*self.sets, *self.named_groups) for row in rows]
        lowest = connected(len(copies), np.array(ties, np.int64).reshape(-1, 2).T)
        self.groups = np.unique(lowest, return_inverse=True)[1]

    def without_leaks(self, splits: Indices) -> Indices:
        """Leaves out each copy of a picture that is also in a split that is trusted more."""
        kept = splits.copy()
        for rows in self.sets:
            home = max(splits[rows].tolist(), key=_RISING_TRUST.index)
            kept[rows] = np.where(splits[rows] == home, home, LEFT_OUT)
        return kept

    def with_tags_joined(self, flags: Labels, splits: Indices) -> tuple[Labels, Indices]:
        """Where hardly an image has two tags, copies are how the source gives a picture several.

        Each picture then gets the tags of all its copies, and is left in a split only once.
        """
        joined, kept = flags.copy(), splits.copy()
        for rows in self.sets if np.mean(flags.sum(axis=1) > 1) < _FEW_WITH_TAGS else ():
            joined[rows] = flags[rows].any(axis=0)
            firsts = np.unique(splits[rows], return_index=True)[1]
            kept[np.delete(rows, firsts)] = LEFT_OUT
        return joined, kept

    def refuse_copied_class(
        self,
        names: Sequence[str],
        labels: Indices,
        classes: Sequence[str],
        data: DataSpec,
        reading: ReadOptions,
    ) -> None:
        """Refuses a class that mostly repeats others' pictures, such as a backup."""
        mixed = [rows for rows in self.sets if len(set(labels[rows])) > 1]
        counts = np.bincount(
            labels[[row for rows in mixed for row in rows]], minlength=len(classes)
        )
        sizes = np.bincount(labels, minlength=len(classes))
        counts[(counts < _LEAST_COPIED) | (2 * counts <= sizes)] = 0
        if not counts.any() or data.layout or data.source in ("npz", "idx"):
            return
        name = classes[worst := int(counts.argmax())]
        rows = next(rows for rows in mixed if worst in labels[rows])
        example = " = ".join(list({labels[row]: names[row] for row in rows}.values())[:2])
        found = (
            f"{data.path}: {counts[worst]:,} of the {sizes[worst]:,} images of the class '{name}' "
            f"are in other classes too, such as {example}."
        )
        if not reading.layout:
            hint = "; if these only look alike, set data.near_copies: false" * data.near_copies
            raise InputError(
                f"{found} Each image must have exactly one class, unless task is multilabel{hint}"
            )
        paths = (f"/{names[row]}" for row in np.flatnonzero(labels == worst).tolist())
        folders = {f"{path.partition(f'/{name}/')[0]}/{name}".lstrip("/") for path in paths}
        excluded = json.dumps([*(data.exclude or ()), *sorted(folders)], ensure_ascii=False)
        raise AmbiguousError.between(
            found,
            {
                "leaves it out": [f"data.exclude={excluded}"],
                "takes it as a class": [f"data.layout={reading.layout}"],
                "takes the folders as tags": ["task=multilabel"],
            },
        )

    def audit(
        self,
        names: Sequence[str],
        labels: Indices,
        splits: Indices,
        headers: Sequence[ImageHeader],
        skipped: list[list[str]],
        notes: list[str],
    ) -> Audit:
        """Lists the sizes, copies and leaks that `check` shows and the run records."""

        def differing(sets: list[list[int]], values: Indices) -> AuditFinding:
            mixed = (rows for rows in sets if len(set(values[rows])) > 1)
            # One name for each value, which is enough to find them.
            return _listed([list({values[r]: names[r] for r in rows}.values()) for rows in mixed])

        harmless = (rows for rows in self.sets if len({(splits[r], labels[r]) for r in rows}) == 1)
        sizes = dict.fromkeys((header.height, header.width) for header in dict.fromkeys(headers))
        return Audit(
            sizes=len(sizes),
            smallest=min(sizes, key=np.prod),
            largest=max(sizes, key=np.prod),
            copies=sum(len(rows) - 1 for rows in self.sets),
            copied=_listed([[names[row] for row in rows[:3]] for rows in harmless]),
            leaks=differing(self.sets, splits),
            conflicts=differing(self.sets, labels),
            straddling=differing(self.named_groups, splits),
            skipped=_listed(skipped),
            notes=notes,
        )


def _listed(examples: list[list[str]]) -> AuditFinding:
    return AuditFinding(count=len(examples), examples=examples[:_MOST_LISTED])


def _shared(keys: Sequence[Hashable]) -> list[list[int]]:
    """Returns the positions of each key that is there more than once."""
    counts = Counter(keys)
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        if key is not None and counts[key] > 1:
            positions[key].append(position)
    return list(positions.values())
