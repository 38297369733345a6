"""Defines what a kind of remote storage must offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path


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

    def download(self, key: str, target: Path) -> None:
        """Copies a file to a local path."""
        with target.open("wb") as file:
            file.writelines(self.read(key))

    def upload(self, file: Path, key: str) -> None:
        """Stores a local file so that readers see the old content or the new, never a part."""
        raise PermissionError(f"{key} can only be read")

    def write_if_unchanged(self, key: str, content: bytes, stamp: str | None) -> bool:
        """Writes a file only if it still has this stamp, and tells whether it did.

        None stands for a file that is not there. The check and the write are one atomic step.
        """
        raise PermissionError(f"{key} can only be read")

    def delete(self, key: str) -> None:
        """Removes a file, if it is there."""
        raise PermissionError(f"{key} can only be read")
