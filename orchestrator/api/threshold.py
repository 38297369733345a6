"""Sets the operating point of a finished run."""

from pydantic import ValidationError

from orchestrator.api.runs import PathOrUrl, Run, open_folder
from orchestrator.errors import InputError
from orchestrator.spec.train import OperatingPoint


def set_threshold(
    run: PathOrUrl | Run,
    label: str | None,
    *,
    recall: float | str | None = None,
    precision: float | str | None = None,
    trust_code: bool = False,
) -> Run:
    """Moves the threshold of one class or tag so that it reaches a recall or a precision.

    The threshold is chosen on validation data and stored with the model, which is then scored
    again. Use the `Run` that is returned, because one that was opened earlier keeps the old
    threshold.

    Args:
        run: A finished run, whose data must still be available.
        label: The class or tag, or None to remove the operating point.
        recall: The fraction of this label's images that the model must find, as 0.95 or "95%".
        precision: The fraction of this label's predictions that must be right. Give either this
            or `recall`.
        trust_code: See `load_run`.

    Example:
        >>> run = orchestrator.set_threshold("runs/cells", "defect", recall=0.95)
        >>> run.result.test.operating_point.recall
    """
    wanted, values = None, {"label": label, "recall": recall, "precision": precision}
    if label is None and (recall, precision) != (None, None):
        raise InputError("name the class or tag that is to have this recall or precision")
    if label is not None:
        try:
            wanted = OperatingPoint.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(": ".join([*map(str, first["loc"]), first["msg"]])) from None
    folder = open_folder(run, trust_code)
    from orchestrator.workflows.threshold import set_operating_point

    return Run(folder.path, set_operating_point(folder, wanted))
