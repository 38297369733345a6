"""Writes small datasets as Parquet files, WebDataset shards and archives, and reads them back."""

import io
import json
import shlex
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from orchestrator.data.pictures import read_picture
from orchestrator.data.sources.kinds import guess_data, read_path
from orchestrator.spec.loading import load_spec, parse_override

COLOURS = ["red", "green", "blue"]
SMALL_MODEL = {
    "model": {"layers": [{"dense": "classes"}]},
    "train": {"epochs": 6, "batch_size": 8, "optimizer": {"lr": 0.05}},
    "resources.device": "cpu",
}


def png(index):
    """A noisy picture whose colour is COLOURS[index % 3]."""
    pixels = np.random.default_rng(index).integers(0, 100, (8, 8, 3), np.uint8)
    pixels[..., index % 3] += 150
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def colour_of(picture):
    return COLOURS[read_picture(picture, (3, 8, 8), "stretch").mean((0, 1)).argmax()]


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_parquet(path, rows, features=None, **columns):
    """Writes the pictures of these indices as Hugging Face does. A column of None is left out."""
    images = [{"bytes": png(index), "path": f"{index}.png"} for index in rows]
    columns = {"image": images, "label": [index % 3 for index in rows], **columns}
    table = pa.table({name: each for name, each in columns.items() if each is not None})
    features = {"label": class_label(COLOURS)} if features is None else features
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else {}
    pq.write_table(table.replace_schema_metadata(metadata), made(path), row_group_size=7)
    return Path(path)


def class_label(names):
    return {"names": names, "_type": "ClassLabel"}


def write_archive(path, files):
    """Writes a zip or tar file from a mapping of names to bytes or text."""
    files = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    if (path := made(path)).suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    compression = {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def class_folders(rows, start=""):
    return {f"{start}{COLOURS[index % 3]}/{index}.png": png(index) for index in rows}


def samples(rows, ending="cls", label=lambda index: COLOURS[index % 3]):
    pairs = (((f"{i}.png", png(i)), (f"{i}.{ending}", label(i))) for i in rows)
    return dict(member for pair in pairs for member in pair)


def data_spec(path, *settings):
    document = {"data": guess_data(Path(path)), "model": "auto"}
    return load_spec(document, dict(map(parse_override, settings)))[0].data


def read(path, *settings):
    data = data_spec(path, *settings)
    return read_path(Path(data.path), data, None)


def counts(contents):
    """Counts each split's images, and checks that every picture has its own colour as label."""
    found = {}
    for part in contents.parts:
        assert list(map(colour_of, part.images)) == list(part.labels)
        found[part.split] = found.get(part.split, 0) + len(part.labels)
    return found


def offered(error):
    """Returns the setting of each choice that a refusal offers."""
    lines = str(error.value).splitlines()[1:]
    return [shlex.split(line.strip().partition("  ")[0])[1] for line in lines]
