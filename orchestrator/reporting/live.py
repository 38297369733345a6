"""Shows a run as it goes, by watching its folder from a thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.live import Live

from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.plan import describe_placement, show_outline
from orchestrator.reporting.views import SearchView, TrainingView
from orchestrator.runs.folder import RunFolder

_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 30


@contextmanager
def watching(folder: RunFolder, stream: TextIO) -> Iterator[None]:
    console, manifest = TextConsole(stream), folder.manifest()
    show_outline(console, manifest.outline)
    console.say(describe_placement(manifest.attempts[-1].placement))
    console.say("Run folder: ", str(folder.path))
    view = SearchView(folder) if folder.spec.has_trials else TrainingView(folder)
    last_line = time.monotonic()

    def refresh() -> None:
        nonlocal last_line
        lines = list(view.update())
        if console.is_interactive:
            live.update(view.picture(), refresh=True)
        elif not lines and time.monotonic() - last_line > _QUIET_SECONDS:
            lines = [view.status()]  # A log should show that a long epoch is alive.
        for line in lines:
            console.say(line)
            last_line = time.monotonic()

    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    with live, _repeating(refresh):
        yield


@contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` throughout the block, and once more at its end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(_REFRESH_SECONDS):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        action()
