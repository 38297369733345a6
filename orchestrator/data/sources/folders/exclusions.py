"""Leaves out the pictures that are no images of the dataset, such as masks or a second copy."""

import filecmp
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import translate
from pathlib import Path, PurePosixPath

from orchestrator.data.labels import class_name
from orchestrator.data.pictures import has_few_colours, is_picture, read_each
from orchestrator.data.placeholders import download_originals
from orchestrator.data.sources.folders.layout import FolderTree
from orchestrator.data.sources.names import may_hold_masks
from orchestrator.errors import SpecError, some_of

_MASK_ENDING = re.compile(r"[ _.-](mask|gt|seg|segmentation|label)([ _-]?\d+)?$", re.IGNORECASE)
_LONGEST_ENDING = 18
_COMPARED_FILES = 20


def without_excluded(
    root: Path, files: list[str], patterns: Sequence[str] | None, *, must_match: bool
) -> tuple[list[str], list[str]]:
    """Returns the files that stay, and a note on each kind that is left out.

    The files are paths from `root`. With an empty list of patterns, all of them stay.
    """
    if patterns is not None and not patterns:
        return files, []
    notes = []

    def leave_out(why: str, paths: set[str], shown: list[str]) -> None:
        nonlocal files
        files = [each for each in files if each not in paths]
        notes.append(f"Left out, as {why}: {some_of(shown)} ({len(paths):,} in all).")

    for pattern in patterns or ():
        name = class_name(pattern).strip("/")
        # A folder's own name may have brackets, which would be a set of letters in a pattern.
        rule = re.compile(
            "|".join([translate(name), translate(f"{name}/*"), re.escape(f"{name}/")])
        )
        if named := {path for path in files if rule.match(class_name(path))}:
            leave_out("data.exclude says", named, [pattern])
        elif must_match:
            raise SpecError("data.exclude", f"'{pattern}' matches no file under {root}")
    pictures = list(filter(is_picture, files))
    tree = FolderTree.of(pictures)
    found = {
        "a second copy": _nested_copies(root, tree, pictures),
        "masks": _mask_folders(root, tree, pictures),
    }
    for why, folders in found.items():
        starts = tuple(f"{folder.path}/" for folder in folders)
        if starts and (inside := {path for path in files if path.startswith(starts)}):
            # A folder of annotations may have the label files beside its masks.
            inside = inside.intersection(pictures) if why == "masks" else inside
            leave_out(why, inside, list(starts))
    if (masks := _mask_files(pictures).intersection(files)) and _look_like_masks(root, masks):
        leave_out("masks", masks, sorted(masks))
    return files, notes


def _mask_folders(root: Path, tree: FolderTree, pictures: list[str]) -> Iterator[FolderTree]:
    """Finds folders that are named for masks, mirror the files around them, and look like masks."""
    for parent in tree.walk():
        for name, folder in parent.children.items():
            if not may_hold_masks(name):
                continue
            around = [path for path in pictures if path.startswith(parent.path)]
            inside = {path for path in around if path.startswith(f"{folder.path}/")}
            others = {PurePosixPath(path).stem for path in around if path not in inside}
            stems = (_MASK_ENDING.sub("", PurePosixPath(path).stem) for path in inside)
            is_mirror = 2 * sum(stem in others for stem in stems) > len(inside)
            if is_mirror and _look_like_masks(root, inside):
                yield folder


def _look_like_masks(root: Path, paths: Collection[str]) -> bool:
    """Tells masks from photos of people who wear one, by how few colours they have."""
    sample = sorted(paths)[:: max(1, len(paths) // _COMPARED_FILES)]
    answers = list(read_each(has_few_colours, [str(root / path) for path in sample]))
    return 2 * answers.count(True) > len(answers)


def _mask_files(pictures: list[str]) -> set[str]:
    """Finds files such as scan_mask.png beside scan.png."""
    stems = [path.rpartition(".")[0] for path in pictures]
    named = {
        path: stem[: ending.start()]
        for path, stem in zip(pictures, stems, strict=True)
        if (ending := _MASK_ENDING.search(stem, len(stem) - _LONGEST_ENDING))
    }
    known = set(stems) if named else set()
    return {path for path, original in named.items() if original in known}


def _nested_copies(root: Path, tree: FolderTree, pictures: list[str]) -> Iterator[FolderTree]:
    """Finds a folder that repeats the files around it, as unpacking twice leaves it."""
    top = tree.unwrapped()
    for name, child in top.children.items():
        inner = child.unwrapped(top.children)
        if not inner.children or not inner.children.keys() <= top.children.keys() - {name}:
            continue
        outer = {
            path: f"{top.path}{path.removeprefix(inner.path)}".lstrip("/")
            for path in pictures
            if path.startswith(f"{inner.path}/")
        }
        sample = list(outer)[:: max(1, len(outer) // _COMPARED_FILES)]
        if set(pictures).issuperset(outer.values()) and all(
            _are_equal(str(root / path), str(root / outer[path])) for path in sample
        ):
            yield child


def _are_equal(first: str, second: str) -> bool:
    download_originals([first, second])
    return filecmp.cmp(first, second, shallow=False)
