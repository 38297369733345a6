"""Reads an archive, or a folder of archives, as whatever source it holds once it is unpacked."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.data.cache_folder import unpacked_once
from orchestrator.data.images import SourceContents
from orchestrator.data.sources.detection import kind_of_folder
from orchestrator.data.sources.packed.unpacking import Unpacker, archive_stem, is_archive
from orchestrator.data.sources.picture_index import walk
from orchestrator.errors import InputError, SpecError
from orchestrator.spec.data import DataSpec, OwnName

MAX_NESTING = 3


@dataclass(frozen=True)
class UnpackedArchive:
    """Translates between the user's archive and the folder in the cache that has its files."""

    path: Path
    folder: Path

    @classmethod
    def of(cls, path: Path) -> "UnpackedArchive":
        """Unpacks the archive, unless the cache has it already."""
        name, files = path.resolve().name, archive_files(path)
        home = unpacked_once(path, "archive", files, lambda to: _unpack(path, files, to / name))
        return cls(path, home / name)

    def settings(self, data: DataSpec, kind: OwnName) -> DataSpec:
        """Returns the settings for the `kind` of source in the folder."""
        inside: dict[str, object] = {"source": kind}
        if data.picture_folder and Path(data.picture_folder).is_relative_to(self.path):
            relative = Path(data.picture_folder).relative_to(self.path)
            inside["picture_folder"] = str(self.folder / relative)
        if data.exclude:
            inside["exclude"] = [each.removeprefix(f"{self.folder.name}/") for each in data.exclude]
        return data.model_copy(update=inside)

    def renamed(self, contents: SourceContents) -> SourceContents:
        """Names the images like `photos.zip/cat/1.jpg`, and makes the notes name the archive."""
        name, start = self.folder.name, f"{self.folder}/"
        parts = [
            replace(part, names=[f"{name}/{each.removeprefix(start)}" for each in part.names])
            for part in contents.parts
        ]
        files = list(map(str, archive_files(self.path)))
        return replace(contents, parts=parts, notes=[*map(self._said, contents.notes)], files=files)

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Makes the block's errors name the archive, and not the folder."""
        try:
            yield
        except SpecError as error:
            raise SpecError(error.path, self._said(error.problem)) from None
        except InputError as error:
            raise type(error)(self._said(str(error))) from None

    def _said(self, text: str) -> str:
        spellings = map(re.escape, (str(self.folder), os.path.relpath(self.folder)))
        return re.sub("|".join(spellings), lambda _: str(self.path), text)


def archive_files(path: Path) -> list[Path]:
    """Lists the archive itself or, in a folder, the archives and the files beside them."""
    return list(map(Path, walk(str(path)))) if path.is_dir() else [path]


def _unpack(path: Path, files: list[Path], target: Path) -> None:
    if not any(is_archive(file.name) for file in files):
        raise InputError(f"{path} {'holds no' if path.is_dir() else 'is not a'} zip or tar file")
    unpacker = Unpacker(path, sum(file.stat().st_size for file in files))
    with UnpackedArchive(path, target).in_errors():
        if path.is_dir():
            for file in files:
                place = target / file.relative_to(path)
                if is_archive(file.name):
                    _unpack_in_place_of(place, file, unpacker)
                else:
                    unpacker.copy(file, place)
        else:
            unpacker.unpack(path, target)
        for _ in range(MAX_NESTING - 1):
            if kind_of_folder(target) != "archive":
                return
            for inner in [each for each in archive_files(target) if is_archive(each.name)]:
                _unpack_in_place_of(inner, inner, unpacker)
                inner.unlink()
        if kind_of_folder(target) == "archive":
            raise InputError(f"{path} has archives more than {MAX_NESTING} deep; unpack it")


def _unpack_in_place_of(place: Path, file: Path, unpacker: Unpacker) -> None:
    """Gives `train/` for `train.zip`, whether or not that holds a folder `train` itself."""
    target, draft = place.with_name(archive_stem(place.name)), place.with_name(f".{place.name}")
    if target.exists():
        raise InputError(f"{file} would unpack to {target.name}, which is there already")
    unpacker.unpack(file, draft)
    if [each.name for each in draft.iterdir()] == [target.name]:
        (draft / target.name).rename(target)
        draft.rmdir()
    else:
        draft.rename(target)
