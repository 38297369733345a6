"""Chooses the files of a dataset that comes in shards, and gives each its split by its name."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Callable
from os.path import commonprefix
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from orchestrator.data.cache_folder import entry_holding
from orchestrator.data.images import SplitName, TrainingReadOptions
from orchestrator.data.labels import naturally
from orchestrator.data.sources.folders.exclusions import without_excluded
from orchestrator.data.sources.names import is_only_a_split, meaningful_words, splits_among
from orchestrator.data.sources.picture_index import walk
from orchestrator.errors import AmbiguousError, InputError, some_of
from orchestrator.spec.data import DataSpec

# This ends a shard's name: its number, as in train-00000-of-00002-5f1c9a.parquet, and its suffix.
_ENDING = re.compile(
    r"[-_.]\d{4,}[-_.](of[-_]\d|[0-9a-f]{8}).*|[-_.]?\d*(\.snappy|\.zstd|\.gz|\.tar)?\.\w+$",
    re.IGNORECASE,
)
_INNER_NUMBER = re.compile(r"(?<!\d)0\d+")
_MOST_CHOICES = 8


class Shard(NamedTuple):
    """Describes one file of a dataset."""

    file: Path
    name: str
    """Its path from the dataset's folder."""
    split: SplitName | None = None


class _Series(NamedTuple):
    """Stands for the shards that differ only in their numbers."""

    folder: PurePosixPath
    stem: str

    def __str__(self) -> str:
        return str(self.folder / f"{self.stem}*")


def shards_to_read(
    path: Path,
    is_shard: Callable[[str], bool],
    data: DataSpec,
    earlier: TrainingReadOptions | None,
    *,
    labelled: bool,
) -> tuple[list[Shard], list[str]]:
    """Returns the shards with their splits, and notes. Without `labelled`, it takes them all."""
    shards, notes = list_shards(path, is_shard, data, must_match=labelled and not earlier)
    shards, unused = with_splits(path, shards, data) if labelled else (shards, [])
    return shards, notes + unused


def list_shards(
    path: Path, is_shard: Callable[[str], bool], data: DataSpec, *, must_match: bool = False
) -> tuple[list[Shard], list[str]]:
    """Lists the file at `path`, or all shards under it but the excluded ones, with notes."""
    if not path.is_dir():
        return [Shard(path, path.name)], []
    names = [str(Path(file).relative_to(path)) for file in walk(str(path)) if is_shard(file)]
    names, notes = without_excluded(path, names, data.exclude, must_match=must_match)
    if not names:
        raise InputError(f"{path} holds no file that source: {data.source} reads")
    return [Shard(path / name, name) for name in sorted(names, key=naturally)], notes


def with_splits(path: Path, shards: list[Shard], data: DataSpec) -> tuple[list[Shard], list[str]]:
    """Gives the shards their splits, and refuses several datasets in one folder.

    Beside training shards, those that are named for no split are left out with a note.
    """
    series = {shard.name: _series_of(shard.name) for shard in shards}
    splits = _splits_of(set(series.values()))
    notes = []
    if data.exclude != []:
        if "train" in splits.values() and (others := sorted(set(series.values()) - set(splits))):
            notes.append(f"Left out, as named for no split: {some_of(list(map(str, others)))}.")
            shards = [shard for shard in shards if series[shard.name] in splits]
        _refuse_rivals(path, {each.name: series[each.name] for each in shards}, splits, data)
    return [shard._replace(split=splits.get(series[shard.name])) for shard in shards], notes


def _series_of(name: str) -> _Series:
    path = PurePosixPath(name)
    return _Series(path.parent, _INNER_NUMBER.sub("*", _ENDING.sub("", path.name)))


def _splits_of(series: set[_Series]) -> dict[_Series, SplitName]:
    """A name such as `test` goes before one that only mentions a split, such as `test_tubes`."""
    names = {each: [each.stem, *reversed(each.folder.parts)] for each in series}
    # A folder that holds all shards says nothing about any one of them.
    shared = set.intersection(*(set(each.folder.parts) for each in series))
    splits = splits_among({name for some in names.values() for name in some} - shared)
    found = {}
    for each, some in names.items():
        if named := sorted(filter(splits.get, some), key=lambda name: not is_only_a_split(name)):
            found[each] = splits[named[0]]
    return found


def _refuse_rivals(
    path: Path, shards: dict[str, _Series], splits: dict[_Series, SplitName], data: DataSpec
) -> None:
    """Refuses two series for one split, as the configs of a Hugging Face repository give."""
    by_split = defaultdict(list)
    for each in sorted(set(shards.values())):
        by_split[splits.get(each, "train")].append(each)
    for split, rivals in sorted(by_split.items(), key=lambda item: item[0] != "train"):
        folders = {each.folder for each in rivals}
        if len(rivals) == 1 or (len(folders) == 1 and splits.keys().isdisjoint(rivals)):
            continue
        choices = {
            f"reads {each}": [_setting_for(each, rivals, shards, path, data)]
            for each in rivals[:_MOST_CHOICES]
        }
        raise AmbiguousError.between(
            f"{path} has {len(rivals):,} sets of {split} files.",
            choices | {"reads them all as one dataset": ["data.exclude=[]"]},
        )


def _setting_for(
    chosen: _Series, rivals: list[_Series], shards: dict[str, _Series], path: Path, data: DataSpec
) -> str:
    """Names the chosen series' own folder if it has one, or else excludes the others."""
    # A folder in the cache, as of an archive, has no path that the user could name.
    if (home := _own_folder(chosen, rivals)) and not entry_holding(path):
        return f"data.path={path / home}"
    patterns = []
    for other in (each for each in rivals if each != chosen):
        if home := _own_folder(other, rivals):
            patterns.append(home)
            continue
        # A config's other splits go with it, as b-test does with b-train.
        kin = {each for each in shards.values() if _is_kin(each, other, chosen)}
        patterns += [text for each in sorted({other, *kin}) for text in _patterns(each, shards)]
    return f"data.exclude={json.dumps([*(data.exclude or ()), *patterns], ensure_ascii=False)}"


def _own_folder(series: _Series, rivals: list[_Series]) -> str | None:
    """Returns the outermost folder that holds this series and none of its rivals."""
    for folder in [*reversed(series.folder.parents), series.folder]:
        if sum(each.folder.is_relative_to(folder) for each in rivals) == 1:
            return None if is_only_a_split(folder.name) else str(folder)
    return None


def _is_kin(series: _Series, other: _Series, chosen: _Series) -> bool:
    own, theirs, ours = (meaningful_words([each.stem])[1] for each in (series, other, chosen))
    return series.folder == other.folder and own == theirs != ours


def _patterns(series: _Series, shards: dict[str, _Series]) -> list[str]:
    """Returns patterns that match this series and no other, as `test*` may match `test_hard`."""
    start = str(series).removesuffix("*")
    names = [name for name, each in shards.items() if each == series]
    for prefix in (start, commonprefix(names)):  # noqa: RUF071
        if sum(name.startswith(prefix) for name in shards) == len(names):
            return [f"{glob.escape(prefix)}*"]
    return list(map(glob.escape, names))
