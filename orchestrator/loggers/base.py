"""Defines the interface of a logger, and the one that every run needs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import Epoch, History
from orchestrator.storage.files import write_record


@dataclass
class Logger(ABC):
    """Records the metrics of a plain run, or of one `trial` of a search.

    A run's logger is called from a background thread after each checkpoint. A resumed run gets a
    new logger, which is given the earlier epochs again. A trial's is called once, when it ends.
    """

    folder: RunFolder
    trial: int | None = None

    @abstractmethod
    def log(self, epochs: Sequence[Epoch], history: History) -> None:
        """Record the `epochs` of `history` that this logger has not had yet, which may be none."""


class RunFolderLogger(Logger):
    """Writes history.json, from which the console, the result and the report are read."""

    def log(self, epochs: Sequence[Epoch], history: History) -> None:
        if self.trial is None:  # A trial's history is part of the record that its search writes.
            write_record(self.folder.history_file, history)
