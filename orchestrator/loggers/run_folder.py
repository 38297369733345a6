"""The loggers that write into the run folder."""

from collections.abc import Sequence

from orchestrator.loggers.base import Logger
from orchestrator.loggers.tensorboard import write_events
from orchestrator.runs.records.training import Epoch, History
from orchestrator.storage.files import write_record


class RunFolderLogger(Logger):
    """Writes history.json, from which the console, the result and the report are read."""

    def log(self, epochs: Sequence[Epoch], history: History) -> None:
        if self.trial is None:  # A trial's history is part of the record that its search writes.
            write_record(self.folder.history_file, history)


class TensorBoardLogger(Logger):
    """Writes TensorBoard's event files, with a subfolder for each trial."""

    def log(self, epochs: Sequence[Epoch], history: History) -> None:
        events = self.folder.events
        if self.trial is not None:
            events /= f"trial-{self.trial:04}"
        elif len(epochs) == len(history.epochs):
            # These are all the epochs, so the files of an earlier attempt would repeat them.
            for file in events.glob("events.*"):
                file.unlink()
        write_events(events, epochs)
