"""Writes files atomically: a reader, or a crash, sees the old content or the new, never a part."""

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
def atomic_write(path: Location, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary file that replaces `path` after the block. `durable` syncs it first."""
    folder = path.parent if isinstance(path, Path) else Path(tempfile.gettempdir())
    # The name is unique, because a worker that is presumed dead may still be writing.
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
    """Replaces a file with this text, in UTF-8."""
    with atomic_write(path, durable=durable) as draft:
        draft.write_text(text, encoding="utf-8")


def write_record(path: Location, record: BaseModel, *, durable: bool = True) -> None:
    """Replaces a file with a Pydantic model, as JSON."""
    write_text(path, record.model_dump_json(indent=1) + "\n", durable=durable)


def write_copy(source: Location, target: Location, *, durable: bool = True) -> None:
    """Replaces `target` with a copy of `source`. Either may be remote."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path) and not isinstance(target, Path):
        target.store.upload(source, str(target.key))
        return
    with atomic_write(target, durable=durable) as draft:
        copy(source, draft)


def read_record(path: Location, kind: type[RecordT]) -> RecordT | None:
    """Reads a JSON file into a Pydantic model, or returns None if there is no such file."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its text"
        raise InputError(f"{path} is damaged: {where}: {first['msg']}") from None


class WatchedRecord(Generic[RecordT]):
    """A record that is polled often, and is parsed again only after its file was replaced."""

    def __init__(self, path: Location, kind: type[RecordT]) -> None:
        self.path, self.kind = path, kind
        self._stamp: str | None = None
        self._record: RecordT | None = None

    def read(self) -> RecordT | None:
        """Returns the current record, or None if it has not been written."""
        # An empty stamp comes from a store that cannot tell whether a file has changed.
        if (current := stamp(self.path)) == "" or current != self._stamp:
            self._record, self._stamp = read_record(self.path, self.kind), current
        return self._record
