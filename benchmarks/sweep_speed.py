"""Times eight specs as one sweep against a shell loop over them, and compares their scores."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPECS = Path(__file__).parents[1] / "specs"
NAMES = [
    "mlp",
    "mlp_sigmoid",
    "cnn",
    *(f"cnn_{each}" for each in ("basic", "batchnorm", "deep", "padded", "small")),
]


def submit(names, settings):
    files = [SPECS / f"{name}.yaml" for name in names]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "orchestrator", "submit", *files, "--out", out, "--json"]
        done = subprocess.run([*command, *settings], capture_output=True, check=True)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=6000)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    values = f"data.limit={arguments.images}", f"train.epochs={arguments.epochs}"
    settings = [word for each in values for word in ("--set", each)]
    submit(NAMES[:1], ["--set", "data.limit=100"])  # This fills the cache for both.
    started = time.monotonic()
    looped = [submit([name], settings) for name in NAMES]
    loop_seconds = time.monotonic() - started
    swept = submit(NAMES, settings)["runs"]
    sweep_seconds = time.monotonic() - started - loop_seconds
    for name, *results in zip(NAMES, looped, swept, strict=True):
        print(name, *(f"{each['test']['accuracy']:.2%}" for each in results))
    ratio = sweep_seconds / loop_seconds
    print(f"Loop {loop_seconds:.1f} s, sweep {sweep_seconds:.1f} s, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
