"""Audits a dataset's labels and splits."""

from collections.abc import Mapping
from typing import Any, TextIO

from orchestrator.api.output_files import require_replaceable_page
from orchestrator.api.runs import PathOrUrl
from orchestrator.api.specs import load_spec_or_data
from orchestrator.runs.per_image import AuditResult
from orchestrator.spec.loading import SpecSource
from orchestrator.storage.locations import locate


def audit(
    data: SpecSource,
    *,
    overrides: Mapping[str, Any] = {},
    out: PathOrUrl | None = None,
    progress: TextIO | None = None,
) -> AuditResult:
    """Ranks the likely label errors of a dataset, and finds near duplicates across its splits.

    It needs no run, and changes none of the data's files.

    Args:
        data: The path of data, or a spec as `submit` takes it, whose model is not used.
        overrides: Values that replace the spec's, by dotted path.
        out: An HTML file to write, on which the pictures can be reviewed and ticked.
        progress: A stream for a progress bar, such as `sys.stderr`. By default it is silent.

    Example:
        >>> worst = orchestrator.audit("photos", out="audit.html").label_errors[0]
        >>> worst.path, worst.label, worst.suggested
        ('rose/17.jpg', 'rose', 'tulip')
    """
    if target := locate(out) if out else None:
        require_replaceable_page(target, "a review page")
    spec, origin = load_spec_or_data(data, overrides)

    from orchestrator.reporting.html.page import write_review
    from orchestrator.reporting.live import decoding
    from orchestrator.workflows.audit import AuditWorkflow

    with origin.locating(), decoding(progress) as on_progress:
        result, review = AuditWorkflow(spec, on_progress).run()
    if target:
        write_review(result, review, target)
    return result
