"""Finds the images that a run was given, wherever they lie now.

A run on the user's own data records each image's identity, label and split. So it keeps its splits
when the source changes, and can tell later which images it has seen.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import cached, load_decoded, load_entry
from orchestrator.data.cache_folder import entry_key
from orchestrator.data.dataset import DataSplits, split_digest, split_up
from orchestrator.data.decoding import OnProgress, quietly
from orchestrator.data.duplicates import Identities
from orchestrator.data.entry import (
    IDENTITIES_FILE,
    CacheEntryIndex,
    finish_entry,
    read_identities,
    require_room,
    save_array,
)
from orchestrator.data.image_search import ImageSearch
from orchestrator.data.images import LEFT_OUT, DecodedData, Indices, Labels
from orchestrator.data.labels import class_name
from orchestrator.data.local_copy import local_copy
from orchestrator.data.read_options import read_options_of
from orchestrator.data.sampling import random_bits, stratified_order
from orchestrator.data.shards import ShardedImages
from orchestrator.data.sources.names import is_only_a_split
from orchestrator.data.sources.reading import all_images
from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.data import DATA_PATHS, DataSpec
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.files import atomic_write
from orchestrator.storage.locations import Location, locate

_IMAGES_FILE = "images.npz"
_FIRST_SPLIT_NAMES = re.compile(
    r"(.*[\W_])?(train(ing)?|val|valid|validation|validate|dev|test(ing)?)"
    r"([\W_]?(set|data|images|imgs)|\d*)"
)


class RunImageTable(NamedTuple):
    """Has a row for each image of the source, as it was when the run began."""

    identities: Identities
    labels: Labels
    splits: Indices
    aspects: NDArray[np.float32] | None = None
    """Earlier releases did not record them."""
    checksums: NDArray[np.uint32] | None = None
    """If the run trains on a compact entry, the CRC-32 of each compressed image."""
    folds: Indices | None = None


def record_images(folder: RunFolder, dataset: DataSplits, model: ModelSpec) -> None:
    """Writes `images.npz` into a new run, unless the spec alone says how the images are split."""
    if dataset.decoded.audit or dataset.decoded.left_out or model.from_run:
        arrays = {
            name: each for name, each in _images_in(dataset)._asdict().items() if each is not None
        }
        with atomic_write(folder.path / _IMAGES_FILE) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)


def read_arrays(file: Location) -> dict[str, NDArray[Any]]:
    """Reads one of a run's records of images."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(file.read_bytes())) as arrays:
            return dict(arrays)
    except (OSError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{file} is damaged or missing") from None


def images_of(folder: RunFolder, elsewhere: DataSpec) -> RunImageTable:
    """Returns the run's images. Without a record it needs the data, also tried `elsewhere`."""
    if recorded := _recorded(folder):
        return recorded
    try:
        return _images_in(dataset_of(folder))
    except InputError:
        with suppress(InputError):
            return _images_in(dataset_of(folder, elsewhere))
        raise


def dataset_of(
    folder: RunFolder, data: DataSpec | None = None, on_progress: OnProgress = quietly
) -> DataSplits:
    """Returns the data that a run began with, even if its source has changed or gone since.

    `data` says where the source is now, if it has moved.
    """
    manifest, data = folder.manifest(), data or folder.spec.data
    summary, published = manifest.outline.data, manifest.published_data
    recorded, decoded = _recorded(folder), None
    # A new place is looked at, so that a wrong one is refused while the cache still helps.
    if summary.cache_key and _places(data) == _places(folder.spec.data):
        decoded = load_entry(summary.cache_key, locate(published) if published else None)
    if decoded and decoded.digest != summary.digest:
        decoded = None
    if recorded and not data.is_built_in:
        decoded = decoded or _found_again(folder, data, recorded, on_progress)
    decoded = decoded or _decoded_again(folder, data, on_progress)
    # The run's own record goes first, so that its crops stay as they were.
    pool = replace(decoded.pool, aspects=recorded.aspects if recorded else None)
    decoded = replace(decoded, pool=pool)
    if recorded:
        return replace(DataSplits.of(data.source, decoded, recorded.splits), folds=recorded.folds)
    # A run without a record has left no image out, and its list may have changed since.
    data = data.model_copy(update={"leave_out": None})
    if summary.split_digest is None:
        return split_up(decoded, data, _first_stratified_split)
    dataset = split_up(decoded, data)
    if split_digest(dataset) != summary.split_digest:
        raise InputError(f"{folder.spec_file} no longer gives the splits that were trained on")
    return dataset


def _images_in(dataset: DataSplits) -> RunImageTable:
    pool, splits = dataset.decoded.pool, dataset.splits().astype("i1")
    identities = read_identities(dataset.decoded)
    labels = pool.labels.astype("<i4") if pool.labels.ndim == 1 else pool.labels
    checksums = pool.images.table["checksum"] if isinstance(pool.images, ShardedImages) else None
    return RunImageTable(identities, labels, splits, pool.aspects, checksums, dataset.folds)


def _recorded(folder: RunFolder) -> RunImageTable | None:
    is_computed = folder.spec.data.is_built_in and not folder.spec.model.from_run
    summary = folder.manifest().outline.data
    if (is_computed and not summary.left_out) or not summary.split_digest:
        return None
    try:
        return RunImageTable(**read_arrays(file := folder.path / _IMAGES_FILE))
    except TypeError:
        raise InputError(f"{file} is damaged") from None


def _places(data: DataSpec) -> list[str | None]:
    return [getattr(data, key) for key in DATA_PATHS]


def _found_again(
    folder: RunFolder, data: DataSpec, recorded: RunImageTable, on_progress: OnProgress
) -> DecodedData:
    """Makes a cache entry of the run's images, picked out of the source by their content."""
    summary = folder.manifest().outline.data
    identity = summary.digest, summary.split_digest, _places(data)
    fill = partial(_collect, folder, data, recorded, on_progress)
    return cached(entry_key(data.source, identity), fill)


def _collect(
    folder: RunFolder, data: DataSpec, recorded: RunImageTable, on_progress: OnProgress, entry: Path
) -> None:
    summary, earlier = folder.manifest().outline.data, read_options_of(folder)
    count, hashes = len(recorded.labels), recorded.identities["fingerprint"]
    require_room(entry, count, summary.shape, is_compact=recorded.checksums is not None)
    settings = data.model_copy(update={"pixel_range": None})
    with local_copy(data, entry) as local:
        search = ImageSearch(all_images(local, earlier), summary.shape, settings, earlier.reading)
        if recorded.checksums is None:
            names = search.write_raw(entry, hashes, on_progress)
        else:
            names = search.write_compact(entry, hashes, recorded.checksums, on_progress)
            save_array(entry / IDENTITIES_FILE, recorded.identities)
    used = recorded.splits != LEFT_OUT
    if missing := sum(names[row] is None for row in np.flatnonzero(used).tolist()):
        raise InputError(
            f"{data.path} is not what {folder.path} was trained on: it lacks {missing:,} of the "
            f"run's {used.sum():,} images, and the cache does not have them"
        )
    facts = summary.model_dump(include=set(CacheEntryIndex.model_fields))
    index = CacheEntryIndex.model_validate(facts | {"source": data.path, "count": count})
    columns = recorded.labels, recorded.splits, np.arange(count)
    finish_entry(entry, index, columns, [class_name(name or "") for name in names])


def _decoded_again(folder: RunFolder, data: DataSpec, on_progress: OnProgress) -> DecodedData:
    """For a run without a record of its images, the source must still decode to the same digest."""
    summary, refusal = folder.manifest().outline.data, None
    for settings in [{}] if data.is_built_in else _first_settings(data, summary.classes):
        try:
            decoded = load_decoded(
                data.model_copy(update=settings), summary.largest_side, on_progress, summary.task
            )
        except InputError as error:
            refusal = refusal or error
            continue
        if decoded.digest == summary.digest:
            return decoded
    raise refusal or InputError(f"the {data.source} data is not what {folder.path} was trained on")


def _first_settings(data: DataSpec, classes: list[str]) -> Iterator[dict[str, Any]]:
    """Yields settings that may read a source as a run without a `split_digest` did."""
    common = {
        "cache": "raw",
        "near_copies": False,
        "fourth_channel": "alpha",
        "column_order": "position",
        "class_names": {name: name for name in classes},
    }
    if data.source == "folder":
        for layout in ("CLASS", "SPLIT/CLASS"):
            yield common | {"layout": layout, "exclude": []}
        # Fewer names counted as splits then, and the folders of the others were left out.
        root = Path(str(data.path))
        folders = (each for depth in ("*/", "*/*/") for each in root.glob(depth))
        unknown = [
            str(each.relative_to(root))
            for each in folders
            if is_only_a_split(each.name) and not _FIRST_SPLIT_NAMES.fullmatch(each.name.lower())
        ]
        yield common | {"layout": "SPLIT/CLASS", "exclude": unknown}
        return
    choices: dict[str, list[Any]] = {"pixel_order": [None, "interleaved", "planes"]}
    if data.source == "csv":
        choices |= {
            "label_column": [None, "y", "category"],
            "split_column": [None, False],
            "picture_folder": [None, str(Path(str(data.path)).with_suffix(""))],
        }
    choices = {key: values for key, values in choices.items() if not getattr(data, key)}
    for values in product(*choices.values()):
        yield common | dict(zip(choices, values, strict=True))


def _first_stratified_split(
    labels: Indices, count: int, seed: int, groups: Indices | None = None
) -> tuple[Indices, Indices]:
    """Splits as the runs without a `split_digest` did, which must keep their splits."""
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, members, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    offsets = np.full(labels.max() + 1, 0.5)
    order = stratified_order(labels[firsts], random_bits(len(firsts), seed), offsets)
    ends = np.cumsum(sizes[order])
    taken = order[: max(min(count, 1), np.count_nonzero(ends - sizes[order] / 2 < count))]
    if sizes.max() > 1:
        _, leading, spare = np.unique(labels[firsts][order], return_index=True, return_counts=True)
        taken = np.union1d(taken, order[leading[spare > 1]])
    is_taken = np.isin(members, taken)
    return np.flatnonzero(~is_taken), np.flatnonzero(is_taken)
