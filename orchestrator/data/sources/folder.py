"""Reads a folder of pictures, with labels and splits from its subfolders or its metadata.csv."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from posixpath import basename

from orchestrator.data.images import SourceContents, SourcePart, SplitName, TrainingReadOptions
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.columns import USUAL_LABELS
from orchestrator.data.sources.csv_reader import read_csv
from orchestrator.data.sources.exclusions import without_excluded
from orchestrator.data.sources.label_files import LabelFiles, Place
from orchestrator.data.sources.layout import (
    Assignment,
    FolderTree,
    apply_layout,
    infer_layout,
    splits_by_folder,
)
from orchestrator.data.sources.table import plain
from orchestrator.errors import AmbiguousError, InputError, SpecError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import COLUMNS, DataSpec

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
# Hugging Face's image folders keep their labels under this name.
_METADATA = "metadata.csv"
_MOST_UNLISTED = 0.1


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


def read_folder(
    root: Path, data: DataSpec, earlier: TrainingReadOptions | None = None
) -> SourceContents:
    """Lists a folder's pictures with their classes and splits, or refuses it as ambiguous."""
    start = os.path.join(root, "")  # noqa: PTH118
    files = [path[len(start) :] for path in walk(str(root))]
    kept, notes = without_excluded(root, files, data.exclude, must_match=not earlier)
    pictures, others = list(filter(is_picture, kept)), list(filterfalse(is_picture, kept))
    if not pictures:
        raise InputError(f"{root} holds no pictures")
    tree = FolderTree.tree(pictures)
    layout, is_stated, doubt = _find_layout(root, tree, data, earlier)
    assignment = apply_layout(layout, tree, earlier.classes if earlier else ())
    places = {path: assignment.get(path.rpartition("/")[0]) for path in pictures}

    label_files = LabelFiles(root, [] if is_stated else others, places)
    tables = [file for file in others if basename(file) == _METADATA]
    names_columns = any(getattr(data, key) for key in COLUMNS)
    if label_files.findings.keys() & tables or (tables and names_columns):
        is_relabelled = bool(doubt) or "labels" in label_files.findings.values()
        folder_labels = None if is_relabelled else places
        contents = _read_metadata(
            root, tables, set(files) - set(kept), folder_labels, data, earlier
        )
        listed = {name for part in contents.parts for name in part.names}
        unused = {f"not in {_METADATA}": [path for path in pictures if path not in listed]}
        in_classes = sum(bool(places[path]) for paths in unused.values() for path in paths)
        if not doubt and in_classes > _MOST_UNLISTED * len(pictures):
            found = f"lists only {len(listed):,} of the {len(pictures):,} pictures"
            raise _ignored_file(root, tables[0], found, layout, assignment, earlier)
        column = contents.reading.label_column or ""
        if not (doubt or data.label_column or earlier or plain(column) in ("", *USUAL_LABELS)):
            found = f"has a column '{column}' that may be the label"
            raise _ignored_file(root, tables[0], found, layout, assignment, earlier)
    elif label_files.findings:
        file, finding = min(label_files.findings.items())
        found = f"gives the pictures {finding} that the folders do not"
        raise _ignored_file(root, file, found, layout, assignment, earlier)
    elif doubt:
        raise doubt
    else:
        contents = _read_subfolders(root, places, layout, label_files, data)
        unused = {"in no class folder": [path for path, place in places.items() if not place]}
    unused["not named as pictures"] = [f for f in others if start + f not in contents.files]
    notes += [f"Left out, as {why}: {some_of(names)}." for why, names in unused.items() if names]
    return replace(contents, notes=contents.notes + notes)


def _find_layout(
    root: Path, tree: FolderTree, data: DataSpec, earlier: TrainingReadOptions | None
) -> tuple[str, bool, InputError | None]:
    """Returns the layout, whether the user chose it, and the doubt about it if there is one."""
    if stated := data.layout or (
        earlier and _fitting(earlier.stated_layout, tree, earlier.classes)
    ):
        return stated, True, None
    try:
        return infer_layout(tree, str(root), data.exclude or ()), False, None
    except InputError as doubt:
        if earlier and (layout := _fitting(earlier.reading.layout, tree, earlier.classes)):
            return layout, False, None
        return "CLASS", False, doubt  # A metadata file may yet settle it.


