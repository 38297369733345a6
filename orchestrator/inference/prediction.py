"""The function through which `Run.predict` reaches `Predictor.predict`."""

from typing import Any

from orchestrator.inference.predictor import Predictor
from orchestrator.runs.answers import Prediction
from orchestrator.runs.folder import RunFolder


def predict(folder: RunFolder, model: Predictor, *arguments: Any) -> list[Prediction]:
    """Label new images with a run's model."""
    return model.predict(*arguments)
