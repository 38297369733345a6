"""A search's decisions, with real training in this process. test_search.py runs them on Ray."""

from itertools import permutations
from pathlib import Path

import pytest
import torch
from helpers import (
    NOISY_LAYERS,
    epoch_values,
    make_trainer,
    stored_validation,
    tiny,
    trained,
    untimed,
)

from orchestrator import check
from orchestrator.launchers.placement import choose_placement, local_machine
from orchestrator.launchers.ray.tune import TuneAsha
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import CheckpointRef
from orchestrator.runs.records.training import Epoch, History
from orchestrator.runs.results import spec_of_trial
from orchestrator.search import runner
from orchestrator.search.controller import SearchController
from orchestrator.search.executor import RetryPolicy, SlotPool, TrialResult, trials_per_gpu
from orchestrator.search.schedulers import AshaScheduler
from orchestrator.spec.loading import load_spec
from orchestrator.spec.tune import Asha, GroupedAsha
from orchestrator.training.averaged_score import AveragedWeightsScore
from orchestrator.training.distributed import DistributedContext
from orchestrator.workflows.attempts import start_run
from orchestrator.workflows.finalize import finalize

LR = "train.optimizer.lr"
LR_SPACE = {LR: {"loguniform": [1e-5, 3e-2]}}
CPU = torch.device("cpu")
POPULATION = {
    "model.layers": NOISY_LAYERS,
    "train.epochs": 4,
    LR: 1e-4,
    "seed": 1,
    "train.precision": "fp32",
    "tune": {
        "trials": 4,
        "scheduler": {"name": "pbt", "quantile": 0.5},
        "space": {
            **LR_SPACE,
            "model.layers.1.dropout": {"uniform": [0, 0.5]},
            "train.batch_size": {"choice": [16, 32, 64]},
        },
    },
}


def new_search(changes, name="run"):
    spec, plan = load_spec(tiny(changes))[0], check(tiny(changes))
    folder = RunFolder.create(Path(name), name)
    placement = choose_placement(spec, plan.data, local_machine("cpu"))
    start_run(folder, spec, plan, placement.model_copy(update={"threads": torch.get_num_threads()}))
    return folder


def new_controller(folder, slots=1):
    return SearchController(folder, SlotPool(1, slots, 10**10), TuneAsha)


def work(folder, epochs=10**6):
    """Runs the search on one slot, as a new process would, and drops it after so many epochs."""
    controller = new_controller(folder)
    worker = runner.TrialRunner(folder, DistributedContext(CPU))
    while request := controller.next_request():
        continues = True
        while continues:
            result = worker.step(request)
            if (epochs := epochs - 1) < 0:
                return None
            continues = controller.receive(request.trial, result)
    assert controller.is_over
    return finalize(folder)


def outcomes(folder):
    return [(t.status, t.params, untimed(t.history.epochs)) for t in folder.trials()]


def test_the_specs_own_values_run_to_the_end_however_they_fare():
    changes = {LR: 1e-5, "train.epochs": 4, "tune": {"trials": 3, "space": LR_SPACE}}
    controller = new_controller(folder := new_search(changes), slots=2)
    own, other = controller.next_request(), controller.next_request()
    controller.asha.pruner.keeps(other.trial, 1, 1.0)
    worker = runner.TrialRunner(folder, DistributedContext(CPU))
    assert [controller.receive(1, worker.step(own)) for _ in range(4)] == [True, True, True, False]
    assert folder.trials([1])[0].status == "finished"


@pytest.mark.parametrize(("searcher", "scheduler"), [("tpe", "asha"), ("gp", "grouped_asha")])
@pytest.mark.slow
def test_a_search_that_is_dropped_again_and_again_ends_as_an_unbroken_one(
    searcher, scheduler, monkeypatch
):
    monkeypatch.setattr(runner, "_SECONDS_BETWEEN_SAVES", 0)
    tune = {"trials": 14, "searcher": searcher, "scheduler": scheduler, "space": LR_SPACE}
    whole, broken = (new_search({"train.epochs": 4, "tune": tune}, name) for name in "ab")
    result = work(whole)
    while not work(broken, epochs=3):
        pass
    assert outcomes(broken) == outcomes(whole)
    assert result.epochs_saved == 14 * 4 - sum(trial.epochs for trial in result.trials) > 0
    assert len(list(broken.path.glob("trials/*/*.safetensors"))) == 1


def finished_trials(score, trials, slots=1, changes=None):
    """Runs a search whose scores come from `score(trial)`, and lists the trials that finish."""
    tune = {"trials": trials, "searcher": "random", "scheduler": "grouped_asha", "space": LR_SPACE}
    folder = new_search({"train.epochs": 3, "tune": tune, **(changes or {})})
    controller, active = new_controller(folder, slots), []
    while active := [*active, *iter(controller.next_request, None)]:
        request = active.pop(0)
        count = len(controller.store.trials[request.trial].history.epochs) + 1
        epochs = [Epoch(**epoch_values(score(request.trial)))] * count
        pauses = count == request.pause_at
        result = TrialResult(
            outcome="finished" if count == 3 else "paused" if pauses else "running",
            history=History(epochs=epochs, best_epoch=1),
            rung_objective=score(request.trial) if count in request.rungs else None,
            saved=CheckpointRef(trial=request.trial, epoch=count) if pauses else None,
        )
        if controller.receive(request.trial, result):
            active.append(request)
    assert controller.is_over
    assert all(len(t.history.epochs) + t.epochs_saved == 3 for t in folder.trials())
    return [trial.id for trial in folder.trials() if trial.status == "finished"]


