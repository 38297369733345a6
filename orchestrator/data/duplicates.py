"""Finds the images that are copies of one another, also after they were re-encoded or resized.

An exact copy has the same fingerprint, which is a hash of the pixels. A near copy is found by its
signature, which holds the lowest frequencies of the image, as JPEG and resizing change those least.
Two images are near copies if their signatures differ by no more than saving them again explains,
and every other image is clearly further away. The second condition keeps similar digits, clothes
or machine parts apart, because those have many neighbours at about the same distance.
"""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.images import Indices, Pixels
from orchestrator.data.pictures import ImageHeader
from orchestrator.data.sampling import random_bits
from orchestrator.limits import usable_cores

Identities = NDArray[np.void]
Floats = NDArray[np.floating[Any]]

_FREQUENCIES = 8
IDENTITY = np.dtype(
    [
        ("fingerprint", "<u8"),
        ("signature", "<f2", _FREQUENCIES**2 - 1),
        ("colour", "<f2", 3),
        ("side", "<f4"),
        ("is_lossy", "?"),
    ]
)
"""What identifies one image. Runs store this, so it is part of their format."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SQUARED_FREQUENCY = (np.indices([_FREQUENCIES] * 2, np.float32) ** 2).sum(axis=0).ravel()[1:]
_BLOCK_VALUES = 1 << 18
_LEAST_STRIPS = 32
_THREADED_VALUES = 1 << 14
# Contrast and colour are in grey levels. An image with less contrast has nothing to be known by.
_LEAST_CONTRAST = 1
_MOST_COLOUR_CHANGE = 6
# The nearest other image must be this many times as far away as the copies are from each other.
_ISOLATION = 1.7
# More versions than this are a series of similar images, such as a class with one background.
_MOST_VERSIONS = 8
# Images that differ by this share of their contrast are not compared any further.
_FAR = 0.35
_HASH_TABLES, _HASH_BITS, _BUCKET = 8, 32, 32


def fingerprints(images: Pixels) -> NDArray[np.uint64]:
    """Returns a number for each image, which is the same only where the pixels are."""
    digests = (hashlib.sha256(image).digest()[:8] for image in np.ascontiguousarray(images))
    return np.frombuffer(b"".join(digests), "<u8")


def identify(images: Pixels, headers: Sequence[ImageHeader] | None = None) -> Identities:
    """Describes each decoded image. `headers` tell how the images were stored before that."""
    count, height, width, channels = images.shape
    found = np.zeros(count, IDENTITY)
    luma, as_colour = _channel_weights(channels)
    # The rows of a tall image are summed in strips first, which is far cheaper than a product.
    strip = max(1, height // _LEAST_STRIPS)
    strips = height // strip
    down, across = _cosines(strips) / strip, np.kron(_cosines(width), luma).T
    step = max(1, 2 * _BLOCK_VALUES // (height * width * channels))

    def describe(start: int) -> None:
        block, rows = np.asarray(images[start : start + step]), found[start : start + step]
        summed = block[:, : strips * strip].reshape(len(block), strips, strip, -1)
        summed = summed.sum(axis=2, dtype=np.uint16) if strip > 1 else summed[:, :, 0]
        columns = down @ summed.astype(np.float32)
        spectra = columns.reshape(-1, width * channels) @ across
        rows["signature"] = spectra.reshape(len(block), -1)[:, 1:]
        means = np.einsum("nwc->nc", columns[:, 0].reshape(-1, width, channels)) / width
        rows["colour"] = means @ as_colour
        rows["fingerprint"] = fingerprints(block)

    # Hashing releases the interpreter's lock only for large images.
    is_large = images[0].size >= _THREADED_VALUES
    with ThreadPoolExecutor(usable_cores() if is_large else 1) as pool:
        list(pool.map(describe, range(0, count, step)))
    found["side"] = min(height, width)
    return with_headers(found, headers) if headers else found


def with_headers(identities: Identities, headers: Sequence[ImageHeader]) -> Identities:
    """Fills in how each image was stored before it was decoded."""
    identities["side"] = [min(header.height, header.width) for header in headers]
    identities["is_lossy"] = [header.is_lossy for header in headers]
    return identities


def find_copies(identities: Identities, *, near: bool = True) -> Indices:
    """Returns a number for each image, which all of its copies share."""
    _, firsts, exact = np.unique(identities["fingerprint"], return_index=True, return_inverse=True)
    return _near_copies(identities.take(firsts))[exact] if near else exact


def connected(count: int, pairs: Indices) -> Indices:
    """Gives each of `count` items the lowest item that the pairs link it to.

    SciPy has this too, but importing it takes longer than the whole search for copies.
    """
    lowest = np.arange(count)
    while ((ends := lowest[pairs])[0] != ends[1]).any():
        np.minimum.at(lowest, ends.max(axis=0), ends.min(axis=0))
        while ((next_lower := lowest[lowest]) != lowest).any():
            lowest = next_lower
    return lowest


def _channel_weights(channels: int) -> tuple[Floats, Floats]:
    """Returns each channel's share in an image's brightness, and in each of its three colours."""
    if channels == 3:
        return _LUMA, np.eye(3, dtype=np.float32)
    # The shares differ, so that it matters in which band a pattern is.
    shares = np.linspace(1, 3, channels, dtype=np.float32)
    colours = np.zeros((channels, 3), np.float32)
    turns = np.arange(max(channels, 3))
    colours[turns % channels, turns % 3] = 1
    return shares / shares.sum(), colours / colours.sum(axis=0)


def _near_copies(identities: Identities) -> Indices:
    found, signatures = np.arange(len(identities)), identities["signature"].astype(np.float32)
    searched = np.flatnonzero(np.linalg.norm(signatures, axis=1) >= _LEAST_CONTRAST)
    if len(searched) < 2:
        return found
    tables = [searched[each] for each in _hash_buckets(signatures[searched])]
    pairs = _nearest_in_buckets(signatures, tables, found)
    distances = _distances(signatures, pairs)
    is_kept = distances <= _tolerances(identities, pairs)
    while is_kept.any():
        pairs, distances = pairs[:, is_kept], distances[is_kept]
        groups, spreads = connected(len(found), pairs), np.zeros(len(found))
        np.maximum.at(spreads, groups[pairs[0]], distances)
        is_copy = (_gaps(signatures, tables, groups) > _ISOLATION * spreads)[groups]
        found[is_copy] = groups[is_copy]
        # A group of similar images may still hold copies, which are much closer to each other.
        is_kept = ~is_copy[pairs[0]] & (_ISOLATION * distances < spreads[groups[pairs[0]]])
    return found


def _gaps(signatures: Floats, tables: list[Indices], groups: Indices) -> Floats:
    """Returns each group's distance to the nearest other image, or 0 if it is too large."""
    sizes = np.bincount(groups, minlength=len(groups))
    gaps = np.where((sizes > 1) & (sizes <= _MOST_VERSIONS), np.inf, 0)
    is_asked = gaps[groups] > 0
    tables = [table[is_asked[table].any(axis=1)] for table in tables]
    pairs = _nearest_in_buckets(signatures, tables, groups)
    pairs = pairs[:, is_asked[pairs].any(axis=0)]
    np.minimum.at(gaps, groups[pairs].ravel(), np.tile(_distances(signatures, pairs), 2))
    return gaps


