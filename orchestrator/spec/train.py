"""Declares the `train` and `resources` sections, with the optimizers and the schedules."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.spec.base import (
    Count,
    Duration,
    Fraction,
    NamedVariant,
    Positive,
    Section,
    Text,
    one_of,
    option,
    problem,
)
from orchestrator.spec.data import TaskName

TrainMetric = Literal[
    "accuracy",
    "balanced_accuracy",
    "f1",
    "auc",
    "mean_average_precision",
    "r2",
    "mae",
    "rmse",
    "loss",
]
Metric = Literal[TrainMetric, "ece"]
"""Only a stored model has a calibration error, so that cannot choose an epoch."""
METRICS: dict[TaskName, tuple[TrainMetric, ...]] = {
    "multiclass": ("accuracy", "balanced_accuracy", "f1", "auc", "loss"),
    "multilabel": ("mean_average_precision", "f1", "auc", "loss"),
    "regression": ("r2", "mae", "rmse", "loss"),
}
"""The metrics that each task has. The first is its main one."""
LOWER_IS_BETTER = ("loss", "mae", "rmse")
Precision = Literal["fp32", "bf16", "fp16"]

TIMED_EPOCHS = 1000
"""The most epochs of a run that states `train.time` and no `train.epochs`."""


class Sgd(NamedVariant):
    """Trains by stochastic gradient descent with momentum."""

    name: Literal["sgd"] = "sgd"
    lr: Positive = 0.01
    momentum: Fraction = 0.9
    nesterov: bool = False
    weight_decay: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise problem("needs a momentum above 0", "nesterov")
        return self


class AdamOptions(NamedVariant):
    """Holds the options that Adam and its relatives have in common."""

    lr: Positive = 1e-3
    betas: list[Fraction] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    eps: Positive = 1e-8


class Adam(AdamOptions):
    """Trains with Adam, which adds its weight decay to the gradient."""

    name: Literal["adam"] = "adam"
    weight_decay: float = Field(default=0.0, ge=0)


class AdamW(AdamOptions):
    """Trains with Adam and a decoupled weight decay."""

    name: Literal["adamw"] = "adamw"
    weight_decay: float = Field(default=0.01, ge=0)


class Muon(AdamOptions):
    """Trains the hidden weight matrices by orthogonalised momentum, and the rest with AdamW."""

    name: Literal["muon"] = "muon"
    lr: Positive = 1e-2
    momentum: Fraction = 0.9
    weight_decay: float = Field(default=0.05, ge=0)


Warmup = Annotated[Fraction, Field(description="The fraction of all steps over which lr rises.")]


class Constant(NamedVariant):
    """Keeps the learning rate constant after the warm-up."""

    name: Literal["constant"] = "constant"
    warmup: Warmup = 0.0


class DecaySchedule(NamedVariant):
    """Lowers the learning rate along a cosine or a straight line, after the warm-up."""

    name: Literal["cosine", "linear"]
    warmup: Warmup = 0.05
    final: Fraction = option(0.0, "The last learning rate, as a fraction of lr.")


class OneCycle(NamedVariant):
    """Raises the learning rate from lr / 25 along a cosine, and lowers it along another."""

    name: Literal["one_cycle"] = "one_cycle"
    warmup: Warmup = 0.3


class Steps(NamedVariant):
    """Multiplies the learning rate by `factor` at set points of the run."""

    name: Literal["step"] = "step"
    warmup: Warmup = 0.0
    at: list[Fraction] = option([0.5, 0.75], "Fractions of all steps at which lr drops.")
    factor: float = Field(default=0.1, gt=0, le=1)


Optimizer = Sgd | Adam | AdamW | Muon
Schedule = Constant | DecaySchedule | OneCycle | Steps


class EarlyStopping(Section):
    """Ends a run once `train.metric` stops improving on the validation data."""

    patience: Count = option(3, "Stop after this many epochs without a gain.")
    min_delta: float = option(0.0, "A gain must be larger than this to count.", ge=0)


def _read_target(value: Any) -> Any:
    if isinstance(value, str) and (written := re.fullmatch(r"(\d*\.?\d+) *(%?)", value)):
        value = float(f"{written[1]}e-2" if written[2] else written[1])
    if isinstance(value, str) or (isinstance(value, int | float) and not 0 < value <= 1):
        raise problem(f"expected a fraction such as 0.95, or a percentage such as 95%; not {value}")
    return value


Target = Annotated[float, BeforeValidator(_read_target, json_schema_input_type=float | str)]


class OperatingPoint(Section):
    """Asks for a recall or a precision on one class or tag, by moving its threshold."""

    label: Text = Field(description="The name of the class or the tag.")
    recall: Target | None = option(None, "The fraction of its images that are to be found.")
    precision: Target | None = option(None, "How often this answer is to be right.")

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if (self.recall is None) == (self.precision is None):
            raise problem("give either a recall or a precision")
        return self

    @property
    def target(self) -> float:
        """Returns the recall or the precision, whichever is asked for."""
        return self.recall or self.precision or 0


class TrainSpec(Section):
    """Says how the model is trained, and how its best epoch is chosen."""

    epochs: Count = option(10, "With `time`, the default is as many as fit.")
    time: Duration | None = option(None, "The whole command's time: seconds, or such as 2m.")
    steps: Count | None = option(None, "End the schedule after this many updates.")
    batch_size: Count = option(128, "Images for each update, over all workers.")
    accumulate: Count = option(1, "Split each batch into this many passes.")
    optimizer: Annotated[Optimizer, *one_of(Optimizer, "optimizer", "adamw")] = AdamW()
    schedule: Annotated[Schedule, *one_of(Schedule, "schedule", "cosine")] = DecaySchedule(
        name="cosine"
    )
    layer_decay: float = option(
        1.0, "Each block's lr, as a fraction of the next one's. Lower if pretrained.", gt=0, le=1
    )
    label_smoothing: Fraction = 0.0
    clip_norm: Positive | None = option(None, "The largest norm of the gradient.")
    class_weights: Literal["balanced"] | dict[str, Positive] | None = option(
        None, "Weights in the loss, by class name; unnamed classes get 1."
    )
    weight_averaging: float | None = option(None, "A running average's decay a step.", gt=0, lt=1)
    diagnose: bool = option(True, "Stop and explain a run that cannot learn.")
    early_stopping: EarlyStopping | None = None
    metric: Literal["auto", TrainMetric] = option(
        "auto", "Picks the best epoch and trial, on validation."
    )
    operating_point: OperatingPoint | None = option(
        None, "A recall or precision to reach on one class or tag."
    )
    precision: Literal["auto"] | Precision = "auto"

    @property
    def chosen_metric(self) -> Metric:
        """Returns `metric`. A run replaces auto by its task's main metric before it trains."""
        return "accuracy" if self.metric == "auto" else self.metric

    @model_validator(mode="after")
    def _passes_have_images(self) -> Self:
        if self.accumulate > self.batch_size:
            raise problem(f"is more than the batch's {self.batch_size} images", "accumulate")
        return self


class WorkerRange(Section):
    """Uses as many workers as there are, between `min` and `max`."""

    min: Count
    max: Count

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.min > self.max:
            raise problem("is above max", "min")
        return self


class ResourcesSpec(Section):
    """Says how many data-parallel workers train each model, and on which kind of device."""

    workers: Literal["auto"] | Count | WorkerRange = "auto"
    device: Literal["auto", "cpu", "gpu"] = "auto"
