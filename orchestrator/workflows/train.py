"""Trains a new run or resumes a stored one. Bad input is refused before any folder is changed.

Modules that need PyTorch are imported late, because `check` and a cluster's head start without it.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.data.dataset import DataSplits
from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.images import DecodedData
from orchestrator.data.run_images import dataset_of, record_images
from orchestrator.data.seen_images import record_earlier_images, split_for_new_run
from orchestrator.errors import InputError, RunError, explain
from orchestrator.launchers.base import Launcher
from orchestrator.launchers.local import LocalLauncher
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import (
    Result,
    RunPlan,
)
from orchestrator.runs.results import gather_result
from orchestrator.runs.sweep import SweepFolder
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.loading import SpecOrigin, load_spec
from orchestrator.spec.root import Spec, is_within
from orchestrator.spec.space import planned_trials, searched_models
from orchestrator.spec.tune import Pbt
from orchestrator.storage.files import write_record
from orchestrator.storage.locations import Location
from orchestrator.storage.locks import writer_lock
from orchestrator.training.plan import plan_run
from orchestrator.workflows.attempts import reopen, require_same_data_and_model, start_run
from orchestrator.workflows.auto import WeightFetcher, with_candidates
from orchestrator.workflows.deadline import (
    deadline_for,
    overrun_notes,
    seconds_spent,
    without_time_limit,
)
from orchestrator.workflows.defaults import with_metric
from orchestrator.workflows.estimate import with_estimate
from orchestrator.workflows.mirroring import TO_TRACKERS, Mirroring

_MAY_CHANGE = ("resources", "loggers", "train.accumulate", *(f"data.{key}" for key in DATA_PATHS))


@dataclass(frozen=True)
class TrainWorkflow:
    """Checks, submits and resumes runs. `decoding` and `watching` show their progress."""

    launcher: Launcher = field(default_factory=LocalLauncher)
    decoding: Callable[[], AbstractContextManager[OnProgress]] = lambda: nullcontext(quietly)
    watching: Callable[[RunFolder], AbstractContextManager[None]] = lambda folder: nullcontext()
    mirroring: Mirroring = TO_TRACKERS
    on_new_folder: Callable[[Location], None] = lambda path: None
    """Is called once a new run or sweep has its folder to itself, before it writes anything."""
    started: float = field(default_factory=time.time)
    """When the command began, from which `train.time` counts."""
    sweep: SweepFolder | None = None
    """The sweep that the run is part of."""
    decoded: DecodedData | None = None
    """The data of a new run, if that has been read already."""

    def plan(self, spec: Spec, origin: SpecOrigin, earlier: RunFolder | None = None) -> RunPlan:
        """Plan a run on the spec's data or, with `earlier`, on the images that this run used."""
        self.mirroring.require_installed(spec)
        dataset = self._load_dataset(spec, origin, earlier)
        with origin.locating():
            return plan_run(spec, dataset, is_new=earlier is None)

    def check(self, spec: Spec, origin: SpecOrigin, *, measure: bool) -> RunPlan:
        """Plan a run, and estimate how long it would take on this machine."""
        plan = self.plan(spec, origin)
        with origin.locating():
            return with_estimate(spec, plan, measure=measure)

    def submit(
        self, spec: Spec, origin: SpecOrigin, out: Location | None, parent: Location
    ) -> tuple[RunFolder, Result]:
        """Train a new run in `out`, or else in a new folder under `parent`."""
        self.mirroring.require_installed(spec)
        if out:
            RunFolder(out).require_empty()
        with self.launcher.preloading_ray(spec):
            return self._submit(spec, origin, out, self._storage_of(out) if out else parent)

    def _submit(
        self, spec: Spec, origin: SpecOrigin, out: Location | None, parent: Location
    ) -> tuple[RunFolder, Result]:
        dataset = self._load_dataset(spec, origin, parent=parent)
        spec = with_metric(spec, dataset.decoded.task)
        # While this reference is held, planning and training share one copy of the backbone.
        _backbone = self.launcher.preload_backbone(spec, len(dataset.decoded.classes))
        with origin.locating():
            plan = plan_run(spec, dataset)
            placement, published = self.launcher.prepare(spec, plan, parent)
            with self.decoding() as on_progress:
                weights = WeightFetcher(self.launcher, on_progress)
                weights.fetch_all(searched_models(spec))
                if spec.model.auto:
                    deadline = deadline_for(spec, plan, placement, self.started)
                    plan = with_candidates(spec, plan, placement, deadline, weights)
        deadline = deadline_for(spec, plan, placement, self.started, -weights.seconds)
        with self.new_folder(out, spec.name, parent) as folder:
            record_images(folder, dataset, spec.model)
            if spec.model.from_run:
                record_earlier_images(folder, spec.model)
            start_run(folder, spec, plan, placement, published, deadline, self.sweep)
            return folder, self._train(folder, origin)

    @contextmanager
    def new_folder(self, out: Location | None, name: str, parent: Location) -> Iterator[RunFolder]:
        """Make the folder of a new run or sweep, and be its only writer during the block."""
        folder = RunFolder.create(out, name, parent)
        with writer_lock(folder.path):
            folder.require_empty()
            self.on_new_folder(folder.path)
            yield folder

    def resume(
        self,
        folder: RunFolder,
        epochs: int | None,
        trials: int | None,
        overrides: Mapping[str, Any],
    ) -> Result:
        """Continue a run, or extend it to a total of `epochs` or `trials`."""
        require_resumable(overrides)
        stored = folder.stored_result()
        if stored and stored.status == "finished" and epochs is None and trials is None:
            if overrides:
                self._amend(folder, overrides)
            return self.mirroring.catch_up(folder, stored)
        with writer_lock(folder.path), ExitStack() as stack:
            if folder.spec.has_trials and epochs is not None:
                raise InputError("trials cannot train longer; submit best.yaml, or add --trials")
            budget = {} if trials is None else _more_trials(folder, trials)
            if epochs is not None or trials is not None:
                budget |= without_time_limit(folder, epochs)
            spec, origin = load_spec(folder.spec_file, {**overrides, **budget})
            if trials and planned_trials(spec) <= len(folder.trial_ids()):
                raise InputError(f"every point of the grid has been tried in {folder.path}")
            stack.enter_context(self.launcher.preloading_ray(spec))
            plan = self.plan(spec, origin, folder)
            with origin.locating():
                placement, published = self.launcher.prepare(
                    spec, plan, self._storage_of(folder.path)
                )
                with self.decoding() as on_progress:
                    weights = WeightFetcher(self.launcher, on_progress)
                    weights.fetch_all(searched_models(spec))
                    if auto := folder.manifest().outline.auto:
                        weights.fetch_candidates(auto)
            spent = seconds_spent(folder) - weights.seconds
            deadline = deadline_for(spec, plan, placement, self.started, spent)
            reopen(folder, plan, placement, published, epochs, deadline)
            if trials:
                folder.write_search_state(ended_by=None)
            if budget or overrides:
                folder.write_spec(spec)
            return self._train(folder, origin)

    def _train(self, folder: RunFolder, origin: SpecOrigin) -> Result:
        with self.mirroring.during_training(folder) as mirror, self.watching(folder):
            result = _execute(folder, origin, self.launcher)
        return mirror.noted(result)

    def _storage_of(self, run: Location) -> Location:
        """Return the folder in which a cluster's nodes share the data of this and other runs."""
        return (self.sweep.path if self.sweep else run).parent

    def _load_dataset(
        self,
        spec: Spec,
        origin: SpecOrigin,
        earlier: RunFolder | None = None,
        parent: Location | None = None,
    ) -> DataSplits:
        with origin.locating(), self.decoding() as on_progress:
            if earlier:
                return dataset_of(earlier, spec.data, on_progress)
            decoded = self.decoded or self.launcher.load_data(spec, on_progress, parent)
            return split_for_new_run(decoded, spec)

    def _amend(self, folder: RunFolder, overrides: Mapping[str, Any]) -> None:
        """Change the spec of a finished run, for instance because its data has moved."""
        with writer_lock(folder.path):
            spec, origin = load_spec(folder.spec_file, overrides)
            require_same_data_and_model(folder, self.plan(spec, origin, folder))
            folder.write_spec(spec)


