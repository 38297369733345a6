"""Runs the GPU tests and benchmarks within a time limit, and writes their figures to a folder.

It needs neither Ray, nor the rivals' environment, nor a network. Steps run in the order of their
importance, and one that the time does not allow is reported as not run.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from work import RIVALS_PYTHON_VARIABLE, ROOT

from orchestrator.devices.hardware import find_gpus

LEAST_SECONDS = 10
# Without Ray, only its check may fail.
DOCTOR = """
import sys, orchestrator
checkup = orchestrator.doctor()
print(checkup.model_dump_json(indent=1))
sys.exit(any(each.fix and each.name != sys.argv[1] for each in checkup.checks))
"""
# The same spec runs twice in one process, as published records leave out the start.
RECORD = """
import sys, tempfile, orchestrator
settings = dict(each.split("=") for each in sys.argv[2:])
for name in ("first", "second"):
    with tempfile.TemporaryDirectory() as out:
        result = orchestrator.submit(sys.argv[1], overrides=settings, out=out).result
    seconds = sum(epoch.seconds for epoch in result.history)
    print(f"{name} run: epochs {seconds:.2f} s, test {result.test.accuracy:.2%}", *result.notes)
"""


def steps(cifar10):
    """Returns each step's most seconds, and its arguments for Python."""
    speed = [ROOT / "benchmarks" / "training_speed.py", "--rounds", "1", "--epochs", "3"]
    found = {
        "doctor": (45, ["-c", DOCTOR, "" if find_spec("ray") else "Ray"]),
        "tests": (200, ["-m", "pytest", "-q", ROOT / "tests" / "devices" / "test_gpu.py"]),
        "mnist_fast": (20, ["-c", RECORD, ROOT / "specs" / "mnist_fast.yaml"]),
        "small_networks": (90, [*speed, "mlp", "cnn", "--sides", "ours", "torch", "expert"]),
        "resnet50": (200, [*speed, "resnet50", "--sides", "ours", "expert-compiled"]),
    }
    if cifar10:
        spec, data = ROOT / "specs" / "cifar10_fast.yaml", f"data.path={cifar10.resolve()}"
        found["cifar10_fast"] = (40, ["-c", RECORD, spec, data])
    return found


def run(arguments, seconds, log):
    """Runs Python with its output going to the log, and returns how it ended."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    settings = {RIVALS_PYTHON_VARIABLE: sys.executable, "PYTHONPATH": os.pathsep.join(paths)}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdout=output,
            stderr=output,
            env=os.environ | settings,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="The steps to run; by default all.")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--seconds", type=float, default=460)
    parser.add_argument("--cifar10", type=Path, help="The folder with CIFAR-10's archive.")
    parser.add_argument("--allow-cpu", action="store_true", help="Try the steps without a GPU.")
    arguments = parser.parse_args()
    deadline, (gpus, problem) = time.monotonic() + arguments.seconds, find_gpus()
    if not (gpus or arguments.allow_cpu):
        sys.exit(f"error: {problem or 'this machine has no NVIDIA GPU'}")
    known = steps(arguments.cifar10)
    if unknown := set(arguments.only) - known.keys():
        parser.error(f"there is no step {min(unknown)}; there are {', '.join(known)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in arguments.only or known:
        (most_seconds, command), started = known[name], time.monotonic()
        (log := arguments.out / f"{name}.txt").write_text("")
        allowed = min(most_seconds, deadline - started)
        outcome = run(command, allowed, log) if allowed >= LEAST_SECONDS else "not run"
        results[name] = {"outcome": outcome, "seconds": round(time.monotonic() - started, 1)}
        print(f"{name}: {outcome}, {results[name]['seconds']} s\n{log.read_text()}", flush=True)
        summary = {"gpus": gpus, "steps": results}
        (arguments.out / "summary.json").write_text(json.dumps(summary, indent=1))
    sys.exit(any(each["outcome"] != "passed" for each in results.values()))


if __name__ == "__main__":
    main()
