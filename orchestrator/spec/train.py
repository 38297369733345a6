"""The `train` and `resources` sections."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.spec.base import Count, Named, Positive, Section, Share, problem, read_named

Metric = Literal["accuracy", "balanced_accuracy", "loss"]
Precision = Literal["fp32", "bf16", "fp16"]


class Sgd(Named):
    name: Literal["sgd"] = "sgd"
    lr: Positive = 0.01
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise problem("needs a momentum above 0", "nesterov")
        return self


class AdamOptions(Named):
    lr: Positive = 1e-3
    betas: list[Share] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    eps: Positive = 1e-8


class Adam(AdamOptions):
    name: Literal["adam"] = "adam"
    weight_decay: float = Field(default=0.0, ge=0)


class AdamW(AdamOptions):
    name: Literal["adamw"] = "adamw"
    weight_decay: float = Field(default=0.01, ge=0)


class Muon(AdamOptions):
    """Orthogonalised momentum for the hidden layers' weights, and AdamW for the rest."""

    name: Literal["muon"] = "muon"
    lr: Positive = 1e-2
    momentum: Share = 0.9
    weight_decay: float = Field(default=0.05, ge=0)


Warmup = Annotated[Share, Field(description="The share of all steps over which the rate rises.")]


class Constant(Named):
    name: Literal["constant"] = "constant"
    warmup: Warmup = 0.0


class Decay(Named):
    name: Literal["cosine", "linear"]
    warmup: Warmup = 0.05
    final: Share = Field(default=0.0, description="The last rate, as a share of the highest.")


class OneCycle(Named):
    name: Literal["one_cycle"] = "one_cycle"
    warmup: Warmup = 0.3


class Steps(Named):
    name: Literal["step"] = "step"
    warmup: Warmup = 0.0
    at: list[Share] = Field(
        default=[0.5, 0.75], description="Shares of all steps at which the rate drops."
    )
    factor: float = Field(default=0.1, gt=0, le=1)


Optimizer = Sgd | Adam | AdamW | Muon
Schedule = Constant | Decay | OneCycle | Steps


class EarlyStopping(Section):
    patience: Count = Field(default=3, description="Stop after this many epochs without a gain.")
    min_delta: float = Field(
        default=0.0, ge=0, description="A gain must be larger than this to count."
    )


class TrainSpec(Section):
    epochs: Count = 10
    batch_size: Count = Field(default=128, description="Images for each update, over all workers.")
    accumulate: Count = Field(default=1, description="Split each batch into this many passes.")
    optimizer: Annotated[
        Optimizer,
        Field(discriminator="name"),
        BeforeValidator(lambda value: read_named(value, Optimizer, "optimizer", "adamw")),
    ] = AdamW()
    schedule: Annotated[
        Schedule,
        Field(discriminator="name"),
        BeforeValidator(lambda value: read_named(value, Schedule, "schedule", "cosine")),
    ] = Decay(name="cosine")
    label_smoothing: Share = 0.0
    clip_norm: Positive | None = Field(
        default=None, description="The largest norm of the gradient."
    )
    class_weights: Literal["balanced"] | dict[str, Positive] | None = Field(
        default=None, description="Weights in the loss, by class name; unnamed classes get 1."
    )
    weight_averaging: float | None = Field(
        default=None, gt=0, lt=1, description="The decay, each step, of a running average."
    )
    diagnose: bool = Field(default=True, description="Stop and explain a run that cannot learn.")
    early_stopping: EarlyStopping | None = None
    metric: Metric = Field(
        default="accuracy", description="Picks the best epoch and trial, on validation."
    )
    precision: Literal["auto"] | Precision = "auto"

    @model_validator(mode="after")
    def _passes_have_images(self) -> Self:
        if self.accumulate > self.batch_size:
            raise problem(f"is more than the batch's {self.batch_size} images", "accumulate")
        return self


class WorkerRange(Section):
    """As many workers as there are, between these."""

    min: Count
    max: Count

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.min > self.max:
            raise problem("is above max", "min")
        return self


class ResourcesSpec(Section):
    workers: Literal["auto"] | Count | WorkerRange = "auto"
    device: Literal["auto", "cpu", "gpu"] = "auto"
