"""Decides which images go where: into a held-out split, and into the batches of an epoch.

Orders come from raw random bits and not from a shuffle, whose algorithm may change between NumPy
releases and would then move validation images into training when a run is resumed.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.images import Indices, Labels

_CLASS_LOTS = 1
# It is too small to reorder anything but classes that tie.
_TIE_BREAK = 1e-7
_SMALL_SHARE = 4
_FEW_CLASSES = 5
_MOST_EXCESS = 0.2
_QUANTILES = 10


def random_bits(count: int, *key: int) -> NDArray[np.uint64]:
    """Returns random words that the key fixes, in every release of NumPy."""
    return np.random.PCG64([len(key), *key]).random_raw(count)


def shuffled(count: int, *key: int) -> Indices:
    """Returns the numbers below `count` in the order that the key fixes."""
    return np.argsort(random_bits(count, *key))


def keys_by_name(names: Sequence[str], seed: int) -> NDArray[np.uint64]:
    """Returns a random word for each file, which stays the same when other files come or go."""
    earlier, digests = Counter[str](), []
    for name in names:
        stem = name.rpartition("/")[2].rpartition(".")[0]
        earlier[stem] += 1  # Several folders may each have a file of this name.
        digests.append(hashlib.sha256(f"{seed}/{stem}/{earlier[stem]}".encode()).digest()[:8])
    return np.frombuffer(b"".join(digests), "<u8")


def strata(labels: Labels) -> Indices:
    """Gives each image a class to stratify by: its own, its rarest tag, or its number's decile."""
    if labels.ndim == 1:
        return labels
    if labels.dtype != bool:
        edges = np.quantile(labels[:, 0], np.arange(1, _QUANTILES) / _QUANTILES)
        return np.searchsorted(edges, labels[:, 0])
    marks = _rarer_sides(labels)
    from_rarest = marks[:, np.argsort(marks.sum(axis=0), kind="stable")]
    return np.asarray(np.where(marks.any(axis=1), from_rarest.argmax(axis=1), marks.shape[1]))


def with_every_tag(
    flags: Labels, groups: Indices, taken: Indices, keys: NDArray[np.uint64]
) -> tuple[Indices, Indices]:
    """Mends a split so that each tag that several groups have is on both of its sides.

    It returns the positions that stay and those that are taken, of which there may be up to twice
    as many as before.
    """
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    marks = np.zeros((len(firsts), flags.shape[1]), bool)
    marked_rows, marked_tags = _rarer_sides(flags).nonzero()
    marks[members[marked_rows], marked_tags] = True
    is_taken, sizes = np.isin(np.arange(len(firsts)), members[taken]), np.bincount(members)
    totals, held_out, room = marks.sum(axis=0), marks[is_taken].sum(axis=0), len(taken)
    for tag in np.argsort(totals, kind="stable"):
        if 0 < held_out[tag] < totals[tag]:
            continue
        owners = np.flatnonzero(marks[:, tag])
        owners = owners[np.argsort(keys[firsts[owners]])]
        if held_out[tag]:  # Training comes first, also for a tag that only one group has.
            movable = owners[: int(is_taken.sum() > 1)]
        else:
            are_last = (marks[owners] & (totals - held_out == 1)).any(axis=1)
            movable = owners[~are_last & (sizes[owners] <= room)][: int((~is_taken).sum() > 1)]
        for group in movable:
            is_taken[group] = not is_taken[group]
            step = 1 if is_taken[group] else -1
            held_out, room = held_out + step * marks[group], room - step * sizes[group]
    return np.flatnonzero(~is_taken[members]), np.flatnonzero(is_taken[members])


def _rarer_sides(flags: Labels) -> Labels:
    """Of a tag that most images have, it is the absence that is rare."""
    return np.asarray(flags ^ (flags.mean(axis=0) > 0.5))


