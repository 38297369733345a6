"""Manages the cache's folder: the names of its entries, and the files that readers unpack there."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from orchestrator.errors import InputError, WriteError
from orchestrator.storage.files import write_text
from orchestrator.storage.locks import LOCK_FILE, locked

CACHE_VARIABLE = "ORCHESTRATOR_CACHE"
UNPACKED = "unpacked"
"""Entries whose names begin so hold the pictures of an archive or of Parquet files."""
ONNX_MODELS = "onnx"
"""The entry whose name begins so holds the models that were last used to predict."""
SCRATCH = "scratch"
"""The folder in an entry that holds downloads, and what is unpacked from the entry's own files."""
_ENTRY_NAME = re.compile(r"\w+-[0-9a-f]{16}")
_SOURCE_FILE, _RECEIPT_FILE = ".source", "receipt"


def cache_root() -> Path:
    """Returns the folder that holds the cache's entries."""
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("orchestrator")


def entry_key(source: str, identity: object) -> str:
    """Names the entry whose content follows from `identity`."""
    return f"{source}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}"


def entries() -> list[Path]:
    """Lists the cache's entries, and no other folder that may lie among them."""
    return sorted(each for each in cache_root().glob("*/") if _ENTRY_NAME.fullmatch(each.name))


def entry_holding(path: Path) -> Path | None:
    """Returns the entry that a path lies in, as it does if it was downloaded or unpacked."""
    found = (each for each in path.parents if _ENTRY_NAME.fullmatch(each.name))
    return next((each for each in found if each.parent == cache_root()), None)


@contextmanager
def filling(entry: Path) -> Iterator[None]:
    """Holds an entry's lock, and turns a failure to read or write a file into an `InputError`."""
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with locked(entry):
            yield
    except (OSError, WriteError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        file, reason = getattr(cause, "filename", None), getattr(cause, "strerror", None) or cause
        if file and not str(file).startswith(str(cache_root().parent)):
            raise InputError(f"cannot read {file}: {reason}") from None
        raise InputError(
            f"cannot use {entry}: {reason}. {CACHE_VARIABLE} moves the cache"
        ) from None


def empty(folder: Path, first: str = _RECEIPT_FILE) -> None:
    """Removes all but the lock, for which others may be waiting.

    `first` is the file that marks the folder as complete, so a kill leaves no such mark.
    """
    for each in sorted(folder.iterdir(), key=lambda each: each.name != first):
        if each.is_dir():
            shutil.rmtree(each)
        elif each.name != LOCK_FILE:
            each.unlink()


def unpacked_once(
    source: Path, item: str, files: Sequence[Path], unpack: Callable[[Path], None]
) -> Path:
    """Returns a folder that `unpack` has filled from `files`, now or in an earlier process.

    All items of one `source` share an entry. An item is unpacked anew if its files have changed,
    or if it is incomplete, as after a kill.
    """
    parent = entry_holding(source)
    source = source if parent else source.resolve()
    entry = (parent / SCRATCH if parent else cache_root()) / entry_key(UNPACKED, str(source))
    # The folder is hidden, so that a cache inside the user's folder is not taken for data.
    home = entry / f".{entry_key('item', item)}"
    with filling(entry):
        # A process that still reads an earlier version then fails, and never mixes the two.
        stamps = [(file.name, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in files]
        folder, receipt = home / entry_key("version", stamps), home / _RECEIPT_FILE
        if folder.exists() and receipt.exists() and receipt.read_text() == _inventory(folder):
            return folder
        write_text(entry / _SOURCE_FILE, str(source).encode(errors="replace").decode())
        home.mkdir(exist_ok=True)
        empty(home)
        folder.mkdir()
        try:
            unpack(folder)
            write_text(receipt, _inventory(folder))
        except BaseException:
            shutil.rmtree(home)
            if not any(entry.glob("*/")):
                empty(entry)
            raise
    return folder


def unpacked_source(entry: Path) -> str | None:
    """Returns the path that an entry was unpacked from, or None if it is of another kind."""
    with suppress(FileNotFoundError):
        return (entry / _SOURCE_FILE).read_text("utf-8")
    return None


def require_free_space(folder: Path, needed: int, what: Path) -> None:
    """Refuses to unpack more bytes than the cache's disk has free."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{what} needs another {needed / 1e6:,.0f} MB or more to unpack, and the cache in "
            f"{cache_root()} has {free / 1e6:,.0f} MB free. {CACHE_VARIABLE} moves the cache"
        )


def _inventory(folder: Path) -> str:
    """Counts the files and their bytes, which shows if a crash or a cleaner has lost some."""
    paths = (f"{home}/{name}" for home, _, names in os.walk(folder) for name in names)
    sizes = list(map(os.path.getsize, paths))
    return f"{len(sizes)} files, {sum(sizes)} bytes"
