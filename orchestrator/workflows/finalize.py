"""Ends a run: keeps the model that was best on validation data, and tests it once."""

import math
from typing import Any

import torch

from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.loader import BatchLoader
from orchestrator.data.run_images import dataset_of
from orchestrator.devices.global_state import keep_freed_memory
from orchestrator.devices.hardware import get_device
from orchestrator.errors import RunError
from orchestrator.inference.predictor import (
    Members,
    Predictor,
    combine,
    read_final_model,
    store_model,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import Scores
from orchestrator.runs.results import best_trials, gather_result, spec_of_trial
from orchestrator.spec.root import Spec
from orchestrator.spec.space import trial_spec
from orchestrator.spec.tune import Pbt
from orchestrator.tasks import task_for_training
from orchestrator.training.checkpoints import Checkpoint, read_tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.evaluation import score_from_features
from orchestrator.training.frozen import FrozenLayers
from orchestrator.training.plan import largest_side

_TRIALS_FOR_IMPORTANCES = 12


def finalize(folder: RunFolder) -> Result:
    """Store the best epoch, trial or ensemble as the run's model, and return the run's result."""
    spec, dataset, placement = folder.spec, dataset_of(folder), folder.manifest().placement
    device = torch.device(placement.device)
    is_exact = get_device(device, placement.precision).has_exact_validation
    if spec.has_trials:
        trials = folder.trials()
        result = _keep_best_trials(folder, trials, dataset.validation, device, is_exact)
        result = result.model_copy(update={"importances": _importances(spec, trials)})
    else:
        checkpoint = Checkpoint.load(folder.checkpoint_file)
        members, scores = [(spec, checkpoint.best_weights)], checkpoint.history.validation
        if not is_exact:
            scores = _for_validation(folder, members, device).evaluate(dataset.validation)
        store_model(folder, members, scores)
        result = gather_result(folder, "finished").model_copy(update={"validation": scores})
    if not spec.data.test:
        return result
    # This is the only look at the test set, and it is taken with the model as it was stored.
    model = Predictor(folder, device, read_final_model(folder))
    return result.model_copy(update={"test": _test(model, result, dataset)})


@keep_freed_memory()
def _test(model: Predictor, result: Result, dataset: DataSplits) -> Scores:
    """Where only the head was trained, other runs share the test images' features, in fp32."""
    (scaler, network), *others = model.members
    plan, device, frozen = model.plans[0], get_device(model.device), None
    is_head_only = plan.model.blocks_trained(result.best_epoch or 1) == 0
    if is_head_only and not others and not model.card.test_augment:
        frozen = FrozenLayers.before(0, network, plan, scaler, device, dataset.decoded)
    if frozen is None:
        return model.evaluate(dataset.test)
    loader, context = BatchLoader(dataset.test, model.device), DistributedContext(model.device)
    scores = score_from_features(network, frozen, loader, model.task, context)
    frozen.save()
    return scores


def _keep_best_trials(
    folder: RunFolder, trials: list[Trial], validation: Split, device: torch.device, is_exact: bool
) -> Result:
    spec, metric = folder.spec, folder.spec.train.chosen_metric
    winners = best_trials(trials, metric, spec.ensemble)
    if not winners:
        raise RunError(f"every trial failed. Trial {trials[0].id}: {trials[0].error}")
    members = [
        (spec_of_trial(spec, trial), read_tensors(folder.trial(trial.id).weights_file)[0])
        for trial in winners
    ]
    folder.write_spec(_repeatable(members[0][0], winners[0], folder), folder.best_spec_file)
    count, scores = len(members), winners[0].history.validation
    assert scores
    if count > 1 or not is_exact:
        # Seeds are equals, but a search's weaker trials can drag its winner down.
        least = scores.objective(metric) if spec.tune else -math.inf
        model = _for_validation(folder, members, device)
        while (scores := model.evaluate(validation, count)).objective(metric) < least and count > 1:
            count -= 1
    store_model(folder, members[:count], scores)
    return gather_result(folder, "finished", count).model_copy(update={"validation": scores})


def _for_validation(folder: RunFolder, members: Members, device: torch.device) -> Predictor:
    """As in training, this model's task chooses any thresholds on the images that it scores."""
    model = Predictor(folder, device, combine(folder, members, None, folder.weights_file))
    model.task = task_for_training(folder.spec.train, folder.manifest().outline.data)
    return model


def _repeatable(spec: Spec, trial: Trial, folder: RunFolder) -> Spec:
    """Return a spec that trains for as long as the time allowed the trial to, on any hardware."""
    epochs, steps = trial.history.epochs, trial.history.ended_at_step
    values: dict[str, Any] = {"train.time": None}
    if steps is not None:
        values |= {"train.epochs": len(epochs), "train.steps": steps or None}
    data = folder.manifest().outline.data
    if spec.model.linear_probe and (images := epochs[0].images) and images < data.count("train"):
        values["model.linear_probe"] = images
    if trial.stage and not spec.data.is_built_in and largest_side(spec) != data.largest_side:
        values["data.size"] = list(data.shape[1:])  # It would otherwise follow the backbone.
    return trial_spec(spec, values).model_copy(update={"changes": spec.changes})


def _importances(spec: Spec, trials: list[Trial]) -> dict[str, float] | None:
    tune = spec.tune
    # A trial of a population has had many values.
    if not tune or isinstance(tune.scheduler, Pbt) or len(tune.space) < 2:
        return None
    if len(trials) < _TRIALS_FOR_IMPORTANCES:
        return None
    from orchestrator.search.optuna_study import importances  # Optuna loads slowly.

    return importances(tune, spec.train.chosen_metric, trials)
