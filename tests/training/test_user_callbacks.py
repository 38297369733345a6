"""Users' callbacks in this process. Those on Ray are in tests/cluster/test_callbacks_on_ray.py."""

import re
import threading
from pathlib import Path

import pytest
import torch
from helpers import NOISY_LAYERS, ROOT, tiny, untimed

from orchestrator import Callback, InputError, RunFailedError, resume, submit


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def on_epoch_start(self, state):
        self.calls.append(("start", state.epoch, len(state.history)))
        state.model(torch.randn(8, 1, 28, 28))

    def on_epoch_end(self, state):
        self.calls.append(("end", state.epoch, state.metrics.val_loss))


class StopAfter(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, state):
        if state.epoch == self.epoch:
            state.stop()


def test_a_callback_sees_each_epoch_and_using_the_model_changes_nothing():
    spec, recorder = tiny({"model.layers": NOISY_LAYERS}), Recorder()
    first, second = (run := submit(spec, callbacks=[recorder])).history
    assert recorder.calls == [
        ("start", 1, 0),
        ("end", 1, first.val_loss),
        ("start", 2, 1),
        ("end", 2, second.val_loss),
    ]
    assert untimed(run.history) == untimed(submit(spec).history)


def test_a_stopped_run_finishes_and_stays_stopped_until_it_is_extended():
    run = submit(tiny({"train.epochs": 5}), callbacks=[StopAfter(2)])
    assert (run.result.status, len(run.history)) == ("finished", 2)
    assert "StopAfter stopped the run after epoch 2 of 5." in run.result.notes
    (run.path / "result.json").unlink()  # As after a kill while the model was being stored.
    assert len(resume(run.path).history) == 2
    assert len(resume(run.path, epochs=5, callbacks=[StopAfter(3)]).history) == 3


def test_an_exception_is_reported_as_the_users_and_loses_no_epoch():
    class Faulty(Callback):
        def on_epoch_end(self, state):
            raise KeyError("oops")

    blame = (
        r"your callback Faulty.on_epoch_end \(test_user_callbacks.py, line \d+\) raised KeyError"
    )
    with pytest.raises(RunFailedError, match=blame) as failure:
        submit(tiny(), callbacks=[Faulty()])
    run = failure.value.run
    assert 'raise KeyError("oops")' in (run.path / "logs" / "error.log").read_text()
    resume(run, callbacks=[recorder := Recorder()])
    assert recorder.calls[0] == ("start", 2, 1)


class FromKeras(Callback):
    def on_batch_end(self, state):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [Recorder]}, "not the class Recorder"),
        ({"callbacks": [print]}, "instances of orchestrator.Callback"),
        ({"callbacks": Recorder()}, "takes a list"),
        ({"callbacks": [FromKeras()]}, "FromKeras.on_batch_end is no hook"),
        ({"callbacks": [Recorder()], "address": "http://127.0.0.1:1"}, "cannot go with address"),
        ({"callbacks": [StopAfter(threading.Lock())], "overrides": {"ensemble": 2}}, "pickled"),
    ],
)
def test_callbacks_that_cannot_be_called_are_refused_before_training(options, message):
    with pytest.raises(InputError, match=message):
        submit(tiny(), **options)
    assert not Path("runs").exists()


def test_the_example_in_the_docs_runs():
    page = (ROOT / "docs" / "callbacks.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, names := {})
    *earlier, last = (epoch.val_accuracy for epoch in names["run"].history)
    assert all(each < 0.8 for each in earlier)
    assert last >= 0.8
