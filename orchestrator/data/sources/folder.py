"""Reads a folder of pictures, with labels and splits from its subfolders or its metadata.csv."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from posixpath import basename, dirname

import numpy as np

from orchestrator.data.images import Contents, Earlier, Part, SplitName
from orchestrator.data.labels import class_name
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.exclusions import without_excluded
from orchestrator.data.sources.label_files import contradicting_files
from orchestrator.data.sources.layout import Assignment, Folder, apply_layout, infer_layout
from orchestrator.data.sources.listing import read_csv
from orchestrator.data.sources.names import are_splits, splits_among
from orchestrator.errors import AmbiguousError, InputError, SpecError, some_of
from orchestrator.runs.records.data import Reading
from orchestrator.spec.data import COLUMNS, DataSpec

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
# Hugging Face's image folders keep their labels under this name.
_METADATA = "metadata.csv"


def is_our_folder(names: Collection[str]) -> bool:
    """Tells a run or a cache entry by its files. People keep those inside their data folder."""
    return ("run.json" in names and "spec.yaml" in names) or (
        ".lock" in names and "pixels" in names
    )


def walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields all files but clutter, in order. It follows links unless they lead in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as found:
        entries = {entry.name: entry for entry in found}
    if above and is_our_folder(entries):
        return
    for name in sorted(entries):
        if name[0] == "." or name.lower() in _CLUTTER:
            continue
        if entries[name].is_dir():
            yield from walk(entries[name].path, above | {real})
        else:
            yield entries[name].path


def read_folder(root: Path, data: DataSpec, earlier: Earlier | None = None) -> Contents:
    """Lists a folder's pictures with their classes and splits, or refuses it as ambiguous."""
    start = os.path.join(root, "")  # noqa: PTH118
    files = [path[len(start) :] for path in walk(str(root))]
    kept, notes = without_excluded(root, files, data.exclude, must_match=not earlier)
    pictures, others = list(filter(is_picture, kept)), list(filterfalse(is_picture, kept))
    if not pictures:
        raise InputError(f"{root} holds no pictures")
    tree = Folder.tree(pictures)
    try:
        layout, doubt = _layout(root, tree, data, earlier), None
    except InputError as error:
        # A label file may yet settle it.
        layout, doubt = "CLASS", error
    assignment = apply_layout(layout, tree, earlier.classes if earlier else ())
    places = {path: assignment.get(path.rpartition("/")[0]) for path in pictures}

    findings = {} if data.layout else dict(contradicting_files(root, others, places))
    tables = [file for file in others if basename(file) == _METADATA]
    if findings.keys() & tables or (tables and any(getattr(data, key) for key in COLUMNS)):
        excluded = set(files).difference(kept)
        contents = _read_metadata(root, tree, tables, excluded, data, earlier)
        listed = {name for part in contents.parts for name in part.names}
        unused = {f"not in {_METADATA}": [path for path in pictures if path not in listed]}
    elif findings:
        raise _ignored_file(root, *min(findings.items()), layout, assignment, earlier)
    elif doubt:
        raise doubt
    else:
        contents = _read_subfolders(root, places, layout, data)
        unused = {"in no class folder": [path for path, place in places.items() if not place]}
    unused["not named as pictures"] = [f for f in others if start + f not in contents.files]
    notes += [f"Left out, as {why}: {some_of(names)}." for why, names in unused.items() if names]
    return replace(contents, notes=contents.notes + notes)


def _layout(root: Path, tree: Folder, data: DataSpec, earlier: Earlier | None) -> str:
    try:
        return data.layout or infer_layout(tree, str(root), data.exclude or ())
    except InputError:
        # What was decided for the training data settles the doubt, if it gives known classes.
        if earlier and (layout := earlier.reading.layout):
            for each in (layout, layout.rpartition("SPLIT/")[2].removesuffix("/SPLIT")):
                found = {label for _, label in apply_layout(each, tree, earlier.classes).values()}
                if found and found <= set(earlier.classes):
                    return each
        raise


def _read_subfolders(
    root: Path, places: dict[str, tuple[SplitName, str] | None], layout: str, data: DataSpec
) -> Contents:
    if stated := next((key for key in COLUMNS if getattr(data, key)), None):
        raise SpecError(f"data.{stated}", f"is for a CSV, and {root} has no {_METADATA}")
    found: dict[SplitName, dict[str, str]] = defaultdict(dict)
    for path, place in places.items():
        if place:
            found[place[0]][path] = place[1]
    if not found and data.layout:
        raise SpecError("data.layout", f"fits no picture of {root}, such as {min(places)}")
    if not found:
        raise InputError(f"{root} has no class folders; put each class's pictures in a folder")
    start = os.path.join(root, "")  # noqa: PTH118
    parts = [
        Part(split, [start + path for path in labels], list(labels.values()), list(labels))
        for split, labels in found.items()
    ]
    return Contents(parts, reading=Reading(layout=layout))


def _read_metadata(
    root: Path,
    tree: Folder,
    tables: list[str],
    excluded: set[str],
    data: DataSpec,
    earlier: Earlier | None,
) -> Contents:
    """The folders still give the splits, unless a column does."""
    parts, each = [], [read_csv(root / table, data, earlier) for table in tables]
    siblings = (folder.children for folder in tree.walk() if are_splits(folder.children))
    split_names = {name: split for some in siblings for name, split in splits_among(some).items()}
    for contents in each:
        for part in contents.parts:
            names = [os.path.relpath(path, root) for path in part.images]
            splits = {
                folder: part.split
                if contents.reading.split_column
                else _split_of(folder, split_names)
                for folder in set(map(dirname, names))
            }
            rows = defaultdict(list)
            for row, name in enumerate(names):
                if name not in excluded:
                    rows[splits[dirname(name)]].append(row)
            named = replace(part, names=names)
            parts += [named.taken(np.array(chosen), split) for split, chosen in rows.items()]
    reading = each[0].reading.updated(label_file=some_of(tables), picture_folder=None)
    files = [str(root / table) for table in tables]
    return Contents(parts, notes=each[0].notes, reading=reading, files=files)


def _split_of(folder: str, split_names: dict[str, SplitName]) -> SplitName:
    splits = (split_names.get(class_name(name)) for name in folder.split("/"))
    return next(filter(None, splits), "train")


def _ignored_file(
    root: Path,
    file: str,
    finding: str,
    layout: str,
    assignment: Assignment,
    earlier: Earlier | None,
) -> InputError:
    choices = {}
    if len(classes := sorted({label for _, label in assignment.values()})) > 1:
        choices[f"ignores it, and gives the classes {some_of(classes)}"] = [f"data.layout={layout}"]
    question = f"{root}: {file} gives the pictures {finding} that the folders do not."
    if not file.lower().endswith((".csv", ".tsv")):
        question += " To use it, save it as a CSV with a header."
    elif earlier:
        question += " To use it, name that file instead of the folder."
    else:
        choices["reads that file"] = ["data.source=csv", f"data.path={root / file}"]
    return AmbiguousError.between(question, choices) if choices else InputError(question)
