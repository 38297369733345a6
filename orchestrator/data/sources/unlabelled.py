"""Leaves out the images that were published without labels, such as a competition's test set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.data.images import Label, SourceContents, SplitName


def labelled_splits(
    splits: Sequence[SplitName], labels: Sequence[Label | None]
) -> tuple[list[SplitName | None], list[str]]:
    """Returns each row's split, or None if it is left out, and notes on those that are.

    A label of None is missing. An empty one may mean "no tags", so it counts as missing only if
    its whole split has no other.
    """
    rows = list(zip(splits, labels, strict=True))
    labelled = {split for split, label in rows if label and any(label)}
    kept = [split if split in labelled and label is not None else None for split, label in rows]
    left_out = Counter(split for split, stays in zip(splits, kept, strict=True) if not stays)
    return kept, [
        f"Left out, as unlabelled: {n:,} {split} images." for split, n in left_out.items()
    ]


def without_unlabelled_splits(contents: SourceContents) -> SourceContents:
    """Leaves out each split whose labels are all empty, unless that is true of every split."""
    splits = [part.split for part in contents.parts for _ in part.labels]
    kept, notes = labelled_splits(splits, contents.labels())
    if not (notes and any(kept)):
        return contents
    parts = [part for part in contents.parts if part.split in kept]
    return replace(contents, parts=parts, notes=contents.notes + notes)
