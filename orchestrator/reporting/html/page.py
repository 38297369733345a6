"""Fills the templates of a run's report, a comparison and an audit's review page."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.errors import printable
from orchestrator.reporting import console, plan, tables
from orchestrator.reporting.comparison import describe_published, difference_rows, rankings
from orchestrator.reporting.html import charts
from orchestrator.reporting.scores import describe_interval, describe_recalls, heading, output_rows
from orchestrator.runs import statistics
from orchestrator.runs.comparison import compare_runs, metric_name
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.gallery import Gallery
from orchestrator.runs.per_image import AuditResult, Review, describe_label
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.training import MAX_MATRIX_CLASSES
from orchestrator.runs.results import rank_trials, read_result
from orchestrator.spec.train import METRICS
from orchestrator.storage.files import write_text
from orchestrator.storage.locations import Location


def write_report(folders: list[RunFolder], gallery: Gallery | None, target: Location) -> None:
    """Writes the report of one run, with its `gallery`, or else a comparison of the runs."""
    if gallery is None:
        _write_page("comparison.html", _comparison(folders), target)
    else:
        _write_page("run.html", _run(folders[0]) | {"gallery": gallery}, target)


def write_review(result: AuditResult, review: Review, target: Location) -> None:
    """Writes the page on which the findings of an audit are reviewed."""
    script = (Path(__file__).parent / "templates" / "review.js").read_text(encoding="utf-8")
    _write_page("review.html", {"result": result, "review": review, "script": script}, target)


def _write_page(template: str, values: dict[str, Any], target: Location) -> None:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, plan=plan, statistics=statistics, tables=tables)
    environment.globals["describe_recalls"] = describe_recalls
    environment.globals["most_matrix_classes"] = MAX_MATRIX_CLASSES
    environment.filters |= {
        "data_url": lambda content, kind: (
            f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        ),
        "sha256": lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
        "counted": console.counted,
        "label": describe_label,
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
    page = environment.get_template(template).render(values)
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