def _fitting(layout: str | None, tree: FolderTree, classes: list[str]) -> str | None:
    """Returns the training data's layout, or that without its splits, if it gives known classes."""
    for each in [layout, layout.rpartition("SPLIT/")[2].removesuffix("/SPLIT")] if layout else ():
        found = {label for _, label in apply_layout(each, tree, classes).values()}
        if found and found.issubset(classes):
            return each
    return None


def _read_subfolders(
    root: Path, places: dict[str, Place], layout: str, label_files: LabelFiles, data: DataSpec
) -> SourceContents:
    if stated := next((key for key in COLUMNS if getattr(data, key)), None):
        raise SpecError(f"data.{stated}", f"is for a CSV, and {root} has no {_METADATA}")
    found: dict[SplitName, dict[str, str]] = defaultdict(dict)
    for path, place in places.items():
        if place:
            found[label_files.splits.get(path, place[0])][path] = place[1]
    if not found and data.layout:
        raise SpecError("data.layout", f"fits no picture of {root}, such as {min(places)}")
    if not found:
        raise InputError(f"{root} has no class folders; put each class's pictures in a folder")
    start = os.path.join(root, "")  # noqa: PTH118
    parts = [
        SourcePart(split, [start + path for path in labels], list(labels.values()), list(labels))
        for split, labels in found.items()
    ]
    lists = label_files.split_lists
    reading = ReadOptions(layout=layout, label_file=some_of(lists) or None)
    return SourceContents(parts, reading=reading, files=[start + file for file in lists])


def _read_metadata(
    root: Path,
    tables: list[str],
    excluded: set[str],
    places: dict[str, Place] | None,
    data: DataSpec,
    earlier: TrainingReadOptions | None,
) -> SourceContents:
    """Reads the tables. The folders give the splits, and `places` the labels, that they lack."""
    try:
        read = [read_csv(root / t, data, earlier, needs_labels=places is None) for t in tables]
    except AmbiguousError as error:
        raise AmbiguousError(f"{error}\n  --set data.layout=CLASS  ignores that file") from None
    parts = [
        replace(part, names=[os.path.relpath(path, root) for path in part.images])
        for contents in read
        for part in contents.parts
    ]
    reading = read[0].reading.updated(label_file=some_of(tables), picture_folder=None)
    by_folder = iter(splits_by_folder([name for part in parts for name in part.names]))
    divided = []
    for part in parts:
        found = [(places or {}).get(name) for name in part.names]
        labels = [own or (p[1] if p else "") for own, p in zip(part.labels, found, strict=True)]
        splits = [part.split if reading.split_column else next(by_folder) for _ in labels]
        rows = zip(splits, labels, part.names, strict=True)
        kept = [split if label and name not in excluded else None for split, label, name in rows]
        divided += replace(part, labels=labels).divided(kept)
    files = [str(root / table) for table in tables]
    return SourceContents(divided, notes=read[0].notes, reading=reading, files=files)


def _ignored_file(
    root: Path,
    file: str,
    found: str,
    layout: str,
    assignment: Assignment,
    earlier: TrainingReadOptions | None,
) -> InputError:
    choices = {}
    if len(classes := sorted({label for _, label in assignment.values()})) > 1:
        choices[f"ignores it, and gives the classes {some_of(classes)}"] = [f"data.layout={layout}"]
    question = f"{root}: {file} {found}."
    if not file.lower().endswith((".csv", ".tsv")):
        question += " To use it, save it as a CSV with a header."
    elif earlier:
        question += " To use it, name that file instead of the folder."
    else:
        choices["reads that file"] = ["data.source=csv", f"data.path={root / file}"]
    return AmbiguousError.between(question, choices) if choices else InputError(question)
