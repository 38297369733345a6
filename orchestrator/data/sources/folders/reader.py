"""Reads a folder of pictures, with labels from its subfolders, its tables or its files' names."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from posixpath import basename, dirname, normpath

from orchestrator.data.images import SourceContents, SourcePart, SplitName, TrainingReadOptions
from orchestrator.data.leave_out import is_the_list
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.folders.exclusions import without_excluded
from orchestrator.data.sources.folders.file_names import (
    WORDS_BEFORE_A_NUMBER,
    fits,
    inferred_labels,
    stated_labels,
)
from orchestrator.data.sources.folders.label_files import LabelFiles, Place
from orchestrator.data.sources.folders.label_tables import (
    label_tables,
    read_tables,
    with_listed_splits,
    with_other_splits,
)
from orchestrator.data.sources.folders.layout import FolderTree, apply_layout, splits_by_folder
from orchestrator.data.sources.folders.layout_inference import find_layout
from orchestrator.data.sources.names import class_like, is_generic, is_only_a_split, plain
from orchestrator.data.sources.picture_index import walk
from orchestrator.data.sources.tables.label_columns import LABEL_NAMES, USUAL_LABELS
from orchestrator.data.sources.tables.table import TABLE_SUFFIXES
from orchestrator.errors import AmbiguousError, InputError, SpecError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import COLUMNS, DataSpec

# Hugging Face's image folders keep their labels under this name.
_METADATA = "metadata.csv"
# A table that lacks more than this share of the pictures in class folders may not be their labels.
_MOST_UNLISTED = 0.1
_NO_LABEL_IN_NAME = "their names have no label"


def read_folder(
    root: Path, data: DataSpec, earlier: TrainingReadOptions | None = None
) -> SourceContents:
    """Lists a folder's pictures with their labels and splits, or refuses it as ambiguous."""
    return _FolderReader(root, data, earlier).read()


