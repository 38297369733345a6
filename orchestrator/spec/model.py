"""The `model` section, and the layers that it can list.

To add a layer, subclass `BaseLayer`, add the class to the union `Layer`, and give it a case in
`models.layers.make_module`. Nothing here may import PyTorch, so that `check` starts quickly.
"""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from orchestrator.errors import InputError
from orchestrator.spec.base import (
    Count,
    Fraction,
    KeyedVariant,
    Section,
    Text,
    Whole,
    one_of,
    option,
    problem,
)
from orchestrator.spec.data import Side

Shape = tuple[int, ...]
ActivationName = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "softmax"]
Init = Literal[
    "auto", "he", "he_uniform", "glorot", "glorot_normal", "lecun", "pytorch", "identity"
]


class BaseLayer(KeyedVariant):
    """A layer's options and arithmetic. By default it keeps the shape and has no parameters.

    A shape is that of one image: (channels, height, width), or (features,) once it is flat.
    """

    def output_shape(self, input: Shape, classes: int) -> Shape:
        """Returns the shape that the layer gives, or raises `InputError` if it cannot take this."""
        return input

    def parameter_count(self, input: Shape, output: Shape) -> int:
        """Counts the values that the layer learns."""
        return 0

    def multiply_adds(self, input: Shape, output: Shape) -> int:
        """Counts the work for one image, from which the number of workers is chosen."""
        return 0

    def details(self) -> list[str]:
        """Lists what the layer table shows beside the name, such as "3x3" and "stride 2"."""
        return []


class MatrixLayer(BaseLayer):
    """A layer that multiplies its input by a weight matrix, which `init` draws."""

    batch_norm: bool = option(False, "Normalise before the activation; drops the bias.")
    activation: ActivationName | Literal["none"] = "none"
    bias: bool = True
    init: Init | None = option(None, "Overrides model.init for this layer.")

    def fan_in(self, input: Shape) -> int:
        """Counts the inputs from which each output is computed."""
        return input[0]

    def parameter_count(self, input: Shape, output: Shape) -> int:
        return (self.fan_in(input) + self.bias) * output[0]

    def multiply_adds(self, input: Shape, output: Shape) -> int:
        return self.fan_in(input) * math.prod(output)


class Conv(MatrixLayer):
    """Applies a 2-D convolution with a square kernel."""

    kind: Literal["conv"] = "conv"
    shorthand = "filters"
    filters: Count | Literal["same", "classes"] = Field(description="same: as many as its input.")
    kernel: Count = 3
    stride: Count = 1
    padding: Literal["valid", "same"] | Whole = "valid"

    def output_shape(self, input: Shape, classes: int) -> Shape:
        named = {"same": input[0], "classes": classes}
        filters = self.filters if isinstance(self.filters, int) else named[self.filters]
        return filters, *_output_sides(input, self.kernel, self.stride, self.padding)

    def fan_in(self, input: Shape) -> int:
        return input[0] * self.kernel**2

    def details(self) -> list[str]:
        return _window_details(self.kernel, self.stride if self.stride > 1 else None, self.padding)


class Dense(MatrixLayer):
    """Connects every input to every unit. An image is flattened first."""

    kind: Literal["dense"] = "dense"
    shorthand = "units"
    units: Count | Literal["classes"]

    def output_shape(self, input: Shape, classes: int) -> Shape:
        return (classes if self.units == "classes" else self.units,)


class Pool(BaseLayer):
    """Takes the maximum or the mean of each square window."""

    kind: Literal["max_pool", "avg_pool"]
    shorthand = "size"
    size: Count = 2
    stride: Count | None = option(None, "Defaults to the size.")
    padding: Literal["valid", "same"] = "valid"

    def output_shape(self, input: Shape, classes: int) -> Shape:
        stride = self.stride or self.size
        if self.padding == "same" and stride == 1 and self.size % 2 == 0:
            raise InputError("same padding with a stride of 1 needs an odd size")
        return input[0], *_output_sides(input, self.size, stride, self.padding)

    def details(self) -> list[str]:
        return _window_details(self.size, self.stride, self.padding)


