"""Declares the `tune` section, with its distributions and its trial schedulers."""

import math
from collections.abc import Sequence
from random import Random
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from orchestrator.spec.base import (
    Count,
    Duration,
    KeyedVariant,
    NamedVariant,
    Positive,
    Section,
    Whole,
    one_of,
    option,
    problem,
)

MAX_TRIALS = 100_000


class Range(KeyedVariant):
    """A distribution over the numbers from [low, high]."""

    shorthand = "values"
    values: list[Any]

    @model_validator(mode="after")
    def _is_ordered_pair(self) -> Self:
        if len(self.values) != 2 or self.values[0] >= self.values[1]:
            raise problem("expected [low, high], with low below high")
        return self

    @property
    def options(self) -> Sequence[Any] | None:
        """Lists every value that can be drawn, if they can be counted."""
        return None

    def holds(self, value: Any) -> bool:
        """Says whether the value could be drawn."""
        return type(value) in (int, float) and self.values[0] <= value <= self.values[1]


class Uniform(Range):
    """Draws a number evenly from [low, high]."""

    kind: Literal["uniform"] = "uniform"
    values: list[float]

    def draw(self, random: Random) -> float:
        return random.uniform(*self.values)


class LogUniform(Range):
    """Draws a number from [low, high], evenly on a logarithmic scale."""

    kind: Literal["loguniform"] = "loguniform"
    values: list[Positive]

    def draw(self, random: Random) -> float:
        return math.exp(random.uniform(*map(math.log, self.values)))


class Integer(Range):
    """Draws a whole number from [low, high], both included."""

    kind: Literal["integer"] = "integer"
    values: list[Annotated[Whole, Field(le=10**9)]]

    @property
    def options(self) -> Sequence[int]:
        return range(self.values[0], self.values[1] + 1)

    def holds(self, value: Any) -> bool:
        return super().holds(value) and value % 1 == 0

    def draw(self, random: Random) -> int:
        return random.randint(*self.values)


class Choice(KeyedVariant):
    """A choice is left to the searcher; a grid's values are all tried, in every combination."""

    kind: Literal["choice", "grid"]
    shorthand = "values"
    values: list[Any] = Field(min_length=1)

    @property
    def options(self) -> Sequence[Any]:
        return self.values

    def holds(self, value: Any) -> bool:
        return value in self.values

    def draw(self, random: Random) -> Any:
        return random.choice(self.values)


Distribution = Uniform | LogUniform | Integer | Choice
WrittenDistribution = Annotated[Distribution, *one_of(Distribution, "distribution")]


Reduction = Annotated[float, Field(description="One trial in this many passes each rung.", ge=1.1)]


class Asha(NamedVariant):
    """Stops the weaker trials early, by asynchronous successive halving."""

    name: Literal["asha"] = "asha"
    grace_epochs: Literal["auto"] | Count = option(
        "auto", "The first rung. auto: an eighth of train.epochs."
    )
    reduction: Reduction = 2

    def first_rung(self, epochs: int) -> int:
        return math.ceil(epochs / 8) if self.grace_epochs == "auto" else self.grace_epochs


class GroupedAsha(NamedVariant):
    """Is ASHA whose first trials wait at the first rung, until the best of each group is known."""

    name: Literal["grouped_asha"] = "grouped_asha"
    grace_epochs: Literal["auto"] | Count = option(
        "auto", "The first rung. auto: a tenth of train.epochs, rounded down."
    )
    reduction: Reduction = 2

    def first_rung(self, epochs: int) -> int:
        return max(1, epochs // 10) if self.grace_epochs == "auto" else self.grace_epochs


class Pbt(NamedVariant):
    """Replaces weak trials by varied copies of strong ones (population-based training)."""

    name: Literal["pbt"] = "pbt"
    interval: Literal["auto"] | Count = option(
        "auto", "Epochs between comparisons. auto: a fifth of train.epochs."
    )
    quantile: float = option(0.25, "The fraction of the trials that is replaced.", gt=0, le=0.5)


class NoScheduler(NamedVariant):
    """Trains every trial to its end."""

    name: Literal["none"] = "none"


Scheduler = Asha | GroupedAsha | Pbt | NoScheduler


class TuneSpec(Section):
    """Searches `space`, which maps dotted paths to distributions, for the best trial."""

    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = option(
        None, "The default is 16, a whole grid, or what `time` allows."
    )
    time: Duration | None = option(None, "A limit: seconds, or such as 10m or 2h.")
    target: Positive | None = option(None, "End once train.metric reaches this on validation data.")
    searcher: Literal["tpe", "gp", "random", "grid"] = "tpe"
    scheduler: Annotated[Scheduler, *one_of(Scheduler, "scheduler", "asha")] = Asha()
    space: dict[str, WrittenDistribution] = Field(min_length=1)

    @property
    def grid(self) -> dict[str, Sequence[Any]]:
        """Maps each path whose values are all tried to those values."""
        return {
            path: each.options
            for path, each in self.space.items()
            if each.options and "grid" in (each.kind, self.searcher)
        }

    @model_validator(mode="after")
    def _grid_can_be_walked(self) -> Self:
        for path in self.space if self.searcher == "grid" else ():
            if path not in self.grid:
                raise problem(f"a grid needs listed values for {path}: {{grid: [...]}}", "searcher")
        if (size := math.prod(map(len, self.grid.values()))) > MAX_TRIALS:
            raise problem(f"the grid has {size:,} points; the limit is {MAX_TRIALS:,}", "space")
        return self
