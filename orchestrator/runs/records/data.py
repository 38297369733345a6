"""What a run records about its data."""

from orchestrator.runs.records.base import Record, Shape


class Listed(Record):
    count: int = 0
    examples: list[list[str]] = []


class Audit(Record):
    """What was found in a user's own data."""

    sizes: int
    """How many different ones the images had, before they were resized."""
    smallest: tuple[int, int]
    largest: tuple[int, int]
    copies: int
    leaks: Listed
    """Pictures that are in several of the source's splits, with a name from each."""
    conflicts: Listed
    """Pictures that have several labels."""
    straddling: Listed
    """Groups that are in several of the source's splits."""
    skipped: Listed
    """Unreadable pictures, each with the reason."""
    notes: list[str]


class DataSummary(Record):
    source: str
    digest: str
    """Of every image and label, so that a run is never resumed on other data."""
    shape: Shape
    """Channels, height, width."""
    classes: list[str]
    class_counts: dict[str, list[int]]
    """Images of each class, for the splits train, validation and test."""
    mean: list[float]
    std: list[float]
    """For each channel of the training split, with pixels from 0 to 1."""
    cache_key: str | None = None
    largest_side: int = 224
    audit: Audit | None = None
    source_digest: str | None = None
    """Of the files and their labels before decoding, so it is the same at every `data.size`."""
    split_digest: str | None = None
    """Of which images are in which split. Runs from before this field have an earlier split."""

    def count(self, split: str) -> int:
        return sum(self.class_counts[split])
