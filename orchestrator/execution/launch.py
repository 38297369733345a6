"""From a checked spec, or a stored run, to its result. Bad input changes no folder."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.dataset import Dataset, split_up
from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.run_images import dataset_of, record_images
from orchestrator.errors import InputError
from orchestrator.execution.lifecycle import begin, carry_out, reopen, require_same_work
from orchestrator.execution.outline import outline
from orchestrator.execution.site import Site
from orchestrator.locations import Location
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.locks import claimed
from orchestrator.runs.records.run import Outline, Result
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.loading import Origin, load_spec
from orchestrator.spec.root import Spec, is_within
from orchestrator.spec.space import planned_trials
from orchestrator.spec.tune import Pbt

_MAY_CHANGE = ("resources", "train.accumulate", *(f"data.{key}" for key in DATA_PATHS))


@dataclass(frozen=True)
class Launcher:
    site: Site = field(default_factory=Site)
    decoding: Callable[[], AbstractContextManager[OnProgress]] = lambda: nullcontext(quietly)
    watching: Callable[[RunFolder], AbstractContextManager[None]] = lambda folder: nullcontext()

    def outline(self, spec: Spec, origin: Origin, earlier: RunFolder | None = None) -> Outline:
        """Resolves the spec against its data or, with `earlier`, against that run's images."""
        return self._resolve(spec, origin, earlier)[0]

    def submit(
        self, spec: Spec, origin: Origin, out: Location | None, parent: Location
    ) -> tuple[RunFolder, Result]:
        if out:
            RunFolder(out).require_empty()
        plan, dataset = self._resolve(spec, origin)
        with origin.locating():
            placement, published = self.site.prepare(spec, plan, out.parent if out else parent)
        folder = RunFolder.create(out, spec.name, parent)
        with claimed(folder.path):
            folder.require_empty()
            record_images(folder, dataset)
            begin(folder, spec, plan, placement, published)
            with self.watching(folder):
                return folder, carry_out(folder, origin, self.site)

    def resume(
        self,
        folder: RunFolder,
        epochs: int | None,
        trials: int | None,
        overrides: Mapping[str, Any],
    ) -> Result:
        for path in overrides:
            if not is_within(path, _MAY_CHANGE):
                raise InputError(
                    f"a resumed run can change only {', '.join(_MAY_CHANGE)}; not {path}"
                )
        stored = folder.stored_result()
        if stored and stored.status == "finished" and epochs is None and trials is None:
            if overrides:
                self._amend(folder, overrides)
            return stored
        with claimed(folder.path):
            if folder.spec.has_trials and epochs is not None:
                raise InputError("trials cannot train longer; submit best.yaml, or add --trials")
            budget = {} if trials is None else _more_trials(folder, trials)
            spec, origin = load_spec(folder.spec_file, {**overrides, **budget})
            if budget and planned_trials(spec) <= len(folder.trial_ids()):
                raise InputError(f"every point of the grid has been tried in {folder.path}")
            plan = self.outline(spec, origin, folder)
            with origin.locating():
                placement, published = self.site.prepare(spec, plan, folder.path.parent)
            reopen(folder, plan, placement, published, epochs)
            if budget:
                folder.write_search_state(ended_by=None)
            if budget or overrides:
                folder.write_spec(spec)
            with self.watching(folder):
                return carry_out(folder, origin, self.site)

    def _resolve(
        self, spec: Spec, origin: Origin, earlier: RunFolder | None = None
    ) -> tuple[Outline, Dataset]:
        with origin.locating():
            with self.decoding() as on_progress:
                if earlier:
                    dataset = dataset_of(earlier, spec.data, on_progress)
                else:
                    dataset = split_up(self.site.decode(spec, on_progress), spec.data)
            return outline(spec, dataset), dataset

    def _amend(self, folder: RunFolder, overrides: Mapping[str, Any]) -> None:
        """Tells a finished run, for instance, where its data has moved."""
        with claimed(folder.path):
            spec, origin = load_spec(folder.spec_file, overrides)
            require_same_work(folder, self.outline(spec, origin, folder))
            folder.write_spec(spec)


def _more_trials(folder: RunFolder, trials: int) -> dict[str, Any]:
    """The overrides that make this many trials in all the run's only budget."""
    spec, started = folder.spec, len(folder.trial_ids())
    if not spec.has_trials:
        raise InputError(f"{folder.path} is not a search; --epochs trains it longer")
    if spec.tune and isinstance(spec.tune.scheduler, Pbt):
        raise InputError("a population trains together, so trials cannot join it later")
    if trials <= started:
        raise InputError(f"--trials is the total, and {folder.path} has {started} already")
    budget = {"tune.trials": trials, "tune.time": None, "tune.target": None}
    return budget if spec.tune else {"ensemble": trials}
