"""What a run records about its data."""

from collections.abc import Iterable
from typing import Any, Literal

from orchestrator.runs.records.base import Record
from orchestrator.spec.data import FourthChannel, PixelOrder, TaskName
from orchestrator.spec.model import Shape

# The commonest class has more than this many times the images of the rarest.
_IMBALANCED = 5


def is_imbalanced(class_counts: Iterable[int]) -> bool:
    """Tells whether the classes that have images differ enough in size to need class weights."""
    counts = [count for count in class_counts if count]
    return max(counts) > _IMBALANCED * min(counts)


class AuditFinding(Record):
    """How often the audit found one kind of problem, with the names in the first few cases."""

    count: int = 0
    examples: list[list[str]] = []


class Audit(Record):
    """What was found in a user's own data."""

    sizes: int
    """How many different sizes the images had, before they were resized."""
    smallest: tuple[int, int]
    largest: tuple[int, int]
    copies: int
    copied: AuditFinding = AuditFinding()
    """Pictures that one split and class have more than once, with up to three names each."""
    leaks: AuditFinding
    """Pictures that are in several of the source's splits, with a name from each."""
    conflicts: AuditFinding
    """Pictures that have several labels."""
    straddling: AuditFinding
    """Groups that are in several of the source's splits."""
    skipped: AuditFinding
    """Unreadable pictures, each with the reason."""
    notes: list[str]


class ReadOptions(Record):
    """What was decided about how to read the data, so that later data is read in the same way.

    A field means what the spec's key of the same name does. It is None where it did not apply.
    """

    layout: str | None = None
    label_file: str | None = None
    """The file inside a folder that the labels were taken from."""
    label_pattern: str | None = None
    label_column: str | list[str] | None = None
    tag_separator: str | None = None
    label_unit: str | None = None
    path_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    picture_folder: str | None = None
    """The folder that holds a CSV's pictures, relative to the CSV."""
    column_order: Literal["name", "position", "unknown"] | None = None
    class_names: list[str] | dict[str, str] | None = None
    pixel_range: tuple[float, float] | None = None
    dtype: str | None = None
    """The type of the arrays that `pixel_range` was decided for."""
    pixel_order: PixelOrder | None = None
    bits: int | None = None
    fourth_channel: FourthChannel | None = None
    channels: int | None = None
    """The number of bands, if the images are not grey or RGB."""
    band_ranges: list[tuple[float, float]] | None = None

    def updated(self, **decisions: Any) -> "ReadOptions":
        """Returns a copy with these decisions added."""
        return self.model_copy(update=decisions)


class TargetScaling(Record):
    """For regression, the mean and the standard deviation of each target in the training split."""

    mean: list[float]
    std: list[float]


class DataSummary(Record):
    """Describes a dataset after decoding and splitting, without holding its images."""

    source: str
    digest: str
    """A hash of every image and label, so that a run is never resumed on other data."""
    shape: Shape
    """An image's channels, height and width."""
    task: TaskName = "multiclass"
    classes: list[str]
    """The names of the model's outputs: its classes, its tags, or the numbers that it predicts."""
    class_counts: dict[str, list[int]]
    """The number of images that have each of those, for the splits train, validation and test."""
    image_counts: dict[str, int] | None = None
    """The images in each split. Earlier releases did not record it, and had only classes."""
    target_scaling: TargetScaling | None = None
    mean: list[float]
    std: list[float]
    """`mean` and `std` are those of each channel of the training split, with pixels from 0 to 1."""
    cache_key: str | None = None
    largest_side: int = 224
    audit: Audit | None = None
    source_digest: str | None = None
    """A hash of the files and labels before decoding, so it is the same at every `data.size`."""
    split_digest: str | None = None
    """A hash of which images are in which split. Runs without it were split by an earlier rule."""
    held_out_digest: str | None = None
    """A hash of which images are validated and tested on, whichever others are trained on."""

    reading: ReadOptions | None = None
    usual_brightness: list[tuple[float, float]] | None = None
    """The limits, from 0 to 255, of the mean of a familiar image and of the mean of its border."""
    left_out: dict[str, int] = {}
    """The number of images that `data.leave_out` took from each split that lost any."""

    def count(self, split: str) -> int:
        """Counts the images in the split "train", "validation" or "test"."""
        return self.image_counts[split] if self.image_counts else sum(self.class_counts[split])

    def left_out_notes(self, *splits: str, over_folds: bool = False) -> list[str]:
        """Warns for each of these held-out splits that `data.leave_out` has taken images from.

        A score `over_folds` validates on the training images too.
        """
        notes = []
        for split in (each for each in splits if each != "train"):
            parts = ("train", split) if over_folds and split == "validation" else (split,)
            if count := sum(self.left_out.get(each, 0) for each in parts):
                notes.append(
                    f"data.leave_out took {count:,} of the {count + sum(map(self.count, parts)):,} "
                    f"{split} images out of the score. If they were picked because a model "
                    f"disagreed with them, as those of audit are, the {split} score is too "
                    f"optimistic."
                )
        return notes