class GlobalPool(BaseLayer):
    """Reduces each channel to its mean or its maximum."""

    kind: Literal["global_pool"] = "global_pool"
    shorthand = "mode"
    mode: Literal["avg", "max"] = "avg"

    def output_shape(self, input: Shape, classes: int) -> Shape:
        return require_image(input)[:1]

    def details(self) -> list[str]:
        return [self.mode]


class BatchNorm(BaseLayer):
    """Normalises each channel over the batch, and learns a scale and a shift for it."""

    kind: Literal["batch_norm"] = "batch_norm"
    shorthand = "momentum"
    momentum: float = option(0.1, "A new batch's weight in the running statistics.", gt=0, le=1)

    def parameter_count(self, input: Shape, output: Shape) -> int:
        return 2 * input[0]

    @model_validator(mode="after")
    def _is_not_keras_momentum(self) -> Self:
        if self.momentum > 0.5:
            mirrored = f"Keras's {self.momentum:g} is {1 - self.momentum:g} here"
            raise problem(f"momentum is the new batch's weight, up to 0.5; {mirrored}", "momentum")
        return self


class Dropout(BaseLayer):
    """Zeroes a random fraction of the values, or of the whole channels, during training."""

    kind: Literal["dropout", "channel_dropout"]
    shorthand = "rate"
    rate: Fraction

    def output_shape(self, input: Shape, classes: int) -> Shape:
        return require_image(input) if self.kind == "channel_dropout" else input

    def details(self) -> list[str]:
        return [f"{self.rate:.3g}"]


class Flatten(BaseLayer):
    """Turns an image into one row of values."""

    kind: Literal["flatten"] = "flatten"

    def output_shape(self, input: Shape, classes: int) -> Shape:
        return (math.prod(input),)


class Activation(BaseLayer):
    """Applies an activation function. Its name alone, such as `relu`, is a layer too."""

    kind: Literal["activation"] = "activation"
    shorthand = "name"
    aliases = get_args(ActivationName)
    name: ActivationName


class Repeat(KeyedVariant):
    """Repeats its layers. Each copy has its own weights."""

    kind: Literal["repeat"] = "repeat"
    times: Count
    layers: "Layers"


class Residual(BaseLayer):
    """Adds its input to the output of its layers, through a 1x1 projection if shapes differ."""

    kind: Literal["residual"] = "residual"
    shorthand = "layers"
    layers: "Layers"
    activation: ActivationName | Literal["none"] = option("none", "Follows the sum.")


Layer = Conv | Dense | Pool | GlobalPool | BatchNorm | Dropout | Flatten | Activation | Residual
Layers = Annotated[
    list[Annotated[Layer | Repeat, *one_of(Layer | Repeat, "layer")]], Field(min_length=1)
]


def require_image(input: Shape) -> Shape:
    """Refuses a flat input, for a layer that needs a height and a width."""
    if len(input) == 1:
        raise InputError(f"needs an image, but its input is already flat ({input[0]} values)")
    return input


