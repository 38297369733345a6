"""Works out the layout of a folder, and refuses where several are plausible."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from orchestrator.data.images import SplitName, TrainingReadOptions
from orchestrator.data.labels import naturally
from orchestrator.data.sources.folders.layout import (
    Assignment,
    FolderTree,
    above_splits,
    apply_layout,
    holds_no_class,
)
from orchestrator.data.sources.names import (
    are_splits,
    is_generic,
    is_only_a_split,
    split_mention,
    split_named,
    splits_among,
    words,
)
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.spec.data import DataSpec

_MOST_CHOICES = 4
# One folder of subfolders that holds more than this share of the pictures may be the dataset.
_DOMINANT = 2 / 3


def find_layout(
    root: Path, tree: FolderTree, data: DataSpec, earlier: TrainingReadOptions | None
) -> tuple[str, bool, InputError | None]:
    """Returns the layout, whether the user chose it, and the error if none could be inferred."""
    if stated := data.layout or (
        earlier and _fitting(earlier.stated_layout, tree, earlier.classes)
    ):
        return stated, True, None
    try:
        return _infer_layout(tree, str(root), data.exclude or ()), False, None
    except InputError as error:
        if earlier and (layout := _fitting(earlier.reading.layout, tree, earlier.classes)):
            return layout, False, None
        return "CLASS", False, error  # A label file may yet settle it.


def _infer_layout(root: FolderTree, what: str, excluded: Collection[str] = ()) -> str:
    """Returns the one layout that the folders' names and nesting support.

    `excluded` is what the spec leaves out already, which a suggested setting must keep.
    """
    try:
        return _layout_under(root, "")
    except _AmbiguousLayoutError as error:
        choices: dict[str, list[str]] = {}
        if error.excludable:
            paths = [*excluded, *(each.path for each in error.excludable)]
            left_out = some_of([f"{each.path}/" for each in error.excludable])
            choices[f"leaves out {left_out}"] = [
                f"data.exclude={json.dumps(paths, ensure_ascii=False)}"
            ]
        for layout in error.layouts:
            if outcome := _outcome(apply_layout(layout, root), root):
                choices.setdefault(outcome, [f"data.layout={layout}"])
        if not choices:
            raise InputError(f"{what}: {error.evidence}") from None
        raise AmbiguousError.between(f"{what}: {error.evidence}", choices) from None


def _fitting(layout: str | None, tree: FolderTree, classes: list[str]) -> str | None:
    """Returns the training data's layout, or that without its splits, if it gives known classes."""
    for each in [layout, layout.rpartition("SPLIT/")[2].removesuffix("/SPLIT")] if layout else ():
        found = {label for _, label in apply_layout(each, tree, classes).values()}
        if found and found.issubset(classes):
            return each
    return None


class _AmbiguousLayoutError(Exception):
    """Holds the evidence against the obvious layout, and the layouts and exclusions to offer."""

    def __init__(
        self,
        evidence: str,
        above: str,
        layouts: Iterable[str],
        excludable: Iterable[FolderTree] = (),
    ) -> None:
        self.evidence, self.excludable = evidence, list(excludable)
        self.layouts = [f"{above}{layout}" for layout in layouts]


