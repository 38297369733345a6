"""Paths that are local or remote, so that the rest of the code treats both alike."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import InputError, require_extra

_S3 = "s3://"
lost_leases: set[PurePosixPath] = set()
"""These folders on S3 were taken over by another process, so this one may not write to them."""


class RemoteFileSystem(ABC):
    """A remote file system, whose files are named by keys. A failure raises an `OSError`."""

    @abstractmethod
    def read(self, key: str) -> Iterator[bytes]:
        """Yields the content of a file in chunks, or raises `FileNotFoundError`."""

    @abstractmethod
    def files(self, prefix: str) -> dict[str, str]:
        """Maps the key of every file under a folder, at any depth, to its stamp."""

    def stamp(self, key: str) -> str:
        """Returns a text that changes with the file's content, or "" if the store cannot tell."""
        next(self.read(key), None)
        return ""

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Returns a part of a file, which is shorter if the file ends before it does."""
        return b"".join(self.read(key))[offset : offset + size]

    def upload(self, file: Path, key: str) -> None:
        """Stores a local file so that readers see the old content or the new, never a part."""
        raise PermissionError(f"{key} can only be read")

    def delete(self, key: str) -> None:
        """Removes a file, if it is there."""
        raise PermissionError(f"{key} can only be read")


@dataclass(frozen=True)
class RemotePath:
    """A path in a `RemoteFileSystem`, with the methods of `pathlib.Path` that we need."""

    store: RemoteFileSystem
    key: PurePosixPath
    scheme: str = _S3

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


def locate(path: str | os.PathLike[str] | RemotePath) -> Location:
    """Turns a path or an s3:// URL, as the user wrote it, into a `Location`."""
    if isinstance(path, RemotePath):
        return path
    text = os.fspath(path)
    if text.startswith(_S3):
        return RemotePath(_S3FileSystem(), PurePosixPath(text.removeprefix(_S3)))
    if is_url(text):
        raise InputError(f"{text}: only local paths and s3:// can be used")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises for an unknown user)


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
        return
    with target.open("wb") as file:
        file.writelines(read_chunks(source))


@contextmanager
def on_disk(file: Location) -> Iterator[Path]:
    """Yields a local file as it is, or a download of a remote one that lasts for the block."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        copy(file, local := Path(folder, file.name))
        yield local


@dataclass(frozen=True)
class _S3FileSystem(RemoteFileSystem):
    """Amazon S3, or a service like it, through boto3.

    The generic file systems do not fit. pyarrow's has no ETags, so it misses a change of equal
    size within a second, and it stores an interrupted write as the whole file. fsspec's s3fs
    needs an older botocore than the current boto3 does.
    """

    def read(self, key: str) -> Iterator[bytes]:
        # The body's own `with` would give the raw stream, whose checksum nothing checks.
        with (
            _s3(key) as (client, bucket, name),
            closing(client.get_object(Bucket=bucket, Key=name)["Body"]) as body,
        ):
            yield from body.iter_chunks(1 << 20)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        with _s3(key) as (client, bucket, name):
            span = f"bytes={offset}-{offset + size - 1}"
            with closing(client.get_object(Bucket=bucket, Key=name, Range=span)["Body"]) as body:
                return bytes(body.read())

    def stamp(self, key: str) -> str:
        with _s3(key) as (client, bucket, name):
            if not name:
                raise FileNotFoundError(f"{_S3}{key} is a bucket")
            return str(client.head_object(Bucket=bucket, Key=name)["ETag"])

    def files(self, prefix: str) -> dict[str, str]:
        with _s3(prefix) as (client, bucket, name):
            paginator = client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=bucket, Prefix=name and f"{name}/")
            found = (each for page in pages for each in page.get("Contents", ()))
            return {f"{bucket}/{o['Key']}": o["ETag"] for o in found if not o["Key"].endswith("/")}

    def upload(self, file: Path, key: str) -> None:
        _require_lease(key)
        with _s3(key) as (client, bucket, name):
            client.upload_file(str(file), bucket, name)

    def delete(self, key: str) -> None:
        _require_lease(key)
        with _s3(key) as (client, bucket, name):
            client.delete_object(Bucket=bucket, Key=name)


def _require_lease(key: str) -> None:
    if not lost_leases.isdisjoint(PurePosixPath(key).parents):
        raise PermissionError("another process has taken over the run")


@contextmanager
def _s3(key: str) -> Iterator[tuple[Any, str, str]]:
    # The extra is optional, and local runs need not pay for importing it.
    require_extra("boto3", "cluster", "s3://")
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    bucket, _, name = key.partition("/")
    try:
        yield _s3_client(), bucket, name
    except (Boto3Error, BotoCoreError, ClientError, HTTPError) as error:
        code = error.response["Error"]["Code"] if isinstance(error, ClientError) else None
        kind = FileNotFoundError if code in ("NoSuchKey", "404") else OSError
        raise kind(f"{_S3}{key}: {str(error).splitlines()[0]}") from error


@cache
def _s3_client() -> Any:
    import boto3
    from botocore.config import Config

    # A stalled request must be tried again before a run's lease runs out.
    config = Config(
        connect_timeout=5, read_timeout=8, retries={"mode": "standard"}, max_pool_connections=16
    )
    return boto3.Session().client("s3", config=config)
