"""What each layer does to the shape of one image: (channels, height, width), or (features,)."""

import math

from orchestrator.errors import SpecError
from orchestrator.runs.records.base import Shape, format_shape
from orchestrator.spec.model import Conv, Dense, Flatten, GlobalPool, Pool, Primitive

_NEED_AN_IMAGE = {"conv", "max_pool", "avg_pool", "global_pool", "channel_dropout"}


def output_shape(layer: Primitive, shape: Shape, classes: int, path: str) -> Shape:
    if layer.kind in _NEED_AN_IMAGE and len(shape) == 1:
        raise SpecError(path, f"needs an image, but its input is already flat ({shape[0]} values)")
    match layer:
        case Conv():
            named = {"same": shape[0], "classes": classes}
            filters = layer.filters if isinstance(layer.filters, int) else named[layer.filters]
            return filters, *_slide(shape, layer.kernel, layer.stride, layer.padding, path)
        case Pool():
            stride = layer.stride or layer.size
            if layer.padding == "same" and stride == 1 and layer.size % 2 == 0:
                raise SpecError(path, "same padding with a stride of 1 needs an odd size")
            return shape[0], *_slide(shape, layer.size, stride, layer.padding, path)
        case Dense():
            return (classes if layer.units == "classes" else layer.units,)
        case GlobalPool():
            return shape[:1]
        case Flatten():
            return (math.prod(shape),)
        case _:
            return shape


def _slide(shape: Shape, window: int, stride: int, padding: str | int, path: str) -> Shape:
    if padding == "same":
        return tuple(math.ceil(side / stride) for side in shape[1:])
    margin = padding if isinstance(padding, int) else 0
    sides = tuple((side + 2 * margin - window) // stride + 1 for side in shape[1:])
    if min(sides) < 1:
        raise SpecError(
            path,
            f"its input is {format_shape(shape)}, too small for a {window}x{window} window; "
            f"use `padding: same`, or fewer layers that shrink the image",
        )
    return sides
