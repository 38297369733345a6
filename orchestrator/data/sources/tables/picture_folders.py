"""Finds the folder in which a table's paths start, and the file that each id stands for.

Datasets often number their pictures, so the same names may be in the folder of another split, or of
masks. Among such folders one is chosen only if its name, or the documented default, says so.
"""

import os
import re
from contextlib import suppress
from itertools import compress, islice, takewhile
from pathlib import Path, PureWindowsPath

from orchestrator.data.images import SplitName
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.names import is_mask, meaningful_words, split_of_path, splits_among
from orchestrator.data.sources.picture_index import PictureIndex
from orchestrator.errors import AmbiguousError, InputError, some_of

_SAMPLE = 50
_MOST_SEARCHED = 200
# A folder that has more than this share of the pictures may be the right one, with some missing.
_LEAST_FOUND = 0.6


class CsvPictureFinder:
    """Looks for some of a CSV's pictures in the folders near it, or in the one that is stated."""

    def __init__(
        self,
        paths: list[str],
        file: Path,
        stated: Path | None,
        usual: Path | None,
        pictures: PictureIndex,
    ) -> None:
        """`usual` is where the training pictures were, if this is later data."""
        self.paths, self.file = [path.replace("\\", "/") for path in paths], file
        self.pictures = pictures
        distinct_paths = list(dict.fromkeys(self.paths))
        sample, first = distinct_paths[:: max(1, len(distinct_paths) // _SAMPLE)], self.paths[0]
        # Paths from another machine lose the folders that are not here.
        is_foreign = first.startswith("/") or bool(PureWindowsPath(first).drive)
        levels = zip(*(p.split("/")[:-1] for p in self.paths), strict=False) if is_foreign else ()
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        near = [stated] if stated else [file.parent, *_subfolders(file.parent), usual]
        # Counts the sample's pictures in each folder, with `cut` leading folders off the paths.
        hits = {
            (folder, cut): self._count(folder, cut, sample)
            for cut in range(shared + 1)
            for folder in filter(None, near)
        }
        if not stated and (pictures.is_complete or not any(hits.values())):
            hits |= self._further_hits(sample)
        self.best, self.cut = max(hits, key=hits.__getitem__)
        # Folders that lead to the same files, as through a link, are one candidate.
        least = _LEAST_FOUND * len(sample)
        distinct: dict[tuple[str, ...], Path] = {}
        for (folder, cut), count in hits.items():
            if cut == self.cut and count > least:
                files = [
                    f
                    for path in _joined(folder, cut, sample[:3])
                    for f in self._files(path) or [path]
                ]
                distinct.setdefault(tuple(map(os.path.realpath, files)), folder)
        self.candidates = list(distinct.values())
        self.incomplete = {f: n for (f, cut), n in hits.items() if cut == self.cut and n <= least}

    def files_in(self, folder: Path) -> list[str]:
        """Returns each row's file. One folder serves all, so none is matched to a namesake."""
        files = _joined(folder, self.cut, self.paths)
        for row, path in enumerate(files):
            if not is_picture(path) and (found := self._files(path)):
                files[row] = _only(found, self.paths[row])
        return files

    def choose(self, split: SplitName | None, *, is_training: bool) -> Path:
        """Picks the candidate for rows of this split, or refuses with a setting for each."""
        named_for = {
            f: meaningful_words(self._names(f)) for f in (*self.candidates, *self.incomplete)
        }
        stem = meaningful_words([re.sub("labels?", "", self.file.stem)])
        wanted = {(split, ()), *[stem] * (stem[0] in (None, split))} - {(None, ())}
        found = [f for f in self.candidates if not any(map(is_mask, self._names(f)))]
        found = found or self.candidates
        named = [f for f in found if named_for[f] in wanted]
        # A folder that is named for these rows may be meant, even if their pictures are missing.
        rivals = [f for f, count in self.incomplete.items() if count or not is_training]
        rivals = [f for f in rivals if f.name not in self.paths[0].split("/")]
        if found and not named and (lacking := [f for f in rivals if named_for[f] in wanted]):
            raise self.ambiguous("names pictures that its own folder lacks", found + lacking)
        if len(found) <= 1:
            return found[0] if found else self.best
        usual = [f for f in found if self._names(f) in ((), ("images",), (self.file.stem,))]
        likely = named
        if is_training and split in (None, "train"):
            unnamed = [f for f in found if set(splits_among(self._names(f)).values()) <= {"train"}]
            likely = [f for f in found if f in named or f in usual] or unnamed
        if len(likely) == 1:
            return likely[0]
        raise self.ambiguous("names pictures that are in several folders", found)

    def ambiguous(self, why: str, folders: list[Path]) -> AmbiguousError:
        """Builds the refusal that offers each of these folders."""
        choices = {
            f"reads {'/'.join(self._names(each)) or '.'}/": [f"data.picture_folder={each}"]
            for each in folders[:5]
        }
        return AmbiguousError.between(f"{self.file} {why}.", choices)

    def _files(self, path: str) -> list[str]:
        """Returns the files at a path, which may be several if it lacks its extension."""
        if is_picture(path) and not self.pictures.is_complete:
            return [path] * os.path.isfile(path)  # noqa: PTH113
        if not is_picture(path) and os.path.isfile(path):  # noqa: PTH113
            return [path]
        return self.pictures.matches(os.path.abspath(path))  # noqa: PTH100

    def _count(self, folder: Path, cut: int, sample: list[str]) -> int:
        return sum(bool(self._files(path)) for path in _joined(folder, cut, sample))

    def _further_hits(self, sample: list[str]) -> dict[tuple[Path, int], int]:
        """Tries the folders, at any depth, in which a few of the paths would lead to a picture."""
        starts: dict[tuple[Path, int], None] = {}
        for path in sample[:: max(1, len(sample) // 5)]:
            for picture in self.pictures.nearest(path)[:_MOST_SEARCHED]:
                cuts = range(path.count("/") + 1)
                cut = next(n for n in cuts if self.pictures.matches(path.split("/", n)[-1]))
                levels = path.split("/", cut)[-1].removeprefix("./").count("/") + 1
                starts[Path(picture.rsplit("/", levels)[0] or "/"), cut] = None
        return {(folder, cut): self._count(folder, cut, sample) for folder, cut in starts}

    def _names(self, folder: Path) -> tuple[str, ...]:
        return Path(os.path.relpath(folder, self.file.parent)).parts


def with_scattered(
    files: list[str],
    folders: list[Path],
    paths: list[str],
    pictures: PictureIndex,
    *,
    is_test: bool,
) -> tuple[list[str], list[Path]]:
    """Finds the missing files in other folders, as when a dataset comes in several parts.

    It does so only if each picture that was found has a name of its own, since a name then
    identifies a file. The missing pictures of a test set are never taken from a training folder.
    """
    is_there = list(map(os.path.isfile, files))
    if all(is_there) or any(len(pictures.matches(p)) > 1 for p in compress(paths, is_there)):
        return files, folders
    files, others = list(files), dict[str, None]()
    for row, path in enumerate(paths):
        found = [] if is_there[row] else pictures.matches(path)
        if is_test:
            found = [each for each in found if split_of_path(os.path.dirname(each)) != "train"]  # noqa: PTH120
        if found:
            files[row] = _only(found, path)
            others[os.path.dirname(files[row])] = None  # noqa: PTH120
    return files, folders + list(map(Path, others))


def _only(files: list[str], path: str) -> str:
    if len(files) > 1:
        raise InputError(
            f"'{path}' may be any of {some_of(list(map(os.path.relpath, files)))}. Give the whole "
            f"path in the table, or read its folder with data.exclude for the other files"
        )
    return files[0]


def _joined(folder: Path, cut: int, paths: list[str]) -> list[str]:
    start = os.fspath(folder)
    return [os.path.join(start, path.split("/", cut)[-1]) for path in paths]  # noqa: PTH118


def _subfolders(folder: Path, depth: int = 2) -> list[Path]:
    found: list[Path] = []
    with suppress(OSError), os.scandir(folder) as entries:
        found = sorted(Path(each) for each in entries if each.is_dir() and each.name[0] != ".")
    if depth == 1:
        return found
    deeper = (inner for each in found[:_MOST_SEARCHED] for inner in _subfolders(each, depth - 1))
    return [*found, *islice(deeper, _MOST_SEARCHED)]
