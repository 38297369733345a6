"""Chooses the networks that `model: auto` tries, and the input size that the time allows each.

The order of the candidates, and the fractions of the time below, are priors. docs/studies.md
gives the measurements behind them, and the race corrects them on the user's own data.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.models.plan import group_count, plan_model
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.search import AutoPlan, Candidate
from orchestrator.spec.model import ModelSpec, Shape

if TYPE_CHECKING:
    from orchestrator.training.speed import Speed


@dataclass(frozen=True)
class KnownBackbone:
    """A pretrained network with a permissive licence, and what is known of it beforehand."""

    name: str
    cost: float
    """Its time for an image, as a multiple of ViT-S/14's at the same size."""
    sides: range
    blocks: int
    lr: float
    """AdamW's rate for the head while all layers train."""


DINOV2_B = KnownBackbone(
    "timm/vit_base_patch14_dinov2.lvd142m", 3.4, range(168, 225, 28), 12, 1.5e-5
)
DINOV2_S = KnownBackbone("timm/vit_small_patch14_dinov2.lvd142m", 1, range(84, 225, 14), 12, 2.5e-5)
CONVNEXT = KnownBackbone("timm/convnext_tiny.in12k_ft_in1k", 0.8, range(64, 225, 32), 21, 1.5e-4)
MOBILENET = KnownBackbone("timm/mobilenetv3_large_100.ra_in1k", 0.11, range(64, 225, 32), 17, 3e-4)
BACKBONES = {each.name: each for each in (DINOV2_B, DINOV2_S, CONVNEXT, MOBILENET)}

TRIAL_SECONDS = 1.0
"""What it takes to build a network and to store it."""
_RACE_FRACTION = 0.15
PASSES_OF_A_STEP = 4
"""A training step, with its update, takes about as long as this many frozen passes."""
_USUAL_SIDE = 224
# Enlarging an image of this size adds no detail, so the time is better spent on fine-tuning.
_SMALL_SIDE = 64
_TINY_SIDE = 16
_ENOUGH_FROM_SCRATCH = 5_000
# Up to this side, a larger input gains more than further training images do.
_WORTHWHILE_SIDE = 168
# The frozen pass may take this much of the time for the sake of a larger input, and this much for a
# larger network. What it leaves goes to the race and to fine-tuning.
_FRACTION_FOR_INPUT, _FRACTION_FOR_NETWORK = 0.7, 0.4
WORTHWHILE_EPOCHS = 3
_VALIDATION_FRACTION = 0.06
_LEAST_VALIDATION, _MOST_VALIDATION = 400, 2000
_SECONDS_WITHOUT_LIMIT = 300
# A small convolutional network gets through this many multiply-adds while ViT-S/14 takes an image.
_MULTIPLY_ADDS_PER_VIT = 2.5e9


def plan_auto(
    data: DataSummary,
    speed: "Speed",
    seconds: float | None,
    test_images: int,
    missing: Collection[str] = (),
) -> AutoPlan:
    """Size the candidates for so many seconds, leaving out the `missing` backbones."""
    return _Planner(data, speed, seconds, test_images).plan(missing)


def is_small(shape: Shape) -> bool:
    """Say whether images are thumbnails, such as digits or CIFAR's, and not photographs."""
    return max(shape[1:]) <= _SMALL_SIDE


def scratch_layers(shape: Shape) -> list[Any]:
    """Return a small convolutional network, whose first layer shrinks a large image."""
    stride = math.ceil(max(shape[1:]) / _SMALL_SIDE)
    side, layers = math.ceil(min(shape[1:]) / stride), list[Any]()
    for stage in range(max(1, min(4 if side > 48 else 3, side.bit_length() - 2))):
        conv = {"filters": 32 << stage, "padding": "same", "batch_norm": True, "activation": "relu"}
        first = conv | {"kernel": 2 * stride + 1, "stride": stride}
        layers += [{"conv": conv}] * 2 if stage else [{"conv": first}]
        layers.append({"max_pool": {"size": 2, "padding": "same"}})
    return [*layers, {"dense": "classes"}]


