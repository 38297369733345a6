"""Times each command on a trained run, and the same call from Python, as whole processes.

The run is made first, from the spec or the data that is given.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from statistics import median

from orchestrator.data.pictures import is_picture

ONE_PICTURE = "predict run {picture}"
# Each command, with its Python form. `o` is the package.
COMMANDS = {
    "examples cnn": "o.example('cnn')",
    "schema": "o.schema()",
    "check run/spec.yaml": "o.check('run/spec.yaml')",
    "list .": "o.list_runs('.')",
    "show run": "o.load_run('run')",
    "compare run run": "o.compare(['run', 'run'])",
    ONE_PICTURE: "o.load_run('run').predict('{picture}')",
    "predict run {pictures} --csv": "o.load_run('run').predict('{pictures}')",
    "evaluate run": "o.load_run('run').evaluate()",
    "threshold run {label} --recall 90%": "o.set_threshold('run', '{label}', recall=0.9)",
    "report run": "o.report('run')",
    "export run": "o.load_run('run').export()",
    "cache": "o.list_cache()",
}


def seconds_of(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="A spec, or data.")
    parser.add_argument("pictures", type=Path, help="A folder of class folders, to predict on.")
    parser.add_argument("--time", default="30s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="An empty folder that is to keep the run.")
    arguments = parser.parse_args()
    source, pictures = arguments.source.resolve(), arguments.pictures.resolve()
    files = sorted(each for each in pictures.rglob("*") if is_picture(each.name))
    names = {"pictures": pictures, "picture": files[0], "label": files[0].parent.name}
    with tempfile.TemporaryDirectory() as scratch, chdir(arguments.out or scratch):
        cli = "-m", "orchestrator"
        seconds_of(*cli, "submit", source, "--time", arguments.time, "--out", "run")
        print(f"{source.name}, with {len(files):,} pictures to label")
        for command, call in COMMANDS.items():
            words = [word.format(**names) for word in command.split()]
            times = [first := seconds_of(*cli, *words)]
            # Only the quick commands are repeated. A first prediction converts the model.
            times = [
                seconds_of(*cli, *words)
                for _ in range(arguments.rounds * (first < 2 or command == ONE_PICTURE))
            ] or times
            python = seconds_of("-c", f"import orchestrator as o; {call.format(**names)}")
            print(
                f"  {command:36} first {first:5.2f} s, then {median(times):5.2f} s, "
                f"from Python {python:5.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
