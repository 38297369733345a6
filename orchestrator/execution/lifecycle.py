"""A run from its folder's first file to `result.json`."""

import platform
import time
import traceback
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import torch

from orchestrator.errors import InputError, OrchestratorError, RunError, explain
from orchestrator.execution.conclusion import conclude
from orchestrator.execution.private_ray import run_on_private_ray
from orchestrator.runs.files import write_record
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Attempt, Manifest, Outline, Placement, Result, Span
from orchestrator.runs.results import gather_result
from orchestrator.spec.loading import Origin, load_spec
from orchestrator.spec.root import Spec
from orchestrator.spec.space import planned_trials
from orchestrator.spec.tune import Pbt
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.fit import fit
from orchestrator.training.team import Team

_RECORDED_PACKAGES = ("orchestrator", "torch", "ray", "numpy")


def begin(folder: RunFolder, spec: Spec, outline: Outline, placement: Placement) -> None:
    folder.write_spec(spec)
    schedule = Span(first_epoch=1, last_epoch=spec.train.epochs)
    manifest = Manifest(outline=outline, attempts=[_attempt(placement)], schedules=[schedule])
    write_record(folder.manifest_file, manifest)


def reopen(folder: RunFolder, outline: Outline, placement: Placement, epochs: int | None) -> None:
    """Readies a run to go on. It changes nothing unless the run can."""
    manifest = folder.manifest()
    before, now = manifest.outline.data, outline.data
    if (before.digest, before.class_counts) != (now.digest, now.class_counts):
        raise InputError(f"the {now.source} data is not what {folder.path} was trained on")
    if manifest.outline.parameters != outline.parameters:
        raise InputError(f"{folder.spec_file} no longer describes the network that was trained")
    done = 0
    has_model = folder.card_file.exists() and not folder.spec.has_trials
    if folder.checkpoint_file.exists() or has_model:
        done = len(Checkpoint.load(folder.checkpoint_file).history.epochs)
    schedules = manifest.schedules
    has_finished = (stored := folder.stored_result()) and stored.status == "finished"
    if epochs is not None and (epochs < done or (epochs == done and has_finished)):
        raise InputError(f"--epochs is the total, and {folder.path} has trained {done} already")
    if epochs is not None and (has_finished or epochs != schedules[-1].last_epoch):
        begun = [span for span in schedules if span.first_epoch <= done]
        schedules = [*begun, Span(first_epoch=done + 1, last_epoch=epochs)]
    attempts = [*manifest.attempts, _attempt(placement)]
    changes = {"attempts": attempts, "schedules": schedules}
    write_record(folder.manifest_file, manifest.model_copy(update=changes))
    folder.result_file.unlink(missing_ok=True)
    folder.clear_transients()


def with_more_trials(folder: RunFolder, trials: int) -> Spec:
    """The run's spec, with this many trials in all as its only budget."""
    spec, started = folder.spec, len(folder.trial_ids())
    if not spec.has_trials:
        raise InputError(f"{folder.path} is not a search; --epochs trains it longer")
    if spec.tune and isinstance(spec.tune.scheduler, Pbt):
        raise InputError("a population trains together, so trials cannot join it later")
    if trials <= started:
        raise InputError(f"--trials is the total, and {folder.path} has {started} already")
    budget = {"tune.trials": trials, "tune.time": None, "tune.target": None}
    more, _ = load_spec(folder.spec_file, budget if spec.tune else {"ensemble": trials})
    if planned_trials(more) <= started:
        raise InputError(f"every point of the grid has been tried in {folder.path}")
    return more


def widen(folder: RunFolder, spec: Spec) -> None:
    write_record(folder.search_file, folder.search_state().model_copy(update={"ended_by": None}))
    folder.write_spec(spec)


def carry_out(folder: RunFolder, origin: Origin) -> Result:
    """Trains, keeps the best model, scores it once, and records how that ended."""
    started, placement = time.monotonic(), folder.manifest().attempts[-1].placement
    device = torch.device(placement.device)
    try:
        if placement.runner == "process":
            fit(folder, Team(device))
        else:
            run_on_private_ray(folder)
        result = conclude(folder, device)
    except KeyboardInterrupt:
        result = gather_result(folder, "interrupted")
    except Exception as error:
        result = gather_result(folder, "failed").model_copy(
            update={"error": _report(error, folder)}
        )
    findings = [
        each.model_copy(update={"place": Path(origin.place(each.path)).name})
        for each in result.diagnosis
    ]
    result = result.model_copy(
        update={"seconds": time.monotonic() - started, "diagnosis": findings}
    )
    folder.clear_transients()
    try:
        write_record(folder.result_file, result)
    except RunError as error:
        return result.model_copy(update={"status": "failed", "error": result.error or str(error)})
    return result


def _attempt(placement: Placement) -> Attempt:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for package in _RECORDED_PACKAGES:
        with suppress(ModuleNotFoundError):  # A checkout runs without being installed.
            versions[package] = version(package)
    return Attempt(started=datetime.now().astimezone(), placement=placement, versions=versions)


def _report(error: Exception, folder: RunFolder) -> str:
    if not isinstance(error, OrchestratorError):
        with suppress(OSError):
            folder.logs.mkdir(exist_ok=True)
            (folder.logs / "error.log").write_text(traceback.format_exc(), encoding="utf-8")
    return explain(error)
