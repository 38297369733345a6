"""Reads Parquet files that hold pictures or their paths, as Hugging Face publishes datasets."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.cache_folder import require_free_space, unpacked_once
from orchestrator.data.images import SourceContents, SourcePart, TrainingReadOptions, numbered
from orchestrator.data.picture_files import PackedPicture, Picture
from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.packed.hub_classes import (
    classes_in_card,
    classes_in_schema,
    find_card,
)
from orchestrator.data.sources.packed.shard_files import (
    Shard,
    list_shards,
    shards_to_read,
    with_splits,
)
from orchestrator.data.sources.packed.typed_columns import (
    UNLABELLED,
    TypedRows,
    labelled_contents,
)
from orchestrator.data.sources.packed.unpacking import damaged
from orchestrator.data.sources.tables.columns import Columns
from orchestrator.errors import InputError, some_of
from orchestrator.runs.records.data import ReadOptions
from orchestrator.spec.data import DataSpec

_IMAGE_NAMES = ("image", "img", "picture", "photo")
_BUFFER_BYTES, _BATCH_BYTES, _MOST_BATCH_ROWS = 1 << 20, 1 << 22, 256
_BYTES_FILE, _SIZES_FILE = "pictures", "sizes.npy"
_NO_BYTES, _SAMPLE = -1, 50


def read_parquet(
    path: Path, data: DataSpec, earlier: TrainingReadOptions | None = None, *, labelled: bool = True
) -> SourceContents:
    """Lists the images of a file or a folder. Without `labelled`, it needs no labels."""
    shards, notes = shards_to_read(path, _is_parquet, data, earlier, labelled=labelled)
    if not (tables := [table for table in map(_ParquetTable, shards) if table.rows]):
        raise InputError(f"{path} has no rows")
    column = tables[0].picture_column(data, earlier.reading if earlier else ReadOptions())
    names = [name for table in tables for name in numbered(table.shard.name, table.rows)]
    pictures = [picture for table in tables for picture in table.pictures(column, path)]
    if not labelled:
        return SourceContents([SourcePart("test", pictures, [], names)])

    classes: dict[str, list[str]] = {}
    for table in tables:
        for name, declared in table.class_names.items():
            classes[name] = list(dict.fromkeys(classes.get(name, []) + declared))
    columns = dict.fromkeys(name for table in tables for name in table.plain_columns())
    rows = TypedRows(
        path,
        pictures,
        names,
        splits=[table.shard.split for table in tables for _ in range(table.rows)],
        columns=[name for name in columns if name != column],
        values=lambda name: chain.from_iterable(t.values(name, classes.get(name)) for t in tables),
        class_names=classes,
    )
    contents = labelled_contents(rows, data, earlier)
    reading = contents.reading.updated(path_column=column)
    return replace(contents, notes=notes + contents.notes, reading=reading, files=_files(shards))


def parquet_files(path: Path, data: DataSpec) -> list[str] | None:
    """Lists the files that the data rests on, or returns None if only reading it would tell."""
    shards, _ = with_splits(path, list_shards(path, _is_parquet, data)[0], data)
    files = _files(shards)
    for table in (table for table in map(_ParquetTable, shards) if table.rows):
        try:
            column = table.picture_column(data, ReadOptions())
        except InputError:
            return None  # The training file may settle which column a test file has them in.
        files += [each for each in table.pictures(column, path) if isinstance(each, str)]
    return files


class _ParquetTable:
    """Reads one file, a column and a few rows at a time."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.file = shard, shard.file
        with self._opened() as opened:
            self.schema, footer = opened.schema_arrow, opened.metadata
            self.rows: int = footer.num_rows
            # The sizes of single columns are not asked for: in a damaged file, pyarrow aborts.
            groups = map(footer.row_group, range(footer.num_row_groups))
            self.bytes: int = max(1, sum(group.total_byte_size for group in groups))

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """Has the names of the labels 0, 1, 2, ... of each column that declares them."""
        declared = classes_in_schema(self.file, self.schema.metadata)
        declared = declared or classes_in_card(self.file, self.schema.names)
        return {name: declared[name] for name in self.plain_columns() if name in declared}

    def plain_columns(self) -> list[str]:
        """Lists the columns of numbers or text, or of lists of those."""
        return self._columns_of(_is_plain)

    def picture_column(self, data: DataSpec, trained: ReadOptions) -> str:
        """Finds the column of pictures, or else that of their paths."""
        embedded, texts = self._columns_of(_is_embedded), self._columns_of(_is_text)
        is_chosen = data.path_column or trained.path_column in texts
        found = embedded + texts if is_chosen else embedded
        found = found or [name for name in texts if is_picture(next(self.values(name)) or "")]
        columns = Columns(self.file, found, data, trained)
        if (named := columns.named("path_column", _IMAGE_NAMES)) is not None:
            return found[named]
        if len(found) == 1:
            return found[0]
        if not found:
            raise InputError(
                f"{self.file} has no column of pictures or of their paths, only "
                f"{some_of(self.schema.names)}"
            )
        question = f"{self.file}: which column has the pictures?"
        raise columns.ambiguous(question, "path_column", [[i] for i in range(len(found))])

    def values(self, column: str, classes: list[str] | None = None) -> Iterator[Any]:
        """Yields a column's values, with class numbers as names, or None if the file lacks it."""
        if column not in self.schema.names:
            return iter([None] * self.rows)
        values = chain.from_iterable(self._batches(column))
        if not classes:
            return values
        return map(partial(self._named, self.class_names.get(column, classes), column), values)

    def pictures(self, column: str, source: Path) -> list[Picture]:
        """Returns each row's picture. Their bytes are copied into the cache once."""
        if column not in self.schema.names:
            raise InputError(f"{self.file} has no column '{column}', as the other files do")
        if _is_text(self.schema.field(column).type):
            return list(self._located([each or "" for each in self.values(column)], source))
        item = f"{self.shard.name}:{column}"
        folder = unpacked_once(source, item, [self.file], partial(self._copy_pictures, column))
        sizes, file = np.load(folder / _SIZES_FILE), str(folder / _BYTES_FILE)
        lengths = sizes.clip(0)
        places = zip((lengths.cumsum() - lengths).tolist(), lengths.tolist(), strict=True)
        pictures: list[Picture] = [PackedPicture(file, *place) for place in places]
        if (sizes == _NO_BYTES).any():
            rows = zip(sizes.tolist(), self.values(column), strict=True)
            paths = {
                row: value["path"]
                for row, (size, value) in enumerate(rows)
                if size == _NO_BYTES and isinstance(value, dict) and value.get("path")
            }
            for row, path in zip(paths, self._located(list(paths.values()), source), strict=True):
                pictures[row] = path
        return pictures

    def _columns_of(self, has_type: Callable[[Any], bool]) -> list[str]:
        return [each.name for each in self.schema if has_type(each.type)]

    def _copy_pictures(self, column: str, folder: Path) -> None:
        require_free_space(folder, self.bytes, self.file)
        sizes = []
        with (folder / _BYTES_FILE).open("wb") as target:
            for value in self.values(column):
                content = value["bytes"] if isinstance(value, dict) else value
                sizes.append(_NO_BYTES if content is None else target.write(content))
        np.save(folder / _SIZES_FILE, np.array(sizes, np.int64))

    def _located(self, paths: list[str], source: Path) -> list[str]:
        """Paths start beside the file, or else in the dataset's folder above it."""
        paths = [path.replace("\\", "/") for path in paths]
        sample = paths[:: len(paths) // _SAMPLE + 1]
        for home in (self.file.parent, source if source.is_dir() else self.file.parent.parent):
            if not sample or any(os.path.isfile(home / path) for path in sample):  # noqa: PTH113
                return [str(home / path) for path in paths]
        raise InputError(
            f"{self.file} names pictures that are not beside it, such as {some_of(sample[:1])}. "
            f"With data.source: csv they are searched for, and data.picture_folder can say where"
        )

    def _named(self, names: list[str], column: str, value: Any) -> Any:
        if isinstance(value, list):
            found = [self._named(names, column, item) for item in value]
            return None if found == [None] else found
        if not isinstance(value, int | float):
            return value
        if value == UNLABELLED or value != value:  # pandas writes a missing number as NaN.
            return None
        if not 0 <= value < len(names) or value % 1:
            raise InputError(
                f"{self.file}: '{column}' has the label {value}, but only {len(names):,} classes"
            )
        return names[int(value)]

    def _batches(self, column: str) -> Iterator[list[Any]]:
        rows = _BATCH_BYTES * self.rows // self.bytes
        # Equal pictures are stored once, so a small column may still give large batches.
        rows = min(max(rows, 1), _MOST_BATCH_ROWS)
        with self._opened() as opened:
            for batch in opened.iter_batches(rows, columns=[column], use_threads=False):
                cells = batch.column(column)
                # Python has no type for times in nanoseconds, which pandas writes.
                is_time = str(cells.type).startswith(("time", "date", "duration"))
                yield (cells.cast("string") if is_time else cells).to_pylist()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        # With a buffer and no reading ahead, pyarrow holds a page and not a whole row group.
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        try:
            with pq.ParquetFile(self.file, page_checksum_verification=True, **options) as opened:
                yield opened
        except MemoryError:
            raise InputError(
                f"{self.file} has pages that do not fit in memory; write it with smaller row groups"
            ) from None
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot read {self.file}: {os.strerror(error.errno or 0)}") from None
        except (pa.ArrowException, OSError, ValueError) as error:
            raise damaged(self.file, "a Parquet file", error) from None


def _files(shards: list[Shard]) -> list[str]:
    cards = dict.fromkeys(filter(None, (find_card(shard.file) for shard in shards)))
    return [*(str(shard.file) for shard in shards), *map(str, cards)]


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _is_embedded(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
        return bool(types.is_null(kind)) or _is_embedded(kind)
    return str(kind) in ("binary", "large_binary", "binary_view")


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _is_plain(kind: Any) -> bool:
    from pyarrow import types

    kind = getattr(kind, "value_type", kind)  # That of a list's items, or of a category's values.
    return not (types.is_nested(kind) or _is_embedded(kind))
