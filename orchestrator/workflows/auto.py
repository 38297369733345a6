"""Prepares a run with `model: auto`: it times the hardware, and fetches the candidates' weights."""

import time

from orchestrator.data.decoding import OnProgress
from orchestrator.errors import SpecError
from orchestrator.launchers.base import Launcher
from orchestrator.runs.records.run import Deadline, Placement, RunPlan
from orchestrator.search.candidates import plan_auto
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec


def with_candidates(
    spec: Spec,
    plan: RunPlan,
    placement: Placement,
    deadline: Deadline | None,
    launcher: Launcher,
    on_progress: OnProgress,
) -> RunPlan:
    """Return the plan with the candidates whose weights are at hand, sized for the time left."""
    speed, test_images = launcher.measure_speed(placement), plan.data.count("test") * spec.data.test
    fetched, missing = set[str](), dict[str, str]()
    while True:
        # A download takes some of the time, so the candidates are sized again after each.
        seconds = max(deadline.time - time.time(), 0) if deadline else None
        auto = plan_auto(plan.data, speed, seconds, test_images, missing)
        backbones = (each.backbone for each in auto.candidates if each.backbone)
        if (name := next((each for each in backbones if each not in fetched), None)) is None:
            auto = auto.model_copy(update={"missing_weights": list(missing.values())})
            return plan.model_copy(update={"auto": auto})
        try:
            launcher.fetch_weights(ModelSpec(backbone=name), on_progress)
            fetched.add(name)
        except SpecError as error:
            missing[name] = error.problem.rpartition(" Or set ")[0]
