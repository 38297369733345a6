"""Lets a workflow either send its run to the spec's trackers, or leave that to a sweep."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from orchestrator.loggers.trackers import Mirror, catch_up, mirroring, require_installed
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.spec.root import Spec


@dataclass(frozen=True)
class Mirroring:
    """What a workflow does for trackers before training, during it, and for a finished run."""

    require_installed: Callable[[Spec], None]
    during_training: Callable[[RunFolder], AbstractContextManager[Mirror]]
    catch_up: Callable[[RunFolder, Result], Result]


TO_TRACKERS = Mirroring(require_installed, mirroring, catch_up)
NO_MIRRORING = Mirroring(
    require_installed=lambda spec: None,
    during_training=lambda folder: nullcontext(Mirror()),
    catch_up=lambda folder, result: result,
)
