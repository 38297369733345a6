"""Declares the experiment trackers that a spec can send its runs to."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from orchestrator.spec.base import KeyedVariant, Text, one_of, option, problem


class Mlflow(KeyedVariant):
    """Sends the run to MLflow, at MLFLOW_TRACKING_URI."""

    kind: Literal["mlflow"] = "mlflow"
    shorthand = "experiment"
    experiment: Text | None = option(None, "Defaults to MLFLOW_EXPERIMENT_NAME.")


class Wandb(KeyedVariant):
    """Sends the run to Weights & Biases."""

    kind: Literal["wandb"] = "wandb"
    shorthand = "project"
    project: Text | None = option(None, "Defaults to WANDB_PROJECT.")
    entity: Text | None = option(None, "The team or user. Defaults to WANDB_ENTITY.")


TrackerSpec = Mlflow | Wandb


def _each_once(trackers: list[TrackerSpec]) -> list[TrackerSpec]:
    kinds = [each.kind for each in trackers]
    for kind in kinds:
        if kinds.count(kind) > 1:
            raise problem(f"{kind} is listed twice")
    return trackers


TrackerList = Annotated[
    list[Annotated[TrackerSpec, *one_of(TrackerSpec, "logger")]], AfterValidator(_each_once)
]
