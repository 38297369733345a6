"""Estimates how long a run would take on this machine, for `check`.

PyTorch is imported late, so that a list of layers is checked without it.
"""

import math

from psutil import cpu_count, virtual_memory

from orchestrator.data.sampling import batch_sizes
from orchestrator.errors import SpecError
from orchestrator.launchers.placement import Machine, choose_placement, local_machine, step_seconds
from orchestrator.runs.records.run import Estimate, RunPlan
from orchestrator.search.candidates import plan_auto
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.training.plan import forward_passes, plan_trainable_model

_START_SECONDS = 3


def with_estimate(spec: Spec, plan: RunPlan, *, measure: bool) -> RunPlan:
    """Return the plan with its time and, under `model: auto`, its candidates."""
    is_measured = measure or not spec.model.layers
    if spec.model.auto:
        return _with_candidates(spec, plan)
    data, train = plan.data, spec.train
    model_plan = plan_trainable_model(spec, data)
    if not is_measured:
        machine = Machine(
            "cpu", "", "fp32", cpu_count(logical=False) or 1, 0, virtual_memory().total
        )
        training = step_seconds(spec, model_plan, machine, workers=1) / train.batch_size
        scoring, at_once = training / 3, 1
    else:
        try:
            placement = choose_placement(spec, data, local_machine(spec.resources.device))
        except SpecError:
            return plan  # It is meant for other hardware than this machine's.
        from orchestrator.training.speed import time_network

        images = math.ceil(train.batch_size / train.accumulate)
        training, scoring = time_network(model_plan, placement.device, placement.precision, images)
        at_once = placement.workers if placement.device == "cuda" else 1
    epochs = float(train.epochs)
    if train.steps:
        steps_per_epoch = len(batch_sizes(data.count("train"), train.batch_size))
        epochs = min(epochs, bool(spec.model.linear_probe) + train.steps / steps_per_epoch)

    def epoch_seconds(epoch: int) -> float:
        passes, validation = forward_passes(spec, model_plan, epoch)
        return passes * training / 3 * data.count("train") + validation * scoring * data.count(
            "validation"
        )

    frozen = min(max(spec.model.head_epochs, 1), epochs)
    seconds = epoch_seconds(1) + (frozen - 1) * epoch_seconds(2)
    seconds += (epochs - frozen) * epoch_seconds(math.ceil(frozen) + 1)
    seconds *= math.ceil(planned_trials(spec) / at_once) if spec.has_trials else 1 / at_once
    seconds += _START_SECONDS + scoring * data.count("test") * spec.data.test * spec.ensemble
    limits = (each for each in (train.time, spec.tune and spec.tune.time) if each)
    estimate = Estimate(seconds=min([seconds, *limits]), is_measured=is_measured)
    return plan.model_copy(update={"estimate": estimate})


def _with_candidates(spec: Spec, plan: RunPlan) -> RunPlan:
    from orchestrator.training.speed import measure_speed

    machine, limit = (
        local_machine("cpu" if spec.resources.device == "cpu" else "auto"),
        spec.train.time,
    )
    speed = measure_speed(machine.device, machine.precision)
    seconds = limit and max(limit - 2 * _START_SECONDS, 0)
    auto = plan_auto(plan.data, speed, seconds, plan.data.count("test") * spec.data.test)
    estimate = Estimate(seconds=limit or auto.seconds, is_measured=True)
    return plan.model_copy(update={"auto": auto, "estimate": estimate})