def _layout_under(folder: FolderTree, above: str) -> str:
    """`above` is the part of the layout that leads to this folder."""
    top = folder.unwrapped()
    if splits := _split_folders(top, above):
        train = next(iter(sorted(splits, key=lambda name: splits[name] != "train")))
        if not (classes := top.children[train].unwrapped()).children:
            return f"{above}SPLIT/CLASS"
        return _class_layout(classes, f"{above}SPLIT/")
    holders = {name: each for name, each in top.children.items() if _has_splits(each)}
    if not holders:
        return _class_layout(top, above)
    inside = (split for each in holders.values() for split in above_splits(each).children.values())
    has_class_folders = any(len(split.unwrapped().children) > 1 for split in inside)
    others = {name: each for name, each in top.children.items() if name not in holders}
    if not has_class_folders and all(_is_split_only(each) for each in top.children.values()):
        _check_class_names(top, above, "CLASS/SPLIT")
        return f"{above}CLASS/SPLIT"
    if len(holders) == 1 and has_class_folders and all(map(_is_unlabelled, others.items())):
        ((name, holder),) = holders.items()
        return _layout_under(holder, f"{above}{name}/")
    deeper = [
        each for holder in holders.values() for each in holder.walk() if are_splits(each.children)
    ]
    paths = [each.path.removeprefix(top.path).lstrip("/") for each in deeper[:_MOST_CHOICES]]
    layouts = [
        *(f"{path}/SPLIT/CLASS" for path in paths),
        "ANY/SPLIT/CLASS",
        "CLASS/SPLIT",
        "CLASS",
    ]
    raise _AmbiguousLayoutError(
        f"there are splits inside {_listed(holders.values())}.", above, layouts
    )


def _split_folders(top: FolderTree, above: str) -> dict[str, SplitName]:
    """Returns the children that are splits, or nothing if the children are classes."""
    splits = splits_among(top.children)
    nested = {name: split for name, split in splits.items() if top.children[name].children}
    others = {name: each for name, each in top.children.items() if name not in splits}
    if not nested:
        return {}
    strange = sum(each.total for name, each in others.items() if not is_generic(name))
    outweigh = sum(top.children[name].total for name in splits) > strange
    trains = [name for name, split in nested.items() if split == "train"]
    if not (outweigh if are_splits(splits) else len(splits) == len(trains) == 1 and not strange):
        with_classes = [name for name in trains if len(top.children[name].unwrapped().children) > 1]
        are_several = outweigh and len(set(splits.values())) > 1
        if any(are_several or is_only_a_split(name) for name in with_classes):
            name = min(with_classes)
            beside = some_of(sorted(top.children.keys() - {name}))
            evidence = f"is '{name}' the training split, or a class beside {beside}?"
            raise _AmbiguousLayoutError(evidence, above, ["SPLIT/CLASS", "CLASS"])
        return {}
    for split, count in Counter(nested.values()).items():
        alike = [top.children[name] for name, each in nested.items() if each == split]
        if count > 1 and sum(len(each.unwrapped().children) > 1 for each in alike) > 1:
            evidence = f"several folders are named as the {split} split: {_listed(alike)}."
            raise _AmbiguousLayoutError(evidence, above, ["SPLIT/CLASS"], alike[1:])
    return splits


def _class_layout(top: FolderTree, above: str) -> str:
    """Takes the children as classes, unless what is inside them speaks against that."""
    classes = top.children
    inside = {name: each.unwrapped(classes).children for name, each in classes.items()}
    for name, subfolders in inside.items():
        if len(repeated := subfolders.keys() & classes.keys() - {name}) > 1:
            evidence = f"{classes[name].path}/ has {some_of(sorted(repeated))} inside it again."
            raise _AmbiguousLayoutError(
                evidence, above, [f"{name}/CLASS", "CLASS"], [classes[name]]
            )

    counts = Counter(name.casefold() for subfolders in inside.values() for name in subfolders)
    repeats = [
        (n, f) for each in inside.values() for n, f in each.items() if counts[n.casefold()] > 1
    ]
    shared = sorted(dict(repeats), key=naturally)
    if len(shared) > 1 and 2 * sum(each.total for _, each in repeats) >= top.total:
        evidence = f"{_listed(classes.values())} have the same subfolders: {some_of(shared)}."
        layouts = ["CLASS", "ANY/CLASS", f"{min(classes)}/CLASS", f"CLASS/{shared[0]}"]
        raise _AmbiguousLayoutError(evidence, above, layouts)
    if held_out := [f for n, f in repeats if is_only_a_split(n) and split_named(n) != "train"]:
        raise _AmbiguousLayoutError(
            f"{_listed(held_out)} may be a split.", above, ["CLASS"], held_out
        )
    # Subfolders with numbers in their names are patients, sessions or videos, and not classes.
    is_worded = not any(letter.isdecimal() for name in counts for letter in name)
    is_nested = not any(each.own for each in classes.values()) and len(counts) >= 1.5 * len(classes)
    if is_worded and is_nested and len(classes) > 1:
        evidence = f"all the pictures of {_listed(classes.values())} are in their subfolders."
        raise _AmbiguousLayoutError(evidence, above, ["CLASS", "ANY/CLASS"])

    _check_class_names(top, above, "CLASS")
    for name, each in classes.items():
        if len(classes) > 1 < len(inside[name]) and each.total - each.own > _DOMINANT * top.total:
            evidence = f"most of the pictures are in the subfolders of {each.path}/."
            raise _AmbiguousLayoutError(evidence, above, [f"{name}/CLASS", "CLASS"])
    return f"{above}CLASS"


