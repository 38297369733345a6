"""Reads WebDataset shards: tar files in which `key.jpg` has its label in `key.cls` or the like."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from io import BufferedReader
from itertools import islice
from pathlib import Path
from posixpath import dirname
from sys import intern
from typing import Any

from orchestrator.data.cache_folder import unpacked_once
from orchestrator.data.images import SourceContents, SourcePart, SplitName, TrainingReadOptions
from orchestrator.data.picture_files import PackedPicture, Picture
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.folders.layout import splits_by_folder
from orchestrator.data.sources.names import are_splits
from orchestrator.data.sources.packed.shard_files import Shard, list_shards, shards_to_read
from orchestrator.data.sources.packed.typed_columns import (
    UNLABELLED,
    TypedRows,
    distinct_names,
    labelled_contents,
)
from orchestrator.data.sources.packed.unpacking import (
    TAR_SUFFIXES,
    Unpacker,
    opened_tar,
    tar_members,
)
from orchestrator.data.sources.picture_index import walk
from orchestrator.data.sources.tables.columns import Columns
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

MAX_LABEL_BYTES = 1 << 20
_LABEL_ENDINGS = ("cls", "json", "txt")
_CLASS_NAMES_FILE = "classnames.txt"
_MEMBERS_LOOKED_AT, _BYTES_LOOKED_AT = 64, 1 << 24
# Longer values, such as captions, are dropped so that the memory does not grow with them.
_LONGEST_TEXT, _LONGEST_LIST = 1000, 5000


@dataclass(slots=True)
class _Sample:
    """Holds the files of a shard that share a key."""

    shard: Shard
    key: str
    pictures: dict[str, PackedPicture] = field(default_factory=dict)
    """By their endings, such as `jpg` or `depth.png`."""
    values: dict[str, Any] = field(default_factory=dict)
    """The content of `key.cls` and `key.txt` by their endings, and the fields of `key.json`."""


def looks_like_a_shard(file: Path) -> bool:
    """Tells whether a tar file begins with pictures that each have a file of labels."""
    endings: dict[str, set[str]] = {}
    if file.name.lower().endswith(TAR_SUFFIXES):
        # Whichever reader comes next explains a file that cannot be opened.
        with suppress(InputError, OSError), opened_tar(file) as archive:
            for member in islice(tar_members(archive), _MEMBERS_LOOKED_AT):
                key, ending = _key_and_ending(member.name)
                if member.isreg() and key:
                    endings.setdefault(key, set()).add(ending)
                # To pass a member of a compressed file takes as long as to unpack it.
                if file.suffix != ".tar" and member.offset_data + member.size > _BYTES_LOOKED_AT:
                    break
    samples = [each for each in endings.values() if any(is_picture(f".{end}") for end in each)]
    labelled = sum(not each.isdisjoint(_LABEL_ENDINGS) for each in samples)
    has_classes = bool(samples) and any("cls" in each for each in endings.values())
    return has_classes or 2 * labelled > len(samples)


def read_webdataset(
    path: Path, data: DataSpec, earlier: TrainingReadOptions | None = None, *, labelled: bool = True
) -> SourceContents:
    """Lists the images of a shard or a folder. Without `labelled`, it needs no labels."""
    shards, notes = shards_to_read(path, _is_tar, data, earlier, labelled=labelled)
    samples = [each for shard in shards for each in _samples(shard, path, labelled=labelled)]
    ending = _picture_ending(path, samples, data, earlier.reading if earlier else ReadOptions())
    pictures: list[Picture] = []
    names, kept, lacking = [], [], []
    for sample in samples:
        if (own := ending or next(iter(sample.pictures), None)) in sample.pictures:
            pictures.append(sample.pictures[own])
            names.append(f"{sample.shard.name}/{sample.key}.{own}")
            kept.append(sample)
        else:
            lacking.append(f"{sample.shard.name}/{sample.key}")
    if not kept:
        raise InputError(f"{path} holds no pictures")
    if not labelled:
        return SourceContents([SourcePart("test", pictures, [], names)])

    notes += [f"Left out, as they have no picture: {some_of(lacking)}."] * bool(lacking)
    classes = _name_classes(path, kept)
    columns = list(dict.fromkeys(name for sample in kept for name in sample.values))
    splits: list[SplitName | None] = [sample.shard.split for sample in kept]
    if len(set(splits)) == 1:
        splits = list(splits_by_folder([sample.key for sample in kept]))
    rows = TypedRows(
        path,
        pictures,
        names,
        splits,
        columns,
        values=lambda name: (sample.values.get(name) for sample in kept),
        class_names={"cls": classes} if classes else {},
        format_labels=["cls"],
    )
    if "cls" not in columns and not (data.label_column or earlier):
        _refuse_class_folders(path, kept, columns)
    contents = labelled_contents(rows, data, earlier)
    reading, files = contents.reading.updated(path_column=ending), webdataset_files(path, data)
    return replace(contents, notes=notes + contents.notes, reading=reading, files=files)


def webdataset_files(path: Path, data: DataSpec) -> list[str]:
    """Lists the files that the data rests on, without opening any."""
    shards, _ = list_shards(path, _is_tar, data)
    return [*(str(shard.file) for shard in shards), str(path / _CLASS_NAMES_FILE)]


def _is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def _key_and_ending(name: str) -> tuple[str, str]:
    """WebDataset divides a name at its first dot. A hidden file has no key."""
    folder, slash, file = name.removeprefix("./").rpartition("/")
    stem, _, ending = file.partition(".")
    return folder + slash + stem if stem else "", ending.lower()


def _members(shard: Shard, source: Path) -> Iterator[tuple[str, PackedPicture]]:
    """Yields each file's name and place. Only a compressed shard needs to be unpacked for that."""
    file = shard.file
    with opened_tar(file) as archive:
        if isinstance(archive.fileobj, BufferedReader):
            for member in tar_members(archive):
                if member.isreg() and not member.issparse():
                    yield member.name, PackedPicture(str(file), member.offset_data, member.size)
                elif not member.isdir():
                    raise InputError(f"{file}: '{member.name}' is a link, a device or sparse")
            return
    unpack = partial(Unpacker(file, file.stat().st_size).unpack, file)
    folder = unpacked_once(source, shard.name, [file], unpack)
    for each in walk(str(folder)):
        yield each.removeprefix(f"{folder}/"), PackedPicture(each, 0, Path(each).stat().st_size)


