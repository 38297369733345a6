"""A run from its folder's first file to `result.json`."""

import platform
import time
import traceback
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from orchestrator.errors import InputError, OrchestratorError, RunError, WriteError, explain
from orchestrator.execution.site import Site
from orchestrator.runs.files import write_record, write_text
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Attempt, Manifest, Outline, Placement, Result, Span
from orchestrator.runs.results import gather_result
from orchestrator.runs.trust import models_of, trust
from orchestrator.spec.loading import Origin
from orchestrator.spec.root import Spec

_RECORDED_PACKAGES = ("orchestrator", "torch", "ray", "numpy")


def begin(
    folder: RunFolder,
    spec: Spec,
    outline: Outline,
    placement: Placement,
    published: str | None = None,
) -> None:
    folder.write_spec(spec)
    # The run's copy is what will be executed, and the user may have edited the original since.
    trust(models_of(folder))
    schedule = Span(first_epoch=1, last_epoch=spec.train.epochs)
    manifest = Manifest(
        outline=outline,
        attempts=[_attempt(placement)],
        schedules=[schedule],
        published_data=published,
    )
    write_record(folder.manifest_file, manifest)


def require_same_work(folder: RunFolder, outline: Outline) -> None:
    earlier, now = folder.manifest().outline, outline.data
    if (earlier.data.digest, earlier.data.class_counts) != (now.digest, now.class_counts):
        raise InputError(f"the {now.source} data is not what {folder.path} was trained on")
    if earlier.parameters != outline.parameters:
        raise InputError(f"{folder.spec_file} no longer describes the network that was trained")


def reopen(
    folder: RunFolder,
    outline: Outline,
    placement: Placement,
    published: str | None,
    epochs: int | None,
) -> None:
    """Readies a run to go on. It changes nothing unless the run can."""
    manifest = folder.manifest()
    require_same_work(folder, outline)
    done = 0
    has_model = folder.card_file.exists() and not folder.spec.has_trials
    if folder.checkpoint_file.exists() or has_model:
        from orchestrator.training.checkpoints import Checkpoint

        done = len(Checkpoint.load(folder.checkpoint_file).history.epochs)
    schedules = manifest.schedules
    has_finished = (stored := folder.stored_result()) and stored.status == "finished"
    if epochs is not None and (epochs < done or (epochs == done and has_finished)):
        raise InputError(f"--epochs is the total, and {folder.path} has trained {done} already")
    if epochs is not None and (has_finished or epochs != schedules[-1].last_epoch):
        begun = [span for span in schedules if span.first_epoch <= done]
        schedules = [*begun, Span(first_epoch=done + 1, last_epoch=epochs)]
    attempts = [*manifest.attempts, _attempt(placement)]
    data = manifest.outline.data.model_copy(update={"cache_key": outline.data.cache_key})
    changes = {
        "attempts": attempts,
        "schedules": schedules,
        "outline": manifest.outline.model_copy(update={"data": data}),
        "published_data": published,
        "earlier_test_scores": manifest.earlier_test_scores + bool(stored and stored.test),
    }
    write_record(folder.manifest_file, manifest.model_copy(update=changes))
    folder.result_file.unlink(missing_ok=True)
    folder.clear_transients()


def carry_out(folder: RunFolder, origin: Origin, site: Site) -> Result:
    """Trains, keeps the best model, scores it once, and records how that ended."""
    started = time.monotonic()
    try:
        result = site.train_and_conclude(folder)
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
    with suppress(OSError):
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
        with suppress(OSError, WriteError):
            folder.logs.mkdir(exist_ok=True)
            write_text(folder.logs / "error.log", traceback.format_exc())
    return explain(error)
