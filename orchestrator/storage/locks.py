"""Allows one writer in a folder at a time. The next one gets in even if the last was killed."""

import _thread
import fcntl
import os
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from orchestrator.background import repeating
from orchestrator.errors import InputError
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import Location, RemotePath, stamp
from orchestrator.storage.s3 import SCHEME, lost_leases

LOCK_FILE = ".lock"
_CLAIM_SECONDS = 1.0
_RENEWAL_SECONDS, _LEASE_SECONDS = 3.0, 20.0


class _Lease(BaseModel, defer_build=True):
    holder: str
    renewed: float


@contextmanager
def locked(folder: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Holds a `flock` on a file in the folder, since NFS does not share a lock on the folder."""
    flags = os.O_RDWR | os.O_CREAT if operation & fcntl.LOCK_EX else os.O_RDONLY
    descriptor = os.open(folder / LOCK_FILE, flags, 0o666)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def has_writer(folder: Location) -> bool:
    """Tells whether a live process is the folder's writer."""
    if isinstance(folder, RemotePath):
        return _is_live(read_record(folder / LOCK_FILE, _Lease))
    try:
        with suppress(FileNotFoundError), locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return True
    return False


@contextmanager
def writer_lock(folder: Location) -> Iterator[None]:
    """Makes this process the folder's only writer for the block, or raises an `InputError`."""
    refusal = InputError(f"{folder} is running in another process")
    with ExitStack() as held:
        try:
            if isinstance(folder, Path):
                _wait_for_lock(held, folder, refusal)
            elif folder.scheme == SCHEME:  # Else it is served by a process that holds a lock.
                held.enter_context(_leased(folder, refusal))
        except OSError as error:
            reason = error.strerror or error.__cause__ or error
            raise InputError(f"cannot write to {folder}: {reason}") from None
        yield


def _wait_for_lock(held: ExitStack, folder: Path, refusal: InputError) -> None:
    # `has_writer` holds the lock for an instant, so one failure proves nothing.
    deadline = time.monotonic() + _CLAIM_SECONDS
    while True:
        with suppress(BlockingIOError):
            return held.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
        if time.monotonic() > deadline:
            raise refusal
        time.sleep(0.05)


@contextmanager
def _leased(folder: RemotePath, refusal: InputError) -> Iterator[None]:
    """Holds a lease, since S3 has no locks. It is renewed all along, and expires after a kill."""
    file, holder = folder / LOCK_FILE, secrets.token_hex(8)

    def is_ours(lease: _Lease | None) -> bool:
        return lease is not None and lease.holder == holder

    def claim(seen: str | None) -> bool:
        """Of all the processes that have seen this stamp, only one succeeds."""
        content = _Lease(holder=holder, renewed=time.time()).model_dump_json().encode()
        is_written = file.store.write_if_unchanged(str(file.key), content, seen)
        # If an answer is lost, boto3 sends the write again, which then fails on our own first one.
        return is_written or is_ours(read_record(file, _Lease))

    def renew() -> bool:
        seen, lease = _read_lease(file)
        return is_ours(lease) and claim(seen)

    def keep() -> None:
        with suppress(OSError):
            if folder.key not in lost_leases and not renew():
                # Another process took over while we slept. Background jobs ignore SIGINT.
                lost_leases.add(folder.key)
                handled = callable(signal.getsignal(signal.SIGINT))
                _thread.interrupt_main(signal.SIGINT if handled else signal.SIGTERM)

    seen, first = _read_lease(file)
    while _is_live(first):
        time.sleep(0.5)
        seen, lease = _read_lease(file)
        if lease is None:
            break
        if lease != first:
            raise refusal
    if not claim(seen):
        raise refusal
    try:
        with repeating(keep, _RENEWAL_SECONDS):
            yield
    finally:
        lost_leases.discard(folder.key)
        with suppress(OSError):
            if renew():  # A lease that was just renewed cannot be taken over before it is deleted.
                file.unlink()


def _read_lease(file: RemotePath) -> tuple[str | None, _Lease | None]:
    """Returns the stamp and the lease. As the stamp is read first, it is never the newer one."""
    seen = stamp(file)
    return (seen, lease) if (lease := read_record(file, _Lease)) else (None, None)


def _is_live(lease: _Lease | None) -> bool:
    return lease is not None and time.time() - lease.renewed < _LEASE_SECONDS