def _check_class_names(top: FolderTree, above: str, layout: str) -> None:
    """Refuses folders that would be classes, but are named as splits or containers are."""
    classes = top.children
    if len(classes) > 1 and len(splits_among(classes)) == len(classes) and are_splits(classes):
        raise _AmbiguousLayoutError(
            f"{some_of(sorted(classes))} are splits, but there is no training split with class "
            f"folders in it; put each class's pictures in a folder, or name their labels in a CSV.",
            above,
            [layout],
        )
    odd = {name: classes[name] for name in classes if is_generic(name)} | _named_as_splits(top)
    if odd and len(classes) > 1:
        evidence = f"{_listed(odd.values())} may be no class, to judge by the name."
        layouts = [*(f"{name}/CLASS" for name in list(odd)[:_MOST_CHOICES]), "ANY/CLASS", layout]
        raise _AmbiguousLayoutError(
            evidence, above, layouts, odd.values() if len(classes) > len(odd) + 1 else ()
        )


def _named_as_splits(top: FolderTree) -> dict[str, FolderTree]:
    """A train is a vehicle, and `valid` is the opposite of `invalid`, so those may be classes."""
    classes = top.children
    mentions = {name: mention for name in classes if (mention := split_mention(name))}
    is_paired = any({"invalid", "not", "non", "no"} & set(words(name)) for name in classes)
    odd = [
        name
        for name, (split, rest) in mentions.items()
        if split != "train"
        and not (rest and words(name)[-1] != "test")
        and not (is_paired and "valid" in words(name))
    ]
    # Such as cats_train and cats_test.
    spelt = Counter(rest for _, rest in set(mentions.values()) if rest)
    odd += [name for name, mention in mentions.items() if spelt[mention.rest] > 1]
    return {name: classes[name] for name in odd}


def _has_splits(folder: FolderTree) -> bool:
    return any(are_splits(each.children) for each in folder.walk())


def _is_split_only(folder: FolderTree) -> bool:
    children = above_splits(folder).children
    return bool(children) and len(splits_among(children)) == len(children)


def _is_unlabelled(named: tuple[str, FolderTree]) -> bool:
    name, folder = named
    return holds_no_class(name) and len(folder.unwrapped().children) <= 1


def _outcome(assignment: Assignment, root: FolderTree) -> str | None:
    """Describes what a layout gives, or returns None if that is nothing to train on."""
    classes = sorted({label for _, label in assignment.values()}, key=naturally)
    if len(classes) < 2:
        return None
    count = sum(each.own for each in root.walk() if each.path in assignment)
    splits = ", with their splits" * (len({split for split, _ in assignment.values()}) > 1)
    first = min(assignment)
    return f"gives {count:,} pictures in the classes {some_of(classes)}{splits}, as in {first}/"


def _listed(folders: Iterable[FolderTree]) -> str:
    return some_of([f"{each.path}/" for each in folders])
