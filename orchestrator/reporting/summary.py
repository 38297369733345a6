"""Prints how a run ended, and which commands could come next."""

import math
from collections import Counter

from orchestrator.reporting.console import TextConsole, command, duration, status
from orchestrator.reporting.plan import describe_placement, show_plan
from orchestrator.reporting.scores import learning_curves, show_classes, show_splits
from orchestrator.reporting.tables import describe_params, history_table, leaderboard, short_names
from orchestrator.runs.comparison import metric_name
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.search import TrialSummary
from orchestrator.runs.records.training import Finding, Scores
from orchestrator.runs.results import rank_trials
from orchestrator.spec.space import planned_trials
from orchestrator.spec.train import METRICS
from orchestrator.spec.tune import Pbt

_MAX_FAILURES_LISTED = 3


def show_run(console: TextConsole, folder: RunFolder, result: Result) -> None:
    """Prints all that `show` says about a run."""
    manifest = folder.manifest()
    show_plan(console, manifest.outline)
    console.say(describe_placement(manifest.placement))
    if result.history:
        console.show(history_table(result))
    if len(result.history) > 1:
        console.print(learning_curves(result.history, console.width, METRICS[result.task][0]))
    if scores := result.test or result.validation:
        show_classes(console, scores, result.classes, "test" if result.test else "validation")
    _show_outcome(console, folder, result)
    if result.error:
        console.say_lines(("error: ", "red"), result.error)
    show_next(console, _next_commands(folder, result))


def show_closing(
    console: TextConsole, folder: RunFolder, result: Result, resume_command: str | None = None
) -> None:
    """Prints the outcome after training. A run on a cluster has its own `resume_command`."""
    if not result.trials:
        console.line()
    _show_outcome(console, folder, result)
    is_finished, further = result.status == "finished", _next_commands(folder, result)
    viewing = [command(verb, folder.path) for verb in ("show", "report")] if is_finished else []
    if resume_command:
        further = [resume_command] if further and not is_finished else []
    show_next(console, viewing + further)


def describe_best_epoch(result: Result) -> str:
    """Names the epoch, and the trial if there is one, that the run's model comes from."""
    trial = f"trial {result.best_trial}, " if result.best_trial else ""
    return f"{trial}epoch {result.best_epoch} of {len(result.history)}"


def describe_unfinished(run: object, result: Result) -> str | None:
    """Words the warning about a model that is not final, or returns None for one that is."""
    if result.status == "finished" or not result.best_epoch:
        return None
    return (
        f"{run} has not finished ({result.status}). Its best model so far is from "
        f"{describe_best_epoch(result)}."
    )


def _show_outcome(console: TextConsole, folder: RunFolder, result: Result) -> None:
    if result.trials:
        ranked = rank_trials(folder.trials(), result.metric)
        console.show(
            leaderboard(ranked, result.task, result.metric, is_live=result.status == "running")
        )
    took = f" after {duration(result.seconds)}" if result.seconds else ""
    console.say((result.name, "bold"), " ", status(result.status), took)
    if result.trials:
        _show_search(console, folder, result, result.trials)
    if result.validation:
        metric = metric_name(result.metric)
        if result.members and result.status == "finished":
            console.say("  Ensemble    trials ", ", ".join(map(str, result.members)))
        else:
            console.say(f"  Best model  {describe_best_epoch(result)}, by validation {metric}")
    show_splits(console, result)
    for finding in result.diagnosis:
        _show_finding(console, finding)
    for note in result.notes:
        console.note(note)


def _show_search(
    console: TextConsole, folder: RunFolder, result: Result, trials: list[TrialSummary]
) -> None:
    counts = Counter(trial.status for trial in trials)
    console.say("  Trials      ", ", ".join(f"{n} {state}" for state, n in counts.items()))
    failures = [trial for trial in trials if trial.error]
    for trial in failures[:_MAX_FAILURES_LISTED]:
        console.say((f"  Failed      trial {trial.id}: ", "red"), str(trial.error))
    if (more := len(failures) - _MAX_FAILURES_LISTED) > 0:
        console.say(f"              and {more:,} more, whose reasons show --json gives")
    if saved := result.epochs_saved:
        trained = sum(trial.epochs for trial in trials)
        saving = f"{saved:,} ({saved / (saved + trained):.0%})"
        console.say(f"  Epochs      {trained:,} trained; stopping early saved {saving}")
    if importances := result.importances:
        named = zip(short_names(list(importances)), importances.values(), strict=True)
        console.say("  Mattered    ", ", ".join(f"{name} {value:.0%}" for name, value in named))
    for winner in folder.trials([result.best_trial] if result.best_trial else []):
        if winner.stage:
            console.say("  Chosen      ", describe_params(winner.shown_params))
        for stage in winner.lineage:
            label = "  Lineage     " if stage.epoch == 1 else " " * 14
            values = describe_params(stage.params)
            console.say(label, f"from epoch {stage.epoch}, trial {stage.trial}: {values}")


def _show_finding(console: TextConsole, finding: Finding) -> None:
    source = f" ({finding.place})" if finding.place else ""
    console.line()
    console.say(("Diagnosis: ", "red" if finding.is_fatal else "yellow"), finding.seen, wrap=True)
    console.say("Change ", (finding.path, "bold"), f"{source}: {finding.advice}", wrap=True)


def _next_commands(folder: RunFolder, result: Result) -> list[str]:
    if result.status == "finished":
        longer = 2 * len(result.history)
        if folder.spec.model.auto:
            return [
                command("predict", folder.path, "PICTURE"),
                command("submit", folder.best_spec_file),
            ]
        if result.diagnosis or result.members:
            return []
        if result.trials:
            tune, more = folder.spec.tune, str(2 * len(result.trials))
            if not tune or isinstance(tune.scheduler, Pbt):
                return [command("submit", folder.best_spec_file)]
            return [
                command("submit", folder.best_spec_file, "--set", f"train.epochs={longer}"),
                *([] if tune.grid else [command("resume", folder.path, "--trials", more)]),
            ]
        return [command("resume", folder.path, "--epochs", str(longer))]
    all_failed = result.trials and all(trial.status == "failed" for trial in result.trials)
    if all_failed and len(result.trials or ()) == planned_trials(folder.spec):
        return []
    if result.trials or not any(finding.is_fatal for finding in result.diagnosis):
        return [] if result.status == "running" else [command("resume", folder.path)]
    # Going on would fail again, but the epochs before the failure may hold a good model.
    saved = result.diagnosis[0].epoch - 1
    if saved and result.validation and _is_good(result.validation, result):
        return [command("resume", folder.path, "--epochs", str(saved))]
    return []


def _is_good(scores: Scores, result: Result) -> bool:
    """Tells whether a model is at least halfway from guessing to being right."""
    if result.task == "multiclass":
        return scores.loss < math.log(len(result.classes)) / 2
    main = METRICS[result.task][0]
    return scores.objective(main) > (1 + scores.baselines.get(main, 1)) / 2


def show_next(console: TextConsole, commands: list[str]) -> None:
    """Prints commands for the user to run next, if there are any."""
    if commands:
        console.line()
        console.say("Next:")
    for line in commands:
        console.say(("  " + line, "cyan"))
