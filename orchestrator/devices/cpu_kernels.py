"""The Numba kernels of `cpu_fusion`, which also says how their tensors are laid out.

Each thread takes an equal part of the images and has its own sums, so results repeat exactly.
Only a convolution's `side` is fixed at compilation, which unrolls the loops over its taps.
"""

from functools import cache
from typing import Any

import numba

from orchestrator.devices.cpu import LANES
from orchestrator.devices.cpu_simd import (
    Kernel,
    add_product,
    if_above,
    if_equal,
    load,
    local_floats,
    store,
    thread_count,
    thread_number,
)

# A window's winner is its corner, from 0 to 3 in reading order, or this where the ReLU gives zero.
_NO_WINNER = 4


@numba.njit(inline="always")
def _own_images(images: int) -> range:
    thread, threads = thread_number(), thread_count()
    return range(images * thread // threads, images * (thread + 1) // threads)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _pool_with_relu(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
    """Return the output and the winner of a window. As in PyTorch, the first wins a tie."""
    top, bottom = if_above(b, a, b, a), if_above(d, c, d, c)
    largest = if_above(bottom, top, bottom, top)
    corner = if_above(bottom, top, if_above(d, c, 3, 2), if_above(b, a, 1, 0))
    return if_above(0, largest, 0, largest), if_above(largest, 0, corner, _NO_WINNER)


@cache
def first_layer_forward(side: int) -> Kernel:
    """Convolve, pool and rectify at once, so that the large map is never written to memory."""

    def kernel(arguments: Any) -> None:
        pixels, weights, bias, outputs, winners = arguments[0][:5]
        images, channels, height, width, rows, columns, filters = arguments[0][5:]
        for image in _own_images(images):
            for row in range(rows):
                for first in range(0, filters, LANES):
                    for column in range(columns):
                        a = b = c = d = load(bias, first)
                        for channel in range(channels):
                            top = (image * channels + channel) * height + 2 * row
                            taps = (first * channels + channel * LANES) * side * side
                            for down in range(side):
                                for right in range(side):
                                    weight = load(weights, taps + (down * side + right) * LANES)
                                    at = (top + down) * width + 2 * column + right
                                    a = add_product(a, weight, pixels[at])
                                    b = add_product(b, weight, pixels[at + 1])
                                    c = add_product(c, weight, pixels[at + width])
                                    d = add_product(d, weight, pixels[at + width + 1])
                        output, winner = _pool_with_relu(a, b, c, d)
                        window = ((image * rows + row) * columns + column) * filters + first
                        store(outputs, window, output)
                        store(winners, window, winner)

    return kernel


@cache
def first_layer_backward(side: int) -> Kernel:
    """Sum the gradients of the weights and the bias straight from that of the pooled map."""

    def kernel(arguments: Any) -> None:
        pixels, gradients, winners, weight_sums, bias_sums = arguments[0][:5]
        images, channels, height, width, rows, columns, filters = arguments[0][5:]
        own = thread_number() * filters
        for image in _own_images(images):
            for row in range(rows):
                for column in range(columns):
                    for first in range(0, filters, LANES):
                        window = ((image * rows + row) * columns + column) * filters + first
                        gradient, winner = load(gradients, window), load(winners, window)
                        a, b = if_equal(winner, 0, gradient, 0), if_equal(winner, 1, gradient, 0)
                        c, d = if_equal(winner, 2, gradient, 0), if_equal(winner, 3, gradient, 0)
                        passed = if_equal(winner, _NO_WINNER, 0, gradient)
                        total = add_product(load(bias_sums, own + first), passed, 1)
                        store(bias_sums, own + first, total)
                        for channel in range(channels):
                            top = (image * channels + channel) * height + 2 * row
                            taps = ((own + first) * channels + channel * LANES) * side * side
                            for down in range(side):
                                for right in range(side):
                                    tap = taps + (down * side + right) * LANES
                                    at = (top + down) * width + 2 * column + right
                                    total = add_product(load(weight_sums, tap), a, pixels[at])
                                    total = add_product(total, b, pixels[at + 1])
                                    total = add_product(total, c, pixels[at + width])
                                    total = add_product(total, d, pixels[at + width + 1])
                                    store(weight_sums, tap, total)

    return kernel


def pool_forward(arguments: Any) -> None:
    """Pool and rectify a convolution's output, and note each window's winner."""
    features, outputs, winners, images, height, width, filters = arguments[0]
    rows, columns, line = height // 2, width // 2, width * filters
    for image in _own_images(images):
        for row in range(rows):
            for column in range(columns):
                for first in range(0, filters, LANES):
                    at = (image * height + 2 * row) * line + 2 * column * filters + first
                    a, b = load(features, at), load(features, at + filters)
                    c, d = load(features, at + line), load(features, at + line + filters)
                    output, winner = _pool_with_relu(a, b, c, d)
                    window = ((image * rows + row) * columns + column) * filters + first
                    store(outputs, window, output)
                    store(winners, window, winner)


@cache
def sparse_backward(side: int) -> Kernel:
    """Compute a convolution's gradients from the winners alone, as all other products are zero.

    It lists an image's winners, and goes through that list for 16 channels at a time. Those are
    copied to a padded plane in fp32, which fits in the fastest cache, as does its gradient's.
    """
    taps = side * side * LANES

    def kernel(arguments: Any) -> None:
        inputs, weights, gradients, winners = arguments[0][:4]
        input_gradients, weight_sums, bias_sums = arguments[0][4:7]
        planes, corners, factors, ends = arguments[0][7:11]
        images, height, width, channels, padding, rows, columns, filters = arguments[0][11:]
        line = (width + 2 * padding) * LANES
        area, own = (height + 2 * padding) * line, thread_number() * filters
        plane, start = thread_number() * 2 * area, own * rows * columns
        sums, own_weights = local_floats(taps), local_floats(taps)
        for image in _own_images(images):
            end = start
            for each in range(filters):
                total = bias_sums[own + each]
                for row in range(rows):
                    for column in range(columns):
                        window = ((image * rows + row) * columns + column) * filters + each
                        winner, gradient = winners[window], gradients[window]
                        top, left = 2 * row + (winner >> 1), 2 * column + (winner & 1)
                        corners[end], factors[end] = plane + top * line + left * LANES, gradient
                        # A branch here would be mispredicted half of the time.
                        is_kept = (winner != _NO_WINNER) & (gradient != 0)
                        end += is_kept
                        total += gradient * is_kept
                ends[own + each], bias_sums[own + each] = end, total

            for first in range(0, channels, LANES):
                for row in range(height):
                    for column in range(width):
                        pixel = ((image * height + row) * width + column) * channels + first
                        at = plane + (row + padding) * line + (column + padding) * LANES
                        store(planes, at, load(inputs, pixel))
                        store(planes, at + area, 0)
                begin = start
                for each in range(filters):
                    first_tap = (first * filters + each * LANES) * side * side
                    first_sum = own * channels * side * side + first_tap
                    for tap in range(0, taps, LANES):
                        store(sums, tap, load(weight_sums, first_sum + tap))
                        store(own_weights, tap, load(weights, first_tap + tap))
                    for entry in range(begin, ends[own + each]):
                        corner, factor = corners[entry], factors[entry]
                        for down in range(side):
                            for right in range(side):
                                at = corner + down * line + right * LANES
                                tap = (down * side + right) * LANES
                                value, weight = load(planes, at), load(own_weights, tap)
                                store(sums, tap, add_product(load(sums, tap), value, factor))
                                earlier = load(planes, at + area)
                                store(planes, at + area, add_product(earlier, weight, factor))
                    for tap in range(0, taps, LANES):
                        store(weight_sums, first_sum + tap, load(sums, tap))
                    begin = ends[own + each]
                for row in range(height):
                    for column in range(width):
                        pixel = ((image * height + row) * width + column) * channels + first
                        at = plane + (row + padding) * line + (column + padding) * LANES
                        store(input_gradients, pixel, load(planes, at + area))

    return kernel
