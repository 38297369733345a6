"""Learning curves in the terminal, drawn in braille dots."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from rich.table import Table
from rich.text import Text

from orchestrator.runs.records.training import Epoch

_ROWS, _MOST_COLUMNS, _MARGIN = 8, 40, 10
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_STYLES = {"train": "blue", "validation": "yellow"}


def learning_curves(history: Sequence[Epoch], width: int) -> Table:
    """Side by side if they fit."""
    across = 2 if width >= 2 * (_MARGIN + 20) else 1
    columns = max(8, min(_MOST_COLUMNS, width // across - _MARGIN - 2))
    charts = [
        _chart(
            "Loss",
            [[e.train_loss for e in history], [e.val_loss for e in history]],
            "{:.3g}".format,
            columns,
        ),
        _chart(
            "Accuracy",
            [[e.train_accuracy for e in history], [e.val_accuracy for e in history]],
            "{:.1%}".format,
            columns,
        ),
    ]
    grid = Table.grid(padding=(0, 2))
    for first in range(0, 2, across):
        grid.add_row(*charts[first : first + across])
    return grid


def _chart(
    title: str, series: list[list[float]], label: Callable[[float], str], columns: int
) -> Text:
    low, high = min(map(min, series)), max(map(max, series))
    dots: dict[tuple[int, int], int] = {}
    styles: dict[tuple[int, int], str] = {}
    for values, style in zip(series, _STYLES.values(), strict=True):
        heights = [(high - value) / (high - low or 1) * (4 * _ROWS - 1) for value in values]
        points = [
            (index / (len(values) - 1) * (2 * columns - 1), y) for index, y in enumerate(heights)
        ]
        for (x, y), (next_x, next_y) in pairwise(points):
            steps = math.ceil(max(next_x - x, abs(next_y - y)))
            for share in (step / steps for step in range(steps + 1)):
                dot_x, dot_y = round(x + (next_x - x) * share), round(y + (next_y - y) * share)
                cell = dot_y // 4, dot_x // 2
                dots[cell], styles[cell] = dots.get(cell, 0) | _DOTS[dot_y % 4][dot_x % 2], style
    text = Text.assemble(
        (f"{title:>{_MARGIN - 2}}", "bold"), *((f"  {n}", s) for n, s in _STYLES.items()), "\n"
    )
    for row in range(_ROWS):
        tick = {0: label(high), _ROWS - 1: label(low)}.get(row, "")
        text.append(f"{tick:>{_MARGIN - 2}} │", "dim")
        for cell in ((row, column) for column in range(columns)):
            text.append(chr(0x2800 + dots[cell]) if cell in dots else " ", styles.get(cell))
        text.append("\n")
    last = f"epoch {len(series[0])}"
    return text.append(f"{'':{_MARGIN}}1{last:>{columns - 1}}", "dim")
