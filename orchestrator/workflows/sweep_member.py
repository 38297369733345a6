"""Trains one run of a sweep, in the sweep's own process or on a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.data.cache import load_entry
from orchestrator.launchers.base import Launcher
from orchestrator.launchers.local import LocalLauncher
from orchestrator.launchers.ray.runtime import user_callbacks
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.sweep import SweepMember
from orchestrator.runs.sweep import SweepFolder
from orchestrator.spec.loading import SpecOrigin
from orchestrator.storage.locations import locate
from orchestrator.workflows.attempts import clear_aborted_start
from orchestrator.workflows.mirroring import NO_MIRRORING
from orchestrator.workflows.train import TrainWorkflow


@dataclass(frozen=True)
class MemberTask:
    """Starts or resumes one run of a sweep, in this process or as a Ray task."""

    sweep: SweepFolder
    member: SweepMember
    overrides: Mapping[str, Any]
    origin: SpecOrigin
    cache_key: str
    published: str | None

    def __call__(self) -> None:
        # The path is located again, as a node may reach it through the head and not on disk.
        here = replace(self, sweep=SweepFolder(locate(str(self.sweep.path))))
        here.run(LocalLauncher(user_callbacks()))

    def run(self, launcher: Launcher) -> Result:
        """Resume the run if it has begun, and otherwise start it."""
        decoded = load_entry(self.cache_key, locate(self.published) if self.published else None)
        # The sweep's own process mirrors all its runs, so a worker needs no tracker's library.
        workflow = TrainWorkflow(
            launcher, mirroring=NO_MIRRORING, sweep=self.sweep, decoded=decoded
        )
        folder = self.sweep.run(self.member)
        if folder.manifest_file.exists():
            return workflow.resume(folder, None, None, self.overrides)
        clear_aborted_start(folder.path)
        spec = self.sweep.spec_of(self.member, self.overrides)
        return workflow.submit(spec, self.origin, folder.path, self.sweep.path)[1]
