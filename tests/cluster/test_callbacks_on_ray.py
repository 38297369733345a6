"""Users' callbacks reach several workers and a search's trials."""

from pathlib import Path

import pytest
import torch
from helpers import checkpoint_tensors, tiny

from orchestrator import Callback, RunFailedError, resume, submit


class StopAtSecondCall(Callback):
    calls = 0

    def on_epoch_end(self, state):
        self.calls += 1
        with Path("calls.txt").open("a") as file:
            print(state.trial, state.epoch, file=file)
        if self.calls == 2:
            state.stop()


class Faulty(Callback):
    def on_epoch_end(self, state):
        raise ValueError("oops")


def calls():
    return sorted(Path("calls.txt").read_text().splitlines())


def test_one_of_several_workers_calls_them_and_all_follow():
    class Zero(Callback):
        @torch.no_grad()
        def on_epoch_start(self, state):
            for parameter in state.model.parameters():
                parameter.zero_()

    spec = tiny({"resources.workers": 2, "train.epochs": 5, "train.diagnose": False})
    run = submit(spec, callbacks=[Zero(), StopAtSecondCall()])
    assert calls() == ["None 1", "None 2"]
    assert "StopAtSecondCall stopped the run after epoch 2 of 5." in run.result.notes
    # A filter of zeros gets no gradient, unless another worker has kept its own weights.
    assert not checkpoint_tensors(run.path)["weights/conv1.weight"].any()
    with pytest.raises(RunFailedError, match=r"your callback Faulty.*ValueError: oops"):
        resume(run, epochs=4, callbacks=[Faulty()])


def test_each_trial_gets_a_fresh_copy_and_an_exception_ends_the_search():
    with pytest.raises(RunFailedError, match="your callback Faulty") as failure:
        submit(tiny({"ensemble": 3, "train.epochs": 5}), callbacks=[Faulty()])
    run = resume(failure.value.run, callbacks=[StopAtSecondCall()])
    assert [(trial.status, trial.epochs) for trial in run.trials] == [("finished", 2)] * 3
    assert calls() == [f"{trial} {epoch}" for trial in (1, 2, 3) for epoch in (1, 2)]
