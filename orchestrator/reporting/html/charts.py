"""Draws the report's charts. Each function returns an SVG file's content, unless it says PNG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from orchestrator.errors import printable
from orchestrator.reporting.console import setting
from orchestrator.reporting.scores import curves, heading
from orchestrator.runs.comparison import metric_name
from orchestrator.runs.gallery import PrecisionRecall, TargetFit
from orchestrator.runs.records.search import Trial
from orchestrator.runs.records.training import Epoch, Scores
from orchestrator.spec.train import Metric
from orchestrator.spec.tune import Choice, Distribution, LogUniform

BLUE, ORANGE, GREY, RED = "#2563eb", "#ea8a0c", "#9aa3b2", "#dc2626"
_COLOURS = {"finished": BLUE, "running": BLUE, "stopped": GREY, "failed": RED}
_MAX_CURVES = 300
_STYLE = {
    "svg.fonttype": "none",  # The browser's fonts know more scripts.
    "font.family": "sans-serif",
    "font.size": 9.5,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c9ced6",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": "#5b6472",
    "grid.color": "#eceef2",
    "xtick.color": "#5b6472",
    "ytick.color": "#5b6472",
    "legend.frameon": False,
}


class _Chart:
    svg = b""

    @contextmanager
    def drawn(self, x: str, y: str) -> Iterator[Axes]:
        """Yields axes with these labels to draw on, and leaves the picture in `svg`."""
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure((4.8, 3.1), layout="constrained")
            axes = figure.add_subplot(xlabel=x, ylabel=y)
            if x == "Epoch":
                axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if y.endswith(("ccuracy", "F1", "AUC", "mAP")):
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            yield axes
            content = io.BytesIO()
            figure.savefig(content, format="svg", transparent=True, metadata={"Date": None})
        self.svg = content.getvalue()


def learning_curve(history: Sequence[Epoch], metric: Metric, best_epoch: int | None) -> bytes:
    """Plots a metric by epoch, for validation and, if it was recorded there, for training."""
    epochs, marker = [each.epoch for each in history], "o" if len(history) < 25 else ""
    with (chart := _Chart()).drawn("Epoch", heading(metric)) as axes:
        for split, values in curves(history, metric).items():
            name, colour = ("Training", BLUE) if split == "train" else ("Validation", ORANGE)
            axes.plot(epochs, values, color=colour, marker=marker, markersize=3.5, label=name)
        if best_epoch:
            axes.axvline(best_epoch, color=GREY, linestyle=":", label="Kept")
        axes.legend()
    return chart.svg


def compared_curves(histories: Sequence[Sequence[Epoch]], metric: Metric) -> bytes:
    """Plots a validation metric by epoch, with a line for each of the ranked runs."""
    with (chart := _Chart()).drawn("Epoch", _title(metric)) as axes:
        for rank, history in enumerate(histories, start=1):
            values = _values(history, metric)
            axes.plot(range(1, len(values) + 1), values, marker="o", markersize=3, label=f"#{rank}")
        axes.legend(ncols=1 + len(histories) // 7)
    return chart.svg


def trial_curves(ranked: Sequence[Trial], metric: Metric) -> bytes:
    """Plots each trial's validation metric by epoch. A cross marks a stop or a failure."""
    scored = [trial for trial in ranked if trial.history.epochs]
    with (chart := _Chart()).drawn("Epoch", _title(metric)) as axes:
        for trial in reversed(scored[:: -(-len(scored) // _MAX_CURVES) or 1]):
            values = _values(trial.history.epochs, metric)
            colour, width = (ORANGE, 2.2) if trial is scored[0] else (_COLOURS[trial.status], 1)
            end = "x" if trial.status in ("stopped", "failed") else "o"
            epochs = range(1, len(values) + 1)
            axes.plot(epochs, values, color=colour, lw=width, marker=end, ms=4, markevery=[-1])
    return chart.svg


def score_against(
    path: str, distribution: Distribution, ranked: Sequence[Trial], metric: Metric
) -> bytes:
    """Plots each trial's best score against its value of one hyperparameter."""
    scored = [(t, best) for t in ranked if (best := t.score) and path in t.params]
    values = [trial.params[path] for trial, _ in scored]
    with (chart := _Chart()).drawn(path, _title(metric)) as axes:
        if isinstance(distribution, Choice) or not all(type(v) in (int, float) for v in values):
            options = [*distribution.values, *(v for v in values if v not in distribution.values)]
            options = list({repr(each): each for each in options}.values())
            names = [setting(each)[-14:] for each in options]
            axes.set_xticks(range(len(options)), names, rotation=30 * (sum(map(len, names)) > 50))
            axes.set_xlim(-0.5, len(options) - 0.5)
            values = list(map(options.index, values))
        elif isinstance(distribution, LogUniform):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        colours = [_COLOURS[t.status] if rank else ORANGE for rank, (t, _) in enumerate(scored)]
        scores = _values([best for _, best in scored], metric)
        axes.scatter(values[::-1], scores[::-1], c=colours[::-1], s=22, alpha=0.85, linewidths=0)
    return chart.svg


def importance_bars(importances: Mapping[str, float]) -> bytes:
    """Plots how much each hyperparameter mattered."""
    with (chart := _Chart()).drawn("Importance", "") as axes:
        axes.barh(
            list(importances)[::-1], list(importances.values())[::-1], color=BLUE, height=0.55
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", visible=False)
    return chart.svg


def target_fit(fit: TargetFit) -> bytes:
    """Plots the predicted values of a regression target against the true ones."""
    name = printable(fit.name)
    with (chart := _Chart()).drawn(f"True {name}", "Predicted") as axes:
        axes.scatter(fit.true, fit.predicted, c=BLUE, s=14, alpha=0.45, linewidths=0)
        axes.axline((fit.true[0], fit.true[0]), slope=1, color=GREY, linestyle=":")
    return chart.svg


def precision_recall(curves: Sequence[PrecisionRecall]) -> bytes:
    """Plots each class's or tag's curve, with a dot where the model's own answers lie."""
    with (chart := _Chart()).drawn("Recall", "Precision") as axes:
        lines = []
        for curve in curves:
            points = [0, *curve.recall], [curve.precision[0], *curve.precision]
            lines += axes.plot(*points, drawstyle="steps-pre")
            if curve.operating_point:
                axes.plot(*curve.operating_point, "o", color=lines[-1].get_color())
        axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        # Names that are passed here are shown even if they begin with an underscore.
        names = [printable(curve.name)[:24] for curve in curves]
        axes.legend(lines, names, loc="lower left", ncols=1 + len(curves) // 6)
    return chart.svg


def confusion_picture(scores: Scores) -> bytes:
    """Draws a large confusion matrix as a PNG, a pixel a cell, hits blue and mistakes red."""
    counts = np.array(scores.confusion, float)
    strength = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[..., None]
    is_hit = np.eye(len(counts), dtype=bool)[..., None]
    colours = np.where(is_hit, *(list(bytes.fromhex(each[1:])) for each in (BLUE, RED)))
    pixels = (255 + (colours - 255) * strength).astype(np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _values(epochs: Sequence[Epoch], metric: Metric) -> NDArray[np.float64]:
    """An undefined value becomes NaN, which is not drawn."""
    return np.array([each.value(metric) for each in epochs], np.float64)


def _title(metric: Metric) -> str:
    return f"Validation {metric_name(metric)}"
