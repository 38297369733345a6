"""The whole spec."""

from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from orchestrator.spec.base import Count, Section, Text, Whole, problem
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.problems import InvalidSpecError, describe
from orchestrator.spec.train import ResourcesSpec, TrainSpec
from orchestrator.spec.tune import TuneSpec


class Spec(Section):
    """An image-classification experiment."""

    name: Text = Field(default="run", max_length=100, description="Defaults to the file's name.")
    seed: Whole = 0
    data: DataSpec
    model: ModelSpec
    train: TrainSpec = TrainSpec()
    resources: ResourcesSpec = ResourcesSpec()
    tune: TuneSpec | None = Field(
        default=None, description="With this section, the spec is a search."
    )
    ensemble: Count = Field(
        default=1, le=100, description="Average this many seeds, or a search's best trials."
    )

    @model_validator(mode="after")
    def _has_enough_trials(self) -> Self:
        if self.tune and self.ensemble > self.tune.trials:
            raise problem(f"is more than the search's {self.tune.trials} trials", "ensemble")
        return self

    @property
    def trials(self) -> int:
        """How many models are trained side by side, or 0 for a plain run."""
        return self.tune.trials if self.tune else self.ensemble if self.ensemble > 1 else 0

    @classmethod
    def from_document(cls, document: Any) -> "Spec":
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise InvalidSpecError(describe(error, document)) from None

    def to_document(self) -> dict[str, Any]:
        """Plain data with the defaults filled in, so that later defaults cannot change a run."""
        document = self.model_dump()
        searched = self.tune.space.keys() if self.tune else set()
        for key in ("optimizer", "schedule"):
            if searched & {f"train.{key}", f"train.{key}.name"}:
                # Each variant that the search tries must get its own defaults.
                variant = getattr(self.train, key)
                written = variant.model_dump(exclude_unset=True)
                document["train"][key] = {"name": variant.name, **written}
        return document
