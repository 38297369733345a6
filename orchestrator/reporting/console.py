"""The console, and the wording of numbers and commands."""

import json
import shlex
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from orchestrator.errors import one_line

_LOG_WIDTH = 200
_MOST_SETTING_LETTERS = 40
_STATUS_STYLES = {
    "finished": "green",
    "running": "cyan",
    "stopped": "dim",
    "interrupted": "yellow",
    "failed": "red",
}


class TextConsole(Console):
    """Never reads markup, so that the user's names stay text."""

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
        self.say_lines(("Note: ", "yellow"), text, separator="\n  ")

    def say_lines(self, label: tuple[str, str], text: str, separator: str = "\n") -> None:
        """Prints a message of several lines, which are broken only at `separator`."""
        first, *others = text.split(separator)
        self.say(label, first)
        for line in others:
            self.say(separator.removeprefix("\n"), line)

    def show(self, table: RenderableType) -> None:
        self.line()
        self.print(table)
        self.line()

    def on_broken_pipe(self) -> None:
        """A reader that leaves, such as `head`, must not end the training."""
        self.quiet = True


def new_table(*headers: str) -> Table:
    """A header that starts with > is a column of numbers."""
    columns = (
        Column(
            header.removeprefix(">"),
            justify="right" if header[:1] == ">" else "left",
            overflow="fold",
        )
        for header in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def long_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Looks like `new_table`, which takes a millisecond for each row."""
    lines = [
        [header.removeprefix(">") for header in headers],
        *([*map(one_line, row)] for row in rows),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(text: str, header: str, width: int) -> str:
        room = " " * (width - cell_len(text))
        return room + text if header[:1] == ">" else text + room

    first, *others = ("   ".join(map(padded, line, headers, widths)).rstrip() for line in lines)
    return "\n".join([first, "─" * (sum(widths) + 3 * len(widths) - 3), *others])


def status(name: str) -> Text:
    return Text(name, _STATUS_STYLES[name])


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def setting(value: Any, *, in_full: bool = False) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else json.dumps(value)
    # A whole network is long, so its checksum tells it from others that begin alike.
    text = json.dumps(value).replace('"', "")
    if in_full or len(text) <= _MOST_SETTING_LETTERS:
        return text
    return f"{text[: _MOST_SETTING_LETTERS - 9]}... #{zlib.crc32(text.encode()) % 0x10000:04x}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def command(verb: str, path: object, *options: str) -> str:
    target = f"./{path}" if str(path).startswith("-") else str(path)
    return shlex.join(["python", "-m", "orchestrator", verb, target, *options])
