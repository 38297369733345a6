"""Lays out, reads and copies a sweep's folder, which has an ordinary run for each member."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, some_of
from orchestrator.runs.folder import SWEEP_FILE, RunFolder, copy_run, is_same_folder
from orchestrator.runs.records.run import FORMAT, Status, SweepMembership
from orchestrator.runs.records.sweep import MemberResult, SweepManifest, SweepMember, SweepResult
from orchestrator.runs.results import read_result
from orchestrator.spec.loading import load_spec
from orchestrator.spec.root import Spec
from orchestrator.storage.files import read_record, write_copy, write_record
from orchestrator.storage.locations import Location, files_under
from orchestrator.storage.locks import has_writer

SPECS_FOLDER = "specs"


class SweepFolder:
    """Names the files of one sweep, local or remote, and reads the records in them."""

    def __init__(self, path: Location) -> None:
        self.path, self.manifest_file, self.logs = path, path / SWEEP_FILE, path / "logs"

    def manifest(self) -> SweepManifest:
        """Reads sweep.json, or raises an `InputError` if this release cannot."""
        if (manifest := read_record(self.manifest_file, SweepManifest)) is None:
            raise InputError(f"{self.path} is not a sweep: it has no {SWEEP_FILE}")
        if manifest.format > FORMAT:
            raise InputError(
                f"{self.path} has format {manifest.format}; upgrade orchestrator to open it"
            )
        # These become paths, and the sweep may come from anyone.
        names = [each.name for each in manifest.specs]
        for name in names + [text for each in manifest.members for text in (each.name, each.spec)]:
            if name in ("", "..") or name != Path(name).name:
                raise InputError(f"{self.manifest_file} is damaged: '{name}' is no folder's name")
        return manifest

    def membership(self) -> SweepMembership:
        """Returns what each of the sweep's runs records about it."""
        manifest = self.manifest()
        return SweepMembership(id=manifest.id, name=manifest.name)

    def started(self) -> datetime:
        """Returns when the sweep began, which tells it from another at the same path."""
        return self.manifest().started

    def update(self, **changes: Any) -> None:
        """Changes some fields of the manifest, and keeps the others."""
        write_record(self.manifest_file, self.manifest().model_copy(update=changes))

    def run(self, member: SweepMember) -> RunFolder:
        """Returns the folder of a member, which exists only once that has begun."""
        return RunFolder(self.path / member.name)

    def begun(self) -> list[RunFolder]:
        """Lists the runs that have begun, in the order in which they were submitted."""
        folders = map(self.run, self.manifest().members)
        return [folder for folder in folders if folder.manifest_file.exists()]

    def spec_folder(self, name: str) -> RunFolder:
        """Returns where a spec and its model's code are kept, laid out as in a run."""
        return RunFolder(self.path / SPECS_FOLDER / name)

    def spec_of(self, member: SweepMember, overrides: Mapping[str, Any] = {}) -> Spec:
        """Loads the spec that a member starts with."""
        file = self.spec_folder(member.spec).spec_file
        return load_spec(file, {**member.overrides, **overrides})[0]

    def result(self) -> SweepResult:
        """Works out where the sweep stands from the records of its runs."""
        manifest, is_live = self.manifest(), has_writer(self.path)
        runs = [self._result_of(each, manifest.errors.get(each.name)) for each in manifest.members]
        if is_live:  # A run that has no lock of its own is training, or is about to again.
            runs = [
                each.model_copy(update={"status": "running"})
                if each.status == "interrupted"
                else each
                for each in runs
            ]
        failed = [each.name for each in runs if each.status == "failed"]
        status: Status = "failed" if failed else "finished"
        if any(each.status not in ("finished", "failed") for each in runs):
            status = "running" if is_live else "interrupted"
        error = f"{len(failed)} of {len(runs)} runs failed: {some_of(failed)}" if failed else None
        return SweepResult(
            name=manifest.name, status=status, error=error, seconds=manifest.seconds, runs=runs
        )

    def _result_of(self, member: SweepMember, error: str | None) -> MemberResult:
        folder, known = self.run(member), dict[str, Any](status="waiting")
        if folder.manifest_file.exists():
            result = read_result(folder)
            known = {key: getattr(result, key) for key in ("status", "validation", "test", "error")}
        if error and known["status"] not in ("finished", "running"):
            known |= {"status": "failed", "error": error}
        return MemberResult(name=member.name, path=str(folder.path), **known)


RunOrSweepFolder = RunFolder | SweepFolder


def open_run_or_sweep(path: Location) -> RunOrSweepFolder:
    """Opens whichever of the two a folder is."""
    return sweep if (sweep := SweepFolder(path)).manifest_file.exists() else RunFolder.open(path)


def sweep_name(specs: list[Spec]) -> str:
    """Names what is submitted: after its spec, if there is only one."""
    return specs[0].name if len(specs) == 1 else "sweep"


def copy_sweep(source: SweepFolder, out: Location) -> SweepFolder:
    """Copies a sweep. An earlier copy at `out` is updated, as `copy_run` does for each run."""
    if is_same_folder(source.path, out):
        return source
    target, manifest = SweepFolder(out), source.manifest()
    if not target.manifest_file.exists():
        RunFolder(out).require_empty()
    elif target.manifest().id != manifest.id:
        raise InputError(f"{out} holds another sweep; choose a new folder")
    RunFolder.create(out, out.name)
    write_record(target.manifest_file, manifest)
    for name in files_under(source.path / SPECS_FOLDER):
        write_copy(source.path / SPECS_FOLDER / name, out / SPECS_FOLDER / name)
    for run in source.begun():
        copy_run(run, out / run.path.name)
    return target
