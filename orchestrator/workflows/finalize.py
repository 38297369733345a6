"""Ends a run: keeps the model that was best on validation data, calibrates it and tests it once."""

from typing import Any

import torch

from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.loader import BatchLoader
from orchestrator.data.run_images import dataset_of
from orchestrator.devices.hardware import get_device
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.errors import RunError
from orchestrator.inference.calibration import calibrate, score_outputs
from orchestrator.inference.predictor import (
    Members,
    Predictor,
    SavedModel,
    combine,
    read_final_model,
    store_model,
)
from orchestrator.inference.validation import (
    Outputs,
    familiarity_weights,
    frozen_layers,
    layers_before_head,
    out_of_fold_outputs,
    outputs_of,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.operating_point import shortfall_notes
from orchestrator.runs.records.run import Result, ValidationMistakes
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import History, Scores
from orchestrator.runs.results import best_trials, gather_result, spec_of_trial
from orchestrator.spec.root import Spec
from orchestrator.spec.space import trial_spec
from orchestrator.spec.tune import Pbt
from orchestrator.storage.files import write_record
from orchestrator.tasks import task_for_training
from orchestrator.training.checkpoints import Checkpoint, read_tensors
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.evaluation import score_from_features
from orchestrator.training.frozen import FrozenLayers
from orchestrator.training.plan import largest_side

_TRIALS_FOR_IMPORTANCES = 12
# At most this many output values of the validation images are held in memory at once.
_MOST_OUTPUTS = 1 << 26


def finalize(folder: RunFolder) -> Result:
    """Store the best epoch, trial or ensemble as the run's model, and return the run's result."""
    spec, dataset, trials = folder.spec, dataset_of(folder), folder.trials()
    members, history = _best_trials(folder, trials) if spec.has_trials else _best_epoch(folder)
    device, file = torch.device(folder.manifest().placement.device), folder.weights_file
    model = Predictor(folder, device, combine(folder, members, None, file))
    frozen = cached_layers(model, history.best_epoch, dataset)
    count, found = _helpful_members(model, dataset, frozen, history)

    card, weights, _ = combine(folder, members[:count], None, file)
    card = calibrate(card, found.outputs, found.labels, spec.train.operating_point)
    detector = familiarity_weights(model, dataset.train, found.features, frozen)
    store_model(SavedModel(card, {**weights, **detector}, file), folder)

    # This is the only look at the test set, and it is taken with the model as it was stored.
    model.load(read_final_model(folder))
    result = gather_result(folder, "finished", count)
    result = result.model_copy(update={"importances": _importances(spec, trials)})
    return with_scores(result, model, spec, dataset, found)


def validation_outputs(
    model: Predictor,
    spec: Spec,
    dataset: DataSplits,
    frozen: FrozenLayers | None,
    members: int | None = None,
) -> Outputs:
    """Run the model, or its first `members`, on images that it has not trained on."""
    if spec.is_ensemble_of_folds:
        return out_of_fold_outputs(model, dataset)
    return outputs_of(
        model, _calibration_images(spec, dataset, model.folder), frozen, slice(members)
    )


def _calibration_images(spec: Spec, dataset: DataSplits, folder: RunFolder) -> Split:
    """Return the validation images, or as many of them as the time and the memory allow."""
    most = _MOST_OUTPUTS // len(dataset.decoded.classes)
    if spec.train.operating_point:
        return dataset.validation  # A sample may have few images of a rare class, or none.
    if auto := folder.manifest().outline.auto:
        most = min(most, auto.validation_images)
    return (
        dataset.with_validation_of(most) if most < len(dataset.validation) else dataset
    ).validation


def cached_layers(model: Predictor, epoch: int | None, dataset: DataSplits) -> FrozenLayers | None:
    """Return the layers that were frozen in that epoch, or None if validation was not in fp32."""
    device = get_device(model.device, model.folder.manifest().placement.precision)
    blocks = model.plans[0].model.blocks_trained(epoch or 1)
    if not device.has_exact_validation:
        return None
    return frozen_layers(model, blocks, device, dataset.decoded)


def with_scores(
    result: Result, model: Predictor, spec: Spec, dataset: DataSplits, found: Outputs
) -> Result:
    """Return the result with the model's scores, given its validation outputs in `found`."""
    model.folder.mistakes_file.unlink(missing_ok=True)
    is_sample = len(found.labels) < len(dataset.validation) and not spec.is_ensemble_of_folds
    if is_sample and not spec.model.auto:
        validation = model.evaluate(dataset.validation)
    else:
        validation = score_outputs(model.task, found.outputs, found.labels, found.batch_size)
        _record_mistakes(model, found)
    test = _test(model, result, dataset) if spec.data.test else None
    notes = [*result.notes, *shortfall_notes(spec.train.operating_point, validation)]
    return result.model_copy(update={"validation": validation, "test": test, "notes": notes})


def _record_mistakes(model: Predictor, found: Outputs) -> None:
    if model.card.task == "multiclass":
        is_wrong = model.task.decide(model.task.activation(found.outputs)) != found.labels
        record = ValidationMistakes(positions=is_wrong.nonzero().flatten().tolist())
        write_record(model.folder.mistakes_file, record)


@keep_freed_memory()
def _test(model: Predictor, result: Result, dataset: DataSplits) -> Scores:
    """Score the test set. If only the head was trained, cached fp32 features are used."""
    if (frozen := layers_before_head(model, result.best_epoch, dataset.decoded)) is None:
        return model.evaluate(dataset.test)
    loader, context = BatchLoader(dataset.test, model.device), DistributedContext(model.device)
    scores = score_from_features(frozen.network, frozen, loader, model.task, context)
    frozen.save()
    return scores


def _best_epoch(folder: RunFolder) -> tuple[Members, History]:
    checkpoint = Checkpoint.load(folder.checkpoint_file)
    return [(folder.spec, checkpoint.best_weights)], checkpoint.history


def _best_trials(folder: RunFolder, trials: list[Trial]) -> tuple[Members, History]:
    """Return the possible members of the model and the winner's history, and write best.yaml."""
    spec = folder.spec
    winners = best_trials(trials, spec.train.chosen_metric, spec.winners)
    if not winners:
        raise RunError(f"every trial failed. Trial {trials[0].id}: {trials[0].error}")
    best = _repeatable(spec_of_trial(spec, winners[0]), winners[0], folder)
    folder.write_spec(best, folder.best_spec_file)
    members = [each for trial in winners for each in _networks_of(trial, folder)]
    # Fold 1 comes first, as the run's own training split is that of fold 1.
    return sorted(members, key=lambda each: each[0].data.fold or 0), winners[0].history


def _networks_of(trial: Trial, folder: RunFolder) -> Members:
    spec, files = spec_of_trial(folder.spec, trial), folder.trial(trial.id)
    if not (folder.spec.tune and folder.spec.is_ensemble_of_folds):
        return [(spec, read_tensors(files.weights_file)[0])]
    return [
        (trial_spec(spec, {"data.fold": fold}), read_tensors(files.weights_of_fold(fold))[0])
        for fold in range(1, len(trial.fold_scores) + 1)
    ]


def _helpful_members(
    model: Predictor, dataset: DataSplits, frozen: FrozenLayers | None, winner: History
) -> tuple[int, Outputs]:
    """Return how many members of the ensemble to keep, and their validation outputs.

    All seeds and folds are kept. A search drops its weakest trials until the ensemble scores at
    least as well as the best trial alone.
    """
    spec, count = model.folder.spec, len(model.members)
    # As in training, this task chooses any thresholds on the images that it scores.
    task, metric = task_for_training(spec.train, model.summary), spec.train.chosen_metric
    assert winner.validation
    while True:
        found = validation_outputs(model, spec, dataset, frozen, count)
        if count == 1 or not spec.tune or spec.is_ensemble_of_folds:
            return count, found
        scores = score_outputs(task, found.outputs, found.labels, found.batch_size)
        if scores.objective(metric) >= winner.validation.objective(metric):
            return count, found
        count -= 1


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
    # In population-based training, a trial's hyperparameters change as it trains.
    if not tune or isinstance(tune.scheduler, Pbt) or len(tune.space) < 2:
        return None
    if len(trials) < _TRIALS_FOR_IMPORTANCES:
        return None
    from orchestrator.search.optuna_study import importances  # Optuna loads slowly.

    return importances(tune, spec.train.chosen_metric, trials)
