"""Gives each class or tag one name, and turns the labels into the array that training takes."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from orchestrator.data.images import (
    SPLITS,
    Indices,
    Label,
    Labels,
    SourceContents,
    SourcePart,
    TrainingReadOptions,
)
from orchestrator.errors import AmbiguousError, InputError, SpecError, some_of
from orchestrator.runs.per_image import LabelValue
from orchestrator.spec.data import DataSpec, TaskName

MAX_CLASSES = 5_000
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
MISSING = re.compile(r"nan|-?inf|n/a|null|#.+", re.IGNORECASE)
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")

ClassNames = list[str] | dict[str, str] | None


def class_name(label: str) -> str:
    """Normalises a name, as macOS spells an accent in two parts and a file name may be bytes."""
    return unicodedata.normalize("NFC", label.encode(errors="replace").decode())


def values_of(label: Label) -> tuple[str, ...]:
    """Returns a label's class, tags or numbers as a tuple."""
    return (label,) if isinstance(label, str) else label


def label_value(label: Labels, classes: Sequence[str]) -> LabelValue:
    """Turns one image's encoded label back into its class, its tags or its numbers."""
    if label.ndim == 0:
        return classes[int(label)]
    if label.dtype == bool:
        return list(compress(classes, label))
    return dict(zip(classes, label.tolist(), strict=True)) if len(label) > 1 else float(label[0])


def distinct_values(labels: Iterable[Label]) -> set[str]:
    """Returns every class, tag or number that occurs in the labels."""
    return {value for label in set(labels) for value in values_of(label)}


def with_class_names(
    contents: SourceContents, data: DataSpec, earlier: TrainingReadOptions | None = None
) -> SourceContents:
    """Replaces each label by the name of its class, so that one class has one spelling."""
    if contents.task == "regression":
        return contents
    found = distinct_values([*contents.labels(), *(contents.classes or ())])
    spelt = {label: class_name(label) for label in found}
    labels, naming = set(spelt.values()), data.class_names
    if naming is None and earlier and not contents.classes:
        naming = _inherited_naming(labels, earlier)
    names = _named(labels, naming)
    others = labels - names.keys()
    if isinstance(stated := data.class_names, list) and (unnamed := others.difference(stated)):
        raise SpecError(
            "data.class_names",
            f"names the labels 0 to {len(stated) - 1}, but not {quoted(unnamed)}",
        )
    # A spreadsheet or pandas writes 1 as 1.0 as soon as its column has a gap.
    for number, spellings in _alike({*others, *(earlier.classes if earlier else ())}, _number):
        known = [name for name in spellings if earlier and name in earlier.classes]
        names |= {name: (*known, number)[0] for name in spellings if name not in known}
    if not earlier:
        _refuse_lookalikes({names.get(label, label) for label in others}, naming)
        _refuse_missing_values(others if contents.reading.label_column else set())

    final = {label: names.get(name, name) for label, name in spelt.items()}
    in_order = contents.classes and [final[label] for label in contents.classes]

    def renamed(label: Label) -> Label:
        return final[label] if isinstance(label, str) else tuple(sorted({final[x] for x in label}))

    return replace(
        contents.relabelled(renamed),
        classes=list(map(class_name, stated)) if isinstance(stated, list) else in_order,
        reading=contents.reading.updated(class_names=in_order or naming),
    )


def find_classes(contents: SourceContents, what: str) -> list[str]:
    """Returns the classes, tags or targets of the training split, and refuses others elsewhere."""
    if not (training := contents.labels("train")):
        raise InputError(f"{what} has no training images")
    if contents.task != "multiclass" and len(set(training)) == 1:
        raise InputError(
            f"{what} gives every training image the same label, so there is nothing to learn"
        )
    if contents.task == "regression":
        return contents.classes or []
    found = {split: distinct_values(contents.labels(split)) for split in SPLITS}
    classes = list(dict.fromkeys(contents.classes or sorted(found["train"], key=naturally)))
    for split, names in found.items():
        if unknown := names.difference(classes):
            raise InputError(
                f"{what}: the {split} split has classes that training lacks: {quoted(unknown)}"
            )
    if len(classes) < 2 and contents.task == "multiclass":
        raise InputError(
            f"{what} has only the class '{classes[0]}'; a classifier needs two or more"
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{what} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    return classes


def encode_labels(parts: Sequence[SourcePart], classes: Sequence[str], task: TaskName) -> Labels:
    """Returns the labels of all parts as one array, and refuses a class or tag that is unknown."""
    labels = [label for part in parts for label in part.labels]
    if task == "regression":
        return np.array(labels, np.float64)
    numbers = {name: index for index, name in enumerate(classes)}
    if unknown := distinct_values(labels) - numbers.keys():
        raise _unknown_classes(unknown, classes)
    found = np.array([numbers[value] for label in labels for value in values_of(label)], np.int64)
    if task == "multiclass":
        return found
    flags = np.zeros((len(labels), len(classes)), bool)
    flags[np.repeat(np.arange(len(labels)), list(map(len, labels))), found] = True
    return flags


def label_ids(labels: Labels) -> Indices:
    """Gives each image one number, which is the same for images with the same label."""
    if labels.ndim == 1:
        return labels
    rows = np.ascontiguousarray(np.packbits(labels, axis=1) if labels.dtype == bool else labels)
    return np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)[1]


