"""Gathers the pictures of concurrent requests into batches for the model."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from orchestrator.data.images import Pixels
from orchestrator.devices.threads import limited_threads
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.predictions import AnyPrediction, Prediction

_LARGEST_BATCH = 64


class _Request(NamedTuple):
    name: str
    pixels: Pixels
    top: int
    answer: "asyncio.Future[AnyPrediction]"


class Batcher:
    """Runs the model in a thread of its own, each time on all the pictures that are waiting.

    It never waits for a batch to fill. So a lone request is answered at once, and the batches
    grow by themselves when requests come faster than the model can take them one by one.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.size = predictor, min(predictor.batch_size, _LARGEST_BATCH)
        self.thread = ThreadPoolExecutor(1, "model")
        self.waiting = deque[_Request]()
        self.working: asyncio.Task[None] | None = None

    async def predict(self, name: str, pixels: Pixels, top: int) -> AnyPrediction:
        """Label one decoded picture, which is a batch of one."""
        request = _Request(name, pixels, top, asyncio.get_running_loop().create_future())
        self.waiting.append(request)
        if self.working is None or self.working.done():
            self.working = asyncio.create_task(self._work())
        return await request.answer

    async def _work(self) -> None:
        while self.waiting:
            batch = [self.waiting.popleft() for _ in range(min(len(self.waiting), self.size))]
            try:
                found = await asyncio.wrap_future(self.thread.submit(self._label, batch))
            except Exception as error:
                for request in (each for each in batch if not each.answer.done()):
                    request.answer.set_exception(error)
                continue
            for request, prediction in zip(batch, found, strict=True):
                if not request.answer.done():  # It is cancelled if the server is stopping.
                    request.answer.set_result(prediction)

    @limited_threads()
    def _label(self, batch: list[_Request]) -> list[AnyPrediction]:
        names, pixels, tops, _ = zip(*batch, strict=True)
        found = self.predictor.predict_images(names, np.concatenate(pixels), max(tops))
        return [
            each._replace(top=each.top[:top]) if isinstance(each, Prediction) else each
            for each, top in zip(found, tops, strict=True)
        ]
