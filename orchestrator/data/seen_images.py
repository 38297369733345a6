"""Keeps the images that an earlier run has seen out of the scores of a run that starts from it.

Pictures are added to a folder, and it is split again. Without this, most of the new test set would
be pictures that the starting weights were trained on.
"""

import numpy as np

from orchestrator.data.dataset import DataSplits, split_up, with_folds
from orchestrator.data.duplicates import Identities, find_copies
from orchestrator.data.entry import read_identities
from orchestrator.data.images import LEFT_OUT, SPLITS, DecodedData, Indices
from orchestrator.data.run_images import images_of, read_arrays
from orchestrator.errors import InputError, SpecError
from orchestrator.runs.earlier import earlier_run
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.data import DataSpec
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.storage.files import atomic_write

_FILE = "earlier_images.npz"
_TRAIN, _TEST, _VALIDATION = (SPLITS.index(each) for each in ("train", "test", "validation"))


def split_for_new_run(decoded: DecodedData, spec: Spec) -> DataSplits:
    """Splits the data as the spec says, and as any run that it starts from requires."""
    if spec.model.from_run:
        return _split_like_earlier_run(decoded, spec.data, spec.model)
    return split_up(decoded, spec.data)


def _split_like_earlier_run(decoded: DecodedData, data: DataSpec, model: ModelSpec) -> DataSplits:
    """Puts each image that the earlier run knows into the split that it had there.

    Where the source itself holds an image out and the earlier run has used it, it is left out.
    Under `data.folds`, the images that it trained on are training images in every fold.
    """
    plain = split_up(decoded, data.model_copy(update={"folds": None}))
    decoded, splits = plain.decoded, plain.splits()
    known, known_splits = _known_to(model)
    copies = find_copies(np.concatenate([read_identities(decoded), known]))
    own, theirs = np.split(copies, [len(splits)])
    earlier = np.full(len(splits), LEFT_OUT)
    for split in (_TEST, _VALIDATION, _TRAIN):  # The heaviest use decides, for a whole group.
        groups = decoded.groups[np.isin(own, theirs[known_splits == split])]
        earlier[np.isin(decoded.groups, groups)] = split
    # A split that the source has of its own takes no images from the source's training set.
    wanted = np.where(np.isin(earlier, decoded.splits), _TRAIN, earlier)
    is_moved = (decoded.splits == _TRAIN) & (splits != LEFT_OUT) & (earlier != LEFT_OUT)
    splits[is_moved] = wanted[is_moved]
    splits[(splits != _TRAIN) & (earlier == _TRAIN)] = LEFT_OUT
    splits[(splits == _TEST) & (earlier == _VALIDATION)] = LEFT_OUT
    for index, name in enumerate(SPLITS):
        if index not in splits:
            raise SpecError(
                "model.from_run",
                f"no {name} image is left once those that the earlier run has used are kept out "
                f"of the scores; add pictures that it has not seen",
            )
    dataset = DataSplits.of(data.source, decoded, splits)
    return with_folds(dataset, data, always_trained=np.flatnonzero(earlier == _TRAIN))


def record_earlier_images(folder: RunFolder, model: ModelSpec) -> None:
    """Stores what the earlier runs have seen, as their folders may be gone when it is needed."""
    identities, splits = _known_to(model)
    with atomic_write(folder.path / _FILE) as draft, draft.open("wb") as file:
        np.savez(file, identities=identities, splits=splits)


def seen_before(folder: RunFolder) -> Identities | None:
    """Returns the images that the runs before this one have trained or validated on, if any."""
    if not (recorded := _recorded(folder)):
        return None
    return recorded[0][np.isin(recorded[1], (_TRAIN, _VALIDATION))]


def _known_to(model: ModelSpec) -> tuple[Identities, Indices]:
    """Returns the identities and the splits of the earlier run's images, and of its ancestors'."""
    folder = earlier_run(model)
    try:
        own = images_of(folder, folder.spec.data)
        tables = [(own.identities, own.splits), *filter(None, [_recorded(folder)])]
    except InputError as error:
        problem = f"cannot tell which images that run has seen, as {error}"
        raise SpecError("model.from_run", problem) from None
    identities, splits = map(np.concatenate, zip(*tables, strict=True))
    return identities, splits


def _recorded(folder: RunFolder) -> tuple[Identities, Indices] | None:
    if not folder.spec.model.from_run:
        return None
    arrays = read_arrays(folder.path / _FILE)
    return arrays["identities"], arrays["splits"]
