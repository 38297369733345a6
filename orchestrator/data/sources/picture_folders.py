"""Finds the folder in which a CSV's paths start."""

import os
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path, PureWindowsPath

from orchestrator.data.images import SplitName
from orchestrator.data.sources.names import is_mask, splits_among, words
from orchestrator.errors import AmbiguousError

_SAMPLE = 50
_MOST_SEARCHED = 200
# A folder that has this share of what the best one has may be the right one too.
_NEARLY_ALL = 0.9
_TABLE_WORDS = {"label", "labels", "images", "image", "data", "set", "list", "metadata"}


def find_pictures(
    paths: list[str], file: Path, split: SplitName | None, stated: Path | None, usual: Path | None
) -> tuple[list[str], Path]:
    """Returns the pictures' files, and the folder that they were found in.

    One folder serves all rows, so that a missing picture is never matched to a namesake. `split`
    is that of the rows, if it is known, and `usual` is where the training pictures were.
    """
    paths = [path.replace("\\", "/") for path in paths]
    sample = paths[:: max(1, len(paths) // _SAMPLE)]
    # Paths from another machine lose the folders that are not here.
    is_foreign = paths[0].startswith("/") or bool(PureWindowsPath(paths[0]).drive)
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False) if is_foreign else ()
    cuts = range(len(list(takewhile(lambda names: len(set(names)) == 1, levels))) + 1)

    def joined(folder: Path, cut: int, some: list[str]) -> list[str]:
        start = os.fspath(folder)
        return [os.path.join(start, path.split("/", cut)[-1]) for path in some]  # noqa: PTH118

    near = [stated] if stated else _possible_folders(file, split, usual)
    hits = {
        (folder, cut): sum(map(os.path.isfile, joined(folder, cut, sample)))
        for cut in cuts
        for folder in near
    }
    # Rules that lead to the same files, as through a link, are one choice.
    most = max(hits.values())
    choices: dict[tuple[str, ...], tuple[Path, int]] = {}
    for rule in (rule for rule, count in hits.items() if count >= _NEARLY_ALL * most):
        choices.setdefault(tuple(map(os.path.realpath, joined(*rule, sample[:3]))), rule)
    rules = [rule for rule in choices.values() if rule[1] == min(r[1] for r in choices.values())]
    if most and len(rules) > 1:
        ranks = [_affinity(folder, file, split) for folder, _ in rules]
        rules = [rule for rule, rank in zip(rules, ranks, strict=True) if rank == max(ranks)]
    if most and len(rules) > 1:
        raise AmbiguousError.between(
            f"{file} names pictures that are in several folders.",
            {
                f"reads {os.path.relpath(folder, file.parent)}/": [f"data.picture_folder={folder}"]
                for folder, _ in rules[:5]
            },
        )
    return joined(*rules[0], paths), rules[0][0]


def _possible_folders(file: Path, split: SplitName | None, usual: Path | None) -> list[Path]:
    """Leaves out masks and other splits, whose pictures often have the very same names."""

    def is_possible(folder: Path) -> bool:
        names = _names(folder, file)
        return not any(map(is_mask, names)) and not _is_of_another_split(names, split)

    found = [file.parent, *filter(is_possible, _subfolders(file.parent)), file.with_suffix("")]
    return [*found, usual] if usual else found


def _subfolders(folder: Path, depth: int = 2) -> list[Path]:
    found: list[Path] = []
    with suppress(OSError), os.scandir(folder) as entries:
        found = sorted(Path(each) for each in entries if each.is_dir() and each.name[0] != ".")
    if depth == 1:
        return found
    deeper = (inner for each in found[:_MOST_SEARCHED] for inner in _subfolders(each, depth - 1))
    return [*found, *islice(deeper, _MOST_SEARCHED)]


def _affinity(folder: Path, file: Path, split: SplitName | None) -> tuple[bool, ...]:
    """A folder named like the rows' split or like the CSV comes first, then the CSV's own."""
    names = _names(folder, file)
    shared = set(words(file.stem)).intersection(words(" ".join(names))) - _TABLE_WORDS
    return (
        not _is_of_another_split(names, split),
        split in splits_among(names).values(),
        bool(shared),
        names == (file.stem,),
        not names,
    )


def _is_of_another_split(names: tuple[str, ...], split: SplitName | None) -> bool:
    return split is not None and any(each != split for each in splits_among(names).values())


def _names(folder: Path, file: Path) -> tuple[str, ...]:
    return Path(os.path.relpath(folder, file.parent)).parts
