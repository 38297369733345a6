"""`train.time` fits the schedule to the clock, which is simulated here."""

import time
from types import SimpleNamespace

import pytest
import torch
from helpers import hooks, tiny, trained, untimed

from orchestrator import check, resume, submit
from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline
from orchestrator.spec.loading import load_spec
from orchestrator.training import factory, time_limit
from orchestrator.training.distributed import DistributedContext

SCORING = 0.001


def on_a_clock(monkeypatch, seconds, step_seconds, changes=None):
    """Trains while only steps and scoring move the clock, and returns the rates and the time."""
    clock, lrs = SimpleNamespace(now=1000.0), []
    fake = SimpleNamespace(time=lambda: clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr(time_limit, "time", fake)
    monkeypatch.setattr(time_limit, "seconds_per_image", lambda *_: SCORING)
    spec, _ = load_spec(tiny({"train.epochs": 1000, "train.schedule": "linear", **(changes or {})}))
    dataset, context = load_dataset(spec.data), DistributedContext(torch.device("cpu"))
    deadline = Deadline(time=clock.now + seconds, images_to_score=500)
    trainer = factory.TrainerFactory(
        spec, dataset, summarise(dataset), context, "fp32", deadline=deadline
    ).build()

    def step(trainer):
        lrs.append(trainer.optimizer.lr.item())
        clock.now += step_seconds(len(lrs))

    def evaluate(model, score=trainer.evaluate):
        clock.now += SCORING * len(dataset.validation)
        return score(model)

    trainer.evaluate = evaluate
    while not trainer.is_done:
        trainer.run_epoch(hooks(on_step_end=step))
    return trainer.history, lrs, clock.now - 1000 + SCORING * 500


@pytest.mark.parametrize(
    "step_seconds",
    [
        lambda step: 0.2,
        lambda step: 3.0 if step == 1 else 0.2,
        lambda step: 0.1 if step < 100 else 0.4,
        lambda step: 0.4 if step < 30 else 0.1,
    ],
    ids=["steady", "slow first step", "slowing down", "speeding up"],
)
def test_the_rate_has_decayed_when_the_time_is_used_up(monkeypatch, step_seconds):
    history, lrs, seconds = on_a_clock(monkeypatch, 30, step_seconds)
    assert 28.5 < seconds <= 30
    assert max(lrs) > 0.009
    assert lrs[-1] < 0.0005
    assert history.ended_at_step == len(lrs)


def test_a_time_shorter_than_an_epoch_ends_inside_it(monkeypatch):
    history, lrs, seconds = on_a_clock(monkeypatch, 11, lambda step: 1)
    (epoch,) = history.epochs
    assert (epoch.images, len(lrs)) == (320, 10)
    assert seconds <= 11


def test_epochs_that_fit_are_trained_as_without_a_limit(monkeypatch):
    history, _, _ = on_a_clock(monkeypatch, 1000, lambda step: 0.1, {"train.epochs": 2})
    assert history.ended_at_step is None
    assert untimed(history.epochs) == untimed(trained({"train.schedule": "linear"}).history.epochs)


def test_steps_end_the_schedule_inside_an_epoch():
    history = trained({"train.steps": 20, "train.epochs": 9}).history
    assert [each.images for each in history.epochs] == [540, 96]
    assert history.epochs[-1].lr < 0.0002


def test_a_run_whose_time_is_up_at_once_still_has_a_model_and_can_be_extended():
    run = submit(tiny({"train": {"time": "0.01s", "batch_size": 32}}))
    assert RunFolder(run.path).spec.train.epochs == 1000
    assert len(run.history) == 1
    assert "train.time" in " ".join(run.result.notes)
    longer = resume(run, epochs=3)
    assert [each.images for each in longer.history[1:]] == [540, 540]
    assert RunFolder(run.path).spec.train.time is None


def test_the_deadline_counts_from_the_start_of_the_command():
    before = time.time()
    run = submit(tiny({"train.time": "1h", "data.test": True}))
    deadline = RunFolder(run.path).manifest().attempts[0].deadline
    assert before + 3500 < deadline.time < time.time() + 3600
    assert deadline.images_to_score == 10_000


@pytest.mark.parametrize("text", ["soon", "0s", "-5", "2 days"])
def test_a_time_that_is_none_is_refused(text):
    with pytest.raises(InputError, match=r"train\.time: expected"):
        check(tiny({"train.time": text}))


@pytest.mark.parametrize("measure", [False, True])
def test_check_estimates_more_time_for_more_epochs_but_none_beyond_the_limit(measure):
    def estimate(**train):
        changes = {f"train.{key}": value for key, value in train.items()}
        return check(tiny(changes), measure=measure).estimate

    assert estimate(epochs=1).seconds < estimate(epochs=100_000).seconds
    assert estimate(epochs=100_000, time=7).model_dump() == {"seconds": 7, "is_measured": measure}


def test_a_smaller_batch_later_on_does_not_leave_an_epoch_without_a_step():
    changes = [{"epoch": 3, "set": {"train.batch_size": 8}}]
    history = trained({"train.steps": 50, "train.epochs": 9, "changes": changes}).history
    assert [each.images for each in history.epochs] == [540, 540, 8]
