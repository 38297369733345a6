"""Tells what the name of a folder, file or column says about the images in it."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from orchestrator.data.images import SplitName

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation", "holdout"), "test"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
_MASK_WORDS = {"mask", "masks", "segmentation", "segmentations", "gt", "groundtruth"}
_ANNOTATION_WORDS = {*_MASK_WORDS, "label", "labels", "annotation", "annotations", "truth"}
# These add nothing to a split's name, as in training_set, test_v2 or TrainData.
_FILLERS = {*_IMAGE_WORDS, "set", "data", "dataset", "split", "folder", "dir", "v"}
_CONTAINER_WORDS = {*_FILLERS, "photos", "pictures", "list", "metadata"}
_JOINED = re.compile(rf"({'|'.join(_SPLIT_WORDS)})({'|'.join(_FILLERS)})")
# People give these names to folders that hold pictures of several classes, or of none.
_GENERIC_WORDS = {
    *_IMAGE_WORDS,
    *("data", "dataset", "datasets", "archive", "extra"),
    *("unlabeled", "unlabelled", "unsorted", "pred", "predict", "prediction", "predictions"),
    *("sample", "samples", "example", "examples", "preview", "previews", "thumbnails", "thumbs"),
    *("docs", "figures", "assets", "results", "outputs", "backup", "tmp", "temp", "augmented"),
    *("annotations", "labels", "masks", "runs", "logs", "checkpoints"),
}
_NUMBERED_WORDS = {"batch", "part", "fold", "shard", "chunk", "set", "split"}
_LIST_WORDS = {"meta", "metadata", "splits", "lists", "imagesets", "annotations", "labels"}


class SplitNameMatch(NamedTuple):
    """Describes a split's word inside a name, such as `seg_test`."""

    split: SplitName
    rest: tuple[str, ...]
    """The other words that mean something. If there are any, the name may be that of a class."""


def words(name: str) -> list[str]:
    """Splits `TrainSet_v2` into train, set, v and 2."""
    found = [word.lower() for word in _WORD.findall(name)]
    return [each for word in found for each in _apart(word)]


def plain(name: str) -> str:
    """Drops case and punctuation, so that `File Name`, `file_name` and `filename` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(maxsize=1024)
def split_mention(name: str) -> SplitNameMatch | None:
    """Finds the split that a name mentions, or returns None if it has none or several."""
    found = words(name)
    splits = {_SPLIT_WORDS[word] for word in found if word in _SPLIT_WORDS}
    rest = (w for w in found if w not in _SPLIT_WORDS and w not in _FILLERS and not w.isdecimal())
    return SplitNameMatch(splits.pop(), tuple(rest)) if len(splits) == 1 else None


def split_named(name: str) -> SplitName | None:
    """Returns the split of such names as Train, valid, seg_test and training_set."""
    return mention.split if (mention := split_mention(name)) else None


def is_only_a_split(name: str) -> bool:
    """Is true of `test` and `test_set`, and not of `test_tube`."""
    return (mention := split_mention(name)) is not None and not mention.rest


def splits_among(names: Iterable[str]) -> dict[str, SplitName]:
    """Gives the split of each name that mentions one."""
    found = {name: split for name in names if (split := split_named(name))}
    # Beside a test split, such as a competition's private one, these serve for validation.
    evaluation = [name for name in found if {"eval", "evaluation", "public"} & set(words(name))]
    others = {split for name, split in found.items() if name not in evaluation}
    if "test" in others and "validation" not in others:
        found |= dict.fromkeys(evaluation, "validation")
    return found


def are_splits(names: Iterable[str]) -> bool:
    """Tells whether several splits are among the names, spelt alike as seg_train and seg_test."""
    splits = splits_among(names)
    rests = {mention.rest for name in splits if (mention := split_mention(name))}
    return len(set(splits.values())) > 1 and len(rests - {(), ("public",), ("private",)}) <= 1


def is_generic(name: str) -> bool:
    """Tells whether a name, such as `images` or `batch2`, is unlikely to be that of a class."""
    found = words(name)
    letters = [word for word in found if not word.isdecimal()]
    if len(letters) == 1 < len(found) and letters[0] in _NUMBERED_WORDS:
        return True
    if letters[-1:] and letters[-1] in ("prediction", "predictions", "unlabeled", "unlabelled"):
        return True
    # ALL in capitals is a kind of leukaemia, and a class in several medical sets.
    meaning = set(letters) - {"v", "to", "seg", "all"}
    return meaning <= _GENERIC_WORDS and (bool(meaning) or name in ("all", "All"))


def class_like(names: Collection[str]) -> dict[str, str]:
    """Returns the folders' names that may be classes, each with the class that it would be.

    Numbered parts, such as `skin_images_1` and `skin_images_2`, would be one class.
    """
    splits = splits_among(names) if are_splits(names) else {}
    return {
        name: name if _IMAGE_WORDS.isdisjoint(words(name)) else re.sub(r"\d", "", name)
        for name in names
        if name and not (name in splits or is_generic(name))
    }


def split_of_path(path: str) -> SplitName | None:
    """Returns the split that the last name on a path to mention one does, as in val/labels.csv."""
    return next(filter(None, map(split_named, reversed(path.split("/")))), None)


def holds_annotations(name: str) -> bool:
    """Tells whether a folder, such as `meta`, has the lists for pictures that lie outside it."""
    return name.lower() in _LIST_WORDS


def meaningful_words(names: Iterable[str]) -> tuple[SplitName | None, tuple[str, ...]]:
    """Returns the split that the names mention and their other words, less ones like `images`."""
    found = [word for name in names for word in words(name) if word not in _CONTAINER_WORDS]
    splits = [_SPLIT_WORDS[word] for word in found if word in _SPLIT_WORDS]
    return splits[0] if splits else None, tuple(w for w in found if w not in _SPLIT_WORDS)


def may_hold_masks(name: str) -> bool:
    """Tells whether a folder's name has a word such as `masks`, `labels` or `GT`."""
    return not _ANNOTATION_WORDS.isdisjoint(words(name))


def is_mask(name: str) -> bool:
    """Is true of `masks` and `train_masks`, and not of `face_mask_photos`."""
    found = [word for word in words(name) if word not in _SPLIT_WORDS]
    return bool(found) and _MASK_WORDS.issuperset(found)


def _apart(word: str) -> tuple[str, ...]:
    return joined.groups() if (joined := _JOINED.fullmatch(word)) else (word,)
