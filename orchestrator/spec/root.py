"""The whole spec."""

from typing import Any

from pydantic import Field, ValidationError

from orchestrator.spec.base import Section, Text, Whole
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
