"""One writer a folder. However that writer ends, the next one gets in."""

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
from orchestrator.storage.locations import Location, Remote, forfeited

LOCK_FILE = ".lock"
_CLAIM_SECONDS = 1.0
_RENEWAL_SECONDS, _LEASE_SECONDS = 3.0, 20.0


class _Lease(BaseModel, defer_build=True):
    holder: str
    renewed: float


@contextmanager
def locked(folder: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """On a file and not on the folder, as only that reaches other machines over NFS."""
    flags = os.O_RDWR | os.O_CREAT if operation & fcntl.LOCK_EX else os.O_RDONLY
    descriptor = os.open(folder / LOCK_FILE, flags, 0o666)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def is_claimed(folder: Location) -> bool:
    if isinstance(folder, Remote):
        return _live_lease(folder) is not None
    try:
        with suppress(FileNotFoundError), locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return True
    return False


@contextmanager
def claimed(folder: Location) -> Iterator[None]:
    refusal = InputError(f"{folder} is running in another process")
    claim = _leased(folder, refusal) if isinstance(folder, Remote) else _held(folder, refusal)
    with ExitStack() as held:
        try:
            held.enter_context(claim)
        except (OSError, WriteError) as error:
            reason = getattr(error, "strerror", None) or error.__cause__ or error
            raise InputError(f"cannot write to {folder}: {reason}") from None
        yield


@contextmanager
def _held(folder: Path, refusal: InputError) -> Iterator[None]:
    # `is_claimed` holds the lock for an instant, so one refusal proves nothing.
    deadline = time.monotonic() + _CLAIM_SECONDS
    with ExitStack() as held:
        while True:
            with suppress(BlockingIOError):
                held.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                break
            if time.monotonic() > deadline:
                raise refusal
            time.sleep(0.05)
        yield


@contextmanager
def _leased(folder: Remote, refusal: InputError) -> Iterator[None]:
    """S3 has no locks, so the writer keeps renewing a lease, and a killed one's runs out."""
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
            elif folder.key not in forfeited:
                # We were away for too long, and another took over. Background jobs ignore SIGINT.
                forfeited.add(folder.key)
                hears = callable(signal.getsignal(signal.SIGINT))
                _thread.interrupt_main(signal.SIGINT if hears else signal.SIGTERM)

    renew()
    # Of two who found the lease free, the later write stands.
    time.sleep(_CLAIM_SECONDS)
    if not is_ours():
        raise refusal
    try:
        with repeating(keep, _RENEWAL_SECONDS):
            yield
    finally:
        forfeited.discard(folder.key)
        with suppress(OSError):
            if is_ours():
                file.unlink()


def _live_lease(folder: Remote) -> _Lease | None:
    lease = read_record(folder / LOCK_FILE, _Lease)
    return lease if lease and time.time() - lease.renewed < _LEASE_SECONDS else None
