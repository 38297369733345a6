"""Gives each folder the split and the class that a layout says it has.

A layout is written as folder levels, such as SPLIT/CLASS or CLASS/images. Besides CLASS and SPLIT,
a level is ANY or a folder's name. A folder that only wraps one other folder needs no level.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.data.images import SplitName
from orchestrator.data.labels import class_name
from orchestrator.data.sources.names import (
    are_splits,
    is_generic,
    is_only_a_split,
    splits_among,
)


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
                all(map(holds_no_class, children))
                or len(splits_among(children)) == len(children) == 1
            ):
                return  # As in test/test or test/images, whose pictures have no labels.
            for name, child in children.items():
                descend(child, rest, split, name)
        elif level == "SPLIT":
            children = above_splits(folder).children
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


def above_splits(folder: FolderTree) -> FolderTree:
    """Returns the folder, or the one that it wraps, whose children are splits."""
    chain = list(folder.wrapped())
    several = (each for each in chain if len(set(splits_among(each.children).values())) > 1)
    return next(several, None) or next((f for f in chain if splits_among(f.children)), folder)


def holds_no_class(name: str) -> bool:
    """Tells whether a folder is named as unlabelled pictures are, such as images or test."""
    return is_generic(name) or is_only_a_split(name) or name.lower() == "unknown"
