"""Fills the report's templates from run folders."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.errors import printable
from orchestrator.reporting import console, plan, tables
from orchestrator.reporting.comparison import describe_published, difference_rows, rankings
from orchestrator.reporting.html import charts
from orchestrator.reporting.scores import describe_interval, heading, output_rows
from orchestrator.runs import statistics
from orchestrator.runs.comparison import compare_runs, metric_name
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.predictions import Gallery
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.training import MAX_MATRIX_CLASSES
from orchestrator.runs.results import rank_trials, read_result
from orchestrator.spec.train import METRICS
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location


def write_report(folders: list[RunFolder], gallery: Gallery | None, target: Location) -> None:
    """Writes the report of one run, with its `gallery`, or else a comparison of the runs."""
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, plan=plan, statistics=statistics, tables=tables)
    environment.globals["most_matrix_classes"] = MAX_MATRIX_CLASSES
    environment.filters |= {
        "data_url": lambda content, kind: (
            f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        ),
        "duration": console.duration,
        "interval": lambda scores, metric: describe_interval(
            statistics.interval(scores, metric), metric
        ),
        "score": console.score,
        "score_rows": output_rows,
        "heading": heading,
        "metric_name": metric_name,
        "number": "{:,}".format,
        "percent": console.percent,
        "setting": console.setting,
        "shape": format_shape,
    }
    if gallery is None:
        page = environment.get_template("comparison.html").render(_comparison(folders))
    else:
        page = environment.get_template("run.html").render(_run(folders[0]), gallery=gallery)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_text(target, printable(page))


def _run(folder: RunFolder) -> dict[str, Any]:
    result = read_result(folder)
    files = [folder.spec_file, *([folder.best_spec_file] if folder.best_spec_file.exists() else [])]
    return {
        "result": result,
        "main": METRICS[result.task][0],
        "manifest": folder.manifest(),
        "spec": folder.spec,
        "ranked": rank_trials(folder.trials(), result.metric),
        "spec_texts": {file.name: file.read_bytes().decode() for file in files},
    }


def _comparison(folders: list[RunFolder]) -> dict[str, Any]:
    comparison, by_path = compare_runs(folders), {str(each.path): each for each in folders}
    return {
        "comparison": comparison,
        "main": METRICS[comparison.task][0],
        "rankings": list(rankings(comparison)),
        "published": describe_published(comparison),
        "differences": difference_rows(comparison),
        "histories": [read_result(by_path[entry.path]).history for entry in comparison.entries],
    }
