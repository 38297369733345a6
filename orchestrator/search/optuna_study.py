"""Asks Optuna for the next sample, and for the values that mattered, given the trials so far."""

import warnings
from collections.abc import Collection, Sequence
from random import Random

import optuna
from optuna import distributions
from optuna.trial import FrozenTrial, TrialState, create_trial

from orchestrator.runs.records.search import Trial
from orchestrator.runs.results import rank_trials
from orchestrator.spec.space import Sample, lies_in_space
from orchestrator.spec.train import Metric
from orchestrator.spec.tune import Choice, Distribution, Integer, LogUniform, TuneSpec

# TPE's cost grows with the trials that it is shown, so it sees the best and the latest.
_MOST_BEST, _MOST_LATEST = 40, 120
_BEST_FRACTION, _LEAST_BEST = 0.1, 4


def next_sample(
    tune: TuneSpec, metric: Metric, trials: Collection[Trial], fixed: Sample, random: Random
) -> Sample:
    """Ask TPE for a sample. The study is made anew, so a resumed search has forgotten nothing."""
    ended = [trial for trial in trials if trial.status != "running"]
    shown = {each.id: each for each in rank_trials(ended, metric)[:_MOST_BEST]}
    shown |= {each.id: each for each in ended[-_MOST_LATEST:]}
    running = [trial for trial in trials if trial.status == "running"]
    sampler = optuna.samplers.TPESampler(seed=random.getrandbits(32), n_startup_trials=1)
    study = _study(tune, metric, list(shown.values()), sampler)
    # TPE keeps away from the trials under way.
    study.add_trials(_frozen(tune, each, None) for each in running if _is_usable(each, tune))
    space = {path: each for path, each in tune.space.items() if path not in fixed}
    params = study.ask({path: _distribution(each) for path, each in space.items()}).params
    drawn = {
        path: each.values[params[path]] if isinstance(each, Choice) else params[path]
        for path, each in space.items()
    }
    return {path: (drawn | fixed)[path] for path in tune.space}


def importances(tune: TuneSpec, metric: Metric, trials: Sequence[Trial]) -> dict[str, float]:
    """Score each path by PED-ANOVA: how the best trials' values differ from all trials'."""
    fraction = max(_BEST_FRACTION, _LEAST_BEST / len(trials))
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=fraction)
        study = _study(tune, metric, trials)
        found = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {path: float(value) for path, value in found.items()}


def _study(
    tune: TuneSpec,
    metric: Metric,
    trials: Sequence[Trial],
    sampler: optuna.samplers.BaseSampler | None = None,
) -> optuna.Study:
    """Make a study of the trials' ranks, which failed and stopped trials have too."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ranked = rank_trials((trial for trial in trials if _is_usable(trial, tune)), metric)
    ranks = {trial.id: rank for rank, trial in enumerate(ranked)}
    study = optuna.create_study(sampler=sampler, direction="minimize")
    in_order = sorted(ranked, key=lambda trial: trial.id)
    study.add_trials(_frozen(tune, trial, ranks[trial.id]) for trial in in_order)
    return study


def _is_usable(trial: Trial, tune: TuneSpec) -> bool:
    return lies_in_space(trial.params, tune)


def _frozen(tune: TuneSpec, trial: Trial, rank: int | None) -> FrozenTrial:
    params = {
        path: each.values.index(trial.params[path])
        if isinstance(each, Choice)
        else trial.params[path]
        for path, each in tune.space.items()
    }
    return create_trial(
        state=TrialState.RUNNING if rank is None else TrialState.COMPLETE,
        value=rank,
        params=params,
        distributions={path: _distribution(each) for path, each in tune.space.items()},
    )


def _distribution(distribution: Distribution) -> distributions.BaseDistribution:
    if isinstance(distribution, Choice):
        # A choice goes by its index, as Optuna cannot hold a whole network.
        return distributions.CategoricalDistribution(range(len(distribution.values)))
    low, high = distribution.values
    if isinstance(distribution, Integer):
        return distributions.IntDistribution(int(low), int(high))
    return distributions.FloatDistribution(low, high, log=isinstance(distribution, LogUniform))
