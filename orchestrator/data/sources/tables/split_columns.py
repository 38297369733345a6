"""Tells which columns give splits, by naming them or as flags, and what their values mean."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from orchestrator.data.flags import flag_meanings
from orchestrator.data.images import SplitName
from orchestrator.data.sources.names import (
    are_splits,
    is_only_a_split,
    plain,
    split_named,
    splits_among,
    words,
)

SPLIT_NAMES = ("split", "set", "subset", "partition")
_NUMBERED_SPLITS: dict[str, SplitName] = {"0": "train", "1": "validation", "2": "test"}
_FEW_VALUES, _BLOCK_ROWS = 8, 256
_LEAST_TRAINING_SHARE = 0.3


def count_if_few(values: Iterable[str]) -> Counter[str]:
    """Counts the values, but stops reading and returns none as soon as many of them differ."""
    counts, unread = Counter[str](), iter(values)
    while block := list(islice(unread, _BLOCK_ROWS)):
        counts.update(block)
        if len(counts) > _FEW_VALUES:
            return Counter()
    return counts


def holds_splits(values: Iterable[str]) -> bool:
    """Tells whether most of the values name splits, and several different ones."""
    counts = count_if_few(values)
    splits = splits_among(counts)
    # PublicTest is a split beside Training, but test_tube is none beside bullet_train.
    is_plain = are_splits(splits) or any(map(is_only_a_split, splits))
    return (
        is_plain
        and len(set(splits.values())) > 1
        and 2 * sum(counts[each] for each in splits) > counts.total()
    )


def flagged_splits(name: str, values: Iterable[str]) -> dict[str, SplitName]:
    """Gives the split of each value of a column such as is_valid, and nothing for other columns."""
    if not (marked := split_named(name)):
        return {}
    distinct = count_if_few(values).keys()
    flags = flag_meanings(distinct - {""}) or {}
    other: SplitName = "test" if marked == "train" else "train"
    splits = {value: marked if flags.get(value) else other for value in distinct}
    return splits if len(set(splits.values())) > 1 else {}


def is_surely_a_split(name: str, values: Iterable[str]) -> bool:
    """Tells a split's flag from a column `valid` that marks usable rows, and is mostly true."""
    marked, splits, counts = split_named(name), flagged_splits(name, values), Counter(values)
    share = sum(n for value, n in counts.items() if splits[value] == marked) / counts.total()
    is_plausible = share >= _LEAST_TRAINING_SHARE if marked == "train" else share < 0.5
    rest = set(words(name)) - {"is", "in", "for", "image", "set"}
    return is_plausible and len(rest) == 1 and words(name) != ["valid"]


def numbered_splits(name: str, values: Iterable[str]) -> dict[str, SplitName]:
    """Reads 0, 1 and 2 as train, validation and test. Unlike with folds, most rows must have 0."""
    counts = count_if_few(values if plain(name) in SPLIT_NAMES else ())
    fits = counts.keys() == _NUMBERED_SPLITS.keys() and 2 * counts["0"] > counts.total()
    return _NUMBERED_SPLITS if fits else {}
