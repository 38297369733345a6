"""Checks a spec against its data and the memory. For a list of layers, this needs no PyTorch."""

import math

from orchestrator.data.cache import USUAL_SIDE, load_decoded
from orchestrator.data.conversion import are_bands
from orchestrator.data.dataset import DataSplits, counts_of, summarise
from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.images import DecodedData
from orchestrator.data.sampling import batch_sizes
from orchestrator.data.shard_decoding import Cluster
from orchestrator.errors import SpecError
from orchestrator.models.plan import ModelPlan, plan_model
from orchestrator.runs.earlier import earlier_card
from orchestrator.runs.operating_point import require_possible
from orchestrator.runs.records.data import DataSummary, TargetScaling
from orchestrator.runs.records.run import ModelCard, RunPlan
from orchestrator.spec.base import suggest
from orchestrator.spec.data import Crop
from orchestrator.spec.root import Spec
from orchestrator.spec.space import spec_at
from orchestrator.spec.train import METRICS, TrainSpec

# These hold the weights, gradients, best weights, and the optimizer's state with its saved copy.
_BYTES_PER_PARAMETER = 20
# Half of the layers' outputs, in 16 bits, wait for the backward pass.
_BYTES_PER_VALUE = 1
_MOST_ENLARGED_FOR_CROPS = 1.7
_COST_OF_A_HEAD = 0.005
LEAST_IMAGES_FOR_BATCH_NORM = 32
"""With fewer images in a pass, GPUs pool the statistics of batch norm."""
_MOST_RESCALED = 4
FAMILIAR_IMAGES = 200
"""`unfamiliar` is fitted to at least so many images: the validation set, and then training ones."""


def decode_data(
    spec: Spec, on_progress: OnProgress = quietly, cluster: Cluster | None = None
) -> DecodedData:
    """Return the spec's images, decoded at a size that suits its model."""
    return load_decoded(spec.data, largest_side(spec), on_progress, spec.task, cluster)


def plan_run(spec: Spec, dataset: DataSplits, *, is_new: bool = True) -> RunPlan:
    """Summarise the data and the layers of a run, without training it.

    Only a new run looks at `model.from_run`, as a stored one has weights of its own.
    """
    data = summarise(dataset, largest_side(spec))
    if is_new and spec.model.from_run:
        # The weights expect pixels that are scaled as they were in that run.
        card = earlier_card(spec.model)
        data = data.model_copy(update={"target_scaling": _inherited_scaling(data, card)})
        channels = {card.shape[0], data.shape[0]}
        if len(channels) == 1 or not any(map(are_bands, channels)):
            data = data.model_copy(update={"mean": card.mean, "std": card.std})
    _require_fit_for_task(spec.train, data)
    for fold in range(2, spec.data.open_folds + 1) if is_new else ():
        try:
            _require_fit_for_task(
                spec.train, data.model_copy(update=counts_of(dataset.for_fold(fold)))
            )
        except SpecError as error:
            raise SpecError(error.path, f"in fold {fold}, {error.problem}") from None
    if spec.model.auto:
        return RunPlan(name=spec.name, data=data, layers=[], parameters=0)
    model_plan = plan_trainable_model(spec, data)
    if is_new and spec.model.from_run:
        from orchestrator.training.earlier_run import require_fitting_weights  # It needs PyTorch.

        require_fitting_weights(model_plan, data)
    return RunPlan(
        name=spec.name, data=data, layers=model_plan.rows, parameters=model_plan.parameters
    )


def plan_trainable_model(
    spec: Spec, data: DataSummary, workers: int = 1, device: str = "cpu"
) -> ModelPlan:
    """Plan the spec's model, or raise `SpecError` if it cannot train on this data and hardware."""
    model_plan = plan_model(spec.model, data.shape, len(data.classes))
    if spec.model.linear_probe:
        from orchestrator.models.backbones import structure_of  # This imports PyTorch.

        if not structure_of(spec.model).has_linear_head:
            advice = "it needs a backbone that ends in one dense layer; use model.freeze_epochs"
            raise SpecError("model.linear_probe", advice)
    _require_fit_for_task(spec.train, data)
    for epoch in (1, *(change.epoch for change in spec.changes)):
        _check_norms(model_plan, spec_at(spec, epoch).train, data.count("train"), workers, device)
    return model_plan


def _inherited_scaling(data: DataSummary, card: ModelCard) -> TargetScaling | None:
    """A target keeps its earlier scaling, as it keeps its row of the head, if that still fits."""
    own, earlier = data.target_scaling, card.target_scaling
    if not (own and earlier):
        return own
    pairs = dict(zip(data.classes, zip(own.mean, own.std, strict=True), strict=True))
    for name, old_mean, old_std in zip(card.classes, earlier.mean, earlier.std, strict=True):
        new_mean, new_std = pairs.get(name, (math.inf, 0))
        is_near = abs(new_mean - old_mean) < _MOST_RESCALED * old_std
        if is_near and 1 / _MOST_RESCALED < new_std / old_std < _MOST_RESCALED:
            pairs[name] = old_mean, old_std
    mean, std = zip(*(pairs[name] for name in data.classes), strict=True)
    return TargetScaling(mean=list(mean), std=list(std))


