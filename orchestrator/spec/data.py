"""The `data` section and its augmentations."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.spec.base import (
    Count,
    Keyed,
    Positive,
    Section,
    Share,
    Text,
    Whole,
    problem,
    read_keyed,
)

BuiltInName = Literal[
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
OwnName = Literal["folder", "csv", "npz", "idx"]
Resize = Literal["stretch", "crop", "pad"]
PixelOrder = Literal["interleaved", "planes"]
FourthChannel = Literal["alpha", "drop"]
Scaling = Literal["auto", "unit", "center", "standardize"]


DATA_PATHS = ("path", "test_path", "picture_folder")
COLUMNS = ("label_column", "path_column", "group_column", "split_column")
MAX_SIDE = 4096
Side = Annotated[Count, Field(le=MAX_SIDE)]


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


class Crop(Keyed):
    """A random part of the image, enlarged to the whole."""

    kind: Literal["crop"] = "crop"
    shorthand = "area"
    area: float = Field(default=0.35, gt=0, le=1, description="The smallest share that is kept.")
    aspect: float = Field(default=4 / 3, ge=1, le=4, description="The most that it is stretched.")


class Jitter(Keyed):
    kind: Literal["jitter"] = "jitter"
    shorthand = "strength"
    strength: Share = Field(
        default=0.2, description="The largest change of brightness, contrast and saturation."
    )
    hue: float = Field(default=0.0, ge=0, le=0.5, description="The largest turn; 0.5 is half way.")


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
    pixels: Annotated[Count, Field(le=32)] = 1


Warp = Translate | Rotate | Scale | Flip | Crop
Augmentation = Warp | Elastic | Jitter | Erase | Mix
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


ONLY_FOR = {
    **dict.fromkeys(("test_path", "class_names"), get_args(OwnName)),
    **dict.fromkeys(("layout", "exclude"), ("folder",)),
    "pixel_range": ("csv", "npz", "idx"),
    "pixel_order": ("csv", "npz"),
    **dict.fromkeys(("picture_folder", "column_order"), ("csv",)),
    # A folder may have its labels in a metadata.csv.
    **dict.fromkeys(COLUMNS, ("csv", "folder")),
}


class DataSpec(Section):
    source: Literal[BuiltInName, OwnName]
    path: Text | None = Field(default=None, description="The source's file or folder.")
    test_path: Text | None = Field(default=None, description="More of the source, for testing.")
    layout: Text | None = Field(
        default=None, description="What each level of folders means, such as SPLIT/CLASS."
    )
    exclude: list[Text] | None = Field(
        default=None, description="Folders or files to leave out, as patterns such as '*_gt.png'."
    )
    class_names: list[Text] | dict[str, Text] | None = Field(
        default=None, description="The names of the labels 0, 1, 2, ...; or new names by label."
    )
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = Field(
        default=None, description="A side, or [height, width]. Worked out unless given."
    )
    channels: Literal[1, 3] | None = None
    resize: Resize = "stretch"
    pixel_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = Field(
        default=None, description="In arrays, the values of black and white."
    )
    pixel_order: PixelOrder | None = Field(
        default=None, description="How the colours lie in a flat row of RGB values."
    )
    column_order: Literal["name", "position"] | None = Field(
        default=None, description="What orders a CSV's pixel columns. By default, their names."
    )
    bits: Annotated[Count, Field(le=31)] | None = Field(
        default=None, description="Those that 16-bit pictures really use."
    )
    fourth_channel: FourthChannel | None = Field(
        default=None, description="Whether it is transparency, or a band that is left out."
    )
    near_copies: bool = Field(
        default=True, description="Whether re-encoded and resized images count as copies too."
    )
    skip_unreadable: bool = False
    label_column: Text | None = None
    path_column: Text | None = None
    group_column: Text | Literal[False] | None = Field(
        default=None, description="Its rows share a split. With false, there is none."
    )
    split_column: Text | Literal[False] | None = None
    picture_folder: Text | None = Field(default=None, description="Where a CSV's paths start.")
    test_share: float = Field(
        default=0.1, gt=0, lt=1, description="Held out of data that comes without a test split."
    )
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
    scaling: Scaling = Field(
        default="auto", description="auto is a pretrained backbone's own, or else standardize."
    )
    augment: list[WrittenAugmentation] = Field(default_factory=list)
    test_augment: list[WrittenView] = Field(
        default_factory=list, max_length=4, description="Views whose answers are averaged."
    )

    @property
    def is_built_in(self) -> bool:
        return self.source in get_args(BuiltInName)

    @property
    def sides(self) -> tuple[int, int] | None:
        if isinstance(self.size, int):
            return self.size, self.size
        return (self.size[0], self.size[1]) if self.size else None

    @model_validator(mode="after")
    def _options_suit_the_source(self) -> Self:
        if not self.is_built_in and self.path is None:
            raise problem(f"source: {self.source} needs a path", "source")
        for key, sources in ONLY_FOR.items():
            if getattr(self, key) and self.source not in sources:
                raise problem(f"is only for the sources {', '.join(sources)}", key)
        steps = self.layout.strip("/").split("/") if self.layout else ["CLASS"]
        if steps.count("CLASS") != 1 or steps.count("SPLIT") > 1:
            raise problem(
                "expected folder levels with one CLASS, such as SPLIT/CLASS or CLASS/images",
                "layout",
            )
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise problem("expected [black, white], with black below white", "pixel_range")
        return self
