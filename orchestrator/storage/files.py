"""Writing files so that a reader, or a crash, sees the old content or the new, never a part."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import InputError, WriteError
from orchestrator.storage.locations import Location, copy, stamp

RecordT = TypeVar("RecordT", bound=BaseModel)


@contextmanager
def replacing(path: Location, *, durable: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` once it is whole."""
    folder = path.parent if isinstance(path, Path) else Path(tempfile.gettempdir())
    # Unique, as a worker that was given up for dead may still be writing.
    draft = folder / f".{secrets.token_hex(6)}.draft"
    try:
        yield draft
        if not isinstance(path, Path):
            path.store.upload(draft, str(path.key))
            return
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: Location, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_text(text, encoding="utf-8")


def write_record(path: Location, record: BaseModel, *, durable: bool = True) -> None:
    write_text(path, record.model_dump_json(indent=1) + "\n", durable=durable)


def write_copy(source: Location, target: Location, *, durable: bool = True) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path) and not isinstance(target, Path):
        target.store.upload(source, str(target.key))
        return
    with replacing(target, durable=durable) as draft:
        copy(source, draft)


def read_record(path: Location, kind: type[RecordT]) -> RecordT | None:
    """Returns None if the record has not been written."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its text"
        raise InputError(f"{path} is damaged: {where}: {first['msg']}") from None


class WatchedRecord(Generic[RecordT]):
    """A record that is looked at often, and is read again only after its file was replaced."""

    def __init__(self, path: Location, kind: type[RecordT]) -> None:
        self.path, self.kind = path, kind
        self._version: object = None
        self._record: RecordT | None = None

    def read(self) -> RecordT | None:
        version = _version_of(self.path)
        # An empty version comes from a store that cannot tell whether a file has changed.
        if version == "" or version != self._version:
            self._record, self._version = read_record(self.path, self.kind), version
        return self._record


def _version_of(path: Location) -> object:
    """Gives a value that changes when the file is replaced, or None if there is no file."""
    if not isinstance(path, Path):
        return stamp(path)
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    # Two writes can fall into one tick of the file system's clock.
    return status.st_mtime_ns, status.st_ino, status.st_size
