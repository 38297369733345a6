"""Paths that are local or remote, so that the rest of the code treats both alike."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from orchestrator.errors import InputError
from orchestrator.storage.remote import RemoteFileSystem
from orchestrator.storage.s3 import SCHEME, S3FileSystem


@dataclass(frozen=True)
class RemotePath:
    """A path in a `RemoteFileSystem`, with the methods of `pathlib.Path` that we need."""

    store: RemoteFileSystem
    key: PurePosixPath
    scheme: str = SCHEME

    def __str__(self) -> str:
        return f"{self.scheme}{self.key}"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key=self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.parent)

    def read_bytes(self) -> bytes:
        return b"".join(read_chunks(self))

    def exists(self) -> bool:
        """Tells whether this is a file. Use `is_dir` for a folder."""
        return stamp(self) is not None

    def is_dir(self) -> bool:
        return bool(self.stamps())

    def stamps(self) -> dict[PurePosixPath, str]:
        """Maps the relative path of every file under this folder to its stamp."""
        files = self.store.files(str(self.key))
        return {PurePosixPath(key).relative_to(self.key): stamp for key, stamp in files.items()}

    def glob(self, pattern: str) -> list["RemotePath"]:
        depth = len(PurePosixPath(pattern).parts)
        names = (name for name in self.stamps() if len(name.parts) == depth)
        return [self / str(name) for name in names if name.match(pattern)]

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Does nothing, because a remote folder exists as soon as it holds a file."""

    def unlink(self, missing_ok: bool = True) -> None:
        self.store.delete(str(self.key))


Location = Path | RemotePath
_MOUNTS: dict[Path, RemoteFileSystem] = {}


def mount(folder: Path, store: RemoteFileSystem) -> None:
    """Makes `locate`, in this process, look for the paths under a folder in a remote store."""
    _MOUNTS[folder] = store


def locate(path: str | os.PathLike[str] | RemotePath) -> Location:
    """Turns a path or an s3:// URL, as the user wrote it, into a `Location`."""
    if isinstance(path, RemotePath):
        return path
    text = os.fspath(path)
    if text.startswith(SCHEME):
        return RemotePath(S3FileSystem(), PurePosixPath(text.removeprefix(SCHEME)))
    if is_url(text):
        raise InputError(f"{text}: only local paths and s3:// can be used")
    local = Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises for an unknown user)
    for folder, store in _MOUNTS.items():
        if local.is_relative_to(folder):
            return RemotePath(store, PurePosixPath(local), scheme="")
    return local


def absolute(location: Location) -> Location:
    """Returns a location that means the same in a process with another working folder."""
    return location.resolve() if isinstance(location, Path) else location


def is_url(text: str) -> bool:
    """Tells whether a text starts with a scheme, such as s3://."""
    return "://" in text and text.partition("://")[0].isalnum()


def files_under(folder: Location) -> list[str]:
    """Lists the relative path of every file under a folder, at any depth."""
    if isinstance(folder, RemotePath):
        # A store's keys may be any text, and these become local paths.
        return [str(name) for name in folder.stamps() if ".." not in name.parts]
    return [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]


def stamp(file: Location) -> str | None:
    """Returns a text that changes when the file is replaced, or None if there is no file."""
    try:
        if isinstance(file, RemotePath):
            return file.store.stamp(str(file.key))
        status = file.stat()
    except FileNotFoundError:
        return None
    # The time alone would miss two writes in one tick of the file system's clock.
    return f"{status.st_mtime_ns}-{status.st_ino}-{status.st_size}"


def read_chunks(file: Location) -> Iterator[bytes]:
    """Yields a file's content bit by bit, so that a reader can stop early."""
    if isinstance(file, RemotePath):
        yield from file.store.read(str(file.key))
        return
    with file.open("rb") as opened:
        yield from iter(partial(opened.read, 1 << 16), b"")


def read_range(file: Location, offset: int, size: int) -> bytes:
    """Returns a part of a file, and fetches no more than that."""
    if isinstance(file, RemotePath):
        return file.store.read_range(str(file.key), offset, size)
    with file.open("rb", buffering=0) as opened:
        return os.pread(opened.fileno(), size, offset)


def copy(source: Location, target: Path) -> None:
    """Copies or downloads a file to a local path. Unlike `write_copy`, this is not atomic."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        shutil.copyfile(source, target)
    else:
        source.store.download(str(source.key), target)


@contextmanager
def on_disk(file: Location) -> Iterator[Path]:
    """Yields a local file as it is, or a download of a remote one that lasts for the block."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        copy(file, local := Path(folder, file.name))
        yield local
