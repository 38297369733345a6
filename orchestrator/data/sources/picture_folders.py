"""Finds the folder in which a CSV's paths start.

Datasets often number their pictures, so the same names may be in the folder of another split, or of
masks. Among such folders one is chosen only if its name, or the documented default, says so.
"""

import os
import re
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path, PureWindowsPath

from orchestrator.data.images import SplitName
from orchestrator.data.sources.names import is_mask, meaningful_words, splits_among
from orchestrator.errors import AmbiguousError

_SAMPLE = 50
_MOST_SEARCHED = 200
# A folder that has more than this share of the pictures may be the right one, with some missing.
_MOST = 0.6


class CsvPictureFinder:
    """Looks for some of a CSV's pictures in the folders near it, or in the one that is stated."""

    def __init__(
        self, paths: list[str], file: Path, stated: Path | None, usual: Path | None
    ) -> None:
        """`usual` is where the training pictures were, if this is later data."""
        self.paths, self.file = [path.replace("\\", "/") for path in paths], file
        sample, first = self.paths[:: max(1, len(paths) // _SAMPLE)], self.paths[0]
        # Paths from another machine lose the folders that are not here.
        is_foreign = first.startswith("/") or bool(PureWindowsPath(first).drive)
        levels = zip(*(p.split("/")[:-1] for p in self.paths), strict=False) if is_foreign else ()
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        near = [stated] if stated else [file.parent, *_subfolders(file.parent), usual]
        hits = {
            (folder, cut): sum(map(os.path.isfile, _joined(folder, cut, sample)))
            for cut in range(shared + 1)
            for folder in filter(None, near)
        }
        self.best, self.cut = max(hits, key=hits.__getitem__)
        # Folders that lead to the same files, as through a link, are one candidate.
        least = _MOST * len(sample)
        distinct: dict[tuple[str, ...], Path] = {}
        for (folder, cut), count in hits.items():
            if cut == self.cut and count > least:
                files = _joined(folder, cut, sample[:3])
                distinct.setdefault(tuple(map(os.path.realpath, files)), folder)
        self.candidates = list(distinct.values())
        self.others = {f: n for (f, cut), n in hits.items() if cut == self.cut and n <= least}

    def files_in(self, folder: Path) -> list[str]:
        """Returns each row's file. One folder serves all, so none is matched to a namesake."""
        return _joined(folder, self.cut, self.paths)

    def choose(self, split: SplitName | None, *, is_training: bool) -> Path:
        """Picks the candidate for rows of this split, or refuses with a setting for each."""
        named_for = {f: meaningful_words(self._names(f)) for f in (*self.candidates, *self.others)}
        stem = meaningful_words([re.sub("labels?", "", self.file.stem)])
        wanted = {(split, ()), *[stem] * (stem[0] in (None, split))} - {(None, ())}
        found = [f for f in self.candidates if not any(map(is_mask, self._names(f)))]
        found = found or self.candidates
        named = [f for f in found if named_for[f] in wanted]
        # A folder that is named for these rows may be meant, even if their pictures are missing.
        rivals = [f for f, count in self.others.items() if count or not is_training]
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

    def _names(self, folder: Path) -> tuple[str, ...]:
        return Path(os.path.relpath(folder, self.file.parent)).parts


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
