"""Defines the forms that data takes: as a source gives it, and decoded."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from orchestrator.runs.records.data import Audit, ReadOptions
from orchestrator.spec.data import TaskName

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]
Labels = NDArray[Any]
"""For each image, the number of its class, or a row of flags for its tags, or of its numbers."""
SplitName = Literal["train", "test", "validation"]
SPLITS: tuple[SplitName, ...] = get_args(SplitName)
LEFT_OUT = -1
Item = TypeVar("Item")
Label = str | tuple[str, ...]
"""A label as its source spells it: one value, or else a list or the cells of several columns."""


@dataclass(frozen=True)
class SourcePart:
    """Holds some images of one split that are not yet decoded."""

    split: SplitName
    images: NDArray[Any] | list[Any]
    """Values (image, height, width, channel), or pictures, as a rule by their paths."""
    labels: Sequence[Label]
    names: Sequence[str]
    """How the user would find each image."""
    groups: Sequence[str] | None = None

    def divided(self, splits: Sequence[SplitName | None]) -> list["SourcePart"]:
        """Returns a part for each split, given each image's split or None to leave it out."""
        if set(splits) == {self.split}:
            return [self]
        chosen = np.array(splits)
        return [
            self.taken(np.flatnonzero(chosen == each), each) for each in SPLITS if each in splits
        ]

    def taken(self, rows: Indices, split: SplitName) -> "SourcePart":
        """Returns some of the images, as a part of that split."""

        def pick(items: Sequence[Item]) -> list[Item]:
            return [items[row] for row in rows]

        images = pick(self.images) if isinstance(self.images, list) else self.images[rows]
        return SourcePart(
            split, images, pick(self.labels), pick(self.names), self.groups and pick(self.groups)
        )


@dataclass(frozen=True)
class SourceContents:
    """Holds all that a reader found in a source, and what it decided about it."""

    parts: list[SourcePart]
    classes: list[str] | None = None
    """Their order, if the source has one."""
    notes: list[str] = field(default_factory=list)
    reading: ReadOptions = field(default_factory=ReadOptions)
    files: list[str] = field(default_factory=list)
    """The tables inside a folder that were read, besides its pictures."""
    label_columns: list[str] | None = None
    """If each label is the cells of several columns, their names."""
    task: TaskName = "multiclass"
    """Once `with_task` has settled this, a label is a class, or a tuple of tags or of numbers."""

    def labels(self, split: SplitName | None = None) -> list[Label]:
        """Returns the labels of one split, or of all images in their order."""
        return [label for p in self.parts if split in (None, p.split) for label in p.labels]

    def relabelled(self, new: Callable[[Any], Label]) -> "SourceContents":
        """Returns a copy in which each distinct label has been passed through `new` once."""
        labels = {label: new(label) for label in dict.fromkeys(self.labels())}
        parts = [
            replace(part, labels=[labels[each] for each in part.labels]) for part in self.parts
        ]
        return replace(self, parts=parts)


class TrainingReadOptions(NamedTuple):
    """Tells a reader how the training data was read, so that later data is read alike."""

    reading: ReadOptions
    classes: list[str]
    stated_layout: str | None = None
    """The layout that the user chose for it, which goes before anything that is inferred."""
    task: TaskName = "multiclass"


class ImageArray(Protocol):
    """Gives decoded images by their rows. A NumPy array does, and so do `ShardedImages`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Image, height, width, channel."""

    @property
    def nbytes(self) -> int:
        """The size of all images once they are decoded."""

    def __getitem__(self, rows: Indices, /) -> Pixels: ...


@dataclass(frozen=True)
class LabelledImages:
    """Pairs decoded images with their labels."""

    images: ImageArray
    labels: Labels
    aspects: NDArray[np.float32] | None = None
    """For the user's own data, the width over the height at which each image looks right."""


@dataclass(frozen=True)
class DecodedData:
    """Holds the decoded images of all splits in one array, as the cache stores them."""

    classes: list[str]
    pool: LabelledImages
    splits: Indices
    """Each image's place in `SPLITS`, or `LEFT_OUT`."""
    groups: Indices
    """Images with the same number must share a split."""
    digest: str
    audit: Audit | None
    folder: Path
    """Its entry in the cache."""
    reading: ReadOptions | None = None
    source_digest: str | None = None
    task: TaskName = "multiclass"
    left_out: dict[str, int] = field(default_factory=dict)
    """Once it is split, the number of images that `data.leave_out` has taken from each split."""

    def rows(self, split: SplitName) -> Indices:
        """Returns the rows that the source itself puts into a split."""
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def names(self) -> list[str]:
        """Returns the name by which the user would find each image."""
        return (self.folder / "names").read_text("utf-8", "replace").split("\0")

    def distinct_names(self) -> list[str]:
        """Returns the names, after their split wherever two splits use one for different images.

        That happens where `data.path` and `data.test_path` each have a cat/1.jpg.
        """
        pairs = list(zip(self.names(), self.splits.tolist(), strict=True))
        uses = Counter(name for name, split in set(pairs) if split != LEFT_OUT)
        return [f"{SPLITS[max(at, 0)]}/{name}" if uses[name] > 1 else name for name, at in pairs]


def numbered(what: object, count: int) -> list[str]:
    """Names the images of an array, as `what[0]`, `what[1]` and so on."""
    return [f"{what}[{index}]" for index in range(count)]
