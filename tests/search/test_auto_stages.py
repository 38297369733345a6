"""The stages that `model: auto` goes through, given the scores that its trials report."""

import time
from pathlib import Path

from helpers import epoch_values, tiny

from orchestrator import check
from orchestrator.launchers.placement import choose_placement, local_machine
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Deadline
from orchestrator.runs.records.search import AutoPlan, Candidate
from orchestrator.runs.records.training import History
from orchestrator.search.auto import AutoController
from orchestrator.search.candidates import CONVNEXT, DINOV2_S, MOBILENET
from orchestrator.search.executor import SlotPool, TrialResult
from orchestrator.spec.loading import load_spec
from orchestrator.workflows.attempts import start_run


def stages(accuracies, gains=None, slots=1, seconds=None):
    """Lists the trials that start together, when the candidates score so and the stages add so."""
    document = tiny({"model": "auto", "data.limit": 4000, "train": {}})
    spec, plan = load_spec(document)[0], check(document)
    speeds = {"forward_seconds": 1e-3, "scoring_seconds": 2e-3}
    candidates = [
        Candidate(backbone=each.name, side=each.sides[0], starts_frozen=True, **speeds)
        for each in (DINOV2_S, MOBILENET, CONVNEXT)
    ]
    auto = AutoPlan(
        candidates=candidates, seconds=seconds or 300, race_seconds=45, validation_images=400
    )
    folder, placement = (
        RunFolder.create(Path("run"), "run"),
        choose_placement(spec, plan.data, local_machine("cpu")),
    )
    deadline = seconds and Deadline(time=time.time() + seconds)
    start_run(folder, spec, plan.model_copy(update={"auto": auto}), placement, deadline=deadline)
    controller, started = AutoController(folder, SlotPool(slots, 1, 10**11)), []
    while requests := list(iter(controller.next_request, None)):
        trials = [controller.store.trials[each.trial] for each in requests]
        started.append([(each.candidate, each.round or each.stage.name) for each in trials])
        for trial in trials:
            accuracy = accuracies[trial.candidate] + (gains or {}).get(trial.stage.name, 0)
            epoch = epoch_values(accuracy)
            history = History(epochs=[epoch], best_epoch=1)
            controller.receive(trial.id, TrialResult(outcome="finished", history=history))
    assert controller.is_over
    return started if slots > 1 else [each for (each,) in started]


FIRST_ROUND = [(0, 1), (1, 1), (2, 1)]


def test_a_clear_winner_goes_on_alone_and_no_deeper_than_pays():
    assert stages([0.8, 0.7, 0.9]) == [*FIRST_ROUND, (2, "head"), (2, "last blocks")]


def test_a_lead_within_the_noise_earns_more_rounds_but_not_the_win():
    rounds = [(0, 2), (1, 2), (0, 3), (1, 3), (0, 4), (1, 4)]
    assert stages([0.8, 0.81, 0.5]) == [*FIRST_ROUND, *rounds, (0, "head"), (0, "last blocks")]


def test_all_layers_follow_if_the_last_blocks_have_gained():
    assert stages([0.8, 0.5, 0.5], {"last blocks": 0.05})[-1] == (0, "all layers")


def test_nothing_is_fine_tuned_if_validation_could_not_show_a_gain():
    assert stages([0.995, 0.5, 0.5])[-1] == (0, "head")


def test_with_several_devices_the_trials_of_a_stage_start_together():
    deeper = [(0, "last blocks"), (0, "all layers")]
    assert stages([0.9, 0.5, 0.5], slots=4, seconds=3600) == [FIRST_ROUND, [(0, "head")], deeper]
