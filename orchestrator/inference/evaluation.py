"""Scores a stored model on a split of its own data, or on other images that it has not seen."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.audit import DuplicateGroups
from orchestrator.data.cache_folder import cache_root
from orchestrator.data.dataset import DataSplits, Split
from orchestrator.data.decoding import decode, map_pixels, survey, write_pixels
from orchestrator.data.duplicates import Identities, find_copies, identify
from orchestrator.data.images import (
    LEFT_OUT,
    SPLITS,
    Indices,
    LabelledImages,
    Labels,
    SourceContents,
    SourcePart,
)
from orchestrator.data.labels import class_name, encode_labels, label_ids
from orchestrator.data.pictures import ImageHeader
from orchestrator.data.run_images import dataset_of, images_of
from orchestrator.data.seen_images import seen_before
from orchestrator.data.sources.kinds import guess_data
from orchestrator.data.sources.reading import read_own, source_digest
from orchestrator.errors import InputError, UnreadableError, some_of
from orchestrator.inference.inputs import InputReader
from orchestrator.inference.per_image import score_each_image
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.per_image import ImageResult, SplitChoice
from orchestrator.runs.predictions import Evaluation
from orchestrator.runs.records.data import DataSummary
from orchestrator.runs.records.training import Scores
from orchestrator.spec.data import DataSpec
from orchestrator.storage.locations import Location

_SEEN_SPLITS = [SPLITS.index("train"), SPLITS.index("validation")]
_LEAST_CONTRADICTED = 4
_NOT_HELD_OUT = {
    "train": "The model was trained on these images, so new ones will score worse.",
    "validation": "The model was chosen on these images, so this score is a little optimistic.",
    "all": "The model was trained or chosen on most of these images, so new ones will score worse.",
}


class Evaluated(NamedTuple):
    """The scores of some images and, if they were asked for, the result of each."""

    scores: Scores
    images: list[ImageResult]


def evaluate(
    model: Predictor,
    path: Location | None,
    overrides: Mapping[str, Any],
    split: SplitChoice | None = None,
    *,
    per_image: bool = False,
) -> Evaluated:
    """Score a split of the run's own data, or else give an `Evaluation` of the data at `path`."""
    folder = model.folder
    if split not in (None, *get_args(SplitChoice)):
        raise InputError(f"the split is one of {', '.join(get_args(SplitChoice))}; not {split}")
    if not isinstance(path, Path | None):
        raise InputError(f"copy {path} to this machine to evaluate on it")
    if "data.leave_out" in overrides:
        raise InputError("data.leave_out is for submit and audit; evaluate scores every image")
    on_own_data = partial(_evaluate_own, model, split or "test", per_image)
    if path is None:
        if overrides:
            raise InputError("--set says how other data is read; name that data after the run")
        return on_own_data(dataset_of(folder))
    reader = model.reader
    trained_on, summary = reader.trained_on, reader.summary
    data = reader.data_spec(guess_data(path), overrides)
    moved = trained_on.model_copy(update={"path": data.path})
    contents = read_own(data, reader.earlier)
    if _is_own_data(summary, contents):
        with suppress(InputError):
            return on_own_data(dataset_of(folder))
        return on_own_data(dataset_of(folder, moved))

    parts, notes = _chosen_parts(contents, split, path)
    with _decoded(reader, parts, data, notes) as (pool, identities, kept):
        is_repeat = np.zeros(len(identities), bool)
        if summary.task == "multilabel":
            groups = DuplicateGroups(find_copies(identities, near=data.near_copies), [])
            tags, splits = groups.with_tags_joined(pool.labels, np.zeros(len(identities), np.int64))
            pool, is_repeat = LabelledImages(pool.images, tags), splits == LEFT_OUT
        is_seen = _are_seen(folder, moved, identities, pool.labels, data, notes)
        if (earlier := seen_before(folder)) is not None:
            copies = find_copies(np.concatenate([identities, earlier]), near=data.near_copies)
            is_seen |= np.isin(copies[: len(identities)], copies[len(identities) :])
        if not len(rows := np.flatnonzero(~is_seen & ~is_repeat)):
            if data.path == trained_on.path:
                return on_own_data(dataset_of(folder))
            raise InputError(
                f"the run has trained or validated on all {len(is_seen):,} images of {path}, so "
                f"none is left to score"
            )
        has_splits = any(part.split != "train" for part in contents.parts)
        if per_image:
            names = [class_name(name) for part in parts for name in part.names]
            in_splits = [p.split if has_splits else "other" for p in parts for _ in p.names]
            listed = [names[at] for at in kept[rows]], [in_splits[at] for at in kept[rows]]
            scores, images = score_each_image(model, Split(pool, rows), *listed)
            marks = [each.unfamiliar for each in images]
        else:
            images, (scores, marks) = [], model.evaluate_and_mark(Split(pool, rows))
    seen = int(is_seen.sum())
    return Evaluated(
        Evaluation(**dict(scores), left_out=seen, unfamiliar=sum(marks), notes=notes), images
    )