def _require_fit_for_task(train: TrainSpec, data: DataSummary) -> None:
    if train.metric not in ("auto", *(metrics := METRICS[data.task])):
        raise SpecError("train.metric", f"the {data.task} task has only {', '.join(metrics)}")
    for key in ("class_weights", "label_smoothing") if data.task == "regression" else ():
        if getattr(train, key):
            raise SpecError(f"train.{key}", "is for classes and tags, and not for regression")
    require_possible(train.operating_point, data)
    weights = train.class_weights
    if isinstance(weights, dict) and (unknown := min(weights.keys() - data.classes, default=None)):
        hint = suggest(unknown, data.classes)
        raise SpecError(f"train.class_weights.{unknown}", f"the data has no such class; {hint}")
    counts, images = data.class_counts["validation"], data.count("validation")
    if train.metric == "auc" and not any(0 < count < images for count in counts):
        raise SpecError("train.metric", "AUC needs validation images with different labels")


def largest_side(spec: Spec) -> int:
    """Return the side to which pictures are shrunk, unless the spec gives their size."""
    if not spec.model.backbone or spec.data.size or spec.data.is_built_in:
        return USUAL_SIDE
    from orchestrator.models.backbones import backbone_side  # This imports PyTorch.

    if spec.model.trainable_blocks is not None and not spec.data.augment:
        # The pixels are read only once, so all input sizes can share one decoded copy.
        return max(backbone_side(spec.model), USUAL_SIDE)
    # The smallest random crop should still have a pixel for each of the network's.
    area = math.prod(each.area for each in spec.data.augment if isinstance(each, Crop))
    return round(backbone_side(spec.model) * min(area**-0.5, _MOST_ENLARGED_FOR_CROPS))


def _check_norms(
    model_plan: ModelPlan, train: TrainSpec, images: int, workers: int, device: str
) -> None:
    smallest_pass = min(batch_sizes(images, train.batch_size)) // train.accumulate
    # GPUs pool their statistics, but in mixed precision mismatch the exchange on an empty pass.
    sharing = workers if device == "cuda" else 1
    for norm in model_plan.norms:
        needed = 2 if norm.is_flat else int(sharing > 1)
        if smallest_pass < math.ceil(needed / sharing) * workers:
            raise SpecError(
                norm.path,
                "batch norm needs at least two images in every pass, and one for each GPU; raise "
                "train.batch_size, or lower train.accumulate or resources.workers",
            )


def forward_passes(spec: Spec, model_plan: ModelPlan, epoch: int) -> tuple[float, float]:
    """Estimate what it costs to train on an image in an epoch, and to validate one.

    The unit is a forward pass through the whole network, and a backward pass costs two of those.
    """
    if (blocks := spec.model.blocks_trained(epoch)) is None:
        return 3, 1
    if epoch == 1 and (spec.model.linear_probe or not blocks):
        return 1, 1
    trained = min(max(blocks / model_plan.blocks, _COST_OF_A_HEAD), 1)
    return (1 + 2 * trained, 1) if spec.data.augment else (3 * trained, trained)


def later_work(spec: Spec, model_plan: ModelPlan, epoch: int, epochs: float) -> float | None:
    """Return the work that follows an epoch as a multiple of that epoch's, if that can be told."""
    if epoch > (head_epochs := spec.model.head_epochs):
        return epochs - epoch
    stages = epoch, head_epochs, head_epochs + 1
    now, frozen, unfrozen = (forward_passes(spec, model_plan, each)[0] for each in stages)
    if now < 1:
        return None  # The speed of reading cached features says nothing about the later epochs.
    frozen_epochs, unfrozen_epochs = min(head_epochs, epochs) - epoch, max(epochs - head_epochs, 0)
    return (frozen_epochs * frozen + unfrozen_epochs * unfrozen) / now


def least_bytes(model_plan: ModelPlan, images: int) -> int:
    """Return a lower bound on the memory for training with so many images in a pass."""
    return (
        model_plan.parameters * _BYTES_PER_PARAMETER + images * model_plan.values * _BYTES_PER_VALUE
    )


def images_per_pass(train: TrainSpec, train_count: int, workers: int) -> int:
    """Return the most images that one worker puts through one forward pass."""
    return math.ceil(min(train.batch_size, train_count) / (workers * train.accumulate))


def require_fit(model_plan: ModelPlan, images: int, memory: int) -> None:
    """Raise `SpecError`, naming the value to change, if training cannot fit in `memory` bytes."""
    needed = least_bytes(model_plan, images)
    if needed <= memory:
        return
    shortfall = f"needs at least {needed / 1e9:,.1f} GB, and a worker has {memory / 1e9:,.1f} GB"
    if least_bytes(model_plan, 1) > memory:
        raise SpecError(f"model.{model_plan.model.kind}", f"training this network {shortfall}")
    raise SpecError("train.batch_size", f"this batch {shortfall}; train.accumulate splits it")