def _output_sides(input: Shape, window: int, stride: int, padding: str | int) -> Shape:
    require_image(input)
    if padding == "same":
        return tuple(math.ceil(side / stride) for side in input[1:])
    margin = padding if isinstance(padding, int) else 0
    sides = tuple((side + 2 * margin - window) // stride + 1 for side in input[1:])
    if min(sides) < 1:
        raise InputError(
            f"its input is {'x'.join(map(str, input))}, too small for a {window}x{window} window; "
            f"use `padding: same`, or fewer layers that shrink the image"
        )
    return sides


def _window_details(size: int, stride: int | None, padding: str | int) -> list[str]:
    details = [f"{size}x{size}", f"stride {stride}"] if stride else [f"{size}x{size}"]
    return details if padding == "valid" else [*details, f"padding {padding}"]


FINE_TUNING = ("linear_probe", "freeze_epochs", "trainable_blocks", "freeze_batch_norm")
_OPTIONS = {
    "layers": ("init", "from_run"),
    "backbone": ("pretrained", "input_size", "interpolation", "args", "from_run", *FINE_TUNING),
    "module": ("args", "from_run"),
    "auto": (),
}
# The earlier run supplies the network, which may turn out to be a backbone.
_OPTIONS_OF_A_RUN = ("input_size", *FINE_TUNING)


class ModelSpec(Section):
    """Describes the network: `auto`, a list of `layers`, a `backbone`, or your own `module`."""

    auto: bool = option(False, "Choose the network and its recipe. Written as `model: auto`.")
    layers: Layers | None = None
    init: Init = option("auto", "auto suits each layer to the activation after it.")
    backbone: Text | None = option(None, "A torchvision or timm classifier.")
    pretrained: bool = True
    input_size: Side | None = option(None, "Defaults to the backbone's own.")
    interpolation: Literal["auto", "bilinear", "bicubic"] | None = option(
        None, "How images are resized to input_size. Defaults to auto, the backbone's own."
    )
    linear_probe: bool | Count = option(
        False, "Epoch 1 fits the head, on all or so many images. Defaults to true if pretrained."
    )
    freeze_epochs: Whole = option(0, "At first, only the head is trained.")
    trainable_blocks: Whole | None = option(None, "Train only the head and so many last blocks.")
    freeze_batch_norm: bool = option(
        False, "Keep the pretrained statistics. Defaults to true along with the default lr."
    )
    module: Text | None = option(None, "Your own nn.Module: file.py:Class.")
    args: dict[str, Any] = option({}, "Arguments for its constructor.")
    from_run: Text | None = option(None, "Start from this run's network and weights.")

    @property
    def kind(self) -> str:
        """Says which of "layers", "backbone", "module" and "auto" is given, or else "from_run"."""
        return next((kind for kind in _OPTIONS if getattr(self, kind)), "from_run")

    @property
    def module_file(self) -> str:
        """Returns the file of `module`, without the name of the class."""
        return str(self.module).rpartition(":")[0]

    @property
    def is_fine_tuned(self) -> bool:
        """Says whether this is a backbone that starts from trained weights."""
        return bool(self.backbone and (self.pretrained or self.from_run))

    @property
    def head_epochs(self) -> int:
        """Counts the first epochs, in which only the head is trained."""
        return max(self.freeze_epochs, bool(self.linear_probe))

    def blocks_trained(self, epoch: int) -> int | None:
        """Returns how many of the last blocks train in an epoch, or None if all do."""
        return 0 if epoch <= self.head_epochs else self.trainable_blocks

    def network_only(self) -> Self:
        """Returns the model without the options that say how it is trained."""
        return self.model_copy(update={k: _default(k) for k in ("from_run", *FINE_TUNING)})

    @model_validator(mode="before")
    @classmethod
    def _read_auto(cls, value: Any) -> Any:
        if isinstance(value, str) and value != "auto":
            raise problem(f"expected auto, or a mapping such as {{backbone: {value}}}")
        return {"auto": True} if value == "auto" else value

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = [kind for kind in _OPTIONS if getattr(self, kind)]
        if len(kinds) > 1 or not (kinds or self.from_run):
            found = f", not {' and '.join(kinds)}" if kinds else ", or the word auto"
            raise problem(f"needs one of layers, backbone, module and from_run{found}")
        for key in type(self).model_fields:
            if key not in self._own_keys and getattr(self, key) != _default(key):
                raise problem(f"is not an option of a model with {self.kind}", key)
        if self.module and not re.fullmatch(r"(?s).+\.py:\w+", self.module):
            raise problem("expected a file and a class, such as my_nets.py:Net", "module")
        for key in FINE_TUNING if self.backbone and not self.is_fine_tuned else ():
            if getattr(self, key) is not None and getattr(self, key) != _default(key):
                raise problem("would freeze random weights, as pretrained is false", key)
        return self

    @property
    def _own_keys(self) -> tuple[str, ...]:
        return self.kind, *_OPTIONS.get(self.kind, _OPTIONS_OF_A_RUN)

    @model_serializer(mode="wrap")
    def _only_its_own_options(self, dump: SerializerFunctionWrapHandler) -> Any:
        keys = [key for key in self._own_keys if key != "from_run" or self.from_run]
        return {key: value for key, value in dump(self).items() if key in keys}


def _default(key: str) -> Any:
    return ModelSpec.model_fields[key].default
