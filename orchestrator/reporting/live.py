"""Shows a run as it goes, by watching its folder from a thread."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.live import Live

from orchestrator.background import repeating
from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.plan import describe_placement, show_outline
from orchestrator.reporting.views import SearchView, TrainingView, bars
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.locations import Remote

_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 30
# A cluster's dashboard cannot tell whether a file has changed, so each refresh downloads the
# records. With many classes they are large, and the console refreshes less often.
_MANY_CLASSES, _SLOW_REFRESH_SECONDS = 100, 3


@contextmanager
def decoding(stream: TextIO | None) -> Iterator[Callable[[str, int, int], None]]:
    """A progress bar, which shows only once the work has taken a moment."""
    console = TextConsole(stream or io.StringIO())
    due = time.monotonic() + _REFRESH_SECONDS * (2 if console.is_interactive else 8)

    def show(task: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        text = f"{task}  {done:,} of {total:,}"
        if console.is_interactive:
            live.update(bars([(done / total, text)]), refresh=True)
        else:
            console.say(text)
        due = time.monotonic() + (_REFRESH_SECONDS if console.is_interactive else _QUIET_SECONDS)

    with _live(console) as live:
        yield show


def announcer(stream: TextIO | None) -> Callable[[str], None]:
    return TextConsole(stream or io.StringIO()).say


@contextmanager
def watching(folder: RunFolder, stream: TextIO | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    console, manifest = TextConsole(stream), folder.manifest()
    show_outline(console, manifest.outline)
    console.say(describe_placement(placement := manifest.placement))
    if placement.advice:
        console.note(placement.advice)
    console.say("Run folder: ", str(folder.path))
    view = SearchView(folder) if folder.spec.has_trials else TrainingView(folder)
    last_line, notice = time.monotonic(), ""

    def refresh() -> None:
        nonlocal last_line, notice
        news, lines = folder.notice().text, list(view.update())
        if news not in ("", notice):
            lines.append(notice := news)
        if console.is_interactive:
            live.update(view.picture(), refresh=True)
        elif not lines and time.monotonic() - last_line > _QUIET_SECONDS:
            lines = [view.status()]  # A log should show that a long epoch is alive.
        for line in lines:
            console.say(line)
            last_line = time.monotonic()

    def attempt() -> None:
        with suppress(OSError):  # A folder on another machine may be out of reach for a while.
            refresh()

    is_slow = isinstance(folder.path, Remote) and len(manifest.outline.data.classes) > _MANY_CLASSES
    with _live(console) as live:
        try:
            with repeating(attempt, _SLOW_REFRESH_SECONDS if is_slow else _REFRESH_SECONDS):
                yield
        finally:
            attempt()


def _live(console: TextConsole) -> Live:
    return Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=console.is_interactive,
    )
