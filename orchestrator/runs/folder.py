"""Lays out and copies a run folder. No file in it names the folder, so it can be moved."""

import re
import secrets
import traceback
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from orchestrator.errors import InputError, OrchestratorError, WriteError
from orchestrator.runs.records.base import Record
from orchestrator.runs.records.run import FORMAT, Manifest, Notice, Result
from orchestrator.runs.records.search import CheckpointRef, SearchState, Trial
from orchestrator.runs.records.training import History, Progress
from orchestrator.spec.loading import load_spec
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.spec.yaml_text import write_yaml
from orchestrator.storage.files import read_record, write_copy, write_record, write_text
from orchestrator.storage.locations import Location, RemotePath, files_under, locate
from orchestrator.storage.locks import LOCK_FILE, writer_lock

DEFAULT_PARENT = Path("runs")
CODE_FOLDER = "code"
SWEEP_FILE = "sweep.json"
TRANSIENTS = ("progress.json", "notice.json", ".*.draft", ".tmp??????")


class _FormatOnly(Record):
    format: int


class TrialFolder:
    """The files of one trial, in trials/ of its run."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.record_file = path / "trial.json"
        self.progress_file = path / "progress.json"
        self.weights_file = path / "model.safetensors"

    def weights_of_fold(self, fold: int) -> Location:
        """Names the weights of one fold of a cross-validated trial."""
        return self.weights_file if fold == 1 else self.path / f"fold-{fold}.safetensors"

    def progress(self) -> Progress | None:
        """Reads how far the trial is through its epoch, if it is training."""
        return read_record(self.progress_file, Progress)


class RunFolder:
    """Names the files of one run, local or remote, and reads the records in them."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.spec_file = path / "spec.yaml"
        self.best_spec_file = path / "best.yaml"
        self.search_file = path / "search.json"
        self.history_file = path / "history.json"
        self.progress_file = path / "progress.json"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.weights_file = path / "model.safetensors"
        self.card_file = path / "model.json"
        self.result_file = path / "result.json"
        self.mistakes_file = path / "mistakes.json"
        self.notice_file = path / "notice.json"
        self.tensorboard_dir = path / "tensorboard"
        self.logs = path / "logs"

    @classmethod
    def open(cls, path: Location) -> "RunFolder":
        """Opens an existing run, or raises an `InputError` if this release cannot read it."""
        folder = cls(path)
        header = read_record(folder.manifest_file, _FormatOnly)
        if header is None and (path / SWEEP_FILE).exists():
            runs = sorted(str(each.parent) for each in path.glob("*/run.json"))
            example = f", such as {runs[0]}" if runs else ""
            raise InputError(f"{path} is a sweep; name one of the runs in it{example}")
        if header is None:
            reason = "it has no run.json" if path.is_dir() else "there is no such folder"
            raise InputError(f"{path} is not a run: {reason}")
        if header.format > FORMAT:
            raise InputError(f"{path} has format {header.format}; upgrade orchestrator to open it")
        return folder

    @classmethod
    def create(
        cls, out: Location | None, name: str, parent: Location = DEFAULT_PARENT
    ) -> "RunFolder":
        """Makes `out`, or else a folder under `parent` that no other run has."""
        try:
            if out is None:
                return cls(_make_fresh_folder(name, parent))
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {error.filename}: {error.strerror}") from None
        return cls(out)

    def require_empty(self) -> None:
        """Raises an `InputError` unless a new run could be written here."""
        if isinstance(self.path, RemotePath):
            names = files_under(self.path)
        elif self.path.is_dir():
            names = [each.name for each in self.path.iterdir()]
        else:
            names = [self.path.name] if self.path.exists() else []
        if set(names) - {LOCK_FILE}:
            advice = ", or resume it" if {self.manifest_file.name, SWEEP_FILE} & {*names} else ""
            raise InputError(f"{self.path} is already in use; choose a new folder{advice}")

    @cached_property
    def spec(self) -> Spec:
        """The run's spec, with its overrides and defaults filled in."""
        return load_spec(self.spec_file)[0]

    def trained_spec(self) -> Spec:
        """Returns the spec of a search's winner once there is one, or else the run's own."""
        has_winner = self.spec.is_search and self.best_spec_file.exists()
        return load_spec(self.best_spec_file)[0] if has_winner else self.spec

    def write_spec(self, spec: Spec, file: Location | None = None) -> None:
        """Writes a spec, by default as spec.yaml, and copies in the user's model file once."""
        document = spec.to_document()
        if spec.model.module:
            source = spec.model.module_file
            if not (own := self.path / CODE_FOLDER / PurePath(source).name).exists():
                write_copy(locate(source), own)
            document["model"]["module"] = self.relative(spec.model).module
        write_text(file or self.spec_file, write_yaml(document))
        vars(self).pop("spec", None)

    def relative(self, model: ModelSpec) -> ModelSpec:
        """Returns the model with its file named as the records do, relative to this folder."""
        module = model.module and f"{CODE_FOLDER}/{PurePath(model.module).name}"
        return model.model_copy(update={"module": module})

    def absolute(self, model: ModelSpec) -> ModelSpec:
        """Undoes `relative`, so that the model's file can be opened."""
        module = model.module and str(self.path / model.module)
        return model.model_copy(update={"module": module})

    def manifest(self) -> Manifest:
        """Reads run.json, which every run has."""
        manifest = read_record(self.manifest_file, Manifest)
        if manifest is None:
            raise InputError(f"{self.manifest_file} is missing")
        return manifest

    def started(self) -> datetime:
        """Returns when the run began, which tells it from another at the same path."""
        return self.manifest().attempts[0].started

    def history(self) -> History:
        """Reads the epochs so far. In a search, each trial has its own instead."""
        return read_record(self.history_file, History) or History()

    def progress(self) -> Progress | None:
        """Reads how far the run is through its epoch, if it is training."""
        return read_record(self.progress_file, Progress)

    def notice(self) -> Notice:
        """Reads the message for whoever is watching the run."""
        return read_record(self.notice_file, Notice) or Notice()

    def search_state(self) -> SearchState:
        """Reads the state of the search as a whole."""
        return read_record(self.search_file, SearchState) or SearchState()

    def write_search_state(self, **changes: Any) -> None:
        """Changes some fields of the search's state, and keeps the others."""
        write_record(self.search_file, self.search_state().model_copy(update=changes))

    def stored_result(self) -> Result | None:
        """Reads result.json, which a run that is under way or was killed lacks."""
        return read_record(self.result_file, Result)

    @property
    def has_final_model(self) -> bool:
        """Whether the stored model is the run's best. It is not while the run is being extended."""
        result = self.stored_result()
        return bool(result and result.status == "finished" and self.card_file.exists())

    def log_unexpected(self, error: Exception) -> None:
        """Writes the traceback of an error that the product cannot explain to logs/error.log."""
        if not isinstance(error, OrchestratorError):
            with suppress(OSError, WriteError):
                self.logs.mkdir(exist_ok=True)
                write_text(self.logs / "error.log", "".join(traceback.format_exception(error)))

    def clear_transients(self) -> None:
        """Removes progress, and the drafts of writes that a kill cut short."""
        for name in TRANSIENTS:
            for file in (*self.path.glob(name), *self.path.glob(f"trials/*/{name}")):
                file.unlink(missing_ok=True)

    def trial(self, trial_id: int) -> TrialFolder:
        """Returns the folder of a trial, whether or not that has started."""
        return TrialFolder(self.path / "trials" / f"{trial_id:04}")

    def trial_checkpoint(self, saved: CheckpointRef) -> Location:
        """Returns the path of a trial's checkpoint after a given epoch."""
        return self.trial(saved.trial).path / f"epoch-{saved.epoch}.safetensors"

    def trial_ids(self) -> list[int]:
        """Lists the trials that have started, in order."""
        return sorted(int(file.parent.name) for file in self.path.glob("trials/[0-9]*/trial.json"))

    def trials(self, ids: list[int] | None = None) -> list[Trial]:
        """Reads the records of these trials, or of all."""
        ids = self.trial_ids() if ids is None else ids
        files = (self.trial(each).record_file for each in ids)
        return [trial for file in files if (trial := read_record(file, Trial))]


