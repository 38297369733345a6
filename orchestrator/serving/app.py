"""Defines the server's endpoints, whose docstrings and answer types become its OpenAPI schema."""

import logging
from importlib.resources import files
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel

from orchestrator.errors import InputError, explain
from orchestrator.inference.base import BasePredictor, require_top
from orchestrator.reporting.predictions import as_data
from orchestrator.serving.access import require_access
from orchestrator.serving.batching import Batcher
from orchestrator.serving.uploads import Limits, Uploads

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src blob: "
    "data:; connect-src 'self'; frame-ancestors 'none'"
)
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_REFUSALS = {
    400: "The picture is damaged, or is none.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the request is not from its own machine.",
    408: "The picture took too long to arrive.",
    413: "The picture has too many bytes or pixels.",
    415: "The picture came in a form.",
    429: "Too many requests are under way.",
}


class Answer(BaseModel):
    """What every prediction has."""

    path: str
    unfamiliar: bool


class ClassConfidence(BaseModel):
    """A class and its calibrated probability."""

    label: str
    confidence: float


class ClassAnswer(ClassConfidence, Answer):
    """The picture's class. `top` is there only if the request asked for several."""

    top: list[ClassConfidence] = []


class TagAnswer(Answer):
    """The picture's tags, and the probability of every tag."""

    labels: list[str]
    confidences: dict[str, float]


class ValueAnswer(Answer):
    """The picture's number, or a number for each target."""

    value: float | dict[str, float]


class Refusal(BaseModel):
    """Why a request was refused."""

    detail: str


_ANSWERS = {"multiclass": ClassAnswer, "multilabel": TagAnswer, "regression": ValueAnswer}


def make_app(predictor: BasePredictor, token: str | None, limits: Limits) -> FastAPI:
    """Build the application, and try the model once, so that a broken one fails at the start."""
    card, batcher = predictor.card, Batcher(predictor)
    uploads = Uploads(limits)
    predictor.answer(np.zeros((1, *card.shape[1:], card.shape[0]), np.uint8))
    # FastAPI's own documentation pages would load scripts from other sites.
    app = FastAPI(title="orchestrator", version="1", docs_url=None, redoc_url=None)
    refusals: Any = {
        code: {"model": Refusal, "description": why} for code, why in _REFUSALS.items()
    }
    extra: dict[str, Any] = {"requestBody": {"required": True, "content": {"image/*": _BINARY}}}

    @app.post(
        "/predict", response_model=_ANSWERS[card.task], responses=refusals, openapi_extra=extra
    )
    async def predict(
        request: Request,
        top: Annotated[int, Query(ge=1, description="How many classes to list.")] = 1,
        name: Annotated[str, Query(description="It comes back as `path`.")] = "upload",
    ) -> JSONResponse:
        """Label the picture whose file's bytes are the request's body."""
        require_access(request, token)
        try:
            require_top(card, top)
        except InputError as error:
            raise HTTPException(400, str(error)) from None
        with uploads.admitted(request):
            content = await uploads.body_of(request)
            try:
                return JSONResponse(as_data([await batcher.predict(name, content, top)])[0])
            except HTTPException:
                raise
            except Exception as error:
                logging.getLogger("uvicorn.error").error("the model failed: %s", explain(error))
                raise HTTPException(500, "the model failed; the server's log says why") from None

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Say that the model is loaded. This needs no token, and tells nothing of the model."""
        return {"status": "ok"}

    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = page.replace("TOP_CLASSES", "5" if card.task == "multiclass" else "1")

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    if token:
        scheme = {"token": {"type": "http", "scheme": "bearer"}}
        extra["security"] = [{"token": []}]
        app.openapi()["components"]["securitySchemes"] = scheme
    return app
