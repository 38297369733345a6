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
from orchestrator.errors import InputError, WriteError
from orchestrator.storage.files import read_record, write_record
from orchestrator.storage.locations import Location, RemotePath, lost_leases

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
        return _live_lease(folder) is not None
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
            if isinstance(folder, RemotePath):
                held.enter_context(_leased(folder, refusal))
            else:
                _wait_for_lock(held, folder, refusal)
        except (OSError, WriteError) as error:
            reason = getattr(error, "strerror", None) or error.__cause__ or error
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
    first = _live_lease(folder)
    while lease := _live_lease(folder):
        if lease != first:
            raise refusal
        time.sleep(0.5)
    file, holder = folder / LOCK_FILE, secrets.token_hex(8)

    def renew() -> None:
        write_record(file, _Lease(holder=holder, renewed=time.time()))

    def is_ours() -> bool:
        lease = read_record(file, _Lease)
        return lease is not None and lease.holder == holder

    def keep() -> None:
        with suppress(OSError, WriteError):
            if is_ours():
                renew()
            elif folder.key not in lost_leases:
                # Another process took over while we slept. Background jobs ignore SIGINT.
                lost_leases.add(folder.key)
                handled = callable(signal.getsignal(signal.SIGINT))
                _thread.interrupt_main(signal.SIGINT if handled else signal.SIGTERM)

    renew()
    # If two processes found the lease free, the one that wrote later has it.
    time.sleep(_CLAIM_SECONDS)
    if not is_ours():
        raise refusal
    try:
        with repeating(keep, _RENEWAL_SECONDS):
            yield
    finally:
        lost_leases.discard(folder.key)
        with suppress(OSError):
            if is_ours():
                file.unlink()


def _live_lease(folder: RemotePath) -> _Lease | None:
    lease = read_record(folder / LOCK_FILE, _Lease)
    return lease if lease and time.time() - lease.renewed < _LEASE_SECONDS else None