def require_resumable(overrides: Mapping[str, Any]) -> None:
    """Refuse any override that would make a resumed run another experiment."""
    for path in overrides:
        if not is_within(path, _MAY_CHANGE):
            raise InputError(f"a resumed run can change only {', '.join(_MAY_CHANGE)}; not {path}")


def _more_trials(folder: RunFolder, trials: int) -> dict[str, Any]:
    """Return the overrides that make this total of trials the run's only budget."""
    spec, started = folder.spec, len(folder.trial_ids())
    if spec.model.auto:
        raise InputError("model: auto chooses its own trials; submit it again with a longer --time")
    if not spec.has_trials:
        raise InputError(f"{folder.path} is not a search; --epochs trains it longer")
    if not spec.tune and spec.data.open_folds > 1:
        raise InputError("this ensemble has one model for each fold, so it takes no more")
    if spec.tune and isinstance(spec.tune.scheduler, Pbt):
        raise InputError(
            "population-based training runs all its trials together, so none can be added later"
        )
    if trials <= started:
        raise InputError(f"--trials is the total, and {folder.path} has {started} already")
    budget = {"tune.trials": trials, "tune.time": None, "tune.target": None}
    return budget if spec.tune else {"ensemble": trials}


def _execute(folder: RunFolder, origin: SpecOrigin, launcher: Launcher) -> Result:
    """Train, keep the best model, score it once, and record how that ended."""
    started = time.monotonic()
    try:
        result = launcher.run(folder, _finalize)
    except KeyboardInterrupt:
        result = gather_result(folder, "interrupted")
    except Exception as error:
        folder.log_unexpected(error)
        result = gather_result(folder, "failed").model_copy(update={"error": explain(error)})
    findings = [
        each.model_copy(update={"place": Path(origin.file_and_line(each.path)).name})
        for each in result.diagnosis
    ]
    seconds = time.monotonic() - started
    notes = [*result.notes, *overrun_notes(folder)]
    result = result.model_copy(update={"seconds": seconds, "diagnosis": findings, "notes": notes})
    with suppress(OSError):
        folder.clear_transients()
    try:
        write_record(folder.result_file, result)
    except RunError as error:
        return result.model_copy(update={"status": "failed", "error": result.error or str(error)})
    return result


def _finalize(folder: RunFolder) -> Result:
    from orchestrator.workflows.finalize import finalize

    return finalize(folder)
