"""Takes each picture's label from its file's name, as in cat.0.jpg or Abyssinian_12.jpg."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from posixpath import basename, dirname

from orchestrator.data.images import SplitName
from orchestrator.data.labels import class_name
from orchestrator.data.sources.names import is_generic, is_only_a_split, words
from orchestrator.errors import AmbiguousError, SpecError, some_of

WORDS_BEFORE_A_NUMBER = r"^([^\W\d_]\D*?)[ ._(-]*\d+\)?\.\w+$"
# Cameras, programs and studies begin names with these.
_PREFIXES = {
    *("img", "image", "dsc", "dscn", "dscf", "pxl", "dji", "gopr", "pic", "picture", "photo"),
    *("screenshot", "frame", "scan", "capture", "untitled", "copy", "file", "tile", "patch"),
    *("cam", "camera", "vid", "video", "clip", "patient", "subject", "case", "slide", "id"),
}
_LEAST_MATCHED = 0.9
_LEAST_PICTURES = 3


def stated_labels(root: Path, splits: Mapping[str, SplitName], pattern: str) -> dict[str, str]:
    """Returns the label of each picture whose name has the pattern, and refuses if none has."""
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise SpecError("data.label_pattern", f"is not a regular expression: {error}") from None
    if groups != 1:
        raise SpecError("data.label_pattern", r"needs one group, as in ^(\d+)_ for 25_0_1.jpg")
    if not (labels := _labels_in_names(splits, pattern)):
        raise SpecError(
            "data.label_pattern", f"fits no picture of {root}, such as {basename(min(splits))}"
        )
    return labels


def _labels_in_names(splits: Mapping[str, SplitName], pattern: str) -> dict[str, str]:
    """Returns the label of each picture whose name has the pattern. `splits` has all pictures."""
    search = re.compile(pattern).search
    labels = {path: found[1] for path in splits if (found := search(basename(path))) and found[1]}
    known = {label for path, label in labels.items() if splits[path] == "train"}
    if pattern != WORDS_BEFORE_A_NUMBER or not known:
        return labels
    # Unlabelled test pictures may have the same form of name, as in test_1.jpg.
    labelled = {splits[path] for path, label in labels.items() if label in known}
    return {path: label for path, label in labels.items() if splits[path] in labelled}


def fits(pattern: str, paths: Iterable[str], classes: Collection[str]) -> bool:
    """Tells whether new pictures are named as the training pictures were."""
    labels = set(_labels_in_names(dict.fromkeys(paths, "test"), pattern).values())
    return (
        not set(map(class_name, labels)).isdisjoint(classes)
        if pattern == WORDS_BEFORE_A_NUMBER
        else bool(labels)
    )


def inferred_labels(root: Path, splits: Mapping[str, SplitName]) -> dict[str, str]:
    """Returns the labels if the names plainly have them, and refuses if they only may."""
    labels = _labels_in_names(splits, WORDS_BEFORE_A_NUMBER)
    counts = Counter(label for path, label in labels.items() if splits[path] == "train")
    if sum(not _is_prefix(label) for label in counts) < 2 or 2 * len(counts) > counts.total():
        return {}
    folders = set(map(dirname, labels))
    beside = sum(dirname(path) in folders for path in splits)
    if (
        len(labels) >= _LEAST_MATCHED * beside
        and min(counts.values()) >= _LEAST_PICTURES
        and not any(_is_prefix(label) or _is_abbreviation(label) for label in counts)
    ):
        return labels
    outcome = f"gives {len(labels):,} pictures in the classes {some_of(sorted(counts))}"
    raise AmbiguousError.between(
        f"{root} has no class folders or label file, and the files' names may or may not begin "
        f"with their labels.",
        {outcome: [f"data.label_pattern={WORDS_BEFORE_A_NUMBER}"]},
    )


def _is_prefix(label: str) -> bool:
    return is_generic(label) or is_only_a_split(label) or not _PREFIXES.isdisjoint(words(label))


def _is_abbreviation(label: str) -> bool:
    """Such a name is as likely a site, a camera or someone's initials as a class."""
    return label.isascii() and (len(label) < 3 or (label.isupper() and len(label) < 5))