def _evaluate_own(
    model: Predictor, split: SplitChoice, per_image: bool, dataset: DataSplits
) -> Evaluated:
    """Score the run's own images. Where the score is not an honest one, its notes say why."""
    chosen = ["train", "validation", "test"] if split == "all" else [split]
    rows = np.concatenate([getattr(dataset, each).rows for each in chosen])
    spec, part = model.folder.spec, Split(dataset.decoded.pool, rows)
    # Of an ensemble of folds, all members but one have trained on the validation images.
    is_trained = split == "validation" and spec.is_ensemble_of_folds
    notes = [_NOT_HELD_OUT["train" if is_trained else split]] if split in _NOT_HELD_OUT else []
    notes += model.reader.summary.left_out_notes(*chosen)
    if per_image:
        names, splits = dataset.decoded.distinct_names(), dataset.splits()
        listed = [names[row] for row in rows], [str(SPLITS[at]) for at in splits[rows]]
        scores, images = score_each_image(model, part, *listed)
        marks = [each.unfamiliar for each in images]
    else:
        images, (scores, marks) = [], model.evaluate_and_mark(part)
    if notes:
        scores = Evaluation(**dict(scores), left_out=0, unfamiliar=sum(marks), notes=notes)
    return Evaluated(scores, images)


def _is_own_data(summary: DataSummary, contents: SourceContents) -> bool:
    """Recognise the run's data after a move or a copy. Counting first spares reading it all."""
    used = sum(map(summary.count, SPLITS))
    is_enough = summary.source_digest is not None and len(contents.labels()) >= used
    return is_enough and source_digest(contents) == summary.source_digest


def _chosen_parts(
    contents: SourceContents, wanted: SplitChoice | None, path: Path
) -> tuple[list[SourcePart], list[str]]:
    """Unless a split is wanted, choose the test split, or else validation, or else all the data."""
    if wanted:
        if not (parts := [part for part in contents.parts if wanted in (part.split, "all")]):
            raise InputError(f"{path} has no {wanted} split; --split all scores all its images")
        return parts, list(contents.notes)
    for split in ("test", "validation"):
        if parts := [part for part in contents.parts if part.split == split]:
            is_part = len(parts) < len(contents.parts)
            return parts, contents.notes + [f"Only the {split} split is scored."] * is_part
    return contents.parts, list(contents.notes)


@contextmanager
def _decoded(
    reader: InputReader, parts: list[SourcePart], data: DataSpec, notes: list[str]
) -> Iterator[tuple[LabelledImages, Identities, Indices]]:
    """Decode to a file, since all images must be known before any is scored, and may be many.

    It yields the images that could be read, their identities, and their positions in the parts.
    """
    summary, names = reader.summary, [name for p in parts for name in p.names]
    labels = encode_labels(parts, summary.classes, summary.task)
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cache_root()) as scratch:
        blocks = decode(parts, summary.shape, data, reader.earlier.reading)
        kept, unreadable = write_pixels(Path(scratch.name), blocks, len(names))
        problems = {names[row]: reason for row, reason in unreadable.items()}
        if problems and not (data.skip_unreadable and len(kept)):
            raise UnreadableError(problems, [])
        if problems:
            notes.append(f"Skipped as unreadable: {some_of(list(problems))}.")
        pixels, surveyed = map_pixels(Path(scratch.name), len(kept), summary.shape), survey(parts)
        headers = [each for row in kept.tolist() if isinstance(each := surveyed[row], ImageHeader)]
        yield LabelledImages(pixels, labels[kept]), identify(pixels, headers), kept


def _are_seen(
    folder: RunFolder,
    moved: DataSpec,
    identities: Identities,
    labels: Labels,
    data: DataSpec,
    notes: list[str],
) -> NDArray[np.bool_]:
    """Mark each image that is a copy of one that the run trained or validated on."""
    try:
        known = images_of(folder, moved)
    except InputError as error:
        if folder.manifest().outline.data.split_digest and not moved.is_built_in:
            raise
        notes.append(f"Images that the run has seen may be among these, as {error}")
        return np.zeros(len(identities), bool)
    is_known = np.isin(known.splits, _SEEN_SPLITS)
    both = np.concatenate([identities, known.identities[is_known]])
    new, seen = np.split(find_copies(both, near=data.near_copies), [len(identities)])
    is_seen = np.isin(new, seen)
    if folder.manifest().outline.data.task == "regression":
        return is_seen  # Its numbers may just have been rounded otherwise.
    ids = label_ids(np.concatenate([labels, known.labels[is_known]]))
    pairs = np.concatenate([new, seen]) * (ids.max() + 1) + ids
    agree = np.isin(pairs[: len(new)], pairs[len(new) :]).sum()
    if is_seen.sum() - agree >= max(agree, _LEAST_CONTRADICTED):
        raise InputError(
            f"{data.path} gives {is_seen.sum() - agree:,} images other labels than the run was "
            f"trained with. Are its pictures in another folder, or its labels numbered otherwise?"
        )
    return is_seen
