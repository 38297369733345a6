"""A run under way, as lines that stay and a picture that is redrawn."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

from orchestrator.reporting.console import counted, duration
from orchestrator.reporting.tables import MOST_TRIALS_LISTED, epoch_line, leaderboard, trial_line
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import History, Progress
from orchestrator.runs.results import rank_trials
from orchestrator.spec.space import planned_trials
from orchestrator.spec.tune import MAX_TRIALS
from orchestrator.storage.files import WatchedRecord


class TrainingView:
    def __init__(self, folder: RunFolder) -> None:
        manifest = folder.manifest()
        self.folder, self.watched = folder, WatchedRecord(folder.history_file, History)
        self.history = self.watched.read() or History()
        self.images = manifest.outline.data.count("train")
        self.last_epoch = manifest.schedules[-1].last_epoch
        self.progress: Progress | None = None

    def update(self) -> Iterator[str]:
        """Reads the folder, and yields a line for each epoch that has ended since."""
        known = len(self.history.epochs)
        self.history, self.progress = self.watched.read() or History(), self.folder.progress()
        for epoch in self.history.epochs[known:]:
            yield epoch_line(epoch, self.last_epoch, self.images)

    def status(self) -> str:
        if len(self.history.epochs) == self.last_epoch:
            return "Saving and scoring"
        if self.progress is None:
            return "Starting"
        text = f"Epoch {self.progress.epoch}/{self.last_epoch}  {self._share_done():4.0%}"
        if speed := self.progress.images_per_second:
            left = (self.last_epoch - self.progress.epoch + 1) * self.images - self.progress.images
            text += f"  {speed:,.0f} images/s  {duration(left / speed)} left"
        return text

    def picture(self) -> RenderableType:
        return bars([(self._share_done() if self.progress else None, self.status())])

    def _share_done(self) -> float:
        return self.progress.images / self.images if self.progress else 0


class SearchView:
    """Its work for each refresh does not grow with the trials that have ended."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.planned = folder, planned_trials(folder.spec)
        self.images = folder.manifest().outline.data.count("train")
        self.metric, self.state = folder.spec.train.metric, folder.search_state()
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
            self.ended_epochs += len(trial.history.epochs)
            self.ended_seconds += sum(epoch.seconds for epoch in trial.history.epochs)
            self.leaders = rank_trials([*self.leaders, trial], self.metric)[:MOST_TRIALS_LISTED]
            yield trial_line(trial)

    def status(self) -> str:
        if not self.started:
            return "Starting Ray"
        epochs = self.ended_epochs + sum(len(trial.history.epochs) for trial in self.running)
        of_all = "" if self.planned == MAX_TRIALS else f"/{self.planned}"
        text = f"{self.ended}{of_all} trials  {counted(epochs, 'epoch')} trained"
        left = self._seconds_left()
        return text + (f"  about {duration(left)} left" if 0 < left < math.inf else "")

    def picture(self) -> RenderableType:
        if not self.started:
            return bars([(None, self.status())])
        rows = [(1 - 1 / (1 + self.state.seconds / max(self._seconds_left(), 1e-9)), self.status())]
        for trial in self.running[:MOST_TRIALS_LISTED]:
            progress = self.folder.trial(trial.id).progress()
            if progress and progress.epoch > len(trial.history.epochs):
                speed = f"{progress.images_per_second:,.0f} images/s"
                text = f"Trial {trial.id}  epoch {progress.epoch}  {speed}"
                rows.append((progress.images / self.images, text))
        ranked = rank_trials([*self.leaders, *self.running], self.metric)[:MOST_TRIALS_LISTED]
        return Group("", leaderboard(ranked, self.metric, is_live=True), "", bars(rows))

    def _read_trial(self, trial_id: int) -> Trial | None:
        record = WatchedRecord(self.folder.trial(trial_id).record_file, Trial)
        return self.watched.setdefault(trial_id, record).read()

    def _seconds_left(self) -> float:
        tune, trials_left = self.folder.spec.tune, self.planned - self.ended
        by_time = tune.time - self.state.seconds if tune and tune.time else math.inf
        if not self.ended:
            return by_time
        each = self.ended_seconds / self.ended
        return min(by_time, each * trials_left / max(1, min(trials_left, self.state.at_once)))


def bars(rows: Sequence[tuple[float | None, str]]) -> Table:
    """A share of None makes the bar pulse."""
    grid = Table.grid(padding=(0, 1))
    for share, text in rows:
        grid.add_row(ProgressBar(None if share is None else 1, share or 0, width=24), text)
    return grid
