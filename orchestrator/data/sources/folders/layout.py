"""Works out what each level of folders means, and refuses where that is open to doubt.

A layout is written as folder levels, such as SPLIT/CLASS or CLASS/images. Besides CLASS and SPLIT,
a level is ANY or a folder's name. A folder that only wraps one other folder needs no level.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.data.images import SplitName
from orchestrator.data.labels import class_name, naturally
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

_MOST_CHOICES = 4
# One folder of subfolders that holds more than this share of the pictures may be the dataset.
_DOMINANT = 2 / 3


@dataclass
class FolderTree:
    """Describes a folder that has pictures in it, or somewhere under it."""

    path: str = ""
    """From the data's root, with slashes."""
    own: int = 0
    """The pictures that lie directly in it."""
    children: dict[str, "FolderTree"] = field(default_factory=dict)

    @classmethod
    def of(cls, pictures: Iterable[str]) -> "FolderTree":
        """Builds the folders from the pictures' paths."""
        root = cls()
        for path, count in Counter(each.rpartition("/")[0] for each in pictures).items():
            folder = root
            for name in filter(None, path.split("/")):
                inner = f"{folder.path}/{name}".lstrip("/")
                folder = folder.children.setdefault(class_name(name), cls(inner))
            folder.own += count
        return root

    @cached_property
    def total(self) -> int:
        """Counts the pictures at any depth."""
        return self.own + sum(child.total for child in self.children.values())

    def walk(self) -> Iterator["FolderTree"]:
        """Yields this folder and all under it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def wrapped(self, classes: Collection[str] = ()) -> Iterator["FolderTree"]:
        """Yields this folder, and then each that lies alone inside, as unpacking leaves them."""
        yield self
        if len(self.children) == 1:
            ((name, child),) = self.children.items()
            if child.children and name not in classes:
                yield from child.wrapped(classes)

    def unwrapped(self, classes: Collection[str] = ()) -> "FolderTree":
        """Returns the innermost folder that `wrapped` yields."""
        return list(self.wrapped(classes))[-1]


Assignment = dict[str, tuple[SplitName, str]]
"""The split and the class of the pictures in each folder, by its path."""


def apply_layout(layout: str, root: FolderTree, classes: Collection[str] = ()) -> Assignment:
    """Gives each folder that fits the layout its split and class.

    The known `classes` tell a split's only class from a folder that merely wraps the classes.
    """
    found: Assignment = {}
    known = set(classes)

    def descend(folder: FolderTree, levels: list[str], split: SplitName, label: str) -> None:
        if not levels:
            found.update({each.path: (split, label) for each in folder.walk() if each.own})
            return
        level, *rest = levels
        if level == "CLASS":
            children = folder.unwrapped(known).children
            if split == "train":
                known.update(children)
            elif known.isdisjoint(children) and (
                all(map(_holds_no_class, children))
                or len(splits_among(children)) == len(children) == 1
            ):
                return  # As in test/test or test/images, whose pictures have no labels.
            for name, child in children.items():
                descend(child, rest, split, name)
        elif level == "SPLIT":
            children = _above_splits(folder).children
            # Training comes first, since its classes tell a wrapper from a class in the others.
            for name, each in sorted(splits_among(children).items(), key=lambda x: x[1] != "train"):
                descend(children[name], rest, each, label)
        elif level == "ANY":
            for child in folder.unwrapped().children.values():
                descend(child, rest, split, label)
        elif holder := next((f for f in folder.wrapped() if class_name(level) in f.children), None):
            descend(holder.children[class_name(level)], rest, split, label)

    descend(root, layout.strip("/").split("/"), "train", "")
    return found


def infer_layout(root: FolderTree, what: str, excluded: Collection[str] = ()) -> str:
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


def splits_by_folder(paths: Sequence[str], classes: Collection[str] = ()) -> list[SplitName]:
    """Gives each picture the split of the first folder on its path that is one of several."""
    paths = [path.replace("\\", "/") for path in paths]
    siblings = (each.children for each in FolderTree.of(paths).walk() if are_splits(each.children))
    named = {n: s for some in siblings for n, s in splits_among(some).items() if n not in classes}
    folders = [path.rpartition("/")[0] for path in paths]
    found = {
        folder: next(filter(None, map(named.get, class_name(folder).split("/"))), None)
        for folder in set(folders)
    }
    return [found[folder] or "train" for folder in folders]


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
    inside = (split for each in holders.values() for split in _above_splits(each).children.values())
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


def _above_splits(folder: FolderTree) -> FolderTree:
    """Returns the folder, or the one that it wraps, whose children are splits."""
    chain = list(folder.wrapped())
    several = (each for each in chain if len(set(splits_among(each.children).values())) > 1)
    return next(several, None) or next((f for f in chain if splits_among(f.children)), folder)


def _has_splits(folder: FolderTree) -> bool:
    return any(are_splits(each.children) for each in folder.walk())


def _is_split_only(folder: FolderTree) -> bool:
    children = _above_splits(folder).children
    return bool(children) and len(splits_among(children)) == len(children)


def _is_unlabelled(named: tuple[str, FolderTree]) -> bool:
    name, folder = named
    return _holds_no_class(name) and len(folder.unwrapped().children) <= 1


def _holds_no_class(name: str) -> bool:
    return is_generic(name) or is_only_a_split(name) or name.lower() == "unknown"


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
