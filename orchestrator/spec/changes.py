"""Values that change while a model trains, as `changes` and population-based training set them."""

from typing import Any

from orchestrator.spec.root import Spec
from orchestrator.spec.space import trial_spec

CHANGEABLE = (
    "the optimizer's numbers (SGD's momentum staying above 0), train.batch_size, "
    "train.label_smoothing, train.clip_norm, dropout rates and data.augment"
)


def spec_at(spec: Spec, epoch: int) -> Spec:
    """The values that hold in one epoch."""
    for change in sorted(spec.changes, key=lambda change: change.epoch):
        if change.epoch <= epoch:
            spec = trial_spec(spec, change.set)
    return spec


def can_hand_over(before: Spec, after: Spec) -> bool:
    """Whether one spec can go on from the other's weights and optimizer state."""
    return _fixed_part(before) == _fixed_part(after)


def _fixed_part(spec: Spec) -> tuple[Any, ...]:
    changeable: dict[str, Any] = {
        "vars": True,
        "data": {"augment"},
        "train": {"optimizer", "batch_size", "label_smoothing", "clip_norm"},
    }
    optimizer = spec.train.optimizer
    has_momentum = optimizer.name == "sgd" and optimizer.momentum > 0
    return _without_rates(spec.model_dump(exclude=changeable)), optimizer.name, has_momentum


def _without_rates(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_rates(item) for item in value]
    if isinstance(value, dict):
        return {key: key.endswith("dropout") or _without_rates(item) for key, item in value.items()}
    return value
