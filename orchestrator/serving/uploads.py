"""Receives the picture of a request, and refuses what is too large or too much."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

_UPLOAD_SECONDS = 30
# All the requests under way may hold this many uploads of the largest size.
_LARGEST_UPLOADS_AT_ONCE = 16


@dataclass(frozen=True)
class Limits:
    """The megabytes that one picture may have, and the requests that may be under way at once."""

    megabytes: int
    requests: int

    @property
    def bytes(self) -> int:
        """The size limit in bytes."""
        return self.megabytes * 10**6


class Uploads:
    """Counts the requests under way. Only the event loop calls it, so that needs no lock."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = self.held_bytes = 0

    @contextmanager
    def admitted(self, request: Request) -> Iterator[None]:
        """Count a request as under way during the block, or refuse it before its body is read."""
        headers = request.headers
        if headers.get("content-type", "").startswith("multipart/"):
            advice = "as with curl --data-binary @photo.jpg"
            raise HTTPException(415, f"send the picture's bytes and not a form, {advice}")
        size = int(headers.get("content-length", self.limits.bytes))
        self._require_size(size)
        has_room = self.held_bytes + size <= _LARGEST_UPLOADS_AT_ONCE * self.limits.bytes
        if self.requests >= self.limits.requests or not has_room:
            problem = f"the server is busy with {self.requests} other requests; try again"
            raise HTTPException(429, problem, {"Retry-After": "1"})
        self.requests, self.held_bytes = self.requests + 1, self.held_bytes + size
        try:
            yield
        finally:
            self.requests, self.held_bytes = self.requests - 1, self.held_bytes - size

    async def body_of(self, request: Request) -> bytes:
        """Return the bytes of an admitted request."""
        content = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    self._require_size(len(content))
        except (TimeoutError, ClientDisconnect):
            problem = f"the picture did not arrive within {_UPLOAD_SECONDS} seconds"
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        return bytes(content)

    def _require_size(self, size: int) -> None:
        if size > self.limits.bytes:
            raise HTTPException(413, f"the picture has more than {self.limits.megabytes} MB")
