"""The trials of a search, and the state of the search as a whole."""

from typing import Any, Literal

from orchestrator.runs.records.base import Record
from orchestrator.runs.records.training import Epoch, History
from orchestrator.spec.train import Metric

StageName = Literal["race", "head", "last blocks", "all layers"]


class TrialSummary(Record):
    """A trial as `Run.trials` lists it, with its hyperparameters and its best epoch's scores."""

    id: int
    status: Literal["running", "finished", "stopped", "failed", "interrupted"]
    params: dict[str, Any]
    epochs: int = 0
    val_accuracy: float | None = None
    val_metrics: dict[Metric, float] = {}
    error: str | None = None
    reason: str | None = None


class CheckpointRef(Record):
    """Identifies a checkpoint by its trial and its epoch."""

    trial: int
    epoch: int


class PbtStage(Record):
    """The hyperparameters that PBT gave a model from an epoch on, and the trial that had them."""

    epoch: int
    trial: int
    params: dict[str, Any]


class Stage(Record):
    """What one trial of `model: auto` does with a candidate."""

    candidate: int
    """Its index in the `AutoPlan`."""
    name: StageName
    round: int = 0
    """The round of the race, from 1."""
    handicap: float = 0
    """This is taken off its score in the ranking, as a small lead on few images is only luck."""
    shown: dict[str, Any]
    """The network, its input size and what is trained, as tables show them."""


class Trial(Record):
    """The content of trial.json: all that is needed to rank a trial, or to resume it."""

    id: int
    status: Literal["running", "finished", "stopped", "failed"]
    params: dict[str, Any]
    parameters: int | None = None
    """The number of trainable parameters in this trial's network."""
    history: History = History()
    later_folds: list[History] = []
    """In a search over `data.folds`, `history` is of fold 1, and these are of the next ones."""
    error: str | None = None
    reason: str | None = None
    """Why it was stopped."""
    is_own: bool = False
    """Whether it tries the spec's own values, and so is never stopped."""
    epochs_saved: int = 0
    standings: list[tuple[float, float]] = []
    """What was reported to ASHA: the progress, in the spec's epochs, and the objective."""
    saved: CheckpointRef | None = None
    """The checkpoint that the trial would resume from."""
    lineage: list[PbtStage] = []
    retries: int = 0
    slots: int = 1
    """How many ordinary trials' memory this one needs."""
    stage: Stage | None = None
    """Under `model: auto`, what the trial is for."""

    @property
    def fold(self) -> int:
        """The fold that the trial trains on now, or trained on last."""
        return 1 + len(self.later_folds)

    @property
    def histories(self) -> list[History]:
        """The history of each fold that the trial has begun."""
        return [self.history, *self.later_folds]

    @property
    def epochs_trained(self) -> int:
        """The epochs of all its folds together."""
        return sum(len(each.epochs) for each in self.histories)

    @property
    def fold_scores(self) -> list[Epoch]:
        """The best epoch of the first fold, and of each later one that was trained to its end."""
        ended = self.histories if self.status == "finished" else self.histories[:-1]
        return [best for each in ended or [self.history] if (best := each.best)]

    @property
    def score(self) -> Epoch | None:
        """What the trial is ranked by: its best epoch, or the mean over its folds of those."""
        return Epoch.mean(scores) if (scores := self.fold_scores) else None

    def with_history(self, history: History) -> "Trial":
        """Returns a copy in which the present fold has this history."""
        if self.later_folds:
            return self.model_copy(update={"later_folds": [*self.later_folds[:-1], history]})
        return self.model_copy(update={"history": history})

    @property
    def candidate(self) -> int:
        """Under `model: auto`, the index of the trial's candidate."""
        return self.stage.candidate if self.stage else 0

    @property
    def round(self) -> int:
        """The round of the race that the trial is in, or 0 if it is in none."""
        return self.stage.round if self.stage else 0

    @property
    def shown_params(self) -> dict[str, Any]:
        """The values that set this trial apart from the others."""
        return self.stage.shown if self.stage else self.params


class SearchState(Record):
    """The content of search.json, which outlasts an interruption."""

    seconds: float = 0
    """The time spent on the search, over all attempts."""
    at_once: int = 1
    ended_by: Literal["time", "target"] | None = None
    last_slots: int | None = None
    """The slots that are still in use, once no more trials will start."""


class Candidate(Record):
    """A network that `model: auto` may choose, at the input size that the time allows."""

    backbone: str | None
    """None stands for a small convolutional network that is trained from scratch."""
    side: int
    starts_frozen: bool
    """Whether it is judged by a head on its frozen features, and not by training all of it."""
    forward_seconds: float
    scoring_seconds: float
    """The estimated time for one image in the training's precision, and in fp32."""

    @property
    def name(self) -> str:
        """The network's name, without its library and the tag of its weights."""
        return (self.backbone or "small CNN").removeprefix("timm/").partition(".")[0]


class AutoPlan(Record):
    """What `model: auto` decided before its first trial."""

    candidates: list[Candidate]
    """The one that usually wins comes first."""
    seconds: float
    """The time that the candidates were sized for."""
    race_seconds: float
    validation_images: int
    missing_weights: list[str] = []
    """For each backbone that had to be left out, why, and how to supply its weights."""
