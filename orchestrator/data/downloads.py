"""Sets the conditions under which torchvision may fetch a dataset or weights."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_SILENCE_SECONDS = 30


@contextmanager
def downloading() -> Iterator[None]:
    """Keeps a download from printing among our JSON, and from waiting for ever."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SILENCE_SECONDS)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        socket.setdefaulttimeout(before)
