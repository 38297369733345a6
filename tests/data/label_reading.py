"""Writes small datasets for the tests of label files and file names, and reads them back."""

from pathlib import Path

import pytest
from painted import TWO, save, swatch

from orchestrator import InputError
from orchestrator.data.sources.kinds import guess_data, read_path
from orchestrator.spec.loading import load_spec


def read(path="data", overrides={}, **data):  # noqa: B006
    spec = {"data": guess_data(Path(path)) | data, "model": "auto"}
    settings = load_spec(spec, overrides)[0].data
    return read_path(Path(settings.path), settings, None)


def labels(contents, split=None):
    """Gives each file's label, by its path from the working folder."""
    return {
        str(Path(file).relative_to(Path.cwd())): label
        for part in contents.parts
        for file, label in zip(part.images, part.labels, strict=True)
        if split in (None, part.split)
    }


def refusal(path="data", **data):
    with pytest.raises(InputError) as caught:
        read(path, **data)
    return caught.value


def write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(lines if isinstance(lines, str) else "\n".join(lines) + "\n")


def draw(files):
    for file, colour in files.items():
        save(file, swatch(colour, file))
    return files


def names(files):
    return [(Path(file).name, label) for file, label in files.items()]


def ids(files):
    return [(Path(file).stem, label) for file, label in files.items()]


def numbered(folder, count=8, shift=0):
    return draw({f"{folder}/{n}.png": TWO[(n + shift) % 2] for n in range(count)})
