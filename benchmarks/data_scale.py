"""How time grows with the data, and whether data twice the size of a memory cap trains under it.

--cgroup names a memory cgroup that may be written to, in which one with the cap is made.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from work import timed

SIDE, CAP = 512, 750 * 10**6
POOLED = [{"avg_pool": 32}, {"dense": "classes"}]


def write_spec(home, count):
    """Smooth pictures, bright or dark, that are small as files and large once decoded."""
    random = np.random.default_rng(0)
    for index in range(count):
        (folder := home / str(count) / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 200, (4, 4, 3), np.uint8) + np.uint8(50 * (index % 2))
        Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(
            folder / f"{index}.jpg"
        )
    data = {"source": "folder", "path": str(count), "size": SIDE}
    spec = {"data": data, "model": {"layers": POOLED}, "train": {"epochs": 2, "batch_size": 8}}
    (file := home / f"{count}.json").write_text(json.dumps(spec))
    return file


def main(home, cgroup):
    os.environ["ORCHESTRATOR_CACHE"] = str(home / "cache")
    command = sys.executable, "-m", "orchestrator"
    for count in (200, 2000):
        decoding = timed(*command, "check", spec := write_spec(home, count), "--json").seconds
        run = timed(*command, "submit", spec, "--out", home / f"run-{count}", "--json")
        epoch = run.output["history"][-1]["seconds"]
        size = count * SIDE**2 * 3 / 1e6
        print(f"{size:,.0f} MB: decoding {decoding:.1f} s, an epoch {epoch:.2f} s")
    if not cgroup:
        return
    subprocess.run([*command, "cache", "clear"], check=True, capture_output=True)
    (capped := cgroup / "orchestrator-benchmark").mkdir()
    try:
        next(
            capped / n for n in ("memory.max", "memory.limit_in_bytes") if (capped / n).exists()
        ).write_text(str(CAP))
        inside = "sh", "-c", 'echo $$ > "$0" && exec "$@"', capped / "cgroup.procs"
        run = timed(*inside, *command, "submit", spec, "--out", home / "capped", "--json")
    finally:
        capped.rmdir()
    epoch, accuracy = run.output["history"][-1]["seconds"], run.output["test"]["accuracy"]
    print(f"Under a cap of {CAP / 1e6:,.0f} MB: an epoch {epoch:.2f} s, test {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cgroup", type=Path)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), parser.parse_args().cgroup)
