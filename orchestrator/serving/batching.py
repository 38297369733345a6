"""Decodes and labels the pictures of concurrent requests in batches."""

import asyncio
import math
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from fastapi import HTTPException

from orchestrator.data.images import Pixels
from orchestrator.data.picture_files import SMALL_FILE_BYTES
from orchestrator.data.pictures import UnreadablePicture, read_header, read_one
from orchestrator.inference.base import BasePredictor
from orchestrator.limits import usable_cores
from orchestrator.runs.predictions import AnyPrediction, Prediction

MAX_PIXELS = 64_000_000
# Below the first, a model spends much of its time on calls, whatever suits the caches.
_LEAST_BATCH_LIMIT, _LARGEST_BATCH = 16, 64
_QUICK_SECONDS = 0.02


class _Request(NamedTuple):
    name: str
    content: bytes
    top: int
    answer: "asyncio.Future[AnyPrediction]"


class Batcher:
    """Works in a thread of its own, each time on all the pictures that are waiting.

    It never waits for a batch to fill. So a lone request is answered at once, and the batches
    grow by themselves when requests come faster than the model can take them one by one.

    Decoding and the model take turns, each on all cores. If they ran side by side, the model's
    threads would keep waiting for whichever of them a decoder has pushed off its core.
    """

    def __init__(self, predictor: BasePredictor) -> None:
        self.predictor, self.read = predictor, predictor.reader.picture_reader()
        self.size = min(max(predictor.batch_size, _LEAST_BATCH_LIMIT), _LARGEST_BATCH)
        self.thread = ThreadPoolExecutor(1, "model")
        self.decoders = ThreadPoolExecutor(usable_cores(), "decoder")
        self.waiting, self.last_seconds = deque[_Request](), math.inf
        self.working: asyncio.Task[None] | None = None

    async def predict(self, name: str, content: bytes, top: int) -> AnyPrediction:
        """Label a picture file's content, or raise an `HTTPException` if it cannot be used."""
        request = _Request(name, content, top, asyncio.get_running_loop().create_future())
        self.waiting.append(request)
        if self.working is None or self.working.done():
            self.working = asyncio.create_task(self._work())
        return await request.answer

    async def _work(self) -> None:
        while self.waiting:
            batch = [self.waiting.popleft() for _ in range(min(len(self.waiting), self.size))]
            try:
                outcomes = await self._outcomes(batch)
            except Exception as error:
                outcomes = [error] * len(batch)
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.answer.done():  # It is cancelled if the server is stopping.
                    continue
                if isinstance(outcome, Exception):
                    request.answer.set_exception(outcome)
                else:
                    request.answer.set_result(outcome)

    async def _outcomes(self, batch: list[_Request]) -> list[AnyPrediction | Exception]:
        """A tiny model is done with small files sooner than a thread could take them over."""
        is_small = all(len(each.content) <= SMALL_FILE_BYTES for each in batch)
        if is_small and self.last_seconds < _QUICK_SECONDS:
            return self._timed(batch)
        return await asyncio.wrap_future(self.thread.submit(self._timed, batch))

    def _timed(self, batch: list[_Request]) -> list[AnyPrediction | Exception]:
        started = time.thread_time()  # Waits for the interpreter would make every batch look slow.
        outcomes = self._label(batch)
        self.last_seconds = time.thread_time() - started
        return outcomes

    def _label(self, batch: list[_Request]) -> list[AnyPrediction | Exception]:
        contents = [each.content for each in batch]
        is_threaded = len(batch) > 1 and max(map(len, contents)) > SMALL_FILE_BYTES
        decoded = list((self.decoders.map if is_threaded else map)(self._decode, contents))
        good = [
            (r.name, x) for r, x in zip(batch, decoded, strict=True) if isinstance(x, np.ndarray)
        ]
        found = iter(self._predict(good, max(each.top for each in batch)))
        return [
            each if isinstance(each, Exception) else _shortened(next(found), request.top)
            for request, each in zip(batch, decoded, strict=True)
        ]

    def _predict(self, named: list[tuple[str, Pixels]], top: int) -> list[AnyPrediction]:
        if not named:
            return []
        names, pixels = zip(*named, strict=True)
        return self.predictor.predict_images(names, np.concatenate(pixels), top)

    def _decode(self, content: bytes) -> Pixels | HTTPException:
        # A tiny file can unpack into a huge picture, so its header is asked first.
        if isinstance(header := read_one(read_header, content), UnreadablePicture):
            return _refusal(header)
        if (size := header.height * header.width * max(1, (header.bands or 1) // 4)) > MAX_PIXELS:
            return HTTPException(
                413, f"the picture has {size:,} pixels; send {MAX_PIXELS:,} at most"
            )
        pixels = read_one(self.read, content)
        return _refusal(pixels) if isinstance(pixels, UnreadablePicture) else pixels


def _refusal(picture: UnreadablePicture) -> HTTPException:
    return HTTPException(400, f"cannot read the picture: {picture.reason}")


def _shortened(prediction: AnyPrediction, top: int) -> AnyPrediction:
    if isinstance(prediction, Prediction) and len(prediction.top) > top:
        return prediction._replace(top=prediction.top[:top])
    return prediction
