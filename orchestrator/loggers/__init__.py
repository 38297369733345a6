"""Writes a run's metrics to wherever people read them. A new logger is listed in `LOGGERS`."""

from orchestrator.loggers.base import Logger, RunFolderLogger
from orchestrator.loggers.tensorboard import TensorBoardLogger
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import History

LOGGERS: list[type[Logger]] = [RunFolderLogger, TensorBoardLogger]


class Loggers:
    """All the loggers of a plain run, or of one trial of a search."""

    def __init__(self, folder: RunFolder, trial: int | None = None) -> None:
        self.loggers, self.logged = [logger(folder, trial) for logger in LOGGERS], 0

    def log(self, history: History) -> None:
        """Give every logger the epochs that have been added since the last call."""
        for logger in self.loggers:
            logger.log(history.epochs[self.logged :], history)
        self.logged = len(history.epochs)
