"""What a trial costs beyond its training, and how time, memory and disk grow with the trials."""

import json
import sys
import tempfile
from pathlib import Path

from work import timed

SPEC = {
    "data": {"source": "mnist", "limit": 400, "test": False},
    "model": {"layers": [{"dense": {"units": 32, "activation": "relu"}}, {"dense": "classes"}]},
    "train": {"epochs": 2, "batch_size": 64},
    "tune": {
        "space": {
            "train.optimizer.lr": {"loguniform": [1e-4, 1e-1]},
            "train.label_smoothing": {"uniform": [0, 0.3]},
            "model.layers.0.dense.units": {"integer": [8, 64]},
        }
    },
}

if __name__ == "__main__":
    for trials in map(int, sys.argv[1:] or (100, 1000)):
        with tempfile.TemporaryDirectory() as name:
            spec, out = Path(name, "spec.json"), Path(name, "run")
            spec.write_text(json.dumps(SPEC))
            options = "--set", f"tune.trials={trials}", "--out", out, "--json"
            timing = timed(sys.executable, "-m", "orchestrator", "submit", spec, *options)
            files = sorted(out.glob("trials/*/trial.json"))[10:]  # The workers are warm by then.
            histories = [json.loads(file.read_text())["history"]["epochs"] for file in files]
            training = sum(epoch["seconds"] for history in histories for epoch in history)
            ends = [file.stat().st_mtime for file in files]
            at_once = json.loads((out / "search.json").read_text())["at_once"]
            beyond = ((max(ends) - min(ends)) * at_once - training) / len(files)
            disk = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
        print(
            f"{trials:5} trials  {timing.seconds:6.1f} s  {beyond:.3f} s a warm trial beyond its "
            f"training  {timing.peak_bytes / 1e6:,.0f} MB of memory  {disk / 1e6:.1f} MB on disk"
        )