@pytest.mark.parametrize(
    ("trials", "slots", "changes", "expected"),
    [
        (25, 1, {}, [1, 9, *range(17, 26)]),
        (25, 3, {}, [1, 9, *range(17, 26)]),
        (13, 1, {}, [1, 7, 8, 9, 11, 12, 13]),
        (9, 1, {"ensemble": 5}, [1, 5, 6, 7, 8, 9]),
        (9, 1, {"tune.scheduler": "asha"}, list(range(1, 10))),
        (5, 8, {}, [1, 2, 3, 4, 5]),
    ],
)
def test_only_the_best_of_a_group_go_on_though_each_trial_beats_those_before_it(
    trials, slots, changes, expected
):
    assert finished_trials(lambda trial: trial / 100, trials, slots, changes) == expected


def test_trials_that_tie_all_go_on():
    assert finished_trials(lambda trial: 1.0, trials=9) == list(range(1, 10))


def test_a_search_that_runs_out_of_time_leaves_no_trial_waiting_for_its_group():
    tune = {"time": "1h", "scheduler": "grouped_asha", "space": LR_SPACE}
    folder = new_search({LR: 1e-5, "tune": tune})
    work(folder, epochs=5)
    assert any(trial.saved for trial in folder.trials())
    folder.search_file.write_text('{"seconds": 3600}')
    result = work(folder)
    assert "running" not in {trial.status for trial in result.trials}
    assert stored_validation(folder).confusion == result.validation.confusion


def test_a_population_copies_its_best_and_best_yaml_trains_the_winner_again():
    whole, broken = (new_search(POPULATION, name) for name in "ab")
    result = work(whole)
    while not work(broken, epochs=3):
        assert len(list(broken.path.glob("trials/*/epoch-*"))) <= 2 * 4
    assert outcomes(broken) == outcomes(whole)
    own, *others = whole.trials()
    assert not own.lineage
    heir = max(others, key=lambda trial: len(trial.lineage))
    assert len({stage.trial for stage in heir.lineage}) > 1

    best = load_spec(whole.best_spec_file)[0].to_document()
    assert untimed(trained(best).history.epochs) == untimed(result.history)
    replayed = trained(spec_of_trial(whole.spec, heir).to_document())
    assert untimed(replayed.history.epochs) == untimed(heir.history.epochs)


def test_the_target_ends_the_search():
    tune = {"target": 0.6, "scheduler": "none", "space": {LR: {"uniform": [0.01, 0.02]}}}
    result = work(new_search({LR: 1e-5, "train.epochs": 20, "tune": tune}))
    own, winner = result.trials
    assert (own.status, own.epochs) == ("finished", 20)
    assert (winner.status, winner.reason) == ("stopped", "the search reached its target")
    assert result.history[-1].val_accuracy >= 0.6


def test_time_is_counted_over_all_attempts():
    folder = new_search({"tune": {"time": "1h", "space": LR_SPACE}})
    work(folder, epochs=5)
    folder.search_file.write_text('{"seconds": 3600}')
    started = len(folder.trials())
    result = work(folder)
    assert len(result.trials) == started
    assert "reached its time" in result.notes[0]


def test_a_population_that_runs_out_of_time_keeps_a_model_with_the_printed_score():
    folder = new_search({**POPULATION, "tune.time": "1h"})
    work(folder, epochs=6)
    folder.search_file.write_text('{"seconds": 3600}')
    result = work(folder)
    assert [trial.status for trial in result.trials] == ["finished", *["stopped"] * 3]
    assert stored_validation(folder).confusion == result.validation.confusion


@pytest.mark.parametrize("lrs", list(permutations([1e30, 0.05, 1e-4])))
def test_nan_never_wins(lrs):
    own, *others = lrs
    tune = {"space": {LR: {"grid": others}}}
    result = work(new_search({"train.optimizer": {"name": "sgd", "lr": own}, "tune": tune}))
    by_lr = {trial.params[LR]: trial for trial in result.trials}
    assert result.best_trial == by_lr[0.05].id
    assert by_lr[1e30].status == "failed"


def test_the_saved_model_is_that_of_the_best_epoch_and_not_the_last():
    changes = {"train.epochs": 12, "train.schedule": "constant", "train.metric": "loss"}
    tune = {"scheduler": "none", "space": {LR: {"grid": [0.1]}}}
    result = work(folder := new_search({**changes, LR: 0.1, "tune": tune}))
    assert 1 < result.best_epoch < 12
    assert stored_validation(folder).loss == pytest.approx(result.validation.loss)


