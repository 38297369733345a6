"""Trains several specs, seeds or folds in one command, each as an ordinary run.

Every spec is checked before the first run begins. From then on, a run that fails stops no other.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import chain, count
from pathlib import Path, PurePath
from typing import Any

from orchestrator.data.cache import load_entry
from orchestrator.data.images import DecodedData
from orchestrator.errors import InputError, RunError, SpecError, explain
from orchestrator.launchers.base import Launcher
from orchestrator.launchers.local import LocalLauncher
from orchestrator.launchers.ray.runtime import user_callbacks
from orchestrator.loggers.trackers import mirroring_all, require_installed
from orchestrator.runs.folder import CODE_FOLDER, TRANSIENTS, RunFolder, folder_name
from orchestrator.runs.records.run import Placement, Result, RunPlan
from orchestrator.runs.records.sweep import SweepManifest, SweepMember, SweepSpec
from orchestrator.runs.sweep import SPECS_FOLDER, SweepFolder, sweep_name
from orchestrator.runs.trust import trust
from orchestrator.spec.data import DATA_PATHS
from orchestrator.spec.loading import SpecOrigin, load_spec
from orchestrator.spec.root import Spec, is_within
from orchestrator.spec.space import searched_models
from orchestrator.storage.files import write_copy, write_record
from orchestrator.storage.locations import Location, absolute, locate
from orchestrator.storage.locks import writer_lock
from orchestrator.workflows import packing
from orchestrator.workflows.auto import WeightFetcher
from orchestrator.workflows.estimate import working_seconds
from orchestrator.workflows.train import TrainWorkflow, require_resumable

MAX_RUNS = 1000
_LEAST_SECONDS = 2
_WRITTEN_BEFORE_THE_MANIFEST = ("spec.yaml", "*images.npz", f"{CODE_FOLDER}/*", *TRANSIENTS)


@dataclass(frozen=True)
class _CheckedSpec:
    """A spec that has been checked against its data and the hardware."""

    spec: Spec
    origin: SpecOrigin
    decoded: DecodedData
    plan: RunPlan
    placement: Placement
    """If its runs can share the hardware, this is the pool that would suit them."""
    published: str | None


@dataclass(frozen=True)
class _Schedule:
    """The runs that train side by side on the `pool`, and those that follow them one by one."""

    shared: list[SweepMember]
    alone: list[SweepMember]
    pool: Placement | None


@dataclass(frozen=True)
class MemberTask:
    """Trains one run of a sweep from wherever it stands, here or as the task of a worker."""

    sweep: SweepFolder
    member: SweepMember
    overrides: Mapping[str, Any]
    origin: SpecOrigin
    cache_key: str
    published: str | None

    def __call__(self) -> None:
        # A node may reach the same path in another way than the process that made the task.
        here = replace(self, sweep=SweepFolder(locate(str(self.sweep.path))))
        here.run(TrainWorkflow(LocalLauncher(user_callbacks())))

    def run(self, workflow: TrainWorkflow) -> Result:
        """Resume the run if it has begun, and otherwise start it."""
        decoded = load_entry(self.cache_key, locate(self.published) if self.published else None)
        workflow = replace(workflow, started=time.time(), sweep=self.sweep, decoded=decoded)
        folder = self.sweep.run(self.member)
        if folder.manifest_file.exists():
            return workflow.resume(folder, None, None, self.overrides)
        _clear_aborted_start(folder)
        spec = self.sweep.spec_of(self.member, self.overrides)
        return workflow.submit(spec, self.origin, folder.path, self.sweep.path)[1]


@dataclass(frozen=True)
class SweepWorkflow:
    """Submits and resumes sweeps. `single` does each run, and `watching` shows their progress."""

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
            raise InputError(f"that is {len(members):,} runs, and a sweep takes {MAX_RUNS:,}")
        checked = {
            name: self._check(spec, origin, parent, len(members))
            for name, (spec, origin) in named.items()
        }
        schedule = _schedule(members, checked)
        members = self._with_time_divided(members, checked, schedule)
        name = sweep_name([spec for spec, _ in specs])
        sweep = SweepFolder(RunFolder.create(out, name, parent).path)
        with writer_lock(sweep.path):
            RunFolder(sweep.path).require_empty()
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
            require_resumable(overrides := {**manifest.overrides, **_anchored(overrides)})
            finished = {each.name for each in runs if each.status == "finished"}
            members = [each for each in manifest.members if each.name not in finished]
            checked = {
                each.name: self._check_again(sweep, each, overrides, len(members))
                for each in manifest.specs
                if any(member.spec == each.name for member in members)
            }
            _change_loggers(sweep, overrides)
            sweep.update(overrides=overrides)
            # A run that takes the whole process down with it must not keep the others waiting.
            members.sort(key=lambda each: sweep.run(each).manifest_file.exists())
            self._execute(sweep, _schedule(members, checked), checked, overrides)

    def _check(
        self,
        spec: Spec,
        origin: SpecOrigin,
        parent: Location,
        runs: int,
        decoded: DecodedData | None = None,
    ) -> _CheckedSpec:
        launcher = self.single.launcher
        with origin.locating(), self.single.decoding() as on_progress:
            decoded = decoded or launcher.load_data(spec, on_progress, parent)
            WeightFetcher(launcher, on_progress).fetch_all(searched_models(spec))
        plan = replace(self.single, decoded=decoded).plan(spec, origin)
        is_shared = packing.can_share_hardware(spec)
        # Runs that train side by side need the same workers as the seeds of an ensemble do.
        wanted = spec.model_copy(update={"ensemble": max(runs, 2)}) if is_shared else spec
        with origin.locating():
            placement, published = launcher.prepare(wanted, plan, parent)
        if is_shared:
            placement = placement.model_copy(update={"runner": "ray_tasks"})
        return _CheckedSpec(spec, origin, decoded, plan, placement, published)

    def _check_again(
        self, sweep: SweepFolder, stored: SweepSpec, overrides: Mapping[str, Any], runs: int
    ) -> _CheckedSpec:
        spec, _ = load_spec(sweep.spec_folder(stored.name).spec_file, overrides)
        origin = SpecOrigin(**stored.origin)
        checked = self._check(spec, origin, sweep.path.parent, runs, load_entry(stored.cache_key))
        if checked.decoded.digest != stored.digest:
            raise InputError(
                f"the data of {stored.name} has changed since {sweep.path} began, so its runs "
                f"would not compare. Each run that has begun can still be resumed by itself"
            )
        return checked

    def _with_time_divided(
        self, members: list[SweepMember], checked: Mapping[str, _CheckedSpec], schedule: _Schedule
    ) -> list[SweepMember]:
        """A spec's `train.time` covers all its runs, and that of the command covers every run."""

        def limit_of(member: SweepMember) -> str | None:
            is_common = "train.time" in checked[member.spec].origin.overridden
            return None if is_common else member.spec

        alone, shared = (Counter(map(limit_of, each)) for each in (schedule.alone, schedule.shared))
        spent = time.time() - self.single.started

        def divided(member: SweepMember) -> SweepMember:
            own, key = checked[member.spec], limit_of(member)
            if not (limit := own.spec.train.time) or (runs := alone[key] + shared[key]) == 1:
                return member
            left = limit - spent * (not own.placement.is_cluster)
            seconds = packing.time_for_each(left, alone[key], shared[key], schedule.pool)
            if seconds < _LEAST_SECONDS:
                with own.origin.locating():
                    raise SpecError("train.time", f"is for all {runs} runs, and is too short")
            overrides = {**member.overrides, "train.time": round(seconds, 1)}
            return member.model_copy(update={"overrides": overrides})

        return list(map(divided, members))

    def _execute(
        self,
        sweep: SweepFolder,
        schedule: _Schedule,
        checked: Mapping[str, _CheckedSpec],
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
            workflow = TrainWorkflow(launcher)
            for member in schedule.alone:
                record(member.name, _error_of(task_for(member), workflow))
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


def _error_of(task: MemberTask, workflow: TrainWorkflow) -> str | None:
    """Train a run in this process, and return any error that the run could not record."""
    try:
        result = task.run(workflow)
    except Exception as error:
        return explain(error)
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result.error


def _anchored(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Make the paths of moved data absolute, as a worker has another working folder."""
    paths = (f"data.{key}" for key in DATA_PATHS)
    moved = {key: str(absolute(locate(overrides[key]))) for key in paths if overrides.get(key)}
    return {**overrides, **moved}


def _change_loggers(sweep: SweepFolder, overrides: Mapping[str, Any]) -> None:
    """The runs that have begun are mirrored from the start, so they cannot wait for their turn."""
    changes = {path: value for path, value in overrides.items() if is_within(path, ("loggers",))}
    for folder in sweep.begun() if changes else ():
        require_installed(spec := load_spec(folder.spec_file, changes)[0])
        with writer_lock(folder.path):
            folder.write_spec(spec)


def _unique_names(names: list[str]) -> list[str]:
    """Make a folder's name from each, also on a file system that ignores case."""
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


def _schedule(members: list[SweepMember], checked: Mapping[str, _CheckedSpec]) -> _Schedule:
    pools = {
        name: each.placement
        for name, each in checked.items()
        if each.placement.runner == "ray_tasks"
        and packing.gains_from_sharing(each.spec, each.placement)
    }
    # A pool has one kind of device, and only as many workers as its largest network allows.
    device = max((each.device for each in pools.values()), default=None)
    pools = {name: each for name, each in pools.items() if each.device == device}
    pool = min(pools.values(), key=lambda each: each.workers, default=None)
    if pool is None or pool.workers == 1:
        return _Schedule([], members, None)
    seconds = {name: working_seconds(checked[name].spec, checked[name].plan) for name in pools}
    longest_first = sorted((m for m in members if m.spec in pools), key=lambda m: -seconds[m.spec])
    sharing = packing.count_side_by_side([seconds[each.spec] for each in longest_first], pool)
    shared = longest_first[len(longest_first) - sharing :]
    return _Schedule(shared, [each for each in members if each not in shared], pool)


def _start_sweep(
    sweep: SweepFolder, name: str, members: list[SweepMember], checked: Mapping[str, _CheckedSpec]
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
    """Copy `data.leave_out`, so that an edit of the user's file cannot set the runs apart."""
    if not spec.data.leave_out:
        return spec
    name = f"lists/{PurePath(spec.data.leave_out).name}"
    write_copy(locate(spec.data.leave_out), folder.path / name)
    return spec.model_copy(update={"data": spec.data.model_copy(update={"leave_out": name})})


def _clear_aborted_start(folder: RunFolder) -> None:
    """Remove what a run left if it was killed just before it had a manifest."""
    for pattern in _WRITTEN_BEFORE_THE_MANIFEST:
        for file in folder.path.glob(pattern):
            file.unlink()
    if isinstance(code := folder.path / CODE_FOLDER, Path) and code.is_dir():
        code.rmdir()
