"""Fills in the defaults that depend on the network, before a run stores its spec.

A stored spec then states these values itself. So a run resumes as it began, also one from an
earlier release, whose spec has the plain defaults that the classes of `spec` declare.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.errors import SpecError
from orchestrator.runs.earlier import earlier_card, earlier_run
from orchestrator.spec.data import TaskName
from orchestrator.spec.model import FINE_TUNING
from orchestrator.spec.paths import assign
from orchestrator.spec.root import Spec
from orchestrator.spec.space import check_variations, searched_models
from orchestrator.spec.train import METRICS, TIMED_EPOCHS

# DINOv2's default input is 518 pixels, from the last short phase of its pretraining. That size
# costs seven times as much as this one.
_DINOV2_SIDE = 224
_LR = "train.optimizer.lr"
# Each pair is Adam's learning rate and the layer decay. docs/studies.md has their results.
_RATES_OF_A_TRANSFORMER = 2e-5, 0.8
_RATES_WITH_BATCH_NORM = 5e-4, 0.9
_OTHER_RATES = 1e-4, 0.8


def with_defaults(spec: Spec) -> Spec:
    """Return the spec with a value for each unset key whose default depends on the network."""
    values = _open(spec, _from_earlier_run(spec)) if spec.model.from_run else {}
    if spec.train.time and not spec.is_search:
        values |= _open(spec, [("train.epochs", TIMED_EPOCHS)])
    if (draft := _with_values(spec, values)).model.is_fine_tuned:
        is_searched = spec.tune is not None and _LR in spec.tune.space
        takes_default_lr = spec.is_open(_LR) and not is_searched
        values = _open(spec, _fine_tuning(draft, takes_default_lr)) | values
    return _with_values(spec, values)


def with_metric(spec: Spec, task: TaskName) -> Spec:
    """Return the spec with `train.metric: auto` replaced by the task's default metric."""
    if spec.train.metric != "auto":
        return spec
    train = spec.train.model_copy(update={"metric": METRICS[task][0]})
    return spec.model_copy(update={"train": train})


def _fine_tuning(spec: Spec, takes_default_lr: bool) -> Iterator[tuple[str, Any]]:
    from orchestrator.models.backbones import structure_of  # It needs PyTorch.

    # A search over several backbones gets the values that suit them all.
    models = searched_models(spec)
    if not all(each.is_fine_tuned for each in models):
        return
    yield "model.interpolation", "auto"
    if all("dinov2" in str(each.backbone) and "img_size" not in each.args for each in models):
        yield "model.input_size", _DINOV2_SIDE
    structures = list(map(structure_of, models))
    if any(each.has_attention for each in structures):
        lr, layer_decay = _RATES_OF_A_TRANSFORMER
    elif all(each.has_batch_norm for each in structures):
        lr, layer_decay = _RATES_WITH_BATCH_NORM
    else:
        lr, layer_decay = _OTHER_RATES
    yield "train.layer_decay", layer_decay
    if spec.train.optimizer.name in ("adam", "adamw"):
        yield _LR, lr
        # If the user sets a higher learning rate, batch norm may have to adapt to stay stable.
        if takes_default_lr and any(each.has_batch_norm for each in structures):
            yield "model.freeze_batch_norm", True
    # A run of one epoch does not spend that epoch on training only the head.
    is_head_only = spec.model.freeze_epochs > 0 or spec.model.trainable_blocks == 0
    if is_head_only or spec.train.epochs > 1:
        if all(each.has_linear_head for each in structures):
            yield "model.linear_probe", True
        else:
            yield "model.freeze_epochs", 1


def _from_earlier_run(spec: Spec) -> Iterator[tuple[str, Any]]:
    """Yield the earlier run's network, and the way in which its pictures were prepared."""
    card = earlier_card(spec.model)
    member = card.members[0]
    network = earlier_run(spec.model).absolute(member.model).network_only()
    if spec.model.kind not in ("from_run", network.kind):
        raise SpecError("model.from_run", f"that run's model has {network.kind}; leave yours out")
    for key, value in network.model_dump().items():
        if key not in FINE_TUNING:
            yield f"model.{key}", value
    if card.task != "multiclass":
        yield "task", card.task
    yield "data.scaling", member.scaling
    yield "data.resize", card.resize
    yield "data.size", list(card.shape[1:])
    reading = earlier_run(spec.model).manifest().outline.data.reading
    if reading and reading.band_ranges:
        yield "data.band_ranges", list(map(list, reading.band_ranges))
    if not network.backbone:  # A backbone takes grey and colour alike.
        yield "data.channels", card.shape[0]


def _open(spec: Spec, values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {path: value for path, value in values if spec.is_open(path)}


def _with_values(spec: Spec, values: dict[str, Any]) -> Spec:
    if not values:
        return spec
    document = spec.to_document()
    for path, value in values.items():
        assign(document, path, value)
    check_variations(filled := Spec.from_document(document))
    return filled