def test_a_trial_without_enough_memory_waits_for_more_slots_until_there_are_no_more():
    controller = new_controller(folder := new_search({"tune": {"space": LR_SPACE}}), slots=4)
    requests = [controller.next_request() for _ in range(5)]
    assert requests.pop() is None
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8)
    no_memory = TrialResult.of_failure(refusal.value)
    controller.receive(2, no_memory)
    assert controller.next_request() is None
    controller.receive(1, TrialResult(outcome="failed", error="x"))
    retry = controller.next_request()
    assert (retry.trial, retry.slots, retry.device_fraction) == (2, 2, 0.5)
    for trial, result in ((2, no_memory), *((n, TrialResult(outcome="failed")) for n in (3, 4))):
        assert controller.next_request() is None
        controller.receive(trial, result)
    assert controller.next_request().slots == 4
    controller.receive(2, no_memory)
    assert "out of memory on a whole device" in folder.trials([2])[0].error


def test_a_trial_that_keeps_losing_its_worker_fails_at_the_third_loss():
    controller = new_controller(folder := new_search({"tune": {"space": LR_SPACE}}))
    for attempt in range(3):
        request = controller.next_request()
        assert (request.trial, request.attempt) == (1, attempt)
        controller.receive(1, TrialResult(outcome="lost", error="it died"))
    assert [(trial.status, trial.error) for trial in folder.trials()] == [("failed", "it died")]


def test_a_new_checkpoint_starts_the_count_of_lost_workers_again():
    retries = RetryPolicy(most_losses=2)
    assert [retries.allows_retry(each) for each in (None, "a", "b", "b")] == [True] * 3 + [False]


@pytest.mark.parametrize(
    ("busy", "gigabytes", "cores", "expected"),
    [(0.95, 1, 16, 1), (0.5, 1, 16, 2), (0.01, 1, 16, 8), (0.1, 20, 16, 2), (0.1, 1, 3, 3)],
)
def test_a_gpu_takes_the_trials_that_its_idle_time_and_memory_allow(
    busy, gigabytes, cores, expected
):
    assert trials_per_gpu(busy, gigabytes * 10**9, 80 * 10**9, cores) == expected


def test_rungs_lie_at_fractions_of_each_trials_schedule_and_after_its_warm_up():
    def train(**values):
        return load_spec(tiny({f"train.{key}": each for key, each in values.items()}))[0].train

    asha = AshaScheduler(Asha(), train(epochs=16), [], TuneAsha)
    assert asha.rungs(train(epochs=16)) == {2: 2, 4: 4, 8: 8}
    assert asha.rungs(train(epochs=32)) == {4: 2, 8: 4, 16: 8}
    assert asha.rungs(train(epochs=16, schedule="one_cycle")) == {8: 8}
    grouped = AshaScheduler(GroupedAsha(), train(epochs=25), [], TuneAsha)
    assert list(grouped.rungs(train(epochs=25))) == [2, 4, 8, 16]


def test_a_high_lr_is_judged_by_where_it_would_settle_and_its_training_is_untouched():
    changes = {LR: 0.1, "train.epochs": 8, "train.batch_size": 8, "train.metric": "loss"}
    changes |= {"data.limit": 1500, "data.validation": 0.3}
    watched, plain = make_trainer(changes), make_trainer(changes)
    averaged = AveragedWeightsScore(watched)
    watched.run_epoch(averaged)
    assert averaged.objective() > watched.history.epochs[0].objective("loss")
    watched.run_epoch(), plain.run_epoch(), plain.run_epoch()
    assert untimed(watched.history.epochs) == untimed(plain.history.epochs)


def test_four_trials_at_once_get_four_samples_and_the_same_four_next_time():
    def first_four(name):
        controller = new_controller(new_search({"tune": {"space": LR_SPACE}}, name), slots=4)
        return [controller.next_request().spec["train"]["optimizer"]["lr"] for _ in range(4)]

    assert len(set(lrs := first_four("a"))) == 4
    assert first_four("b") == lrs


@pytest.mark.slow
def test_two_hundred_trials_stay_within_the_stated_disk_use():
    tune = {"trials": 200, "searcher": "random", "space": LR_SPACE}
    result = work(folder := new_search({"data.limit": 20, "train.diagnose": False, "tune": tune}))
    files = (file for part in ("trials", "tensorboard") for file in (folder.path / part).rglob("*"))
    size = sum(file.stat().st_size for file in files if file.is_file())
    assert size < 200 * 1000 + 600 * sum(trial.epochs for trial in result.trials)


def test_the_last_trial_gets_the_cores_that_the_others_have_left(monkeypatch):
    folder, threads = new_search({"tune": {"trials": 2, "space": LR_SPACE}}), []
    placement = folder.manifest().placement
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    controller = new_controller(folder, slots=2)
    worker = runner.TrialRunner(folder, DistributedContext(CPU))
    for request in (controller.next_request(), controller.next_request()):
        while controller.receive(request.trial, worker.step(request)):
            pass
    assert (threads[0], threads[-1]) == (placement.threads, placement.threads * placement.workers)
