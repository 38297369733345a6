"""Declares the `data` section and its augmentations."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from orchestrator.spec.base import (
    Count,
    Fraction,
    KeyedVariant,
    Positive,
    Section,
    Text,
    Whole,
    one_of,
    option,
    problem,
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
OwnName = Literal["folder", "csv", "npz", "idx", "parquet", "webdataset", "archive"]
TaskName = Literal["multiclass", "multilabel", "regression"]
TaskChoice = Literal["auto", TaskName]
Resize = Literal["stretch", "crop", "pad"]
PixelOrder = Literal["interleaved", "planes"]
FourthChannel = Literal["alpha", "drop", "band"]
Scaling = Literal["auto", "unit", "center", "standardize"]

DATA_PATHS = ("path", "test_path", "picture_folder")
COLUMNS = ("label_column", "path_column", "group_column", "split_column")
MAX_SIDE = 4096
MAX_CHANNELS = 256
Side = Annotated[Count, Field(le=MAX_SIDE)]


class Translate(KeyedVariant):
    """Shifts each training image by a random amount."""

    kind: Literal["translate"] = "translate"
    shorthand = "share"
    share: Fraction = option(0.1, "The largest shift, as a fraction of the side.")


class Rotate(KeyedVariant):
    """Rotates each training image by a random angle."""

    kind: Literal["rotate"] = "rotate"
    shorthand = "degrees"
    degrees: float = option(10, "The largest angle, either way.", ge=0, le=180)


class Scale(KeyedVariant):
    """Zooms each training image in or out by a random amount."""

    kind: Literal["scale"] = "scale"
    shorthand = "share"
    share: Fraction = option(0.1, "The largest change of size, either way.")


class Flip(KeyedVariant):
    """Mirrors half of the training images or, under `test_augment`, adds a mirrored view."""

    kind: Literal["flip"] = "flip"
    shorthand = "direction"
    direction: Literal["horizontal", "vertical"] = "horizontal"
    alternate: bool = option(False, "Mirror each image in every second epoch, and not by chance.")


class Crop(KeyedVariant):
    """Enlarges a random part of each training image to the whole."""

    kind: Literal["crop"] = "crop"
    shorthand = "area"
    area: float = option(0.35, "The smallest fraction that is kept.", gt=0, le=1)
    aspect: float = option(4 / 3, "The most that it is stretched.", ge=1, le=4)


class Jitter(KeyedVariant):
    """Changes the colours of each training image at random."""

    kind: Literal["jitter"] = "jitter"
    shorthand = "strength"
    strength: Fraction = option(0.2, "The largest change of brightness, contrast and saturation.")
    hue: float = option(0.0, "The largest shift of hue; 0.5 is half the circle.", ge=0, le=0.5)


class Elastic(KeyedVariant):
    """Bends the image smoothly, as handwriting and tissue vary."""

    kind: Literal["elastic"] = "elastic"
    shorthand = "share"
    share: Fraction = option(0.06, "The largest move, as a fraction of the side.")


class Erase(KeyedVariant):
    """Blanks a random rectangle in some of the training images."""

    kind: Literal["erase"] = "erase"
    shorthand = "probability"
    probability: float = Field(default=0.5, ge=0, le=1)
    area: Fraction = option(0.25, "The largest fraction that is blanked.")


class Mix(KeyedVariant):
    """Blends in another image (mixup) or pastes in a patch of it (cutmix), and its label too."""

    kind: Literal["mixup", "cutmix"]
    shorthand = "probability"
    probability: float = Field(default=0.5, ge=0, le=1)
    alpha: Positive = option(1.0, "The mixing ratio is drawn from Beta(alpha, alpha).")


class ShiftedViews(KeyedVariant):
    """Adds views that are shifted by whole pixels, under `test_augment`."""

    kind: Literal["shift"] = "shift"
    shorthand = "pixels"
    pixels: Annotated[Count, Field(le=32)] = 1


Warp = Translate | Rotate | Scale | Flip | Crop
Augmentation = Warp | Elastic | Jitter | Erase | Mix
WrittenAugmentation = Annotated[Augmentation, *one_of(Augmentation, "transform")]
View = Flip | ShiftedViews
WrittenView = Annotated[View, *one_of(View, "view")]

_ONLY_FOR = {
    **dict.fromkeys(("test_path", "class_names", "tag_separator"), get_args(OwnName)),
    **dict.fromkeys(("layout", "label_file", "label_pattern"), ("folder",)),
    "exclude": ("folder", "parquet", "webdataset"),
    "pixel_range": get_args(OwnName),
    "pixel_order": ("csv", "npz", "folder"),
    "picture_folder": ("csv", "folder"),
    "column_order": ("csv", "folder"),
    # A folder may have its labels in a table.
    **dict.fromkeys(COLUMNS, ("csv", "folder", "parquet", "webdataset")),
}
# An archive may hold any of the other sources.
ONLY_FOR = {key: tuple(dict.fromkeys((*each, "archive"))) for key, each in _ONLY_FOR.items()}


class DataSpec(Section):
    """Says where the images are, and how they are read, split, scaled and augmented."""

    source: Literal[BuiltInName, OwnName]
    path: Text | None = option(None, "The source's file or folder.")
    test_path: Text | None = option(None, "A second file or folder, for testing.")
    layout: Text | None = option(None, "What each level of folders means, such as SPLIT/CLASS.")
    exclude: list[Text] | None = option(None, "Paths to leave out, as patterns such as '*_gt.png'.")
    class_names: list[Text] | dict[str, Text] | None = option(
        None, "The names of the labels 0, 1, 2, ...; or new names by label."
    )
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = option(
        None, "A side, or [height, width]. Worked out unless given."
    )
    channels: Annotated[Count, Field(le=MAX_CHANNELS)] | None = None
    resize: Resize = "stretch"
    pixel_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = option(
        None, "In arrays and bands, the values of black and white."
    )
    band_ranges: list[Annotated[list[float], Field(min_length=2, max_length=2)]] | None = option(
        None, "Black and white for each band that has more than 8 bits."
    )
    pixel_order: PixelOrder | None = option(None, "How the colours lie in a flat RGB row.")
    column_order: Literal["name", "position"] | None = option(
        None, "What orders a CSV's pixel columns. By default, their names."
    )
    bits: Annotated[Count, Field(le=31)] | None = option(None, "The bits that 16-bit pictures use.")
    fourth_channel: FourthChannel | None = option(None, "Transparency, or a band to keep or drop.")
    near_copies: bool = option(True, "Whether re-encoded and resized images count as copies too.")
    skip_unreadable: bool = False
    cache: Literal["auto", "raw", "compact"] = option(
        "auto", "Whether pixels are cached as they are, or as JPEG. auto is JPEG for large sets."
    )
    label_file: Text | None = option(None, "The table inside a folder that has the labels.")
    label_pattern: Text | None = option(None, "A regex whose group is the label in a file's name.")
    label_column: Text | Annotated[list[Text], Field(min_length=1)] | None = option(
        None, "The column of the labels; or one column for each class, tag or number."
    )
    tag_separator: Text | None = option(None, "What stands between the tags in one label.")
    path_column: Text | None = None
    group_column: Text | Literal[False] | None = option(None, "Its groups each stay in one split.")
    split_column: Text | Literal[False] | None = None
    picture_folder: Text | None = option(None, "Where a CSV's paths start.")
    test_share: float = option(0.1, "The fraction held out, without a test split.", gt=0, lt=1)
    validation: float = option(0.1, "The fraction of training images held out.", gt=0, lt=1)
    folds: Annotated[Count, Field(ge=2, le=20)] | None = option(
        None, "Cross-validate: each of this many parts is the validation split in turn."
    )
    fold: Count | None = option(None, "Train only on this one of the folds, counted from 1.")
    split_seed: Whole = option(0, "Seeds the split, so that runs with any `seed` share it.")
    limit: Count | None = option(None, "Use only this many training images, validation included.")
    leave_out: Text | None = option(None, "A file that lists images to drop after splitting.")
    test: bool = option(True, "Whether the final model is scored on the test set.")
    scaling: Scaling = option("auto", "auto is a pretrained backbone's own, or else standardize.")
    augment: list[WrittenAugmentation] = option([], "Random changes to the training images.")
    test_augment: list[WrittenView] = option([], "Views whose answers are averaged.", max_length=4)

    @property
    def is_built_in(self) -> bool:
        """Says whether the source is a dataset that is known by name, such as `mnist`."""
        return self.source in get_args(BuiltInName)

    @property
    def open_folds(self) -> int:
        """Counts the folds to train on. That is 1 without `folds`, or once `fold` picks one."""
        return self.folds if self.folds and not self.fold else 1

    @property
    def sides(self) -> tuple[int, int] | None:
        """Returns `size` as (height, width), if it is given."""
        if isinstance(self.size, int):
            return self.size, self.size
        return (self.size[0], self.size[1]) if self.size else None

    @model_validator(mode="after")
    def _options_suit_the_source(self) -> Self:
        if not self.is_built_in and self.path is None:
            raise problem(f"source: {self.source} needs a path", "source")
        if self.is_built_in and self.cache == "compact":
            raise problem("a built-in dataset is always cached raw", "cache")
        for key, sources in ONLY_FOR.items():
            if getattr(self, key) and self.source not in sources:
                raise problem(f"is only for the sources {', '.join(sources)}", key)
        if self.fold and self.fold > (self.folds or 0):
            raise problem(f"needs data.folds to be at least {max(self.fold, 2)}", "fold")
        steps = self.layout.strip("/").split("/") if self.layout else ["CLASS"]
        if steps.count("CLASS") != 1 or steps.count("SPLIT") > 1:
            raise problem(
                "expected folder levels with one CLASS, such as SPLIT/CLASS or CLASS/images",
                "layout",
            )
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise problem("expected [black, white], with black below white", "pixel_range")
        if any(black >= white for black, white in self.band_ranges or ()):
            raise problem("expected [black, white] for each band, black below white", "band_ranges")
        return self
