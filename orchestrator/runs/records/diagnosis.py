"""What the diagnosis records about a run that does not learn well."""

from typing import Literal

from orchestrator.runs.records.base import Record

FindingKind = Literal["vanishing", "stuck", "diverged", "forgetting", "overfitting"]


class Finding(Record):
    """Something wrong with the training: what was `seen`, and `advice` on what to do."""

    kind: FindingKind
    is_fatal: bool
    seen: str
    epoch: int
    step: int
    """The number of optimizer steps since the run began."""
    layer: str | None = None
    path: str
    """The dotted path of the spec's value to change."""
    advice: str
    place: str | None = None
    """The file and line of that value, or of the section that should hold it."""

    @property
    def headline(self) -> str:
        """The finding and its advice in one line, for an error message."""
        what = {
            "vanishing": "the signal vanished through the layers",
            "stuck": "the network got stuck on one answer",
            "diverged": "training diverged",
            "forgetting": "unfreezing damaged the pretrained features",
            "overfitting": "the network overfits",
        }
        return f"{what[self.kind]} by step {self.step:,}; change {self.path}: {self.advice}"
