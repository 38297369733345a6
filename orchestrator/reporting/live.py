"""Shows a run's progress, by polling its folder from a thread."""

import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol, TextIO

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from orchestrator.background import repeating
from orchestrator.reporting.console import TextConsole, counted, duration
from orchestrator.reporting.plan import describe_placement, show_plan
from orchestrator.reporting.tables import (
    MAX_TRIALS_LISTED,
    epoch_line,
    epoch_number,
    leaderboard,
    trial_line,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import History, Progress
from orchestrator.runs.results import rank_trials
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import TIMED_EPOCHS
from orchestrator.spec.tune import MAX_TRIALS
from orchestrator.storage.files import WatchedRecord
from orchestrator.storage.locations import RemotePath

_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 30
# A cluster's dashboard cannot tell whether a file has changed, so each refresh downloads the
# records. With many classes they are large, and the console refreshes less often.
_MANY_CLASSES, _SLOW_REFRESH_SECONDS = 100, 3


@contextmanager
def decoding(stream: TextIO | None) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a callback for the progress of decoding, whose bar appears after a moment."""
    console = TextConsole(stream or io.StringIO())
    due = time.monotonic() + _REFRESH_SECONDS * (2 if console.is_interactive else 8)

    def show(task: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        text = f"{task}  {done:,} of {total:,}"
        if console.is_interactive:
            live.update(_bars([(done / total, text)]), refresh=True)
        else:
            console.say(text)
        due = time.monotonic() + (_REFRESH_SECONDS if console.is_interactive else _QUIET_SECONDS)

    with _live(console) as live:
        yield show


def line_printer(stream: TextIO | None) -> Callable[[str], None]:
    """Returns a function that prints a line to the stream, or nowhere if that is None."""
    return TextConsole(stream or io.StringIO()).say


@contextmanager
def watching(folder: RunFolder, stream: TextIO | None) -> Iterator[None]:
    """Prints the run's plan, then its progress during the block: live, or as lines for a log."""
    if stream is None:
        yield
        return
    console, manifest = TextConsole(stream), folder.manifest()
    show_plan(console, manifest.outline)
    console.say(describe_placement(placement := manifest.placement))
    if placement.advice:
        console.note(placement.advice)
    console.say("Run folder: ", str(folder.path))
    is_slow = (
        isinstance(folder.path, RemotePath) and len(manifest.outline.data.classes) > _MANY_CLASSES
    )
    with following(console, view_of(folder), folder, is_slow=is_slow):
        yield


class View(Protocol):
    """Something in progress, as the live console shows it."""

    def update(self) -> Iterator[str]:
        """Reads the folder, and yields a line for each thing that has ended since."""

    def status(self) -> str:
        """Describes the present state in one line."""

    def render(self) -> RenderableType:
        """Draws the present state for a terminal."""


def view_of(folder: RunFolder) -> View:
    """Returns the view that suits a run."""
    return SearchView(folder) if folder.spec.has_trials else TrainingView(folder)


@contextmanager
def following(
    console: TextConsole, view: View, folder: RunFolder | None = None, *, is_slow: bool = False
) -> Iterator[None]:
    """Keeps a view, and the notices of any `folder`, up to date during the block."""
    last_line, notice = time.monotonic(), ""

    def refresh() -> None:
        nonlocal last_line, notice
        latest, lines = folder.notice().text if folder else "", list(view.update())
        if latest not in ("", notice):
            lines.append(notice := latest)
        if console.is_interactive:
            live.update(view.render(), refresh=True)
        elif not lines and time.monotonic() - last_line > _QUIET_SECONDS:
            lines = [view.status()]  # A log should show that a long epoch is alive.
        for line in lines:
            console.say(line)
            last_line = time.monotonic()

    def try_refresh() -> None:
        with suppress(OSError):  # A folder on another machine may be out of reach for a while.
            refresh()

    with _live(console) as live:
        try:
            with repeating(try_refresh, _SLOW_REFRESH_SECONDS if is_slow else _REFRESH_SECONDS):
                yield
        finally:
            try_refresh()


def _live(console: TextConsole) -> Live:
    return Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=console.is_interactive,
    )


