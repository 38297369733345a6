"""Lists the files under a folder, and finds the pictures that a cell of a table may name."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.names import holds_annotations, is_only_a_split

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


def is_clutter(name: str) -> bool:
    """Tells a hidden file or folder, or one that an operating system leaves behind."""
    return name[0] == "." or name.lower() in _CLUTTER


def is_our_folder(names: Collection[str]) -> bool:
    """Tells a run or a cache entry by its files. People keep those inside their data folder."""
    return ("run.json" in names and "spec.yaml" in names) or (
        ".lock" in names and "pixels" in names
    )


def walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields all files but clutter, in order. It follows links unless they lead in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as found:
        entries = {entry.name: entry for entry in found}
    if above and is_our_folder(entries):
        return
    for name in sorted(entries):
        if is_clutter(name):
            continue
        if entries[name].is_dir():
            yield from walk(entries[name].path, above | {real})
        else:
            yield entries[name].path


class PictureIndex:
    """Looks pictures up by the end of their paths, with or without the file's extension.

    The pictures are listed only at the first look-up, since most tables need none.
    """

    def __init__(self, pictures: Iterable[str], *, is_complete: bool = False) -> None:
        self._unlisted = pictures
        self.is_complete = is_complete
        """Whether files that are not among the pictures are known to be no part of the data."""
        self._by_end: dict[tuple[int, bool], dict[str, list[str]]] = {}

    @classmethod
    def around(cls, table: Path, stated: Path | None, usual: Path | None) -> "PictureIndex":
        """Covers the stated folder, or else the table's and the one that training used."""
        home = Path(os.path.abspath(table.parent))  # noqa: PTH100
        while holds_annotations(home.name) or home.parent.name.lower() == "imagesets":
            home = home.parent
        folders = [stated] if stated else [home, usual]
        roots = [os.path.abspath(f) for f in folders if f and f.is_dir()]  # noqa: PTH100
        return cls(file for root in roots for file in walk(root) if is_picture(file))

    def matches(self, cell: str) -> list[str]:
        """Returns the pictures whose paths end with all of the cell."""
        cell = cell.replace("\\", "/").removeprefix("./")
        key = cell.count("/") + 1, is_picture(cell)
        if key[0] > self._depth:
            return []
        if key not in self._by_end:
            depth, has_extension = key
            found = self._by_end[key] = defaultdict(list)
            for path in self._pictures:
                end = "/".join(path.split("/")[-depth:])
                found[end if has_extension else end.rpartition(".")[0]].append(path)
        return self._by_end[key].get(cell, [])

    def nearest(self, cell: str) -> list[str]:
        """Is like `matches`, but drops leading folders that are not here, short of a split's."""
        cell = "/".join(cell.replace("\\", "/").split("/")[-self._depth :])
        while not (found := self.matches(cell)):
            dropped, _, cell = cell.partition("/")
            if not cell or is_only_a_split(dropped):
                break
        return found

    @cached_property
    def _depth(self) -> int:
        return max((path.count("/") for path in self._pictures), default=0) + 1

    @cached_property
    def _pictures(self) -> list[str]:
        return list(dict.fromkeys(self._unlisted))
