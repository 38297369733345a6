"""Shortens the start and the exit of our own processes. Never use it in a user's process."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def collect_garbage_rarely() -> None:
    """Raises the collector's threshold, which saves 0.2 s while PyTorch's modules load."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def exiting_quickly() -> Iterator[None]:
    """Skips the teardown of modules after a `sys.exit` in the block, which saves 0.5 s."""
    status: object = None

    # Registered first, it runs last: after the threads have ended, and all other handlers.
    @atexit.register
    def leave() -> None:
        if isinstance(status, int):
            with suppress(BrokenPipeError):
                sys.stdout.flush()
            os._exit(status)

    try:
        yield
    except SystemExit as request:
        status = request.code
        raise
