"""The layout of a run folder. Nothing in it names the folder, so it can be moved."""

import fcntl
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runs.files import locked, read_record, write_text
from orchestrator.runs.records import (
    FORMAT,
    History,
    Manifest,
    Progress,
    Record,
    Result,
    Saved,
    SearchState,
    Trial,
)
from orchestrator.spec.loading import load_spec
from orchestrator.spec.root import Spec
from orchestrator.spec.yaml_text import write_yaml

DEFAULT_PARENT = Path("runs")
_CLAIM_SECONDS = 1.0


class _Stamp(Record):
    format: int


class TrialFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "trial.json"
        self.progress_file = path / "progress.json"
        self.weights_file = path / "model.safetensors"

    def progress(self) -> Progress | None:
        return read_record(self.progress_file, Progress)


class RunFolder:
    def __init__(self, path: Path) -> None:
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
        self.logs = path / "logs"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        stamp = read_record(folder.manifest_file, _Stamp)
        if stamp is None:
            reason = "it has no run.json" if path.is_dir() else "there is no such folder"
            raise InputError(f"{path} is not a run: {reason}")
        if stamp.format > FORMAT:
            raise InputError(f"{path} has format {stamp.format}; upgrade orchestrator to open it")
        return folder

    @classmethod
    def create(cls, out: Path | None, name: str) -> "RunFolder":
        """Makes `out`, or else a folder under runs/ that no other run has."""
        try:
            if out is None:
                return cls(_make_fresh_folder(name))
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {error.filename}: {error.strerror}") from None
        return cls(out)

    def require_empty(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            advice = ", or resume it" if self.manifest_file.exists() else ""
            raise InputError(f"{self.path} is already in use; choose a new folder{advice}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes this process the run's only writer."""
        # `is_running` holds the lock for an instant, so one refusal proves nothing.
        deadline = time.monotonic() + _CLAIM_SECONDS
        with ExitStack() as held:
            while True:
                try:
                    held.enter_context(locked(self.path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise InputError(f"{self.path} is running in another process") from None
                    time.sleep(0.05)
            yield

    def is_running(self) -> bool:
        try:
            with locked(self.path, fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    @cached_property
    def spec(self) -> Spec:
        return load_spec(self.spec_file)[0]

    def write_spec(self, spec: Spec) -> None:
        write_text(self.spec_file, write_yaml(spec.to_document()))
        self.spec = spec

    def manifest(self) -> Manifest:
        manifest = read_record(self.manifest_file, Manifest)
        if manifest is None:
            raise InputError(f"{self.manifest_file} is missing")
        return manifest

    def history(self) -> History:
        return read_record(self.history_file, History) or History()

    def progress(self) -> Progress | None:
        return read_record(self.progress_file, Progress)

    def search_state(self) -> SearchState:
        return read_record(self.search_file, SearchState) or SearchState()

    def stored_result(self) -> Result | None:
        return read_record(self.result_file, Result)

    def clear_transients(self) -> None:
        """Removes progress, and the drafts of writes that a kill cut short."""
        for name in ("progress.json", ".*.draft", ".tmp??????"):
            for file in (*self.path.glob(name), *self.path.glob(f"trials/*/{name}")):
                file.unlink(missing_ok=True)

    def trial(self, trial_id: int) -> TrialFolder:
        return TrialFolder(self.path / "trials" / f"{trial_id:04}")

    def trial_checkpoint(self, saved: Saved) -> Path:
        return self.trial(saved.trial).path / f"epoch-{saved.epoch}.safetensors"

    def trial_ids(self) -> list[int]:
        return sorted(int(file.parent.name) for file in self.path.glob("trials/[0-9]*/trial.json"))

    def trials(self, ids: list[int] | None = None) -> list[Trial]:
        files = (
            self.trial(each).record_file for each in (self.trial_ids() if ids is None else ids)
        )
        return [trial for file in files if (trial := read_record(file, Trial))]


def _make_fresh_folder(name: str) -> Path:
    slug = re.sub(r"\W+", "-", name).strip("-")[:48] or "run"
    stem = f"{slug}-{datetime.now():%Y%m%d-%H%M%S}"
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for attempt in count(1):
        path = DEFAULT_PARENT / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path
