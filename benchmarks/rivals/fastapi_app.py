"""A plain FastAPI app around a run's PyTorch model, as tutorials write it."""

import io
import sys

import numpy as np
import torch
import uvicorn
from fastapi import Body, FastAPI
from PIL import Image

import orchestrator

run, port, style = sys.argv[1:]
predictor = orchestrator.load_run(run)._predictor
model, classes, (channels, height, width) = (
    predictor.model,
    predictor.card.classes,
    predictor.card.shape,
)
app = FastAPI()


def label(content):
    picture = Image.open(io.BytesIO(content)).convert("RGB" if channels == 3 else "L")
    pixels = np.atleast_3d(np.array(picture.resize((width, height), Image.Resampling.BILINEAR)))
    with torch.inference_mode():
        outputs = model(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())
    confidence, index = outputs.softmax(dim=1)[0].max(dim=0)
    return {"label": classes[index], "confidence": confidence.item()}


# Tutorials show both ways: the first blocks the event loop, and the second uses a thread pool.
if style == "async":

    @app.post("/predict")
    async def predict(content: bytes = Body(media_type="image/*")):
        return label(content)

else:

    @app.post("/predict")
    def predict(content: bytes = Body(media_type="image/*")):
        return label(content)


uvicorn.run(app, port=int(port), log_level="warning")
