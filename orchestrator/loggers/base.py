"""The interface of a logger."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import Epoch, History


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