class _FolderReader:
    """Decides where a folder's labels are: in tables, in its subfolders, or in its files' names."""

    def __init__(self, root: Path, data: DataSpec, earlier: TrainingReadOptions | None) -> None:
        self.root, self.data, self.earlier = root, data, earlier
        self.prefix = os.path.join(root, "")  # noqa: PTH118
        # A list of pictures to leave out would look like a list of labels or of a split.
        files = [
            path[len(self.prefix) :] for path in walk(str(root)) if not is_the_list(path, data)
        ]
        kept, self.notes = without_excluded(root, files, data.exclude, must_match=not earlier)
        self.excluded = set(files) - set(kept)
        pictures = list(filter(is_picture, kept))
        self.other_files = list(filterfalse(is_picture, kept))
        if not pictures:
            raise InputError(f"{root} holds no pictures")
        tree = FolderTree.of(pictures)
        self.layout, is_stated, self.layout_error = find_layout(root, tree, data, earlier)
        assignment = apply_layout(self.layout, tree, earlier.classes if earlier else ())
        self.places = {path: assignment.get(dirname(path)) for path in pictures}
        self.classes = sorted({label for _, label in assignment.values()})
        self.knows_classes = bool(
            earlier and self.classes and set(self.classes) <= set(earlier.classes)
        )
        """Whether the subfolders are classes that the model was trained on."""
        self.gives_labels = not self.layout_error and (
            is_stated or self.knows_classes or len(self.classes) > 1
        )
        """Whether the subfolders alone would do as the labels."""
        ignores_tables = is_stated and not data.label_file
        self.tables = LabelFiles(root, [] if ignores_tables else self.other_files, self.places)
        self.has_class_folders = is_stated or self.knows_classes or self._look_like_classes()

    def read(self) -> SourceContents:
        contents, why = self._read_labelled()
        listed = {name for part in contents.parts for name in part.names}
        used = set(contents.files)
        unused = [file for file in self.other_files if self.prefix + file not in used]
        tables = [file for file in unused if file in self.tables.listings]
        left_out = {
            why: [path for path in self.places if path not in listed],
            "not needed for the labels": tables,
            "not named as pictures": [file for file in unused if file not in self.tables.listings],
        }
        notes = [
            f"Left out, as {why}: {some_of(names)}." for why, names in left_out.items() if names
        ]
        return replace(contents, notes=contents.notes + self.notes + notes)

    def _read_labelled(self) -> tuple[SourceContents, str]:
        """Returns the labelled pictures, and the reason why any others are left out."""
        if self.data.label_pattern and self.data.label_file:
            raise SpecError("data.label_pattern", "cannot be used together with data.label_file")
        pattern = self.data.label_pattern or self._trained_pattern()
        if pattern and (named := self._read_names(pattern)):
            return named, _NO_LABEL_IN_NAME
        if tables := self._stated_tables() or self._found_tables():
            names = list(dict.fromkeys(map(basename, tables)))
            return self._read_tables(tables), f"not in {some_of(names)}"
        if not (self.gives_labels or self.has_class_folders):
            if named := self._read_names(None):
                return named, _NO_LABEL_IN_NAME
        elif self.tables.findings:
            file, finding = min(self.tables.findings.items())
            raise self._ambiguous_table(
                file, f"gives the pictures {finding} that the folders do not"
            )
        return self._read_subfolders(), "in no class folder"

    def _trained_pattern(self) -> str | None:
        """Returns the training data's pattern for file names, if these names fit it."""
        if not self.earlier or self.knows_classes or self.data.label_file:
            return None
        pattern = self.earlier.reading.label_pattern
        return pattern if pattern and fits(pattern, self.places, self.earlier.classes) else None

    def _look_like_classes(self) -> bool:
        """Tells folders such as cat and dog from ones such as images, part2 or train and test."""
        listed = {path for each in self.tables.listings.values() for path in each.paths}
        by_layout = {path: place[1] for path, place in self.places.items() if place}
        by_parent = {path: basename(dirname(path)) for path in self.places if self.layout_error}
        # A repository has a few pictures outside its dataset, and their folders are no classes.
        most_strays = max(0.01 * len(self.places), min(5, 0.1 * len(self.places)))
        for folders in (by_layout, by_parent):
            classes = class_like(set(folders.values()))
            found = {path: classes[name] for path, name in folders.items() if name in classes}
            sizes = sorted(Counter(found.values()).values())
            spanned = {name for path, name in found.items() if path in listed}
            if len(spanned) > 1 or sum(sizes[:-1]) > most_strays:
                return True
        return False

    def _stated_tables(self) -> list[str]:
        """Returns the table that the spec names, or that training read, with its other splits."""
        if stated := self.data.label_file:
            file = self.tables.relative(str(self.root / normpath(stated)))
            if not (self.root / file).is_file():
                raise SpecError("data.label_file", f"there is no {stated} in {self.root}")
            return with_other_splits(file, self.tables)
        trained = self.earlier.reading if self.earlier else ReadOptions()
        if trained.label_column and trained.label_file in self.tables.listings:
            with suppress(AmbiguousError):
                if trained.label_file in (tables := label_tables(self.tables, self.data)):
                    return tables
            return with_other_splits(trained.label_file, self.tables)
        return []

    def _found_tables(self) -> list[str]:
        """Beside class folders, a metadata.csv is the only table that is used unasked."""
        metadata = [file for file in self.other_files if basename(file) == _METADATA]
        informative = [
            self.tables.listings[file] for file in metadata if file in self.tables.findings
        ]
        prefers_metadata = any(
            self.has_class_folders or each.names_its_labels for each in informative
        )
        if metadata and (prefers_metadata or self._stated_column()):
            return metadata
        may_use_tables = not self.has_class_folders or self._stated_column()
        return label_tables(self.tables, self.data) if may_use_tables else []

    def _stated_column(self) -> str | None:
        """Returns a key of the spec that names a column, if any does."""
        return next((key for key in COLUMNS if getattr(self.data, key)), None)

    def _read_tables(self, tables: list[str]) -> SourceContents:
        """Reads the tables, and refuses where class folders may as well be the labels."""
        listings = [self.tables.listings[file] for file in tables if file in self.tables.listings]
        is_relabelled = any(
            self.tables.findings.get(each.file) == "labels"
            or (each.label_options and not self.has_class_folders)
            for each in listings
        )
        by_folder = self.gives_labels and not is_relabelled
        try:
            contents = read_tables(
                self.tables,
                tables,
                self.excluded,
                self.data,
                self.earlier,
                labels_by_folder=by_folder,
            )
        except AmbiguousError as error:
            if not self.has_class_folders or self.data.label_file:
                raise
            raise AmbiguousError(f"{error}\n  --set data.layout=CLASS  ignores that file") from None
        if not self.has_class_folders or self.data.label_file:
            return contents
        listed = {name for part in contents.parts for name in part.names}
        unlisted = sum(bool(place) for path, place in self.places.items() if path not in listed)
        if not self.layout_error and unlisted > _MOST_UNLISTED * len(self.places):
            found = f"lists only {len(listed):,} of the {len(self.places):,} pictures"
            raise self._ambiguous_table(tables[0], found)
        column = contents.reading.label_column or ""
        usual = ("", *LABEL_NAMES, "y") if self.layout_error else ("", *USUAL_LABELS)
        is_usual = isinstance(column, str) and plain(column) in usual
        if not (self.data.label_column or self.earlier or is_usual):
            raise self._ambiguous_table(tables[0], f"has a column '{column}' that may be the label")
        return contents

    def _read_names(self, pattern: str | None) -> SourceContents | None:
        """Without a pattern, it returns None unless the names plainly have labels."""
        paths = list(self.places)
        splits, lists = splits_by_folder(paths), list[str]()
        if self.data.split_column is None:
            splits, lists = with_listed_splits(self.tables, paths, splits)
        by_path = dict(zip(paths, splits, strict=True))
        labels = (
            stated_labels(self.root, by_path, pattern)
            if pattern
            else inferred_labels(self.root, by_path)
        )
        places = {path: (by_path[path], label) for path, label in labels.items()}
        reading = ReadOptions(
            label_pattern=pattern or WORDS_BEFORE_A_NUMBER, label_file=some_of(lists) or None
        )
        return self._contents(places, reading, lists) if places else None

    def _read_subfolders(self) -> SourceContents:
        if self.layout_error:
            raise self.layout_error
        if stated := self._stated_column():
            raise SpecError(f"data.{stated}", f"is for a table, and {self.root} has no label file")
        if not self.classes and self.data.layout:
            example = min(self.places)
            raise SpecError("data.layout", f"fits no picture of {self.root}, such as {example}")
        is_container = all(is_generic(name) or is_only_a_split(name) for name in self.classes)
        if not self.classes or (is_container and not self.gives_labels):
            raise self._no_labels()
        places, files = dict(self.places), []
        if all(place[0] == "train" for place in places.values() if place):
            listed = self.tables.listed_splits(list(self.tables.listings))
            if listed.overlapping:
                found = "gives the pictures splits that the folders do not"
                raise self._ambiguous_table(listed.overlapping[0], found)
            places = {p: at and (listed.splits.get(p, "train"), at[1]) for p, at in places.items()}
            files = listed.files
        for file, labelled in self.tables.unplaced_labels():
            if any(places[path] not in (None, place) for path, place in labelled.items()):
                raise self._ambiguous_table(
                    file, "gives the pictures other labels than another file"
                )
            places |= labelled
            files = list(dict.fromkeys([*files, file]))
        reading = ReadOptions(layout=self.layout, label_file=some_of(files) or None)
        return self._contents(places, reading, files)

    def _contents(
        self, places: Mapping[str, Place], reading: ReadOptions, files: list[str]
    ) -> SourceContents:
        found: dict[SplitName, dict[str, str]] = defaultdict(dict)
        for path, place in places.items():
            if place:
                found[place[0]][path] = place[1]
        parts = [
            SourcePart(
                split, [self.prefix + path for path in labels], [*labels.values()], [*labels]
            )
            for split, labels in found.items()
        ]
        return SourceContents(parts, reading=reading, files=[self.prefix + file for file in files])

    def _no_labels(self) -> InputError:
        tables = [file for file in self.other_files if file.lower().endswith(TABLE_SUFFIXES)]
        return InputError(
            f"{self.root} has no class folders"
            + (f", and no labels for its pictures were found in {some_of(tables)}" * bool(tables))
            + "; put each class's pictures in a folder, or set data.label_file or "
            "data.label_pattern"
        )

    def _ambiguous_table(self, file: str, found: str) -> InputError:
        """Builds the refusal that offers to read a table, or to ignore it for the folders."""
        choices = {}
        if len(self.classes) > 1:
            outcome = f"ignores it, and gives the classes {some_of(self.classes)}"
            choices[outcome] = [f"data.layout={self.layout}"]
        if file not in self.tables.listings or self.tables.listings[file].columns:
            choices["reads that file"] = [f"data.label_file={file}"]
        question = f"{self.root}: {file} {found}."
        return AmbiguousError.between(question, choices) if choices else InputError(question)