class TrainingView:
    """The progress of a run that trains one model."""

    def __init__(self, folder: RunFolder) -> None:
        manifest = folder.manifest()
        self.folder, self.watched = folder, WatchedRecord(folder.history_file, History)
        self.history = self.watched.read() or History()
        self.images = manifest.outline.data.count("train")
        self.deadline, last_epoch = (
            manifest.attempts[-1].deadline,
            manifest.schedules[-1].last_epoch,
        )
        self.last_epoch = None if self.deadline and last_epoch == TIMED_EPOCHS else last_epoch
        self.progress: Progress | None = None

    def update(self) -> Iterator[str]:
        """Reads the folder, and yields a line for each epoch that has ended since."""
        known = len(self.history.epochs)
        self.history, self.progress = self.watched.read() or History(), self.folder.progress()
        for epoch in self.history.epochs[known:]:
            yield epoch_line(epoch, self.last_epoch, self.images)

    def status(self) -> str:
        """Describes the current epoch, the speed and the time left in one line."""
        if len(self.history.epochs) == self.last_epoch or self.history.ended_at_step is not None:
            return "Saving and scoring"
        if self.progress is None:
            return "Starting"
        number = epoch_number(self.progress.epoch, self.last_epoch).strip()
        text, left = f"Epoch {number}  {self._fraction_done():4.0%}", _until(self.deadline)
        if speed := self.progress.images_per_second:
            text += f"  {speed:,.0f} images/s"
            if self.progress.images_left is not None and not self.deadline:
                left = self.progress.images_left / speed
        return text + (f"  {duration(left)} left" if left < math.inf else "")

    def render(self) -> RenderableType:
        """Draws the progress bar."""
        return _bars([(self._fraction_done() if self.progress else None, self.status())])

    def _fraction_done(self) -> float:
        return self.progress.images / self.images if self.progress else 0


class SearchView:
    """The progress of a search. A refresh does not get slower as more trials end."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.planned = folder, planned_trials(folder.spec)
        manifest = folder.manifest()
        self.images, self.deadline = (
            manifest.outline.data.count("train"),
            manifest.attempts[-1].deadline,
        )
        self.starting = "Starting" if manifest.placement.runner == "process" else "Starting Ray"
        self.metric, self.state = folder.spec.train.chosen_metric, folder.search_state()
        self.task = manifest.outline.data.task
        self.running: list[Trial] = []
        self.watched: dict[int, WatchedRecord[Trial]] = {}
        self.leaders: list[Trial] = []
        self.started = self.ended = self.ended_epochs = 0
        self.ended_seconds = 0.0
        list(self.update())

    def update(self) -> Iterator[str]:
        """Reads the folder, and yields a line for each trial that has ended since."""
        self.state = self.folder.search_state()
        trials = [self._read_trial(trial.id) or trial for trial in self.running]
        while new := self._read_trial(self.started + 1):
            trials.append(new)
            self.started += 1
        self.running = [trial for trial in trials if trial.status == "running"]
        for trial in (trial for trial in trials if trial.status != "running"):
            del self.watched[trial.id]
            self.ended += 1
            self.ended_epochs += trial.epochs_trained
            self.ended_seconds += sum(e.seconds for fold in trial.histories for e in fold.epochs)
            self.leaders = rank_trials([*self.leaders, trial], self.metric)[:MAX_TRIALS_LISTED]
            yield trial_line(trial)

    def status(self) -> str:
        """Describes the trials and epochs so far, and the time left, in one line."""
        if not self.started:
            return self.starting
        epochs = self.ended_epochs + sum(trial.epochs_trained for trial in self.running)
        of_all = "" if self.planned == MAX_TRIALS else f"/{self.planned}"
        text = f"{self.ended}{of_all} trials  {counted(epochs, 'epoch')} trained"
        left = self._seconds_left()
        return text + (f"  about {duration(left)} left" if 0 < left < math.inf else "")

    def render(self) -> RenderableType:
        """Draws the leaderboard, and a progress bar for the search and each running trial."""
        if not self.started:
            return _bars([(None, self.status())])
        rows = [(1 - 1 / (1 + self.state.seconds / max(self._seconds_left(), 1e-9)), self.status())]
        for trial in self.running[:MAX_TRIALS_LISTED]:
            progress = self.folder.trial(trial.id).progress()
            if progress and progress.epoch > len(trial.histories[-1].epochs):
                speed = f"{progress.images_per_second:,.0f} images/s"
                text = f"Trial {trial.id}  epoch {progress.epoch}  {speed}"
                rows.append((progress.images / self.images, text))
        ranked = rank_trials([*self.leaders, *self.running], self.metric)[:MAX_TRIALS_LISTED]
        return Group("", leaderboard(ranked, self.task, self.metric, is_live=True), "", _bars(rows))

    def _read_trial(self, trial_id: int) -> Trial | None:
        record = WatchedRecord(self.folder.trial(trial_id).record_file, Trial)
        return self.watched.setdefault(trial_id, record).read()

    def _seconds_left(self) -> float:
        tune, trials_left = self.folder.spec.tune, self.planned - self.ended
        by_time = tune.time - self.state.seconds if tune and tune.time else math.inf
        by_time = min(by_time, _until(self.deadline))
        if not self.ended or self.folder.spec.model.auto:
            return by_time
        each = self.ended_seconds / self.ended
        return min(by_time, each * trials_left / max(1, min(trials_left, self.state.at_once)))


def _until(deadline: Deadline | None) -> float:
    return max(deadline.time - time.time(), 0) if deadline else math.inf


def _bars(rows: Sequence[tuple[float | None, str]]) -> Table:
    """Draws a bar and a text for each row. A fraction of None makes the bar pulse."""
    grid = Table.grid(padding=(0, 1))
    for fraction, text in rows:
        grid.add_row(ProgressBar(None if fraction is None else 1, fraction or 0, width=24), text)
    return grid
