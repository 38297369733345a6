"""Puts what was seen into words, and names the value of the spec to change."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from orchestrator.models.plan import ModelPlan
from orchestrator.runs.comparison import metric_name
from orchestrator.runs.records.data import DataSummary, is_imbalanced
from orchestrator.runs.records.training import Finding, FindingKind, History, Scores
from orchestrator.runs.statistics import standard_error
from orchestrator.spec.model import Activation, MatrixLayer
from orchestrator.spec.root import Spec
from orchestrator.spec.train import METRICS, Metric
from orchestrator.training.diagnosis.probe import FADED, ActivationStats

_LR = "train.optimizer.lr"
_HEAVY_DECAY = 0.01
_OVERFIT_RISE = 1.1
_OVERFIT_GAP = 0.1
# A fall after unfreezing counts only if it is this large, and this many standard errors.
_FORGETTING_FALL, _FORGETTING_ERRORS = 0.15, 3
# This lr is safe for fine-tuning every layer with Adam or Muon. At 1e-4, DINOv2 is still damaged.
_FINE_TUNING_LR = 3e-5

_ErrorOfAFall = Callable[[float, float], float]


@dataclass(frozen=True)
class FindingFactory:
    """Makes each kind of `Finding` for one run, with the advice that suits its spec."""

    spec: Spec
    model_plan: ModelPlan
    data: DataSummary

    def not_finite(self, loss: float, now: ActivationStats, epoch: int, step: int) -> Finding:
        """Explain a loss that is infinite or NaN."""
        layer = next((name for name, each in now.spreads.items() if not math.isfinite(each)), None)
        where = f", and values overflow from {layer} on" if layer else ""
        seen = f"training diverged {_when(epoch, step)}: the loss became {loss}{where}."
        return _finding("diverged", True, seen, epoch, step, self._lower_lr(), layer)

    def blown_up(
        self, loss: float, start: ActivationStats, epoch: int, step: int, *, is_fatal: bool
    ) -> Finding:
        """Explain a loss that stays far above where it began."""
        seen = (
            f"training diverged {_when(epoch, step)}: the loss rose from {start.loss:.3g} to "
            f"{loss:.3g} and is not coming down."
        )
        return _finding("diverged", is_fatal, seen, epoch, step, self._lower_lr())

    def vanishing(
        self, start: ActivationStats, now: ActivationStats, epoch: int, step: int, *, is_fatal: bool
    ) -> Finding:
        """Explain a signal that has faded through the layers since the first weights."""
        layer = self._layer_before(start.faded_at)
        seen = (
            f"the signal vanishes through the layers. With the first weights, the difference "
            f"between images is under {FADED:.0%} of the input's from {layer} on, and "
            f"{start.at_output / start.at_input:.0e} of it at the output. "
            f"{self._state(now, epoch, step)}"
        )
        return _finding("vanishing", is_fatal, seen, epoch, step, self._restore_signal(), layer)

    def collapsed(self, now: ActivationStats, has_spiked: bool, epoch: int, step: int) -> Finding:
        """Explain a network that training has made give one answer to every image."""
        layer, optimizer = self._layer_before(now.cut_at or now.faded_at), self.spec.train.optimizer
        cause, change = "updates that were too large have", self._lower_lr()
        if (
            optimizer.name in ("sgd", "adam")
            and optimizer.weight_decay > _HEAVY_DECAY
            and not has_spiked
        ):
            advice = f"lower it from {optimizer.weight_decay:g} to about 0.0005, or use adamw."
            cause, change = "weight decay has", ("train.optimizer.weight_decay", advice)
        seen = (
            f"the network is stuck on one answer: {cause} silenced {layer}. "
            f"{self._state(now, epoch, step)}"
        )
        return _finding("stuck", True, seen, epoch, step, change, layer)

    def unlearned(self, scores: Scores, has_spiked: bool, epoch: int, step: int) -> Finding:
        """Explain a network that responds to the image, but ended no better than guessing."""
        answers = np.flatnonzero(scores.answers_per_class())
        what = "is no better than guessing"
        if len(answers) == 1:
            what = f"answers '{self.data.classes[answers[0]]}' for every validation image"
        seen = f"the network {what} {_when(epoch, step)}, though the image reaches its output."
        counts = [count for count in self.data.class_counts["train"] if count]
        if has_spiked:
            change = self._lower_lr()
        elif self._is_fine_tuning_fast():
            change = self._fine_tuning_lr()
        elif counts and is_imbalanced(counts) and not self.spec.train.class_weights:
            change = "train.class_weights", "set it to balanced, as some classes are rare."
        else:
            change = _LR, f"raise it from {self.spec.train.optimizer.lr:g}, or train for longer."
        return _finding("stuck", False, seen, epoch, step, change)

    def forgetting(self, history: History, step: int) -> Finding | None:
        """Explain a large and lasting fall in validation after unfreezing, if there was one."""
        frozen = self.spec.model.head_epochs
        if not 0 < frozen < len(history.epochs) or history.validation is None:
            return None
        for metric, noise in self._watched_metrics(history.validation):
            before, *after = (each.objective(metric) for each in history.epochs[frozen - 1 :])
            lowest = min(after)
            least = max(_FORGETTING_FALL, _FORGETTING_ERRORS * noise(before, lowest))
            if max(after) < before and before - lowest > least:
                shown = ".2f" if metric == "r2" else ".1%"
                seen = (
                    f"unfreezing the backbone damaged its pretrained features: validation "
                    f"{metric_name(metric)} fell from {before:{shown}} in epoch {frozen}, when "
                    f"only the head trained, to {lowest:{shown}} in epoch "
                    f"{frozen + 1 + after.index(lowest)}, and has not recovered."
                )
                change = self._fine_tuning_lr()
                return _finding("forgetting", False, seen, len(history.epochs), step, change)
        return None

    def _watched_metrics(self, best: Scores) -> Iterator[tuple[Metric, _ErrorOfAFall]]:
        """Yield the metrics in which forgetting would show, each with the noise of a fall."""
        if self.data.task != "multiclass":
            main = METRICS[self.data.task][0]
            if (error := standard_error(best, main)) is not None:
                yield main, lambda before, after: math.sqrt(2) * error
            return
        counts = [count for count in best.images_per_class() if count]
        yield "accuracy", partial(_error_of_a_fall, sum(counts))
        # Balanced accuracy shows a fall that a common class hides. Its noise is that of a smaller
        # set, because the images of a rare class weigh more.
        balanced_count = len(counts) ** 2 / sum(1 / count for count in counts)
        yield "balanced_accuracy", partial(_error_of_a_fall, balanced_count)

    def _state(self, now: ActivationStats, epoch: int, step: int) -> str:
        cause = f"the outputs differ between images by only {now.at_output:.0e}"
        if now.cut_at:
            cause = f"no unit after {self._layer_before(now.cut_at)} responds to any image"
        if self.data.task == "multiclass":
            cause += f"; it answers '{self.data.classes[now.answer]}'"
        when = _when(epoch, step)
        return f"{when[0].upper()}{when[1:]}, {cause}."

    def _layer_before(self, name: str) -> str:
        """Name the nearest layer with weights, which is the one that a user would look for."""
        nodes = self.model_plan.nodes
        if not nodes:
            return f"the {self.spec.model.kind}"
        index = [node.name for node in nodes].index(name)
        weighted = (
            n.name for n in nodes[index::-1] if isinstance(n.layer, MatrixLayer) or n.branch
        )
        return next(weighted, name)

    def _lower_lr(self) -> tuple[str, str]:
        train = self.spec.train
        warmup = "" if train.schedule.warmup else ", or give train.schedule a warmup"
        return _LR, f"lower it from {train.optimizer.lr:g} to {train.optimizer.lr / 10:g}{warmup}."

    def _fine_tuning_lr(self) -> tuple[str, str]:
        optimizer = self.spec.train.optimizer
        lower = optimizer.lr / 10
        if optimizer.name != "sgd":
            lower = min(lower, _FINE_TUNING_LR)
        return _LR, (
            f"lower it from {optimizer.lr:g} to {lower:g}, or raise model.freeze_epochs "
            f"to {self.spec.train.epochs} to train only the head."
        )

    def _is_fine_tuning_fast(self) -> bool:
        model, optimizer = self.spec.model, self.spec.train.optimizer
        is_unfrozen = model.head_epochs < self.spec.train.epochs
        is_fast = optimizer.name != "sgd" and optimizer.lr > _FINE_TUNING_LR
        return self.model_plan.pretraining is not None and is_unfrozen and is_fast

    def _restore_signal(self) -> tuple[str, str]:
        nodes = self.model_plan.nodes
        for node in nodes:
            if isinstance(node.layer, Activation) and node.layer.name == "sigmoid":
                return node.path, "each sigmoid shrinks the signal; use relu, or add batch norm."
        chosen: list[tuple[str, str | None]] = [("model.init", self.spec.model.init)]
        chosen += [
            (f"{n.path}.init", n.layer.init) for n in nodes if isinstance(n.layer, MatrixLayer)
        ]
        for path, init in chosen:
            if init not in (None, "auto", "he", "he_uniform"):
                return path, f"{init} starts the weights too small for this depth; use auto."
        advice = "add batch norm or residual blocks, or use fewer layers."
        return f"model.{self.spec.model.kind}", advice


def overfitting(history: History, spec: Spec, step: int) -> Finding | None:
    """Explain a validation score that has fallen behind the training score, if one has."""
    epochs = history.epochs
    last, lowest = epochs[-1], min(epochs, key=lambda epoch: epoch.val_loss)
    # Two standard errors of an accuracy, at their largest.
    noise = 1 / math.sqrt(history.validation.count) if history.validation else 0
    has_turned = (
        last.epoch >= lowest.epoch + 2
        and min(each.val_loss for each in epochs[-2:]) > _OVERFIT_RISE * lowest.val_loss
        and last.train_loss * _OVERFIT_RISE < min(lowest.train_loss, lowest.val_loss)
    )
    gap = (last.train_accuracy or 0) - max(each.val_accuracy or 0 for each in epochs)
    if has_turned:
        seen = (
            f"the network overfits after epoch {lowest.epoch}: by epoch {last.epoch} the "
            f"validation loss rose from {lowest.val_loss:.3g} to {last.val_loss:.3g}, while the "
            f"training loss fell from {lowest.train_loss:.3g} to {last.train_loss:.3g}."
        )
    elif gap > _OVERFIT_GAP + noise:
        seen = (
            f"the network overfits: in epoch {last.epoch} it gets {last.train_accuracy:.1%} of "
            f"the training images right, but {last.val_accuracy:.1%} of the validation images."
        )
    else:
        return None
    suitable = (
        "that leaves the target as it is" if spec.task == "regression" else "such as translate"
    )
    more = "strengthen it" if spec.data.augment else f"add a transform {suitable}"
    change = "data.augment", f"{more}; dropout, weight decay and more data also help."
    return _finding("overfitting", False, seen, last.epoch, step, change)


def _error_of_a_fall(images: float, before: float, after: float) -> float:
    mean = (before + after) / 2
    return math.sqrt(2 * mean * (1 - mean) / images)


def _when(epoch: int, step: int) -> str:
    return f"by step {step:,} (epoch {epoch})"


def _finding(
    kind: FindingKind,
    is_fatal: bool,
    seen: str,
    epoch: int,
    step: int,
    change: tuple[str, str],
    layer: str | None = None,
) -> Finding:
    path, advice = change
    return Finding(
        kind=kind,
        is_fatal=is_fatal,
        seen=seen,
        epoch=epoch,
        step=step,
        layer=layer,
        path=path,
        advice=advice,
    )
