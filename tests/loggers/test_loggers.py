"""A logger that is listed in `LOGGERS` gets every epoch."""

import pytest
from helpers import tiny

from orchestrator import loggers, resume, submit
from orchestrator.loggers.base import Logger
from orchestrator.runs.folder import RunFolder


@pytest.fixture
def logged(monkeypatch):
    received = []

    class ListLogger(Logger):
        def log(self, epochs, history):
            received.extend((self.trial, each.epoch) for each in epochs)

    monkeypatch.setattr(loggers, "LOGGERS", [*loggers.LOGGERS, ListLogger])
    return received


def test_a_logger_gets_each_epoch_once_and_all_again_after_a_resume(logged):
    run = submit(tiny())
    assert logged == [(None, 1), (None, 2)]
    logged.clear()
    resume(run.path, epochs=3)
    assert logged == [(None, 1), (None, 2), (None, 3)]


def test_a_trials_epochs_leave_the_runs_own_history_alone(logged):
    folder = RunFolder(submit(tiny()).path)
    history = folder.history()
    logged.clear()
    loggers.Loggers(folder, trial=7).log(history.model_copy(update={"epochs": history.epochs[:1]}))
    assert logged == [(7, 1)]
    assert folder.history() == history
    assert list((folder.tensorboard_dir / "trial-0007").glob("events.*"))
