"""Sends runs to Weights & Biases. Only the sender's process imports this."""

from pathlib import Path

import wandb

from orchestrator.loggers.trackers.base import Ending, Group, TrackedRun, Tracker, curve_values
from orchestrator.runs.records.training import Epoch
from orchestrator.spec.loggers import Wandb

# W&B shows a run that exits with 255 as killed.
_EXIT_CODES = {"failed": 1, "interrupted": 255}


class WandbTracker(Tracker):
    """Uses a run's key as its id. Trials and a sweep's members share a group."""

    def __init__(self, spec: Wandb) -> None:
        settings = wandb.setup().settings
        self.project = spec.project or settings.project or "orchestrator"
        self.entity = spec.entity or settings.entity
        server = settings.base_url.rpartition("@")[2]
        self.destination = f"{settings.mode} {server} {self.entity} {self.project}"
        self.runs: dict[str, wandb.Run] = {}

    def open(self, run: TrackedRun) -> int | None:
        if run.key not in self.runs:
            try:
                self.runs[run.key] = self._init(run)
            except wandb.Error:
                # W&B's service keeps the id of a run that failed to start, and refuses a retry.
                wandb.setup().ensure_service().inform_finish(run.key)
                raise
        opened = self.runs[run.key]
        opened.summary.update({"status": "running", "reason": None})
        return None if opened.offline else max(opened.step - 1, 0)

    def log(self, run: TrackedRun, epochs: list[Epoch], first: int) -> None:
        for epoch in epochs[first:]:
            self.runs[run.key].log(curve_values(epoch), step=epoch.epoch, commit=True)

    def close(self, run: TrackedRun, ending: Ending, model: Path | None) -> None:
        opened = self.runs.pop(run.key)
        try:
            opened.summary.update({**ending.scores, "status": ending.status})
            opened.summary["reason"] = ending.reason
            if model and not opened.disabled:
                artifact = wandb.Artifact(f"model-{run.key}", type="model")
                artifact.add_dir(str(model))
                opened.log_artifact(artifact)
                if not opened.offline:
                    artifact.wait()  # Only this raises if the upload is refused.
        finally:
            opened.finish(_EXIT_CODES.get(ending.status, 0))

    def _init(self, run: TrackedRun) -> wandb.Run:
        group = run.group or (Group(run.key, run.name) if run.kind == "search" else None)
        return wandb.init(
            id=run.key,
            name=run.name,
            project=self.project,
            entity=self.entity,
            group=f"{group.name}-{group.key[:8]}" if group else None,
            job_type=run.kind,
            config=run.spec,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            # All of this would describe the sender and not the training. W&B's system
            # monitor also asks a cloud's metadata address.
            settings=wandb.Settings(
                console="off",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
