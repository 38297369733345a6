"""Prints to the console, and formats tables, numbers and commands."""

import json
import os
import shlex
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.errors import one_line, printable

_LOG_WIDTH = 200
_MAX_SETTING_LETTERS = 40
_STATUS_STYLES = {
    "finished": "green",
    "running": "cyan",
    "stopped": "dim",
    "waiting": "dim",
    "interrupted": "yellow",
    "failed": "red",
}


class TextConsole(Console):
    """A Rich console that never reads markup, so that the user's names are shown as they are."""

    def __init__(self, stream: TextIO) -> None:
        width = None if stream.isatty() else _LOG_WIDTH
        super().__init__(file=stream, markup=False, emoji=False, highlight=False, width=width)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(one_line(text), **options)

    def say(self, *parts: str | Text | tuple[str, str], wrap: bool = False) -> None:
        """Prints one line, by default unbroken, so that paths and commands can be copied."""
        line = Text.assemble(*parts)
        line.plain = one_line(line.plain)
        self.print(line, soft_wrap=not wrap)

    def note(self, text: str) -> None:
        """Prints a warning. Its indented lines are kept as separate lines."""
        self.say_lines(("Note: ", "yellow"), text, separator="\n  ")

    def say_lines(self, label: tuple[str, str], text: str, separator: str = "\n") -> None:
        """Prints a message of several lines, which are broken only at `separator`."""
        first, *others = text.split(separator)
        self.say(label, first)
        for line in others:
            self.say(separator.removeprefix("\n"), line)

    def show(self, table: RenderableType) -> None:
        """Prints a table between two blank lines."""
        self.line()
        self.print(table)
        self.line()

    def on_broken_pipe(self) -> None:
        """Falls silent, because a reader that leaves, such as `head`, must not end training."""
        self.quiet = True


def stdout() -> TextConsole:
    """Returns a console for standard output."""
    return TextConsole(sys.stdout)


def print_json(value: Any) -> None:
    """Prints a value as JSON on standard output."""
    print_text(json.dumps(value, indent=1, default=str))


def print_text(text: str) -> None:
    """Prints text on standard output without Rich, and without control characters."""
    try:
        print(printable(text).removesuffix("\n"), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def rich_table(headers: Sequence[str], rows: Iterable[Sequence[RenderableType]] = ()) -> Table:
    """Builds a table in our style. A header that starts with > aligns its column to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        justify: JustifyMethod = "right" if header.startswith(">") else "left"
        table.add_column(header.removeprefix(">"), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def plain_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats many rows in the look of `rich_table`, which would take a millisecond for each."""
    lines = [[header.removeprefix(">") for header in headers]]
    lines += ([*map(one_line, row)] for row in rows)
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(text: str, header: str, width: int) -> str:
        padding = " " * (width - cell_len(text))
        return padding + text if header[:1] == ">" else text + padding

    first, *others = ("   ".join(map(padded, line, headers, widths)).rstrip() for line in lines)
    return "\n".join([first, "─" * (sum(widths) + 3 * len(widths) - 3), *others])


def status(name: str) -> Text:
    """Colours the status of a run or a trial."""
    return Text(name, _STATUS_STYLES[name])


def percent(fraction: float | None) -> str:
    """Formats a fraction as 98.76%, and None as a dash."""
    return "-" if fraction is None else f"{fraction:.2%}"


def score(value: float | None, metric: str) -> str:
    """Formats a metric's value. Those that run from 0 to 1 are percentages."""
    if value is None:
        return "-"
    if metric in ("mae", "rmse"):
        return measurement(value)
    return format(value, {"loss": ".4f", "r2": ".3f", "threshold": ".3g"}.get(metric, ".2%"))


def measurement(value: float) -> str:
    """Formats a number of any unit with at least four digits that count."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    """Formats a time as 0.25 s, 3 min 20 s or 2 h 5 min."""
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, as in "1 trial" and "1,000 trials"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def setting(value: Any, *, in_full: bool = False) -> str:
    """Formats a value from a spec. A long one is shortened, unless `in_full` is set."""
    if isinstance(value, float):
        return f"{value:.3g}"
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    # A whole network is long, so its checksum tells it from others that begin alike.
    text = json.dumps(value).replace('"', "")
    if in_full or len(text) <= _MAX_SETTING_LETTERS:
        return text
    return f"{text[: _MAX_SETTING_LETTERS - 9]}... #{zlib.crc32(text.encode()) % 0x10000:04x}"


def megabytes(size: int) -> str:
    """Formats a number of bytes as 12.3 MB."""
    return f"{size / 1e6:,.1f} MB"


def command(verb: str, path: object, *options: str) -> str:
    """Formats one of our commands so that it can be pasted into a shell."""
    target = f"./{path}" if str(path).startswith("-") else str(path)
    return shlex.join(["python", "-m", "orchestrator", verb, target, *options])
