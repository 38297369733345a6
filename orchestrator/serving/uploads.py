"""Receives and decodes the picture of a request, and refuses what is too large or too much."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from orchestrator.data.images import Pixels
from orchestrator.data.pictures import ImageHeader, UnreadablePicture, read_header, read_one
from orchestrator.inference.inputs import InputReader
from orchestrator.limits import usable_cores

T = TypeVar("T")
MAX_PIXELS = 64_000_000
_UPLOAD_SECONDS = 30
# All the requests under way may hold this many uploads of the largest size.
_LARGEST_UPLOADS_AT_ONCE = 16
# A picture within both limits is decoded sooner than a thread could take it over.
_SMALL_BYTES, _SMALL_PIXELS = 8_000, 128 * 128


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
    """Turns requests into pixels. Only the event loop calls it, so its counts need no lock."""

    def __init__(self, reader: InputReader, limits: Limits) -> None:
        self.read, self.limits = reader.picture_reader(), limits
        self.threads = ThreadPoolExecutor(usable_cores(), "decoder")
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

    async def pixels_of(self, request: Request) -> Pixels:
        """Return the request's picture as `predict` would decode it from a file."""
        content = await self._body_of(request)
        if len(content) <= _SMALL_BYTES and _pixels_in(content) <= _SMALL_PIXELS:
            return _unless_unreadable(read_one(self.read, content))
        return await asyncio.wrap_future(self.threads.submit(self._decode, content))

    async def _body_of(self, request: Request) -> bytes:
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

    def _decode(self, content: bytes) -> Pixels:
        if (pixels := _pixels_in(content)) > MAX_PIXELS:
            raise HTTPException(
                413, f"the picture has {pixels:,} pixels; send {MAX_PIXELS:,} at most"
            )
        return _unless_unreadable(read_one(self.read, content))


def _pixels_in(content: bytes) -> int:
    """A tiny file can unpack into a huge picture, so its header is asked before it is decoded."""
    header: ImageHeader = _unless_unreadable(read_one(read_header, content))
    return header.height * header.width * max(1, (header.bands or 1) // 4)


def _unless_unreadable(answer: T | UnreadablePicture) -> T:
    if isinstance(answer, UnreadablePicture):
        raise HTTPException(400, f"cannot read the picture: {answer.reason}")
    return answer
