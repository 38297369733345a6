"""The `data` section and its augmentations."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from orchestrator.spec.base import Count, Keyed, Positive, Section, Share, Text, Whole, read_keyed

SourceName = Literal[
    "mnist",
    "fashion_mnist",
    "kmnist",
    "emnist",
    "emnist_byclass",
    "emnist_bymerge",
    "emnist_digits",
    "emnist_letters",
    "emnist_mnist",
    "cifar10",
    "cifar100",
    "svhn",
]
Scaling = Literal["unit", "center", "standardize"]


class Translate(Keyed):
    kind: Literal["translate"] = "translate"
    shorthand = "share"
    share: Share = Field(default=0.1, description="The largest shift, as a share of the side.")


class Rotate(Keyed):
    kind: Literal["rotate"] = "rotate"
    shorthand = "degrees"
    degrees: float = Field(default=10, ge=0, le=180, description="The largest turn, either way.")


class Scale(Keyed):
    kind: Literal["scale"] = "scale"
    shorthand = "share"
    share: Share = Field(default=0.1, description="The largest change of size, either way.")


class Flip(Keyed):
    kind: Literal["flip"] = "flip"
    shorthand = "direction"
    direction: Literal["horizontal", "vertical"] = "horizontal"


class Elastic(Keyed):
    """Bends the image smoothly, as handwriting and tissue vary."""

    kind: Literal["elastic"] = "elastic"
    shorthand = "share"
    share: Share = Field(default=0.06, description="The largest move, as a share of the side.")


class Erase(Keyed):
    kind: Literal["erase"] = "erase"
    shorthand = "probability"
    probability: float = Field(default=0.5, ge=0, le=1)
    area: Share = Field(default=0.25, description="The largest share of the image that is blanked.")


class Mix(Keyed):
    """Blends in another image (mixup) or pastes in a patch of it (cutmix), and its label too."""

    kind: Literal["mixup", "cutmix"]
    shorthand = "probability"
    probability: float = Field(default=0.5, ge=0, le=1)
    alpha: Positive = Field(default=1.0, description="The share is drawn from Beta(alpha, alpha).")


class Shift(Keyed):
    kind: Literal["shift"] = "shift"
    shorthand = "pixels"
    pixels: Count = Field(default=1, le=32)


Warp = Translate | Rotate | Scale | Flip
Augmentation = Warp | Elastic | Erase | Mix
WrittenAugmentation = Annotated[
    Augmentation,
    Field(discriminator="kind"),
    BeforeValidator(lambda value: read_keyed(value, Augmentation, "transform")),
]
View = Flip | Shift
WrittenView = Annotated[
    View,
    Field(discriminator="kind"),
    BeforeValidator(lambda value: read_keyed(value, View, "view")),
]


class DataSpec(Section):
    source: SourceName
    path: Text | None = Field(default=None, description="A folder that holds the source's files.")
    validation: float = Field(
        default=0.1, gt=0, lt=1, description="The share of the training images that is held out."
    )
    split_seed: Whole = Field(
        default=0, description="Apart from `seed`, so that runs share one split."
    )
    limit: Count | None = Field(
        default=None, description="Use only this many training images, the held-out ones included."
    )
    test: bool = Field(
        default=True, description="Whether the final model is scored on the test set."
    )
    scaling: Scaling = "standardize"
    augment: list[WrittenAugmentation] = Field(default_factory=list)
    test_augment: list[WrittenView] = Field(
        default_factory=list, max_length=4, description="Views whose answers are averaged."
    )
