"""How many trials run at once. For GPUs, that is measured on the spec's own network."""

import math
import time

import ray

from orchestrator.execution.search.room import Room, trials_per_card
from orchestrator.execution.session import restore_user_home
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.space import planned_trials, trial_spec

_PROBE_STEPS = 60


def find_room(folder: RunFolder) -> Room:
    placement = folder.manifest().placement
    if placement.trial_workers > 1:
        return Room(placement.workers, 1, placement.memory)
    if placement.device == "cpu":
        return Room(
            placement.nodes, math.ceil(placement.workers / placement.nodes), placement.memory
        )
    if planned_trials(folder.spec) <= placement.workers:
        return Room(placement.workers, 1, placement.memory)
    # In a process of its own, which takes its CUDA context with it.
    busy_share, trial_bytes = ray.get(
        ray.remote(num_gpus=1, max_calls=1)(measure_card).remote(folder)
    )
    per_card = trials_per_card(busy_share, trial_bytes, placement.memory, placement.threads)
    return Room(placement.workers, per_card, placement.memory)


def measure_card(folder: RunFolder) -> tuple[float, int]:
    """The share of a short epoch in which the GPU works, and the bytes that a trial takes."""
    restore_user_home()
    import torch
    from torch.profiler import ProfilerActivity, profile

    from orchestrator.data.run_images import dataset_of
    from orchestrator.training.engine import Engine
    from orchestrator.training.team import Team

    thawed = {"model.freeze_epochs": 0} if folder.spec.model.backbone else {}
    manifest, spec = folder.manifest(), trial_spec(folder.spec, {"train.diagnose": False, **thawed})
    dataset, team = dataset_of(folder), Team(torch.device("cuda:0"))
    short = dataset.shortened(_PROBE_STEPS * spec.train.batch_size)
    precision = manifest.placement.precision
    try:
        engine = Engine(spec, short, manifest.outline.data, team, precision)
        engine.run_epoch()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            started = time.perf_counter()
            engine.run_epoch()
            seconds = time.perf_counter() - started
    except Exception:
        # The first trial has these values, and will report the reason.
        return 1.0, manifest.placement.memory
    busy = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
    free, total = torch.cuda.mem_get_info()
    return busy / seconds, total - free + dataset.train.pool.images.nbytes
