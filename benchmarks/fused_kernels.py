"""Times whole `submit` commands with and without the CPU's fused kernels.

The two processes take turns of under a second, so that a change in the machine's speed hits both.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from work import ROOT

SPECS = ["cnn_deep", "cnn", "cnn_small", "cnn_small_fashion"]
WITHOUT = """
from orchestrator.startup import collect_garbage_rarely
collect_garbage_rarely()
from orchestrator.cli.main import main
from orchestrator.devices.cpu import CpuDevice
CpuDevice.has_fused_kernels = False
main()
"""
# With turns in about the ratio of their speeds, both sides end at about the same time.
SIDES = {"without": (["-c", WITHOUT], 0.7), "with": (["-m", "orchestrator"], 0.5)}


def compare(name, options, home):
    processes, seconds = {}, dict.fromkeys(SIDES, 0.0)
    while open_sides := [x for x in SIDES if x not in processes or processes[x].poll() is None]:
        for side in open_sides:
            (start, turn), started = SIDES[side], time.perf_counter()
            if side not in processes:
                submit = "submit", ROOT / "specs" / f"{name}.yaml", "--out", home / side, *options
                command = [sys.executable, *start, *submit]
                processes[side] = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            processes[side].send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                processes[side].wait(turn)
            processes[side].send_signal(signal.SIGSTOP)
            seconds[side] += time.perf_counter() - started
    results = {side: json.loads((home / side / "result.json").read_text()) for side in SIDES}
    sides = (f"{x} {seconds[x]:.1f} s, {results[x]['test']['accuracy']:.2%}" for x in SIDES)
    print(f"{name}: {seconds['without'] / seconds['with']:.2f}x; {'; '.join(sides)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=SPECS)
    parser.add_argument("--data", help="A folder with MNIST and Fashion-MNIST, to save a download.")
    arguments = parser.parse_args()
    for spec in arguments.specs:
        with tempfile.TemporaryDirectory() as folder:
            path = ["--set", f"data.path={arguments.data}"] if arguments.data else []
            compare(spec, path, Path(folder))
