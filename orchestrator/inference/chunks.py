"""Lists what is to be labelled, cuts it into chunks, and joins the chunks' predictions.

One machine labels the same chunks as a cluster does. So both make the same batches, on which the
last digits of a model's outputs depend.
"""

import gzip
import io
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import ConfigDict, TypeAdapter

from orchestrator.data.pictures import is_picture
from orchestrator.data.sources.detection import kind_of_file, kind_of_folder
from orchestrator.data.sources.picture_index import is_clutter, is_our_folder, walk
from orchestrator.data.values import Values
from orchestrator.errors import InputError, UnreadableError
from orchestrator.runs.predictions import AnyPrediction
from orchestrator.spec.data import OwnName
from orchestrator.storage.locations import copy, files_under, is_url, locate

Input = str | os.PathLike[str] | Image.Image | Values
_CHUNK_SIZE = 512
_DOWNLOADS_AT_ONCE = 16


class Chunk(NamedTuple):
    """Some pictures, some arrays, or the path of one source such as a table or an archive."""

    kind: Literal["pictures", "arrays"] | OwnName
    items: list[Any]
    names: list[str]


class ChunkResult(NamedTuple):
    """The predictions for a chunk, and why each of its other images could not be read."""

    predictions: list[AnyPrediction]
    problems: dict[str, str]


_STORED_RESULT = TypeAdapter(
    tuple[int, ChunkResult], config=ConfigDict(ser_json_inf_nan="constants", defer_build=True)
)


def list_inputs(inputs: Input | Iterable[Input]) -> list[Chunk]:
    """Return what each input holds, without decoding anything."""
    if isinstance(inputs, np.ndarray):
        return [Chunk("arrays", [inputs], ["array"])]
    several = [inputs] if isinstance(inputs, str | os.PathLike | Image.Image) else inputs
    return [_list_input(item, index) for index, item in enumerate(several)]


def into_chunks(listed: Iterable[Chunk]) -> list[Chunk]:
    """Regroup pictures and arrays into chunks of one size, in order. Other sources stay whole."""
    chunks = []
    for kind, group in groupby(listed, key=lambda each: each.kind):
        neighbours = list(group)
        items = [item for each in neighbours for item in each.items]
        names = [name for each in neighbours for name in each.names]
        size = _CHUNK_SIZE if kind in ("pictures", "arrays") else 1
        for first in range(0, len(items), size):
            chunks.append(Chunk(kind, items[first : first + size], names[first : first + size]))
    return chunks


@contextmanager
def downloaded(chunk: Chunk) -> Iterator[tuple[Chunk, dict[str, str]]]:
    """Yield the chunk with local copies of its pictures on S3, and why any of them has none."""
    urls = {index: name for index, name in enumerate(chunk.names) if is_url(name)}
    if not urls:
        yield chunk, {}
        return
    items = list(chunk.items)
    failures: dict[str, str] = {}

    def download(index: int) -> None:
        items[index] = str(file := Path(folder, f"{index}{PurePosixPath(urls[index]).suffix}"))
        try:
            copy(locate(urls[index]), file)
        except OSError as error:
            file.unlink(missing_ok=True)  # Decoding then reports the picture as missing.
            if not isinstance(error, FileNotFoundError):
                failures[urls[index]] = str(error).removeprefix(f"{urls[index]}: ")

    with tempfile.TemporaryDirectory(prefix="orchestrator-") as folder:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(download, urls))
        if len(failures) == _CHUNK_SIZE:  # The store is at fault, and not the pictures.
            url, reason = min(failures.items())
            raise OSError(f"cannot download {_CHUNK_SIZE} pictures in a row, from {url}: {reason}")
        yield chunk._replace(items=items), failures


def joined(results: Iterable[ChunkResult]) -> list[AnyPrediction]:
    """Return all the predictions, or raise an `UnreadableError` that holds them."""
    predictions: list[AnyPrediction] = []
    problems: dict[str, str] = {}
    for result in results:
        predictions += result.predictions
        problems |= result.problems
    if problems:
        raise UnreadableError(problems, predictions)
    if not predictions:
        raise InputError("there are no pictures to label")
    return predictions


def write_results(file: Path, results: Iterable[tuple[int, ChunkResult]]) -> None:
    """Write each chunk's number and result as it arrives, as a line of gzipped JSON."""
    with gzip.open(file, "wb", compresslevel=1) as lines:
        for result in results:
            lines.write(_STORED_RESULT.dump_json(result) + b"\n")


def read_results(content: bytes) -> list[ChunkResult]:
    """Return what `write_results` wrote, in the order of the chunks."""
    with gzip.open(io.BytesIO(content)) as lines:
        results = dict(map(_STORED_RESULT.validate_json, lines))
    return [results[number] for number in range(len(results))]


def _list_input(item: Any, index: int) -> Chunk:
    if isinstance(item, np.ndarray):
        return Chunk("arrays", [item], [f"array[{index}]"])
    if isinstance(item, Image.Image):
        return Chunk("pictures", [item], [f"image[{index}]"])
    if not isinstance(item, str | os.PathLike):
        raise InputError(f"expected a path, a Pillow image or a NumPy array, not {type(item)}")
    path = os.fspath(item)
    if is_url(path):
        pictures = _pictures_on_s3(path)
    elif Path(path).is_dir():
        if (source := kind_of_folder(Path(path))) not in ("folder", "idx"):
            return Chunk(source, [path], [path])
        pictures = list(filter(is_picture, walk(path)))
    elif kind := kind_of_file(Path(path)):
        if not Path(path).exists():
            raise InputError(f"there is no {Path(path)}")
        return Chunk(kind, [path], [path])
    else:
        pictures = [path]
    if not pictures:
        raise InputError(f"{path} holds no pictures")
    return Chunk("pictures", pictures, pictures)


def _pictures_on_s3(url: str) -> list[str]:
    """List the pictures under a prefix that `walk` would find in a copy of it, in that order."""
    place = locate(url)
    try:
        files = sorted(name.split("/") for name in files_under(place))
        if not files and is_picture(url):
            return [url]
        if not files and place.exists():
            raise InputError(f"on S3, only pictures can be labelled; copy {url} to a folder first")
    except OSError as error:
        raise InputError(f"cannot list {error}") from None
    listings = defaultdict(set)
    for *folder, name in files:
        listings[tuple(folder)].add(name)
    ours = {folder for folder, names in listings.items() if folder and is_our_folder(names)}
    return [
        f"{place}/{'/'.join(parts)}"
        for parts in files
        if is_picture(parts[-1])
        and not any(map(is_clutter, parts))
        and not any(tuple(parts[:depth]) in ours for depth in range(len(parts)))
    ]
