"""A run under way, as lines that stay and a picture that is redrawn."""

from collections.abc import Iterator
from statistics import fmean

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

from orchestrator.reporting.console import counted, duration
from orchestrator.reporting.tables import epoch_line, leaderboard, trial_line
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Progress, Trial
from orchestrator.runs.results import rank_trials


class TrainingView:
    def __init__(self, folder: RunFolder) -> None:
        manifest = folder.manifest()
        self.folder, self.history = folder, folder.history()
        self.images = manifest.outline.data.count("train")
        self.last_epoch = manifest.schedules[-1].last_epoch
        self.progress: Progress | None = None

    def update(self) -> Iterator[str]:
        """Reads the folder, and yields a line for each epoch that has ended since."""
        known = len(self.history.epochs)
        self.history, self.progress = self.folder.history(), self.folder.progress()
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
        return _bars([(self._share_done() if self.progress else None, self.status())])

    def _share_done(self) -> float:
        return self.progress.images / self.images if self.progress else 0


class SearchView:
    def __init__(self, folder: RunFolder) -> None:
        manifest = folder.manifest()
        self.folder, self.planned = folder, folder.spec.trials
        self.images = manifest.outline.data.count("train")
        self.at_once = manifest.attempts[-1].placement.workers
        self.ended = {trial.id: trial for trial in folder.trials() if trial.status != "running"}
        self.running: list[Trial] = []

    def update(self) -> Iterator[str]:
        """Reads the folder, and yields a line for each trial that has ended since."""
        trials = self.folder.trials([i for i in self.folder.trial_ids() if i not in self.ended])
        self.running = [trial for trial in trials if trial.status == "running"]
        for trial in trials:
            if trial.status != "running":
                self.ended[trial.id] = trial
                yield trial_line(trial)

    def status(self) -> str:
        if not self.ended and not self.running:
            return "Starting Ray"
        epochs = sum(len(trial.history.epochs) for trial in (*self.ended.values(), *self.running))
        text = f"{len(self.ended)}/{self.planned} trials  {counted(epochs, 'epoch')} trained"
        if self.ended and (left := self.planned - len(self.ended)):
            each = fmean(sum(e.seconds for e in t.history.epochs) for t in self.ended.values())
            text += f"  about {duration(each * left / min(left, self.at_once))} left"
        return text

    def picture(self) -> RenderableType:
        trials = [*self.ended.values(), *self.running]
        bars = [(len(self.ended) / self.planned if trials else None, self.status())]
        for trial in self.running:
            if progress := self.folder.trial(trial.id).progress():
                speed = f"{progress.images_per_second:,.0f} images/s"
                text = f"Trial {trial.id}  epoch {progress.epoch}  {speed}"
                bars.append((progress.images / self.images, text))
        if not trials:
            return _bars(bars)
        metric = self.folder.spec.train.metric
        return Group(
            "", leaderboard(rank_trials(trials, metric), metric, is_live=True), "", _bars(bars)
        )


def _bars(rows: list[tuple[float | None, str]]) -> Table:
    """A share of None makes the bar pulse."""
    grid = Table.grid(padding=(0, 1))
    for share, text in rows:
        grid.add_row(ProgressBar(None if share is None else 1, share or 0, width=24), text)
    return grid
