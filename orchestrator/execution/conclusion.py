"""After training: keep the model that was best on validation data, and test it once."""

import torch

from orchestrator.data.dataset import Split, load_dataset
from orchestrator.errors import RunError
from orchestrator.inference.stored import StoredModel, store_model
from orchestrator.runs.files import write_text
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Result
from orchestrator.runs.results import best_trials, gather_result, spec_of_trial
from orchestrator.runs.tensors import read_tensors
from orchestrator.spec.tune import Pbt
from orchestrator.spec.yaml_text import write_yaml
from orchestrator.training.checkpoints import Checkpoint

_TRIALS_FOR_IMPORTANCES = 12


def conclude(folder: RunFolder, device: torch.device) -> Result:
    spec, dataset = folder.spec, load_dataset(folder.spec.data)
    if spec.has_trials:
        result = _keep_best_trials(folder, dataset.validation, device)
        result = result.model_copy(update={"importances": _importances(folder)})
    else:
        store_model(folder, [(spec, Checkpoint.load(folder.checkpoint_file).best_weights)])
        result = gather_result(folder, "finished")
    if not spec.data.test:
        return result
    # The only look at the test set. It is taken with the model as it was stored.
    return result.model_copy(update={"test": StoredModel(folder, device).evaluate(dataset.test)})


def _keep_best_trials(folder: RunFolder, validation: Split, device: torch.device) -> Result:
    spec, trials = folder.spec, folder.trials()
    winners = best_trials(trials, spec.train.metric, spec.ensemble)
    if not winners:
        raise RunError(f"every trial failed. Trial {trials[0].id}: {trials[0].error}")
    members = [
        (spec_of_trial(spec, trial), read_tensors(folder.trial(trial.id).weights_file)[0])
        for trial in winners
    ]
    write_text(folder.best_spec_file, write_yaml(members[0][0].to_document()))
    alone = winners[0].history.validation
    assert alone
    for count in range(len(members), 1, -1):
        store_model(folder, members[:count])
        scores = StoredModel(folder, device).evaluate(validation)
        # Seeds are equals, but a search's weaker trials can drag its winner down.
        if not spec.tune or scores.merit(spec.train.metric) >= alone.merit(spec.train.metric):
            return gather_result(folder, "finished", count).model_copy(
                update={"validation": scores}
            )
    store_model(folder, members[:1])
    return gather_result(folder, "finished", 1)


def _importances(folder: RunFolder) -> dict[str, float] | None:
    tune, trials = folder.spec.tune, folder.trials()
    # A trial of a population has had many values.
    if not tune or isinstance(tune.scheduler, Pbt) or len(tune.space) < 2:
        return None
    if len(trials) < _TRIALS_FOR_IMPORTANCES:
        return None
    from orchestrator.execution.search.study import importances

    return importances(tune, folder.spec.train.metric, trials)
