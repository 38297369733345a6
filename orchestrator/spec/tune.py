"""The `tune` section and the distributions that it draws from."""

import math
from random import Random
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.spec.base import (
    Count,
    Keyed,
    Named,
    Positive,
    Section,
    Whole,
    problem,
    read_keyed,
    read_named,
)

MAX_TRIALS = 100_000


class Range(Keyed):
    shorthand = "values"
    values: list[Any]

    @model_validator(mode="after")
    def _is_ordered_pair(self) -> Self:
        if len(self.values) != 2 or self.values[0] >= self.values[1]:
            raise problem("expected [low, high], with low below high")
        return self


class Uniform(Range):
    kind: Literal["uniform"] = "uniform"
    values: list[float]

    def draw(self, random: Random) -> float:
        return random.uniform(*self.values)


class LogUniform(Range):
    kind: Literal["loguniform"] = "loguniform"
    values: list[Positive]

    def draw(self, random: Random) -> float:
        return math.exp(random.uniform(*map(math.log, self.values)))


class Integer(Range):
    kind: Literal["integer"] = "integer"
    values: list[Whole]

    def draw(self, random: Random) -> int:
        return random.randint(*self.values)


class Choice(Keyed):
    kind: Literal["choice"] = "choice"
    shorthand = "values"
    values: list[Any] = Field(min_length=1)

    def draw(self, random: Random) -> Any:
        return random.choice(self.values)


Distribution = Uniform | LogUniform | Integer | Choice
WrittenDistribution = Annotated[
    Distribution,
    Field(discriminator="kind"),
    BeforeValidator(lambda value: read_keyed(value, Distribution, "distribution")),
]


class Asha(Named):
    name: Literal["asha"] = "asha"
    grace_epochs: Count = Field(
        default=1, description="No trial is stopped before this many epochs."
    )
    reduction: float = Field(
        default=2, gt=1, description="One trial in this many passes each rung."
    )


class NoScheduler(Named):
    name: Literal["none"] = "none"


Scheduler = Asha | NoScheduler


class TuneSpec(Section):
    trials: Count = Field(default=16, le=MAX_TRIALS)
    scheduler: Annotated[
        Scheduler,
        Field(discriminator="name"),
        BeforeValidator(lambda value: read_named(value, Scheduler, "scheduler", "asha")),
    ] = Asha()
    space: dict[str, WrittenDistribution] = Field(min_length=1)