class _Planner:
    def __init__(
        self, data: DataSummary, speed: "Speed", seconds: float | None, test_images: int
    ) -> None:
        self.data, self.speed, self.test_images = data, speed, test_images
        self.images, classes = data.count("train"), len(data.classes)
        # A head hardly improves with more images than this.
        self.enough = min(self.images, max(1000, 100 * classes))
        self.least_validation = min(data.count("validation"), max(_LEAST_VALIDATION, 5 * classes))
        if seconds is None:
            usual = self._sized(DINOV2_S, _WORTHWHILE_SIDE, starts_frozen=True)
            if is_small(data.shape):
                usual = self._sized(CONVNEXT, _SMALL_SIDE, starts_frozen=False)
            seconds = max(_SECONDS_WITHOUT_LIMIT, self._whole(usual) / _FRACTION_FOR_NETWORK)
        self.seconds = seconds

    def plan(self, missing: Collection[str]) -> AutoPlan:
        wanted = self._for_thumbnails(missing) if is_small(self.data.shape) else self._for_photos()
        candidates = [each for each in wanted if each and each.backbone not in missing]
        affordable = int(_VALIDATION_FRACTION * self.seconds / candidates[0].scoring_seconds)
        validation = max(self.least_validation, min(affordable, _MOST_VALIDATION))
        return AutoPlan(
            candidates=candidates,
            seconds=self.seconds,
            race_seconds=self._race_seconds(candidates[0]),
            validation_images=min(validation, self.data.count("validation")),
        )

    def _race_seconds(self, usual_winner: Candidate) -> float:
        """The race must not take the time that the usual winner needs to see enough images."""
        passes = 1 if usual_winner.starts_frozen else PASSES_OF_A_STEP
        needed = self._seconds(usual_winner, passes * min(self.images, 3 * self.enough))
        return max(min(_RACE_FRACTION * self.seconds, self.seconds - needed), 0)

    def _for_photos(self) -> Iterator[Candidate | None]:
        yield self._largest(DINOV2_B, self._leaves_time_to_fine_tune)
        yield self._frozen(DINOV2_S)
        # However short the time, this one is a candidate.
        yield self._frozen(MOBILENET) or self._sized(MOBILENET, _SMALL_SIDE, starts_frozen=True)
        yield self._frozen(CONVNEXT, least_side=128)
        yield self._from_scratch()

    def _for_thumbnails(self, missing: Collection[str]) -> Iterator[Candidate | None]:
        channels, *sides = self.data.shape
        largest_side = 4 * max(*sides, _TINY_SIDE)
        pretrained = [
            self._largest(DINOV2_S, self._leaves_time_to_fine_tune, least_side=_WORTHWHILE_SIDE),
            self._fine_tuned(MOBILENET if CONVNEXT.name in missing else CONVNEXT, largest_side),
        ]
        is_like_digits = channels == 1 and self.images >= _ENOUGH_FROM_SCRATCH
        if is_like_digits or min(sides) < _TINY_SIDE:
            yield from (self._from_scratch(), *pretrained)
        else:
            yield from (*pretrained, self._from_scratch())

    def _frozen(self, backbone: KnownBackbone, least_side: int = 0) -> Candidate | None:
        def fits(candidate: Candidate) -> bool:
            is_needed = candidate.side <= _WORTHWHILE_SIDE or backbone is MOBILENET
            is_in_time = (
                self._seconds(candidate, self.enough) <= (1 - _RACE_FRACTION) * self.seconds
            )
            is_affordable = self._whole(candidate) <= _FRACTION_FOR_INPUT * self.seconds
            return is_affordable or (is_needed and is_in_time)

        return self._largest(backbone, fits, least_side)

    def _fine_tuned(self, backbone: KnownBackbone, largest_side: int) -> Candidate | None:
        def fits(candidate: Candidate) -> bool:
            if candidate.side == _SMALL_SIDE:
                return self._seconds(candidate, PASSES_OF_A_STEP * self.enough) <= self.seconds
            return candidate.side <= largest_side and self._whole(candidate) <= self.seconds

        return self._largest(backbone, fits, starts_frozen=False)

    def _largest(
        self,
        backbone: KnownBackbone,
        fits: Callable[[Candidate], bool],
        least_side: int = 0,
        *,
        starts_frozen: bool = True,
    ) -> Candidate | None:
        sides = (side for side in reversed(backbone.sides) if side >= least_side)
        sized = (self._sized(backbone, side, starts_frozen=starts_frozen) for side in sides)
        return next(filter(fits, sized), None)

    def _sized(self, backbone: KnownBackbone, side: int, *, starts_frozen: bool) -> Candidate:
        cost = backbone.cost * (side / _USUAL_SIDE) ** 2 * group_count(self.data.shape[0])
        return self._candidate(backbone.name, side, cost, starts_frozen)

    def _from_scratch(self) -> Candidate:
        shape, classes = self.data.shape, len(self.data.classes)
        model = ModelSpec.model_validate({"layers": scratch_layers(shape)})
        cost = plan_model(model, shape, classes).multiply_adds / _MULTIPLY_ADDS_PER_VIT
        return self._candidate(None, max(shape[1:]), cost, starts_frozen=False)

    def _candidate(
        self, backbone: str | None, side: int, cost: float, starts_frozen: bool
    ) -> Candidate:
        return Candidate(
            backbone=backbone,
            side=side,
            starts_frozen=starts_frozen,
            forward_seconds=cost * self.speed.forward,
            scoring_seconds=cost * self.speed.scoring,
        )

    def _leaves_time_to_fine_tune(self, candidate: Candidate) -> bool:
        return self._whole(candidate) <= _FRACTION_FOR_NETWORK * self.seconds

    def _whole(self, candidate: Candidate) -> float:
        """Estimate the time for one frozen pass over all images, or for a few epochs."""
        passes = 1 if candidate.starts_frozen else PASSES_OF_A_STEP * WORTHWHILE_EPOCHS
        return self._seconds(candidate, passes * self.images)

    def _seconds(self, candidate: Candidate, passes: int) -> float:
        """Estimate the time for so many forward passes, one validation and the test."""
        fast = (passes + self.least_validation) * candidate.forward_seconds
        return TRIAL_SECONDS + fast + self.test_images * candidate.scoring_seconds
