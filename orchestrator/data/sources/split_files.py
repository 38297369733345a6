"""Reads the tables of pixels, npz files or IDX folders in a folder, each as one split."""

from dataclasses import replace
from pathlib import Path

from orchestrator.data.images import SourceContents, SplitName, TrainingReadOptions
from orchestrator.data.sources.idx import read_pairs
from orchestrator.data.sources.names import splits_among
from orchestrator.data.sources.npz import read_npz
from orchestrator.data.sources.tables.reader import read_csv
from orchestrator.errors import AmbiguousError, SpecError, some_of
from orchestrator.spec.data import DataSpec

_MOST_CHOICES = 8


def choose_files(root: Path, found: list[Path], data: DataSpec) -> dict[SplitName, Path]:
    """Takes the only file, the one that `label_file` names, or those that are named for splits."""
    if len(found) == 1:
        return {"train": found[0]}
    by_name = {str(file.relative_to(root)): file for file in found}
    if data.label_file:
        if data.label_file not in by_name:
            raise SpecError("data.label_file", f"{root} has only {some_of(list(by_name))}")
        return {"train": by_name[data.label_file]}
    splits = splits_among(file.stem for file in found)
    # Where a file is there twice, as in Kaggle's archives, the one nearest the top is taken.
    named = {file.stem: file for file in sorted(found, key=lambda file: -len(file.parts))}
    chosen = {split: named[stem] for stem, split in splits.items()}
    sizes = {(file.stem, file.stat().st_size) for file in found if file.stem in splits}
    if chosen and len(chosen) == len(sizes):
        return dict(sorted(chosen.items(), key=lambda item: item[0] != "train"))
    choices = {f"reads {name}": [f"data.label_file={name}"] for name in [*by_name][:_MOST_CHOICES]}
    raise AmbiguousError.between(f"{root} holds several files that may be the data.", choices)


def read_split_files(
    files: dict[SplitName, Path],
    found: list[Path],
    data: DataSpec,
    earlier: TrainingReadOptions | None,
) -> SourceContents:
    """Reads the first file, and then the others in the same way. Unlabelled ones are left out."""
    (first_split, first), *others = files.items()
    whole = _read(first, data, earlier, needs_labels=True)
    parts = [replace(p, split=first_split) if others else p for p in whole.parts]
    unused = [file.name for file in found if file not in files.values()]
    notes = whole.notes + [f"Left out, as named for no split: {some_of(unused)}."] * bool(unused)
    for split, file in others:
        alike = earlier or TrainingReadOptions(whole.reading, whole.classes or [])
        contents = _read(file, data, alike, needs_labels=False)
        if any(contents.labels()):
            parts += [replace(part, split=split) for part in contents.parts]
        else:
            notes.append(f"Left out, as unlabelled: {file.name}.")
    return replace(whole, parts=parts, notes=notes)


def _read(
    file: Path, data: DataSpec, earlier: TrainingReadOptions | None, *, needs_labels: bool
) -> SourceContents:
    if data.source == "csv":
        return read_csv(file, data, earlier, needs_labels=needs_labels)
    return read_npz(file, data, earlier) if data.source == "npz" else read_pairs(file)