def _samples(shard: Shard, source: Path, *, labelled: bool) -> list[_Sample]:
    samples: dict[tuple[str, int], _Sample] = {}
    seen: Counter[str] = Counter()
    for name, place in _members(shard, source):
        key, ending = _key_and_ending(name)
        if not key or not (is_picture(name) or (labelled and ending in _LABEL_ENDINGS)):
            continue
        # A name that comes again belongs to another sample, as when shards were joined.
        seen[name] += 1
        sample = samples.setdefault((key, seen[name]), _Sample(shard, key))
        if is_picture(name):
            sample.pictures[ending] = place
        else:
            sample.values |= _values(f"{shard.file}/{name}", ending, place)
    return list(samples.values())


def _values(name: str, ending: str, place: PackedPicture) -> dict[str, Any]:
    if place.size > MAX_LABEL_BYTES:
        raise InputError(f"{name} has more than {MAX_LABEL_BYTES:,} bytes, the limit for labels")
    try:
        text = place.read().decode("utf-8-sig").strip()
        value = json.loads(text) if ending == "json" else text
    except (ValueError, RecursionError):
        raise InputError(f"{name} is not {'JSON' if ending == 'json' else 'UTF-8 text'}") from None
    fields = value if isinstance(value, dict) else {ending: value}
    return {intern(key): each for key, each in fields.items() if _may_be_a_label(each)}


def _may_be_a_label(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT
    items = value if isinstance(value, list) else [value]
    return len(items) <= _LONGEST_LIST and not any(isinstance(each, list | dict) for each in items)


def _picture_ending(
    path: Path, samples: list[_Sample], data: DataSpec, trained: ReadOptions
) -> str | None:
    """Returns the ending of the pictures to read, or None if no sample has more than one."""
    if not data.path_column and all(len(sample.pictures) <= 1 for sample in samples):
        return None
    endings = sorted({ending for sample in samples for ending in sample.pictures})
    if (named := Columns(path, endings, data, trained).named("path_column")) is not None:
        return endings[named]
    choices = {f"reads the .{each} files": [f"data.path_column={each}"] for each in endings[:8]}
    raise AmbiguousError.between(f"{path} has several pictures for one key.", choices)


def _name_classes(path: Path, samples: list[_Sample]) -> list[str] | None:
    """Replaces the numbers in `cls` by the lines of a classnames.txt, and returns those."""
    if not (file := path / _CLASS_NAMES_FILE).is_file():
        return None
    try:
        classes = distinct_names([*filter(str.strip, file.read_text("utf-8-sig").splitlines())])
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text") from None
    names = {str(number): name for number, name in enumerate(classes)}
    for sample in samples:
        if (number := str(sample.values.pop("cls", UNLABELLED))) in names:
            sample.values["cls"] = names[number]
        elif number != str(UNLABELLED):
            raise InputError(f"{file} names {len(classes):,} classes, but not the label {number}")
    return classes


def _refuse_class_folders(path: Path, samples: list[_Sample], columns: list[str]) -> None:
    """A tar of class folders may have a caption or boxes beside each picture, and is no shard."""
    folders = {dirname(sample.key).rpartition("/")[2] for sample in samples}
    if path.is_dir() or not columns or len(folders) < 2 or are_splits(folders):
        return
    choices = {f"takes '{each}'": [f"data.label_column={each}"] for each in columns[:8]}
    raise AmbiguousError.between(
        f"{path} has pictures in the folders {some_of(sorted(folders))}, each with a file that "
        f"may be its label.",
        {"takes the folders as the classes": ["data.source=archive"]} | choices,
    )
