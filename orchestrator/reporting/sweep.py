"""Shows a sweep: one live table while it trains, and one comparison at its end."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO

from rich.console import Group, RenderableType

from orchestrator.errors import some_of
from orchestrator.reporting.comparison import show_comparison
from orchestrator.reporting.console import (
    TextConsole,
    command,
    counted,
    duration,
    rich_table,
    score,
    status,
)
from orchestrator.reporting.live import View, following, view_of, watching
from orchestrator.reporting.summary import show_next
from orchestrator.runs.comparison import compare_runs, metric_name
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Result
from orchestrator.runs.records.sweep import SweepResult
from orchestrator.runs.sweep import RunOrSweepFolder, SweepFolder
from orchestrator.storage.locations import RemotePath

_MAX_ROWS = 16


def watching_either(
    folder: RunOrSweepFolder, stream: TextIO | None
) -> AbstractContextManager[None]:
    """Prints the progress of a run or a sweep during the block."""
    if isinstance(folder, SweepFolder):
        return watching_sweep(folder, stream)
    return watching(folder, stream)


@contextmanager
def watching_sweep(sweep: SweepFolder, stream: TextIO | None) -> Iterator[None]:
    """Prints the progress of a sweep's runs during the block: live, or as lines for a log."""
    if stream is None:
        yield
        return
    console, view = TextConsole(stream), SweepView(sweep)
    done = f", of which {len(view.ended)} had finished" if view.ended else ""
    console.say(f"A sweep of {counted(len(view.folders), 'run')}{done}")
    console.say("Sweep folder: ", str(sweep.path))
    with following(console, view, is_slow=isinstance(sweep.path, RemotePath)):
        yield


class SweepView:
    """The progress of a sweep. Once a run has ended, its folder is not read again."""

    def __init__(self, sweep: SweepFolder) -> None:
        self.folders = {each.name: sweep.run(each) for each in sweep.manifest().members}
        self.running: dict[str, View] = {}
        stored = {name: folder.stored_result() for name, folder in self.folders.items()}
        self.ended = {name: r for name, r in stored.items() if r and r.status == "finished"}
        # A run that is to be tried again keeps its earlier result until its turn comes.
        self.earlier = {name: r for name, r in stored.items() if name not in self.ended}

    def update(self) -> Iterator[str]:
        """Reads the folders, and yields a line for each run that has ended since."""
        for name, folder in self.folders.items():
            if name in self.ended or not folder.manifest_file.exists():
                continue
            if (result := folder.stored_result()) is None:
                self.running[name] = self.running.get(name) or view_of(folder)
                self.earlier[name] = None
                list(self.running[name].update())
            elif result != self.earlier[name]:
                self.ended[name] = result
                self.running.pop(name, None)
                yield f"{name} {result.status} {_outcome(result)}"

    def status(self) -> str:
        """Counts the runs that have ended, and says how far the present ones are."""
        each = (f"{name}: {view.status()}" for name, view in self.running.items())
        return "; ".join([f"{len(self.ended)}/{len(self.folders)} runs have ended", *each])

    def render(self) -> RenderableType:
        """Draws a row for each run under way, and for the next ones. The others have had a line."""
        rows = [(name, status("running"), view.status()) for name, view in self.running.items()]
        waiting = [name for name in self.folders if name not in self.running | self.ended]
        rows += [(name, status("waiting"), "") for name in waiting]
        table = rich_table(("Run", "Status", "Progress"), rows[:_MAX_ROWS])
        return Group("", table, "", f"{len(self.ended)}/{len(self.folders)} runs have ended")


def _outcome(result: Result) -> str:
    after = f"after {duration(result.seconds or 0)}"
    if result.error or not result.validation:
        return f"{after}: {result.error}" if result.error else after
    value = score(result.validation.value(result.metric), result.metric)
    return f"{after}: val {metric_name(result.metric)} {value}"


def show_sweep(
    console: TextConsole, sweep: SweepFolder, result: SweepResult, resume_command: str | None = None
) -> None:
    """Prints how a sweep ended. One on a cluster has its own `resume_command`."""
    by_task = defaultdict[str, list[RunFolder]](list)
    for folder in sweep.begun():
        by_task[folder.manifest().outline.data.task].append(folder)
    console.line()
    for folders in by_task.values():
        show_comparison(console, compare_runs(folders), is_brief=True)
    counts = Counter(each.status for each in result.runs)
    took = f" after {duration(result.seconds)}" if result.seconds else ""
    summary = ", ".join(f"{count} {state}" for state, count in counts.items())
    console.say((result.name, "bold"), " ", status(result.status), f"{took}: {summary}")
    for run in (each for each in result.runs if each.status == "failed"):
        console.say_lines((f"  {run.name}: ", "red"), str(run.error))
    _show_notes(console, sweep.begun())
    commands = [command(verb, sweep.path) for verb in ("compare", "report") if len(by_task) == 1]
    if result.status == "interrupted":
        commands = [resume_command or command("resume", sweep.path)]
    show_next(console, commands)


def _show_notes(console: TextConsole, folders: list[RunFolder]) -> None:
    """Prints each note of the runs once, with the runs that have it."""
    runs_by_note = defaultdict[str, list[str]](list)
    for folder in folders:
        for note in result.notes if (result := folder.stored_result()) else ():
            runs_by_note[note].append(folder.path.name)
    for note, names in list(runs_by_note.items())[:_MAX_ROWS]:
        console.note(f"{some_of(names)}: {note}")
