"""Records each attempt at a run in its manifest: the first start, and every resume."""

import platform
import shutil
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runs.folder import CODE_FOLDER, TRANSIENTS, RunFolder
from orchestrator.runs.records.run import (
    Attempt,
    Deadline,
    Manifest,
    Placement,
    RunPlan,
    ScheduleSpan,
)
from orchestrator.runs.sweep import SPECS_FOLDER, SweepFolder
from orchestrator.runs.trust import models_of, trust
from orchestrator.spec.root import Spec
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location, files_under

_WRITTEN_BEFORE_THE_MANIFEST = ("spec.yaml", "*images.npz", *TRANSIENTS)
_RECORDED_PACKAGES = ("orchestrator", "torch", "ray", "numpy")


def start_run(
    folder: RunFolder,
    spec: Spec,
    plan: RunPlan,
    placement: Placement,
    published: str | None = None,
    deadline: Deadline | None = None,
    sweep: SweepFolder | None = None,
) -> None:
    """Write the spec and the manifest, which turn an empty folder into a run."""
    folder.write_spec(spec)
    # The run's copy is what will be executed, and the user may have edited the original since.
    trust(models_of(folder))
    schedules = [ScheduleSpan(first_epoch=1, last_epoch=spec.train.epochs)]
    manifest = Manifest(
        outline=plan,
        attempts=[_attempt(placement, deadline)],
        schedules=schedules,
        published_data=published,
        sweep=sweep.membership() if sweep else None,
    )
    write_record(folder.manifest_file, manifest)


def clear_aborted_start(path: Location) -> None:
    """Remove what a run or a sweep left if it was killed just before it had a manifest."""
    for pattern in _WRITTEN_BEFORE_THE_MANIFEST:
        for file in path.glob(pattern):
            file.unlink()
    for folder in (path / CODE_FOLDER, path / SPECS_FOLDER):
        if isinstance(folder, Path):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            for name in files_under(folder):
                (folder / name).unlink()


def require_same_data_and_model(folder: RunFolder, plan: RunPlan) -> None:
    earlier, now = folder.manifest().outline, plan.data
    if (earlier.data.digest, earlier.data.class_counts) != (now.digest, now.class_counts):
        raise InputError(f"the {now.source} data is not what {folder.path} was trained on")
    if earlier.parameters != plan.parameters:
        raise InputError(f"{folder.spec_file} no longer describes the network that was trained")


def reopen(
    folder: RunFolder,
    plan: RunPlan,
    placement: Placement,
    published: str | None,
    epochs: int | None,
    deadline: Deadline | None = None,
) -> None:
    """Record a new attempt at a stored run. Nothing is changed unless the run can go on."""
    manifest = folder.manifest()
    require_same_data_and_model(folder, plan)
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
        schedules = [*begun, ScheduleSpan(first_epoch=done + 1, last_epoch=epochs)]
    data = manifest.outline.data.model_copy(update={"cache_key": plan.data.cache_key})
    changes = {
        "attempts": [*manifest.attempts, _attempt(placement, deadline)],
        "schedules": schedules,
        "outline": manifest.outline.model_copy(update={"data": data}),
        "published_data": published,
        "earlier_test_scores": manifest.earlier_test_scores + bool(stored and stored.test),
    }
    write_record(folder.manifest_file, manifest.model_copy(update=changes))
    folder.result_file.unlink(missing_ok=True)
    folder.clear_transients()


def package_versions() -> dict[str, str]:
    """Return the versions of Python, the system, and the packages that decide a result."""
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for package in _RECORDED_PACKAGES:
        with suppress(ModuleNotFoundError):  # A checkout runs without being installed.
            versions[package] = version(package)
    return versions


def _attempt(placement: Placement, deadline: Deadline | None) -> Attempt:
    started, versions = datetime.now().astimezone(), package_versions()
    return Attempt(started=started, placement=placement, versions=versions, deadline=deadline)
