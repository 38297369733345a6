"""The spec's `loggers`, and what is read from a run folder for them.

The trackers themselves are tested in tests/cluster/test_trackers.py.
"""

import sys
from pathlib import Path

import pytest
from helpers import epoch_values, tiny

from orchestrator import InputError, check, submit
from orchestrator.loggers.trackers import require_lasting_storage
from orchestrator.loggers.trackers.base import Tracker
from orchestrator.loggers.trackers.folder_mirror import FolderMirror
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import CheckpointRef, Trial
from orchestrator.runs.records.training import Epoch, History
from orchestrator.spec.loading import load_spec
from orchestrator.storage.files import write_record


class ListTracker(Tracker):
    """Like W&B offline, it cannot say what it has."""

    def __init__(self, destination="here"):
        self.destination, self.points, self.endings = destination, [], []

    def open(self, run):
        return None

    def log(self, run, epochs, first):
        self.points += [(run.name, each.epoch) for each in epochs[first:]]

    def close(self, run, ending, model):
        self.endings.append((run.name, ending.status))


def update(folder, tracker, is_last=True):
    FolderMirror(folder, "list", tracker, lambda size: None).update(is_last=is_last)
    return tracker


def test_every_spelling_of_a_logger_survives_the_stored_spec():
    written = ["mlflow", {"wandb": {"project": "digits", "entity": "lab"}}]
    spec, _ = load_spec(tiny({"loggers": written}), {"loggers.0.mlflow.experiment": 2027})
    assert (spec.loggers[0].experiment, spec.loggers[1].project) == ("2027", "digits")
    assert load_spec(spec.to_document())[0].loggers == spec.loggers
    assert "loggers" not in load_spec(tiny())[0].to_document()


@pytest.mark.parametrize(
    ("loggers", "message"),
    [
        (["mlfow"], "did you mean 'mlflow'"),
        (["wandb", {"wandb": "x"}], "wandb is listed twice"),
        ([{"wandb": {"api_key": "secret"}}], "unknown key"),
        ("mlflow", "expected a list"),
    ],
)
def test_a_mistake_in_loggers_is_named(loggers, message):
    with pytest.raises(InputError, match=message):
        load_spec(tiny({"loggers": loggers}))


@pytest.mark.parametrize("command", [check, submit])
def test_a_missing_extra_is_refused_before_training(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install '.\[wandb\]'"):
        command(tiny({"loggers": ["wandb"]}))
    assert not Path("runs").exists()


def test_a_cluster_refuses_to_track_into_the_jobs_own_folder(monkeypatch):
    spec, _ = load_spec(tiny({"loggers": ["mlflow", "wandb"]}))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for variable in ("MLFLOW_TRACKING_URI", "WANDB_DIR"):
        monkeypatch.delenv(variable, raising=False)
        with pytest.raises(InputError, match=f"{variable} is not set on the cluster's head"):
            require_lasting_storage(spec)
        monkeypatch.setenv(variable, "somewhere")
    require_lasting_storage(spec)


def test_a_finished_run_is_sent_once_to_each_destination():
    folder = RunFolder(submit(tiny()).path)
    assert update(folder, ListTracker()).points == [("run", 1), ("run", 2)]
    assert update(folder, ListTracker()).endings == []
    assert update(folder, ListTracker("elsewhere")).endings == [("run", "finished")]


def test_a_trials_epochs_are_held_back_until_a_checkpoint_has_them():
    folder = RunFolder(submit(tiny()).path)
    folder.write_spec(folder.spec.model_copy(update={"ensemble": 2}))
    folder.result_file.unlink()
    epochs = [Epoch(**epoch_values(0.5) | {"epoch": number}) for number in (1, 2, 3)]
    trial = Trial(id=1, status="running", params={}, history=History(epochs=epochs, best_epoch=1))
    (files := folder.trial(1)).path.mkdir(parents=True)
    saved = CheckpointRef(trial=1, epoch=2)
    write_record(files.record_file, trial.model_copy(update={"saved": saved}))
    tracker = update(folder, ListTracker())
    assert tracker.points == [("run trial 1", 1), ("run trial 1", 2)]
    assert tracker.endings == [("run", "interrupted"), ("run trial 1", "interrupted")]

    write_record(files.record_file, trial.model_copy(update={"status": "stopped"}))
    tracker = update(folder, ListTracker(), is_last=False)
    assert (tracker.points, tracker.endings) == ([("run trial 1", 3)], [("run trial 1", "stopped")])
