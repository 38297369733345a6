"""How the time to load grows with the rows, and whether containers larger than a memory cap load.

Each load is a process of its own with an empty cache. Its time is the CPU time from the source to
decoded pixels in the cache, without Python's start.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from orchestrator.data.cache import load_decoded
from orchestrator.data.sources.kinds import guess_data
from orchestrator.spec.data import DataSpec

ROWS, SMALL_SIDE = 2_000, 16
CAP, LARGE_SIDE = 500 * 10**6, 512


def pictures(count, side):
    """Yields each picture's name, bytes and class. BMP is as large as its pixels."""
    random = np.random.default_rng(0)
    for index in range(count):
        pixels = random.integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(content := io.BytesIO(), "BMP")
        yield f"{index}.bmp", content.getvalue(), str(index % 10)


def write_parquet(file, rows):
    """All rows are in one row group, with pages of up to 32 pictures."""
    rows = [{"image": {"bytes": each, "path": name}, "label": int(y)} for name, each, y in rows]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, file, row_group_size=len(rows), write_batch_size=32)


def write_tar(file, members, mode="w", **options):
    with tarfile.open(file, mode, **options) as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_shard(file, rows):
    pairs = (((name, each), (f"{name[:-4]}.cls", y.encode())) for name, each, y in rows)
    write_tar(file, (member for pair in pairs for member in pair))


def write_tar_gz(file, rows):
    write_tar(file, ((f"{y}/{name}", each) for name, each, y in rows), "w:gz", compresslevel=0)


def write_zip(file, rows):
    with zipfile.ZipFile(file, "w") as archive:
        for name, content, label in rows:
            archive.writestr(f"{label}/{name}", content)


def write_table(header, line, file, rows):
    with file.open("w") as table:
        table.write(header)
        for name, content, label in rows:
            file.with_name(name).write_bytes(content)
            table.write(line.format(name, label))


CONTAINERS = {
    "data.parquet": write_parquet,
    "shard.tar": write_shard,
    "photos.zip": write_zip,
    "photos.tar.gz": write_tar_gz,
}
TABLES = {
    "labels.csv": partial(write_table, "image,label\n", "{},{}\n"),
    "labels.jsonl": partial(write_table, "", '{{"image": "{}", "label": "{}"}}\n'),
}


def load(file, cap):
    """Runs in the child. RLIMIT_DATA caps all its memory but mapped files."""
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    started = time.process_time()
    decoded = load_decoded(DataSpec(**guess_data(file), size=SMALL_SIDE))
    print(json.dumps({"seconds": time.process_time() - started, "images": len(decoded.splits)}))


def measure(name, count, side, cap=0):
    """Returns the seconds that a fresh source takes to load, and the bytes of its file."""
    with tempfile.TemporaryDirectory() as home:
        (file := Path(home, "data", name)).parent.mkdir()
        (CONTAINERS | TABLES)[name](file, pictures(count, side))
        os.environ["ORCHESTRATOR_CACHE"] = str(Path(home, "cache"))
        command = [sys.executable, __file__, "--load", file, "--cap", str(cap)]
        output = json.loads(subprocess.check_output(command))
        if output["images"] != count:
            sys.exit(f"{name} gave {output['images']:,} of its {count:,} images")
        return output["seconds"], file.stat().st_size


def main():
    for name in CONTAINERS | TABLES:
        few, many = (measure(name, count, SMALL_SIDE)[0] for count in (ROWS, 10 * ROWS))
        print(f"{name}: {ROWS:,} rows {few:.2f} s, ten times as many {many / few:.1f}x", flush=True)
    for name in CONTAINERS:
        seconds, size = measure(name, 2 * CAP // (3 * LARGE_SIDE**2), LARGE_SIDE, CAP)
        print(f"{name}: {size / 1e6:,.0f} MB under a cap of {CAP / 1e6:,.0f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--cap", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load(arguments.load, arguments.cap)
    else:
        main()