def _hash_buckets(signatures: Floats) -> Iterator[Indices]:
    """Yields several ways to deal the images into small buckets of similar ones.

    This is locality-sensitive hashing by random hyperplanes. Comparing only inside the buckets
    keeps the time near-linear, and copies share a bucket in at least one table.
    """
    # The highest frequencies count less, because resizing weakens them.
    centred = (signatures - signatures.mean(axis=0)) * np.exp(-_SQUARED_FREQUENCY / 64)
    positions = np.arange(len(centred), dtype=np.uint64)
    for table in range(_HASH_TABLES):
        bits = random_bits(centred.shape[1] * _HASH_BITS, table).reshape(-1, _HASH_BITS)
        sides = centred @ (bits / 2.0**63 - 1).astype(np.float32) > 0
        # Sorting the hashes with the positions in their lower half is faster than an argsort.
        hashes = np.packbits(sides).view(">u4").astype(np.uint64) << 32 | positions
        order = np.sort(hashes).astype(np.uint32).astype(np.int64)
        padded = np.pad(order, (0, -len(order) % _BUCKET), "wrap")
        yield padded.reshape(-1, _BUCKET)


def _nearest_in_buckets(signatures: Floats, tables: list[Indices], groups: Indices) -> Indices:
    """Pairs each image with the nearest image of another group in each of its buckets."""
    squares, found = np.einsum("ij,ij->i", signatures, signatures), [np.empty(0, np.int64)]
    step = _BLOCK_VALUES // _BUCKET**2
    for table in tables:
        for buckets in (table[start : start + step] for start in range(0, len(table), step)):
            members, own = signatures[buckets], groups[buckets]
            closeness = members @ members.transpose(0, 2, 1)
            closeness -= squares[buckets][:, None] / 2
            np.putmask(closeness, own[:, :, None] == own[:, None], -np.inf)
            best = closeness.argmax(axis=2)
            nearest = np.take_along_axis(buckets, best, axis=1)
            closest = np.take_along_axis(closeness, best[..., None], axis=2)[..., 0]
            # Pairs that are far apart are most of them, and can change no decision.
            is_near = closest > squares[buckets] * (1 - _FAR**2) / 2
            ends = np.sort([buckets[is_near], nearest[is_near]], axis=0)
            found.append(ends[0] * len(signatures) + ends[1])
    return np.stack(np.divmod(np.unique(np.concatenate(found)), len(signatures)))