def folder_name(name: str, *, only_ascii: bool = False) -> str:
    """Makes a name safe to use as that of a folder."""
    return re.sub(r"\W+", "-", name, flags=re.ASCII if only_ascii else 0).strip("-")[:48] or "run"


def fresh_name(name: str, *, salted: bool = False) -> str:
    """Makes a folder name from a run's name and the time. `salted` adds a random suffix."""
    stem = f"{folder_name(name, only_ascii=salted)}-{datetime.now():%Y%m%d-%H%M%S}"
    return stem + (f"-{secrets.token_hex(2)}" if salted else "")


def _make_fresh_folder(name: str, parent: Location) -> Location:
    stem = fresh_name(name, salted=isinstance(parent, RemotePath))
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def copy_run(source: RunFolder, out: Location) -> RunFolder:
    """Copies a run. An earlier copy at `out` is updated, unless it has since been resumed."""
    if is_same_folder(source.path, out):
        return source
    target = RunFolder(out)
    if not target.manifest_file.exists():
        target.require_empty()
    else:
        theirs, ours = ([a.started for a in each.manifest().attempts] for each in (source, target))
        if ours != theirs[: len(ours)]:
            raise InputError(f"{out} holds another run, or has been resumed; choose a new folder")
    RunFolder.create(out, out.name)
    with writer_lock(out):
        target.result_file.unlink(missing_ok=True)
        # In this order, a copy that is cut short can be finished, and has no result until then.
        priority = {"run.json": -1, "result.json": 1}
        for name in sorted(files_under(source.path), key=lambda name: priority.get(name, 0)):
            if not any(map(PurePath(name).match, (*TRANSIENTS, LOCK_FILE))):
                _copy_unless_gone(source.path / name, out / name)
    return target


def is_same_folder(source: Location, out: Location) -> bool:
    """Tells whether two locations are one folder, perhaps under different names."""
    if isinstance(source, Path) and isinstance(out, Path):
        return out.exists() and out.samefile(source)
    return out == source


def _copy_unless_gone(source: Location, target: Location) -> None:
    """Copies a file, unless a search that is under way has just deleted it."""
    try:
        write_copy(source, target)
    except WriteError:
        if source.exists():
            raise