def stratified_split(
    labels: Indices,
    count: int,
    seed: int,
    groups: Indices | None = None,
    keys: NDArray[np.uint64] | None = None,
) -> tuple[Indices, Indices]:
    """Returns the positions that stay, and about `count` taken from the classes in proportion.

    Positions of one group go together, and count as the class of the first. Those with the lowest
    `keys` are taken, which by default are drawn by position.
    """
    keys = random_bits(len(labels), seed) if keys is None else keys
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, members, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    classes, shares = labels[firsts], np.bincount(labels) * count / len(labels)
    # A class whose share is less than one image gets its turn by lot.
    lots = random_bits(len(shares), seed, _CLASS_LOTS) / 2.0**64
    # Among large classes a tie is about one image in many, and goes to the first class.
    has_small_classes = ((shares > 0) & (shares < _SMALL_SHARE)).any()
    offsets = np.where(shares < 1, lots, 0.5 + lots * _TIE_BREAK * has_small_classes)
    order = stratified_order(classes, keys[firsts], offsets)
    spare = len(order) - len(np.unique(classes))
    if sizes.max() == 1:
        taken = order[:count]
    elif not spare:
        taken = _filling(order, sizes, count)
    else:
        order, first = order[:spare], order[:0]
        if len(shares) <= _FEW_CLASSES:
            # A few large groups would otherwise fill the count from one class.
            first = order[np.unique(classes[order], return_index=True)[1]]
            first = first[shares[classes[first]] >= 1]
        taken = _filling(order[~np.isin(order, first)], sizes, count, first.tolist())
    is_taken = np.isin(members, taken)
    return np.flatnonzero(~is_taken), np.flatnonzero(is_taken)


def stratified_folds(
    labels: Indices, folds: int, groups: Indices, keys: NDArray[np.uint64]
) -> Indices:
    """Gives each position a fold from 1, so that the folds have about the same mix of classes.

    Positions of one group go together, and count as the class of the first. The largest groups
    are dealt first, each to the fold that has least of its class, and `keys` order the others.
    """
    _, firsts, members, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.lexsort((keys[firsts], labels[firsts], -sizes))
    of_class, totals = defaultdict[int, list[int]](lambda: [0] * folds), [0] * folds
    dealt = np.empty(len(order), np.int8)
    for group, label, size in np.column_stack(
        (order, labels[firsts][order], sizes[order])
    ).tolist():
        *_, fold = min(zip(of_class[label], totals, range(folds), strict=True))
        of_class[label][fold] += size
        totals[fold] += size
        dealt[group] = fold + 1
    return np.asarray(dealt[members])


def stratified_order(
    labels: Indices, keys: NDArray[np.uint64], offsets: NDArray[np.float64]
) -> Indices:
    """Orders the positions so that every beginning of the order has the classes in proportion.

    `keys` shuffle each class, and `offsets`, from 0 to 1, say how soon a class has its first turn.
    """
    order = np.argsort(keys)
    order = order[np.argsort(labels[order], kind="stable")]
    sizes = np.bincount(labels)
    sorted_labels = labels[order]
    rank_in_class = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[sorted_labels]
    priority = (rank_in_class + offsets[sorted_labels]) / sizes[sorted_labels]
    # Each class keeps its last image for as long as another class can give one.
    priority[rank_in_class == sizes[sorted_labels] - 1] += 1
    return order[np.argsort(priority, kind="stable")]


def _filling(order: Indices, sizes: Indices, count: int, first: Sequence[int] = ()) -> Indices:
    """Takes the groups in order, and passes over any that would bring the count further off."""
    taken = list(first)
    room = count - int(sizes[taken].sum())
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if room <= 0:
            break
        if size - room <= min(room - 1, count * _MOST_EXCESS):
            taken.append(group)
            room -= size
    return np.array(taken or [order[sizes[order].argmin()]])


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """Returns batch sizes that cover `count` images exactly once.

    A small remainder is evened out with the batch before it, since a batch of a few images makes
    a noisy last update, and a batch of one breaks batch norm.
    """
    full, remainder = divmod(count, batch_size)
    if full and 0 < remainder <= batch_size // 2:
        rest = batch_size + remainder
        return [batch_size] * (full - 1) + [rest - rest // 2, rest // 2]
    return [batch_size] * full + [remainder] * bool(remainder)
