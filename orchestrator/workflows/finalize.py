"""Ends a run: keeps the model that was best on validation data, and tests it once."""

import math

import torch

from orchestrator.data.dataset import Split
from orchestrator.data.run_images import dataset_of
from orchestrator.errors import RunError
from orchestrator.inference.predictor import Predictor, read_final_model, store_model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import Trial
from orchestrator.runs.results import best_trials, gather_result, spec_of_trial
from orchestrator.spec.root import Spec
from orchestrator.spec.tune import Pbt
from orchestrator.training.checkpoints import Checkpoint, read_tensors

_TRIALS_FOR_IMPORTANCES = 12


def finalize(folder: RunFolder) -> Result:
    """Store the best epoch, trial or ensemble as the run's model, and return the run's result."""
    spec, dataset = folder.spec, dataset_of(folder)
    device = torch.device(folder.manifest().placement.device)
    if spec.has_trials:
        trials = folder.trials()
        result = _keep_best_trials(folder, trials, dataset.validation, device)
        result = result.model_copy(update={"importances": _importances(spec, trials)})
    else:
        store_model(folder, [(spec, Checkpoint.load(folder.checkpoint_file).best_weights)])
        result = gather_result(folder, "finished")
    if not spec.data.test:
        return result
    # This is the only look at the test set, and it is taken with the model as it was stored.
    model = Predictor(folder, device, read_final_model(folder))
    return result.model_copy(update={"test": model.evaluate(dataset.test)})


def _keep_best_trials(
    folder: RunFolder, trials: list[Trial], validation: Split, device: torch.device
) -> Result:
    spec, metric = folder.spec, folder.spec.train.metric
    winners = best_trials(trials, metric, spec.ensemble)
    if not winners:
        raise RunError(f"every trial failed. Trial {trials[0].id}: {trials[0].error}")
    members = [
        (spec_of_trial(spec, trial), read_tensors(folder.trial(trial.id).weights_file)[0])
        for trial in winners
    ]
    folder.write_spec(members[0][0], folder.best_spec_file)
    store_model(folder, members)
    count, scores = len(members), winners[0].history.validation
    assert scores
    if count > 1:
        # Seeds are equals, but a search's weaker trials can drag its winner down.
        least = scores.objective(metric) if spec.tune else -math.inf
        model = Predictor(folder, device, read_final_model(folder))
        while (scores := model.evaluate(validation, count)).objective(metric) < least and count > 1:
            count -= 1
        if count < len(members):
            store_model(folder, members[:count])
    return gather_result(folder, "finished", count).model_copy(update={"validation": scores})


def _importances(spec: Spec, trials: list[Trial]) -> dict[str, float] | None:
    tune = spec.tune
    # A trial of a population has had many values.
    if not tune or isinstance(tune.scheduler, Pbt) or len(tune.space) < 2:
        return None
    if len(trials) < _TRIALS_FOR_IMPORTANCES:
        return None
    from orchestrator.search.optuna_study import importances  # Optuna loads slowly.

    return importances(tune, spec.train.metric, trials)