def _distances(signatures: Floats, pairs: Indices) -> Floats:
    """Measures each pair's difference, less what blur explains, relative to its contrast."""
    found = np.empty(pairs.shape[1], np.float32)
    for start in range(0, len(found), step := _BLOCK_VALUES // signatures.shape[1]):
        first, second = signatures[pairs[:, start : start + step]]
        mean, change = (first + second) / 2, first - second
        blur = mean * _SQUARED_FREQUENCY
        explained = np.vecdot(change, blur) ** 2 / np.vecdot(blur, blur)
        rest = (np.vecdot(change, change) - explained).clip(min=0)
        found[start : start + step] = np.sqrt(rest / np.vecdot(mean, mean))
    return found


def _tolerances(identities: Identities, pairs: Indices) -> Floats:
    """Returns the distance that saving an image again can cause, which small images raise."""
    sides, colours = identities["side"][pairs], identities["colour"].astype(np.float32)[pairs]
    after_jpeg = 0.015 + 1.5 / sides.min(axis=0).clip(min=_FREQUENCIES)
    is_resized, is_lossy = sides[0] != sides[1], identities["is_lossy"][pairs].any(axis=0)
    same_colour = np.abs(colours[0] - colours[1]).max(axis=1) <= _MOST_COLOUR_CHANGE
    tolerances = after_jpeg * np.select([is_resized, is_lossy], [1.5, 1], 0.2)
    return np.where(same_colour, tolerances, -1)


def _cosines(size: int) -> Floats:
    """Returns the first rows of the discrete cosine transform, scaled to give grey levels."""
    frequencies = np.arange(_FREQUENCIES)[:, np.newaxis]
    waves = np.cos(np.pi * frequencies * (np.arange(size) + 0.5) / size) * (frequencies < size)
    return np.asarray(waves * np.where(frequencies, 2**0.5, 1) / size, np.float32)
