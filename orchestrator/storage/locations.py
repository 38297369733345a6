"""Where a run or a dataset lies: a local path, or a place with the few methods that those need."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import InputError, require_extra

_S3 = "s3://"
forfeited: set[PurePosixPath] = set()
"""Folders on S3 that another writer has taken over from this process."""


class Store(ABC):
    """Files by key. A failure is an `OSError`, as on a local disk."""

    @abstractmethod
    def read(self, key: str) -> Iterator[bytes]: ...

    @abstractmethod
    def files(self, prefix: str) -> dict[str, str]:
        """Each key under a folder, with a stamp that changes when its content does."""

    def stamp(self, key: str) -> str:
        """That of one file. A store that has none may just look for the file."""
        next(self.read(key), None)
        return ""

    def upload(self, file: Path, key: str) -> None:
        """Readers see the old content or the new, never a part."""
        raise PermissionError(f"{key} can only be read")

    def delete(self, key: str) -> None:
        raise PermissionError(f"{key} can only be read")


@dataclass(frozen=True)
class Remote:
    store: Store
    key: PurePosixPath
    scheme: str = _S3

    def __str__(self) -> str:
        return f"{self.scheme}{self.key}"

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, key=self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "Remote":
        return replace(self, key=self.key.parent)

    def read_bytes(self) -> bytes:
        return b"".join(self.store.read(str(self.key)))

    def exists(self) -> bool:
        """As a file."""
        return stamp(self) is not None

    def is_dir(self) -> bool:
        return bool(self.stamps())

    def stamps(self) -> dict[PurePosixPath, str]:
        files = self.store.files(str(self.key))
        return {PurePosixPath(key).relative_to(self.key): stamp for key, stamp in files.items()}

    def glob(self, pattern: str) -> list["Remote"]:
        depth = len(PurePosixPath(pattern).parts)
        matches = (
            name for name in self.stamps() if len(name.parts) == depth and name.match(pattern)
        )
        return [self / str(name) for name in matches]

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """A folder is there once a file is in it."""

    def unlink(self, missing_ok: bool = True) -> None:
        self.store.delete(str(self.key))


Location = Path | Remote


def locate(place: str | os.PathLike[str] | Remote) -> Location:
    if isinstance(place, Remote):
        return place
    text = os.fspath(place)
    if text.startswith(_S3):
        return Remote(_S3Store(), PurePosixPath(text.removeprefix(_S3)))
    if is_url(text):
        raise InputError(f"{text}: only local paths and s3:// can be used")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises for an unknown user)


def is_url(text: str) -> bool:
    return "://" in text and text.partition("://")[0].isalnum()


def files_under(folder: Location) -> list[str]:
    """Their paths from the folder."""
    if isinstance(folder, Remote):
        # A store's keys may be any text, and these become local paths.
        return [str(name) for name in folder.stamps() if ".." not in name.parts]
    return [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]


def stamp(file: Location) -> str | None:
    """It changes when the file does."""
    try:
        if isinstance(file, Remote):
            return file.store.stamp(str(file.key))
        return str(file.stat().st_mtime_ns)
    except FileNotFoundError:
        return None


def copy(source: Location, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        shutil.copyfile(source, target)
        return
    with target.open("wb") as file:
        file.writelines(source.store.read(str(source.key)))


@contextmanager
def on_disk(file: Location) -> Iterator[Path]:
    """The file itself, or a copy that lasts for the block."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        copy(file, local := Path(folder, file.name))
        yield local


@dataclass(frozen=True)
class _S3Store(Store):
    def read(self, key: str) -> Iterator[bytes]:
        # The body's own `with` would give the raw stream, whose checksum nothing checks.
        with (
            _s3(key) as (client, bucket, name),
            closing(client.get_object(Bucket=bucket, Key=name)["Body"]) as body,
        ):
            yield from body.iter_chunks(1 << 20)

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
        _require_ours(key)
        with _s3(key) as (client, bucket, name):
            client.upload_file(str(file), bucket, name)

    def delete(self, key: str) -> None:
        _require_ours(key)
        with _s3(key) as (client, bucket, name):
            client.delete_object(Bucket=bucket, Key=name)


def _require_ours(key: str) -> None:
    if not forfeited.isdisjoint(PurePosixPath(key).parents):
        raise PermissionError("another process has taken over the run")


@contextmanager
def _s3(key: str) -> Iterator[tuple[Any, str, str]]:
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
