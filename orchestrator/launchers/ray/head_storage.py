"""Lets the nodes of a cluster without shared storage use a folder on the head, through Ray.

An actor on the head reads and writes the files. A node that cannot see the folder mounts it as a
`RemoteFileSystem` under the same path, so a run's records are the same as on shared storage.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.launchers.ray.tasks import job_marker, marker_in, result_of, sees_storage
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.locations import Location, files_under, locate, mount, read_range, stamp
from orchestrator.storage.remote import RemoteFileSystem

_ACTOR_NAME = "head-storage"  # Each job has a namespace of its own.
_CHUNK_BYTES = 16 * 2**20
_THREADS = 8


@contextmanager
def serving(storage: Location) -> Iterator[None]:
    """On the head, offer the run storage to the nodes that call `reachable` during the block."""
    if not isinstance(storage, Path):
        yield
        return
    _start_actor(storage)
    with marker_in(storage):
        yield


def reachable(folder: RunFolder) -> RunFolder:
    """Return the run as this node can reach it: directly if it can, or else through the head."""
    # The run is in the storage itself, or in a sweep there.
    parents = Path(str(folder.path)).parents[:2]
    if parents[0].is_absolute() and not any(map(_is_seen, parents)):
        mount_if_unseen()
    return RunFolder(locate(str(folder.path)))


def mount_if_unseen() -> None:
    """Have `locate` go through the head for the run storage, unless this node sees that itself."""
    try:
        actor = ray.get_actor(_ACTOR_NAME)
    except ValueError:  # Nothing is served, as on a private Ray, which has one machine.
        return
    if not _is_seen(storage := result_of(actor.root.remote())):
        mount(storage, _HeadFileSystem(actor))


def _is_seen(storage: Path) -> bool:
    return sees_storage(job_marker(storage), is_required=False)


@cache
def _start_actor(storage: Path) -> Any:
    """Start the job's actor. It lives as long as the cache holds its handle."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)(_HeadFiles)
    options = {"scheduling_strategy": here, "max_concurrency": _THREADS}
    return actor.options(name=_ACTOR_NAME, **options).remote(storage)


class _HeadFiles:
    """The actor. Its state never changes, so Ray can restart it."""

    def __init__(self, storage: Path) -> None:
        self.storage = storage

    def root(self) -> Path:
        return self.storage

    def read(self, file: Path, offset: int, size: int) -> tuple[bytes, str | None]:
        """Return a part of a file, and the stamp of the version that it is from."""
        while True:
            before, content = stamp(file), read_range(file, offset, size)
            if stamp(file) == before:
                return content, before

    def stamps(self, folder: Path) -> dict[str, str]:
        files = (folder / name for name in files_under(folder))
        return {str(file): found for file in files if (found := stamp(file))}

    def write(self, draft: Path, offset: int, content: bytes, target: Path | None) -> None:
        """Write a part of a draft. The last part has a `target`, which the draft then replaces."""
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(content)
            if target:
                file.flush()
                os.fsync(file.fileno())
        if target:
            draft.replace(target)

    def delete(self, file: Path) -> None:
        file.unlink(missing_ok=True)


@dataclass(frozen=True)
class _HeadFileSystem(RemoteFileSystem):
    """The head's files, whose keys are their paths there."""

    actor: Any

    def read(self, key: str) -> Iterator[bytes]:
        offset, (chunk, first) = 0, self._read(key, 0, _CHUNK_BYTES)
        yield chunk
        while len(chunk) == _CHUNK_BYTES:
            chunk, now = self._read(key, offset := offset + _CHUNK_BYTES, _CHUNK_BYTES)
            if now != first:
                raise OSError(f"{key} was replaced on the cluster's head while it was being read")
            yield chunk

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        return self._read(key, offset, size)[0]

    def stamp(self, key: str) -> str:
        try:
            return str(self._read(key, 0, 0)[1])
        except IsADirectoryError:
            raise FileNotFoundError(key) from None

    def files(self, prefix: str) -> dict[str, str]:
        return dict(result_of(self.actor.stamps.remote(Path(prefix))))

    def upload(self, file: Path, key: str) -> None:
        draft, size = Path(key).with_name(f".{secrets.token_hex(6)}.draft"), file.stat().st_size
        for offset in range(0, max(size, 1), _CHUNK_BYTES):
            content = read_range(file, offset, _CHUNK_BYTES)
            target = Path(key) if offset + _CHUNK_BYTES >= size else None
            result_of(self.actor.write.remote(draft, offset, content, target))

    def delete(self, key: str) -> None:
        result_of(self.actor.delete.remote(Path(key)))

    def _read(self, key: str, offset: int, size: int) -> tuple[bytes, str | None]:
        return result_of(self.actor.read.remote(Path(key), offset, size))  # type: ignore[no-any-return]
