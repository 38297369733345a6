"""Prepares a run's backbones: it fetches their weights, and chooses those of `model: auto`."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.data.decoding import OnProgress
from orchestrator.errors import MissingWeightsError
from orchestrator.launchers.base import Launcher
from orchestrator.runs.records.run import Deadline, Placement, RunPlan
from orchestrator.runs.records.search import AutoPlan
from orchestrator.search.candidates import plan_auto
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec

# A failure that takes longer than this means that the machine is offline.
_QUICK_FAILURE_SECONDS = 2


@dataclass
class WeightFetcher:
    """Has the launcher download weights, and records the time taken and any failures."""

    launcher: Launcher
    on_progress: OnProgress
    seconds: float = 0
    """The time of the downloads that succeeded, which does not count against `train.time`."""
    missing: dict[str, str] = field(default_factory=dict)
    """For each candidate whose weights are missing, the reason and how to supply them."""
    is_offline: bool = False

    def fetch_all(self, models: Iterable[ModelSpec]) -> None:
        """Fetch the weights that these models need, or raise `MissingWeightsError`."""
        for model in (each for each in models if each.backbone and each.pretrained):
            started = time.monotonic()
            try:
                self.launcher.fetch_weights(model, self.on_progress, offline=self.is_offline)
            except MissingWeightsError:
                self.is_offline |= time.monotonic() - started > _QUICK_FAILURE_SECONDS
                raise
            self.seconds += time.monotonic() - started

    def fetch_candidates(self, auto: AutoPlan) -> bool:
        """Try to fetch each candidate's weights, and return whether all of them are available."""
        names = [each.backbone for each in auto.candidates if each.backbone]
        for name in names:
            try:
                self.fetch_all([ModelSpec(backbone=name)])
            except MissingWeightsError as error:
                self.missing[name] = error.reason
        return self.missing.keys().isdisjoint(names)


def with_candidates(
    spec: Spec,
    plan: RunPlan,
    placement: Placement,
    deadline: Deadline | None,
    weights: WeightFetcher,
) -> RunPlan:
    """Return the plan with the candidates whose weights are available, sized for the time left."""
    speed = weights.launcher.measure_speed(placement)
    test_images = plan.data.count("test") * spec.data.test
    while True:
        seconds = max(deadline.time + weights.seconds - time.time(), 0) if deadline else None
        auto = plan_auto(plan.data, speed, seconds, test_images, weights.missing)
        if weights.fetch_candidates(auto):
            auto = auto.model_copy(update={"missing_weights": list(weights.missing.values())})
            return plan.model_copy(update={"auto": auto})
