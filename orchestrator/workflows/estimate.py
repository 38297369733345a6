"""Estimates how long a run would take on this machine, for `check`.

PyTorch is imported late, so that a list of layers is checked without it.
"""

import math
from typing import NamedTuple

from orchestrator.data.sampling import batch_sizes
from orchestrator.errors import SpecError
from orchestrator.launchers.placement import choose_placement, local_machine
from orchestrator.limits import usable_physical_cores
from orchestrator.models.plan import ModelPlan
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.run import Estimate, RunPlan
from orchestrator.search.candidates import plan_auto
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.training.plan import forward_passes, images_per_pass, plan_trainable_model

_START_SECONDS = 3
_PASSES = 3  # A step is one forward pass, and a backward pass that costs twice as much.
_FLOPS_OF_A_CORE, _SECONDS_PER_CALL = 150e9, 50e-6


class _Rates(NamedTuple):
    training: float
    scoring: float
    """Both are seconds per image: to train all layers on it, and to score it."""
    devices: int = 1


def with_estimate(spec: Spec, plan: RunPlan, *, measure: bool) -> RunPlan:
    """Return the plan with its estimated time and, under `model: auto`, its candidates."""
    if spec.model.auto:
        return _with_candidates(spec, plan)
    data, is_measured = plan.data, measure or not spec.model.layers
    model_plan = plan_trainable_model(spec, data)
    try:
        rates = _measured(spec, data, model_plan) if is_measured else _counted(spec, model_plan)
    except SpecError:
        return plan  # The spec is meant for other hardware than this machine's.
    models = planned_trials(spec) * spec.folds_per_trial
    training = models * _seconds_to_train(spec, data, model_plan, rates)
    testing = rates.scoring * data.count("test") * spec.data.test * spec.ensemble
    limit = min(spec.train.time or math.inf, (spec.tune and spec.tune.time) or math.inf)
    least = _START_SECONDS + testing
    seconds = max(min(least + training / rates.devices, limit), least)
    if not spec.train.time:  # With a time limit, a sweep's runs share that time.
        seconds += (len(spec.variations()) - 1) * (seconds - _START_SECONDS)
    return plan.model_copy(update={"estimate": Estimate(seconds=seconds, is_measured=is_measured)})


def working_seconds(spec: Spec, plan: RunPlan) -> float:
    """Estimate one run's time on this machine's cores, by counting operations."""
    model_plan = plan_trainable_model(spec, plan.data)
    rates = _counted(spec, model_plan)
    testing = rates.scoring * plan.data.count("test") * spec.data.test
    training = _seconds_to_train(spec, plan.data, model_plan, rates)
    return min(training + testing, spec.train.time or math.inf)


def _counted(spec: Spec, model_plan: ModelPlan) -> _Rates:
    flops = _FLOPS_OF_A_CORE * usable_physical_cores()
    calls = model_plan.operations * spec.train.accumulate / spec.train.batch_size
    training = 2 * _PASSES * model_plan.multiply_adds / flops + calls * _SECONDS_PER_CALL
    return _Rates(training, training / _PASSES)


def _measured(spec: Spec, data: DataSummary, model_plan: ModelPlan) -> _Rates:
    from orchestrator.launchers.world_size import time_world_size
    from orchestrator.training.speed import time_network

    placement = choose_placement(spec, data, local_machine(spec.resources.device), time_world_size)
    images = images_per_pass(spec.train, data.count("train"), placement.world_size)
    seconds = time_network(model_plan, placement.device, placement.precision, images)
    return _Rates(*seconds, devices=placement.workers if placement.device == "cuda" else 1)


def _seconds_to_train(spec: Spec, data: DataSummary, model_plan: ModelPlan, rates: _Rates) -> float:
    """Add up the first epoch, any further frozen ones, and the rest."""
    epochs, images = float(spec.train.epochs), data.count("train")
    if spec.train.steps:
        steps_per_epoch = len(batch_sizes(images, spec.train.batch_size))
        epochs = min(epochs, bool(spec.model.linear_probe) + spec.train.steps / steps_per_epoch)

    def seconds_of(epoch: int) -> float:
        training, validation = forward_passes(spec, model_plan, epoch)
        scoring = validation * rates.scoring * data.count("validation")
        return training * rates.training / _PASSES * images + scoring

    first = min(epochs, 1)
    frozen = max(min(spec.model.head_epochs, epochs) - 1, 0)
    rest = (epochs - first - frozen) * seconds_of(spec.model.head_epochs + 2)
    return first * seconds_of(1) + frozen * seconds_of(2) + rest


def _with_candidates(spec: Spec, plan: RunPlan) -> RunPlan:
    from orchestrator.training.speed import measure_speed

    machine = local_machine("cpu" if spec.resources.device == "cpu" else "auto")
    speed, limit = measure_speed(machine.device, machine.precision), spec.train.time
    seconds = limit and max(limit - _START_SECONDS, 0)
    auto = plan_auto(plan.data, speed, seconds, plan.data.count("test") * spec.data.test)
    estimate = Estimate(seconds=limit or auto.seconds, is_measured=True)
    return plan.model_copy(update={"auto": auto, "estimate": estimate})
