"""Writing files so that a reader, or a crash, sees the old content or the new, never a part."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import InputError, WriteError

RecordT = TypeVar("RecordT", bound=BaseModel)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_text(text, encoding="utf-8")


def write_record(path: Path, record: BaseModel, *, durable: bool = True) -> None:
    write_text(path, record.model_dump_json(indent=1) + "\n", durable=durable)


def read_record(path: Path, kind: type[RecordT]) -> RecordT | None:
    """Returns None if the record has not been written."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its text"
        raise InputError(f"{path} is damaged: {where}: {first['msg']}") from None


@contextmanager
def locked(folder: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Holds a lock that the system releases however the process ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
