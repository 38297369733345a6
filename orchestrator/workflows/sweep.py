"""Trains several specs, seeds or folds in one command, each as an ordinary run.

Every spec is checked before the first run begins. From then on, a failed run does not stop the
others.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import chain, count
from pathlib import PurePath
from typing import Any

from orchestrator.data.cache import load_entry
from orchestrator.data.images import DecodedData
from orchestrator.errors import InputError, RunError, explain
from orchestrator.launchers.base import Launcher
from orchestrator.loggers.trackers import mirroring_all, require_installed
from orchestrator.runs.folder import RunFolder, folder_name
from orchestrator.runs.records.run import Placement
from orchestrator.runs.records.sweep import SweepManifest, SweepMember, SweepSpec
from orchestrator.runs.sweep import SPECS_FOLDER, SweepFolder, sweep_name
from orchestrator.runs.trust import trust
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.loading import SpecOrigin, load_spec, with_absolute_data_paths
from orchestrator.spec.root import Spec, is_within
from orchestrator.spec.space import searched_models
from orchestrator.storage.files import write_copy, write_record
from orchestrator.storage.locations import Location, absolute, locate
from orchestrator.storage.locks import writer_lock
from orchestrator.workflows.auto import WeightFetcher
from orchestrator.workflows.packing import (
    CheckedSpec,
    Schedule,
    can_share_hardware,
    schedule_runs,
    with_time_divided,
)
from orchestrator.workflows.sweep_member import MemberTask
from orchestrator.workflows.train import TrainWorkflow, require_resumable

MAX_RUNS = 1000


@dataclass(frozen=True)
class SweepWorkflow:
    """Submits and resumes sweeps. `single` checks each spec, and `watching` shows the progress."""

    single: TrainWorkflow
    watching: Callable[[SweepFolder], AbstractContextManager[None]] = lambda sweep: nullcontext()

    def submit(
        self, specs: Sequence[tuple[Spec, SpecOrigin]], out: Location | None, parent: Location
    ) -> SweepFolder:
        """Train a new sweep in `out`, or else in a new folder under `parent`."""
        if out:
            RunFolder(out).require_empty()
        parent = out.parent if out else parent
        named = dict(zip(_unique_names([spec.name for spec, _ in specs]), specs, strict=True))
        members = [each for name, (spec, _) in named.items() for each in _members(name, spec)]
        if len(members) > MAX_RUNS:
            raise InputError(
                f"that is {len(members):,} runs, but a sweep can have at most {MAX_RUNS:,}"
            )
        checked = {
            name: self._check(spec, origin, parent, len(members))
            for name, (spec, origin) in named.items()
        }
        schedule = schedule_runs(members, checked)
        members = with_time_divided(members, checked, schedule, self.single.started)
        name = sweep_name([spec for spec, _ in specs])
        with self.single.new_folder(out, name, parent) as folder:
            sweep = SweepFolder(folder.path)
            _start_sweep(sweep, name, members, checked)
            self._execute(sweep, schedule, checked, {})
        return sweep

    def resume(
        self,
        sweep: SweepFolder,
        epochs: int | None,
        trials: int | None,
        overrides: Mapping[str, Any],
    ) -> None:
        """Train every run that has not finished, which includes those that failed."""
        if epochs or trials:
            raise InputError(f"{sweep.path} is a sweep; to extend one of its runs, name that run")
        with writer_lock(sweep.path):
            manifest, runs = sweep.manifest(), sweep.result().runs
            overrides = {**manifest.overrides, **with_absolute_data_paths(overrides)}
            require_resumable(overrides)
            finished = {each.name for each in runs if each.status == "finished"}
            members = [each for each in manifest.members if each.name not in finished]
            checked = {
                each.name: self._check_again(sweep, each, overrides, len(members))
                for each in manifest.specs
                if any(member.spec == each.name for member in members)
            }
            _change_loggers(sweep, overrides)
            sweep.update(overrides=overrides)
            # Runs that have begun go last, in case one of them crashes the whole process again.
            members.sort(key=lambda each: sweep.run(each).manifest_file.exists())
            self._execute(sweep, schedule_runs(members, checked), checked, overrides)

    def _check(
        self,
        spec: Spec,
        origin: SpecOrigin,
        parent: Location,
        runs: int,
        decoded: DecodedData | None = None,
    ) -> CheckedSpec:
        launcher = self.single.launcher
        with origin.locating(), self.single.decoding() as on_progress:
            decoded = decoded or launcher.load_data(spec, on_progress, parent)
            WeightFetcher(launcher, on_progress).fetch_all(searched_models(spec))
        plan = replace(self.single, decoded=decoded).plan(spec, origin)
        is_shared = can_share_hardware(spec)
        # Runs that train side by side need the same workers as the seeds of an ensemble do.
        wanted = spec.model_copy(update={"ensemble": max(runs, 2)}) if is_shared else spec
        with origin.locating():
            placement, published = launcher.prepare(wanted, plan, parent)
        if is_shared:
            placement = placement.model_copy(update={"runner": "ray_tasks"})
        return CheckedSpec(spec, origin, decoded, plan, placement, published)

    def _check_again(
        self, sweep: SweepFolder, stored: SweepSpec, overrides: Mapping[str, Any], runs: int
    ) -> CheckedSpec:
        spec, _ = load_spec(sweep.spec_folder(stored.name).spec_file, overrides)
        # Moved data is read from its new path, as the cache would hide a mistake in that path.
        has_moved = any(f"data.{key}" in overrides for key in DATA_PATHS)
        cached = None if has_moved else load_entry(stored.cache_key)
        origin = SpecOrigin(**stored.origin)
        checked = self._check(spec, origin, sweep.path.parent, runs, cached)
        if checked.decoded.digest != stored.digest:
            raise InputError(
                f"the data of {stored.name} has changed since {sweep.path} began, so its runs "
                f"would not be comparable. Each run that has begun can still be resumed by itself"
            )
        return checked

    def _execute(
        self,
        sweep: SweepFolder,
        schedule: Schedule,
        checked: Mapping[str, CheckedSpec],
        overrides: Mapping[str, Any],
    ) -> None:
        stored = {each.name: each for each in sweep.manifest().members}
        anywhere, errors = SweepFolder(absolute(sweep.path)), dict[str, str]()

        def task_for(member: SweepMember) -> MemberTask:
            own = checked[member.spec]
            data = own.decoded.folder.name, own.published
            return MemberTask(anywhere, stored[member.name], overrides, own.origin, *data)

        def record(name: str, error: str | None) -> None:
            if error:
                errors[name] = error
                sweep.update(errors=errors)

        if checked:
            sweep.update(errors=errors, seconds=None)
        placements = [each.placement for each in checked.values()]
        with (
            suppress(KeyboardInterrupt),
            mirroring_all(list(map(sweep.run, stored.values()))),
            self.watching(sweep),
            self.single.launcher.sharing_ray(placements, sweep.logs) as launcher,
        ):
            shared = list(map(task_for, schedule.shared))
            for task, error in _side_by_side(shared, launcher, schedule.pool):
                record(task.member.name, error)
            for member in schedule.alone:
                record(member.name, _error_of(task_for(member), launcher))
        if checked:
            sweep.update(seconds=time.time() - self.single.started)


def _side_by_side(
    tasks: list[MemberTask], launcher: Launcher, pool: Placement | None
) -> Iterator[tuple[MemberTask, str | None]]:
    try:
        errors = launcher.run_tasks(tasks, pool) if tasks and pool else []
    except RunError as error:  # Ray itself has failed.
        errors = [str(error)] * len(tasks)
    return zip(tasks, errors, strict=True)


def _error_of(task: MemberTask, launcher: Launcher) -> str | None:
    """Train a run in this process, and return any error that the run could not record."""
    try:
        result = task.run(launcher)
    except Exception as error:
        return explain(error)
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result.error


def _change_loggers(sweep: SweepFolder, overrides: Mapping[str, Any]) -> None:
    """Change the loggers of all begun runs now, as their mirroring starts before they train."""
    changes = {path: value for path, value in overrides.items() if is_within(path, ("loggers",))}
    for folder in sweep.begun() if changes else ():
        require_installed(spec := load_spec(folder.spec_file, changes)[0])
        with writer_lock(folder.path):
            folder.write_spec(spec)


def _unique_names(names: list[str]) -> list[str]:
    """Turn the names into folder names that differ, even on a file system that ignores case."""
    taken, unique = {SPECS_FOLDER, "logs"}, []
    for name in map(folder_name, names):
        options = chain([name], (f"{name}-{number}" for number in count(2)))
        unique.append(next(each for each in options if each.lower() not in taken))
        taken.add(unique[-1].lower())
    return unique


def _members(name: str, spec: Spec) -> Iterator[SweepMember]:
    for values in spec.variations():
        # No spec's own folder name has a dot, so these cannot clash with one.
        suffix = "".join(f".{path.removeprefix('data.')}{value}" for path, value in values.items())
        yield SweepMember(name=name + suffix, spec=name, overrides={**values, "repeats": 1})


def _start_sweep(
    sweep: SweepFolder, name: str, members: list[SweepMember], checked: Mapping[str, CheckedSpec]
) -> None:
    """Write the specs and the manifest, which turn an empty folder into a sweep."""
    specs = []
    for key, each in checked.items():
        (folder := sweep.spec_folder(key)).path.mkdir(parents=True)
        folder.write_spec(_with_own_list(each.spec, folder))
        trust([folder.spec.model])
        data = {"cache_key": each.decoded.folder.name, "digest": each.decoded.digest}
        specs.append(SweepSpec(name=key, origin=asdict(each.origin), **data))
    started = datetime.now().astimezone()
    manifest = SweepManifest(
        id=secrets.token_hex(8), name=name, started=started, specs=specs, members=members
    )
    write_record(sweep.manifest_file, manifest)


def _with_own_list(spec: Spec, folder: RunFolder) -> Spec:
    """Copy `data.leave_out`, so that all runs use one list even if the user edits the file."""
    if not spec.data.leave_out:
        return spec
    name = f"lists/{PurePath(spec.data.leave_out).name}"
    write_copy(locate(spec.data.leave_out), folder.path / name)
    return spec.model_copy(update={"data": spec.data.model_copy(update={"leave_out": name})})
