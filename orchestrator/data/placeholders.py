"""Lets empty files stand for pictures on S3, so that a folder is listed without downloading it.

The readers of folders and tables go by the pictures' names, and so they need no change for this.
Whoever needs a picture's content calls `download_originals` first, as `read_each` does.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from orchestrator.storage.files import write_copy
from orchestrator.storage.locations import RemotePath

DOWNLOADS_AT_ONCE = 16
_originals: dict[str, RemotePath] = {}
"""Where the picture lies for each placeholder that is still empty, by the file's real path."""


@contextmanager
def placeholders(originals: Mapping[Path, RemotePath]) -> Iterator[None]:
    """Creates an empty file at each path, which stands for its original during the block."""
    by_real_path = {os.path.realpath(file): original for file, original in originals.items()}
    for file in originals:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    _originals.update(by_real_path)
    try:
        yield
    finally:
        for path in by_real_path:
            _originals.pop(path, None)


def is_placeholder(picture: object) -> bool:
    """Tells whether this is the path of a picture that has not been downloaded."""
    return bool(_originals) and isinstance(picture, str) and os.path.realpath(picture) in _originals


def download_originals(pictures: Iterable[object]) -> None:
    """Replaces any placeholders among these pictures with their originals."""
    if _originals:
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            paths = {os.path.realpath(each) for each in pictures if isinstance(each, str)}
            list(pool.map(_download, paths))


def _download(path: str) -> None:
    if original := _originals.get(path):
        # A table may name a picture twice, so another thread may be reading this file.
        write_copy(original, Path(path), durable=False)
        _originals.pop(path, None)