def _unknown_classes(unknown: Collection[str], classes: Sequence[str]) -> InputError:
    message = f"the model does not know the classes {quoted(unknown)}; it has {some_of(classes)}"
    if all(_number(label).isdecimal() for label in unknown):
        example = json.dumps(sorted(classes)[:5], ensure_ascii=False)
        message += (
            f". Name the numbers from 0 upwards, in the order in which they were given out, as in "
            f"--set 'data.class_names={example[:-1]}{', ...' * (len(classes) > 5)}]'"
        )
    return InputError(message)


def naturally(name: str) -> tuple[list[str | int], str]:
    """Returns a key that sorts 2 before 10."""
    pieces = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _named(labels: Iterable[str], naming: ClassNames) -> dict[str, str]:
    """Returns the new name of each label that `naming` covers."""
    pairs = naming.items() if isinstance(naming, dict) else enumerate(naming or ())
    names = {class_name(str(label)): class_name(name) for label, name in pairs}
    found = {label: names.get(label) or names.get(_number(label)) for label in labels}
    return {label: name for label, name in found.items() if name}


def _inherited_naming(labels: set[str], earlier: TrainingReadOptions) -> ClassNames:
    """Numbers stand for classes only where the training data said which is which."""
    naming = earlier.reading.class_names
    if not labels.issubset(earlier.classes):
        return naming
    names = _named(labels, naming)
    if names.keys() == labels and any(label != name for label, name in names.items()):
        raise AmbiguousError.between(
            f"the labels {quoted(labels)} are names of classes, and also labels that were "
            f"renamed for training.",
            {
                "takes them as they are": ["data.class_names={}"],
                "renames them": [f"data.class_names={json.dumps(names, ensure_ascii=False)}"],
            },
        )
    return None


def _refuse_lookalikes(names: set[str], naming: ClassNames) -> None:
    alike = [each for _, each in _alike(names, _plain_spelling)]
    if not alike:
        return
    stated = naming if isinstance(naming, dict) else {}
    merged = stated | {name: each[-1] for each in alike for name in each[:-1]}
    kept = stated | {name: name for each in alike for name in each[:-1]}
    pairs = [" and ".join(f"'{name}'" for name in each) for each in alike]
    raise AmbiguousError.between(
        f"the labels {some_of(pairs)} may be one class that is spelt in two ways.",
        {
            "merges them": [f"data.class_names={json.dumps(merged, ensure_ascii=False)}"],
            "keeps them apart": [f"data.class_names={json.dumps(kept, ensure_ascii=False)}"],
        },
    )


def _plain_spelling(name: str) -> str:
    name = unicodedata.normalize("NFKC", name)
    # Single letters may well differ by case alone, as in a set of handwritten characters.
    return _BETWEEN_WORDS.sub(" ", name.casefold().strip(" .\0") or name) if len(name) > 1 else name


def _refuse_missing_values(names: set[str]) -> None:
    """Refuses NaN and the like among numbers. Among words, NA may well be a class."""
    missing = {name for name in names if MISSING.fullmatch(name)}
    if missing and all(_number(name).lstrip("-").isdecimal() for name in names - missing):
        kept = json.dumps({name: name for name in missing})
        raise InputError(
            f"the label {quoted(missing)} stands for a missing value. Remove or label those "
            f"images or, if it is a class, add --set 'data.class_names={kept}'"
        )


def _alike(names: Iterable[str], key: Callable[[str], str]) -> list[tuple[str, list[str]]]:
    """Returns each key that several names share, with those names."""
    found = defaultdict(list)
    for name in sorted(names):
        found[key(name)].append(name)
    return [(shared, each) for shared, each in found.items() if len(each) > 1]


def _number(label: str) -> str:
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(label)) else label


def quoted(names: Collection[str]) -> str:
    """Lists the first few labels for a message."""
    return some_of([f"'{name}'" for name in sorted(names, key=naturally)])
