"""Turns the records of a JSON Lines, JSON or Parquet file into rows of text, as a CSV has."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import InputError

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_RECORDS_FOR_HEADER = 1_000

Rows = Iterator[tuple[int, list[str]]]
"""Each row's line or number, and its cells. Line 0 is a header that is known to be one."""


class ListCell(str):
    """Is the text of a cell that holds a list, and keeps the list for when it is a label."""

    __slots__ = ("items",)
    items: tuple[str, ...]

    def __new__(cls, items: list[Any]) -> Self:
        """Takes the list as JSON or Parquet has it."""
        cell = super().__new__(cls, json.dumps(items, ensure_ascii=False, default=str))
        cell.items = tuple(map(_cell, items))
        return cell


def record_rows(path: Path, *, is_inverted: bool = False) -> Rows:
    """Yields the rows. With `is_inverted`, a JSON object maps each label to its pictures."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _as_rows(enumerate(_parquet_records(path), 1))
    if suffix == ".json":
        content = _parsed(path.read_text("utf-8-sig"), path, 1)
        return _as_rows(enumerate(_json_records(content, is_inverted), 1))
    return _as_rows(_json_lines(path))


def _as_rows(records: Iterator[tuple[int, Any]]) -> Rows:
    first = list(islice(records, _RECORDS_FOR_HEADER))
    keys = list({key: None for _, each in first if isinstance(each, dict) for key in each})
    if keys:
        yield 0, keys
    for line, record in chain(first, records):
        values = map(record.get, keys) if isinstance(record, dict) else record
        yield line, list(map(_cell, values if isinstance(record, dict | list) else [record]))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ListCell(value)
    return "" if value is None else str(value).strip()


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}:{line}: this is not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}:{first_line}: a value is too long or too deeply nested") from None


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for line, text in enumerate(file, 1):
            if text.strip():
                yield line, _parsed(text, path, line)


def _json_records(content: Any, is_inverted: bool) -> Iterable[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    lists = {key: value for key, value in content.items() if isinstance(value, list) and value}
    if is_inverted:
        return ([item, key] for key, items in lists.items() for item in items)
    tables = {key: each for key, each in lists.items() if isinstance(each[0], dict | list)}
    if {"images", "annotations", "categories"} <= tables.keys():
        return _coco_records(tables)
    if len(tables) == 1:
        return next(iter(tables.values()))
    return (
        {"key": key, **value} if isinstance(value, dict) else [key, value]
        for key, value in content.items()
    )


def _coco_records(tables: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Joins COCO's three lists into a record for each picture, with the categories in it."""
    try:
        names = {each["id"]: each["name"] for each in tables["categories"]}
        found: dict[Any, dict[str, None]] = defaultdict(dict)
        for each in tables["annotations"]:
            found[each["image_id"]][names[each["category_id"]]] = None
        return [
            {"file_name": image["file_name"], "category": name}
            for image in tables["images"]
            for name in found[image["id"]] or [""]
        ]
    except (KeyError, TypeError):
        return []


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            # These types hold whole pictures, which would be slow to read and are no labels.
            heavy = pa.types.is_struct, pa.types.is_binary, pa.types.is_large_binary
            names = [f.name for f in file.schema_arrow if not any(has(f.type) for has in heavy)]
            for batch in file.iter_batches(_RECORDS_FOR_HEADER, columns=names):
                yield from batch.to_pylist()
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
