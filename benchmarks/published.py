"""Reruns the published experiments as one sweep, and compares their test accuracy with ours."""

import argparse
import subprocess
import sys
from pathlib import Path

from orchestrator.spec.loading import load_spec

SPECS = Path(__file__).parents[1] / "specs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Default: each spec with a published score.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", help="A folder with MNIST and Fashion-MNIST, to save a download.")
    arguments = parser.parse_args()
    files = [SPECS / f"{name}.yaml" for name in arguments.names]
    files = files or [each for each in sorted(SPECS.glob("*.yaml")) if load_spec(each)[0].published]
    command = [sys.executable, "-m", "orchestrator", "submit", *files]
    command += ["--set", f"repeats={arguments.seeds}"]
    command += ["--set", f"data.path={arguments.data}"] if arguments.data else []
    sys.exit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
