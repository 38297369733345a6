"""Every command takes Parquet, shards and archives, with little memory and no second reading."""

import json
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, tiny
from packed import (
    COLOURS,
    SMALL_MODEL,
    class_folders,
    data_spec,
    png,
    samples,
    write_archive,
    write_parquet,
)

from orchestrator import InputError, check, clear_cache, init, resume, submit
from orchestrator.api.specs import _is_data
from orchestrator.data.cache import load_decoded

WRITERS = {
    "{}.parquet": write_parquet,
    "{}/data/train-00000-of-00001.parquet": write_parquet,
    "{}.tar": lambda path, rows: write_archive(path, samples(rows)),
    "{}/000.tar": lambda path, rows: write_archive(path, samples(rows)),
    "{}.zip": lambda path, rows: write_archive(path, class_folders(rows)),
}
HEADROOM = 100 * 10**6
UNDER_A_CAP = f"""
import resource, sys
import psutil, pyarrow.parquet
from orchestrator.data.cache import load_decoded
from orchestrator.spec.data import DataSpec

cap = psutil.Process().memory_info().data + {HEADROOM}
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for source, path in zip(sys.argv[1::2], sys.argv[2::2]):
    print(len(load_decoded(DataSpec(source=source, path=path)).splits))
"""


def write(kind, name, rows):
    WRITERS[kind](kind.format(name), rows)
    return kind.format(name).partition("/")[0]


@pytest.mark.parametrize("kind", WRITERS)
def test_every_command_takes_it_with_no_setting(kind, empty_cache):
    path, new = write(kind, "colours", range(60)), write(kind, "new", range(100, 112))
    assert "60 training images of 3x8x8, with 3 classes" in init(path).read_text()
    run = submit(path, overrides=SMALL_MODEL)
    assert (run.result.test.accuracy, set(run.result.classes)) == (1, set(COLOURS))
    assert run.evaluate(new).accuracy == 1
    assert run.evaluate(path) == run.result.test
    assert sorted(each.label for each in run.predict(new)) == sorted(COLOURS * 4)

    # The source has grown, and the cache is gone.
    write(kind, "colours", range(66))
    clear_cache()
    assert len(resume(run.path, epochs=7).history) == 7
    clear_cache()
    assert run.report().exists()
    with_test = check(path, overrides={**SMALL_MODEL, "data.test_path": new}).data
    assert with_test.count("test") == 12


@pytest.mark.parametrize("kind", WRITERS)
def test_a_second_load_reads_no_container_until_it_changes(kind, monkeypatch):
    data = data_spec(write(kind, "colours", range(12)))
    digest = load_decoded(data).digest
    with monkeypatch.context() as patch:
        patch.delattr(tarfile, "open")
        patch.delattr(zipfile, "ZipFile")
        patch.delattr(pq.ParquetFile, "iter_batches")
        assert load_decoded(data).digest == digest
    write(kind, "colours", range(15))
    assert len(load_decoded(data).splits) == 15


def test_a_changed_picture_beside_a_parquet_file_is_noticed():
    for index in range(6):
        Path(f"{index}.png").write_bytes(png(index))
    images = [{"bytes": png(i) if i else None, "path": f"{i}.png"} for i in range(6)]
    digest = load_decoded(data := data_spec(write_parquet("a.parquet", range(6), image=images)))
    Path("0.png").write_bytes(png(30))
    assert load_decoded(data).digest != digest.digest


def test_containers_twice_the_size_of_the_free_memory_load(empty_cache):
    count, padding = 400, bytes(2 * HEADROOM // 400)
    pictures = [png(index) + padding for index in range(count)]  # A decoder stops at the end mark.
    labels = [COLOURS[index % 3] for index in range(count)]
    table = pa.table({"image": pictures, "label": labels})
    pq.write_table(table, "one-row-group.parquet", write_batch_size=8)
    files = {f"{labels[index]}/{index}.png": each for index, each in enumerate(pictures)}
    write_archive("a.zip", files)
    write_archive("a.tar", files | {f"{name[:-4]}.cls": name.split("/")[0] for name in files})
    sources = ["parquet", "one-row-group.parquet", "archive", "a.zip", "webdataset", "a.tar"]
    arguments = [each if "." not in each else Path(each).resolve() for each in sources]
    command = [sys.executable, "-c", UNDER_A_CAP, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    clear_cache()
    Path("a.tar").unlink()
    assert done.stdout.split() == [str(count)] * 3, done.stderr


def test_a_json_or_text_spec_is_told_from_a_table():
    spec = json.dumps(tiny())
    for name, text, is_data in [
        ("spec.json", spec, False),
        ("spec.txt", "data: {source: mnist}\nmodel: auto", False),
        ("rows.json", '[{"image": "a.png", "model": "x"}]', True),
        ("wrapped.json", '{"data": [{"image": "a.png", "label": "x"}]}', True),
        ("labels.json", '{"a.png": "cat"}', True),
        ("rows.jsonl", '{"image": "a.png", "model": "x"}', True),
        ("train.txt", "a.png 0\nb.png 1", True),
    ]:
        Path(name).write_text(text)
        assert _is_data(Path(name)) == is_data, name
    Path("spec.json").write_text(spec[:-1])
    with pytest.raises(InputError, match=r"spec\.json:1"):
        check("spec.json")
