"""Turns `train.time` into the deadline of one attempt at a run, and says if that was missed."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline, Placement, RunPlan
from orchestrator.spec.root import Spec

# Of `train.time`, this much is kept for errors in the estimates, and for the processes to end.
_SPARE_FRACTION = 0.01
_CLOSING_SECONDS = {"process": 0.2, "ray_train": 2, "ray_tune": 2}
_TOLERATED_FRACTION, _TOLERATED_SECONDS = 0.05, 2


def deadline_for(
    spec: Spec, plan: RunPlan, placement: Placement, started: float, spent: float = 0
) -> Deadline | None:
    """Return the deadline of a command that began at `started`, with `spent` seconds used up."""
    if spec.train.time is None:
        return None
    if placement.is_cluster:
        started = time.time()  # The wait for the cluster's nodes does not count.
    seconds = spec.train.time * (1 - _SPARE_FRACTION) - spent - _CLOSING_SECONDS[placement.runner]
    images = plan.data.count("test") * spec.data.test
    if spec.ensemble > 1:
        images += plan.data.count("validation")  # The ensemble is validated as a whole too.
    elif plan.auto and spec.train.operating_point:
        # The threshold is chosen on all validation images, while the trials may use a sample.
        held_out = plan.data.count("validation")
        images += held_out * (plan.auto.validation_images < held_out)
    is_final = placement.runner == "process" and (bool(spec.model.auto) or not spec.has_trials)
    return Deadline(
        time=started + seconds, images_to_score=spec.ensemble * images, is_final=is_final
    )


def seconds_spent(folder: RunFolder) -> float:
    """Return how much of `train.time` the earlier attempts have used for work that is kept."""
    if folder.spec.has_trials:
        return folder.search_state().seconds
    return sum(epoch.seconds for epoch in folder.history().epochs)


def without_time_limit(folder: RunFolder, epochs: int | None) -> dict[str, Any]:
    """Return the overrides that remove a run's time limit, so that it can be extended.

    New members of an ensemble train for as many epochs as the earlier ones did.
    """
    train, values = folder.spec.train, dict[str, Any]()
    if train.time:
        values["train.time"] = None
    if epochs and (train.time or train.steps):
        values |= {"train.epochs": epochs, "train.steps": None}
    elif train.time and not folder.spec.tune:
        values["train.epochs"] = max([1, *(len(each.history.epochs) for each in folder.trials())])
    return values


def overrun_notes(folder: RunFolder) -> Iterator[str]:
    """Yield a note if the run has taken clearly longer than `train.time`."""
    with suppress(OSError, InputError):  # The run may have failed because its storage is gone.
        deadline, limit = folder.manifest().attempts[-1].deadline, folder.spec.train.time
        late = time.time() - deadline.time if deadline else 0
        if limit and late > _TOLERATED_FRACTION * limit + _TOLERATED_SECONDS:
            yield (
                f"The run took about {late:.0f} s more than train.time. Reading the data, a little "
                f"training and scoring are always needed. Set data.test: false to skip the test."
            )
