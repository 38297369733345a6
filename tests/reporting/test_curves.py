"""The learning curves that `show` draws."""

import io

import pytest

from orchestrator.reporting.console import TextConsole
from orchestrator.reporting.scores import learning_curves
from orchestrator.runs.records.training import Epoch


def drawn(losses, width):
    """Returns the lines of the charts of these losses, with an accuracy that never changes."""
    fixed = dict.fromkeys(("train_accuracy", "val_accuracy", "val_balanced_accuracy"), 0.5)
    history = [
        Epoch(epoch=number, seconds=1, lr=0.1, train_loss=loss, val_loss=loss, **fixed)
        for number, loss in enumerate(losses, start=1)
    ]
    TextConsole(stream := io.StringIO()).print(learning_curves(history, width))
    return [line.rstrip() for line in stream.getvalue().splitlines()]


def test_a_curve_reaches_both_corners_and_a_flat_one_is_drawn_too():
    lines = drawn([2, 1.5, 1], width=40)
    top, bottom, flat = (lines[row].split("│") for row in (1, 8, 11))
    assert (top[0].strip(), bottom[0].strip(), flat[0].strip()) == ("2", "1", "50.0%")
    top_left, bottom_right = 0x01, 0x80  # These are bits of a braille character.
    assert ord(top[1][0]) & top_left
    assert (len(bottom[1]), ord(bottom[1][-1]) & bottom_right) == (28, bottom_right)
    assert flat[1] == "⠉" * 28


@pytest.mark.parametrize(("width", "rows"), [(40, 20), (60, 10), (200, 10)])
def test_the_charts_are_side_by_side_only_if_they_fit(width, rows):
    lines = drawn([2, 1], width)
    assert len(lines) == rows
    assert max(map(len, lines)) <= width
