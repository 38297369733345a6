"""Whole commands on a folder of photos with train/ and test/, each from an empty cache.

With --times, it gives our test accuracy within each time. With --fastai or --autogluon, it runs
that rival first, and then gives us a tenth of the rival's time. With --backbones, it fine-tunes
each one with the default recipe, and compares the result with its frozen features. The weights
must have been downloaded, as by one earlier run.
"""

import argparse
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import mean

from work import LOOPBACK_ONLY, RIVALS, ROOT, timed

# Imports, decoding and the test take most of this on two cores.
LEAST_SECONDS = 20
RIVAL_BACKBONE = "convnext_tiny.in12k_ft_in1k"


def from_nothing(*command):
    """Runs a command in an empty folder and with an empty cache."""
    with tempfile.TemporaryDirectory() as home, chdir(home):
        os.environ["ORCHESTRATOR_CACHE"] = f"{home}/cache"
        timing = timed(*command)
    return timing.seconds, timing.output


def ours(folder, *settings):
    options = (word for setting in settings for word in ("--set", setting))
    return from_nothing(sys.executable, "-m", "orchestrator", "submit", folder, "--json", *options)


def within(folder, limit, seeds):
    runs = [ours(folder, f"train.time={limit}", f"seed={seed}") for seed in range(seeds)]
    scores = [result["test"]["accuracy"] for _, result in runs]
    models = [result["trials"][result["best_trial"] - 1]["params"]["model"] for _, result in runs]
    chosen = (f"{each.get('backbone', 'layers')} at {each.get('input_size')}" for each in models)
    print(
        f"{folder.name} within {limit:.0f} s: {mean(scores):.1%} "
        f"({', '.join(f'{each:.1%}' for each in scores)}); the longest run took "
        f"{max(seconds for seconds, _ in runs):.1f} s; {'; '.join(chosen)}",
        flush=True,
    )


def against(folder, python, script, backbone, budget, seeds):
    # AutoGluon may start a Ray, which would listen on every interface.
    offline = "env", "HF_HUB_OFFLINE=1", LOOPBACK_ONLY
    seconds, result = from_nothing(*offline, python, RIVALS / script, folder, backbone, budget)
    print(f"{script}: {result['test']['accuracy']:.1%} in {seconds:.0f} s", flush=True)
    within(folder, max(seconds / 10, LEAST_SECONDS), seeds)


def fine_tune(folder, backbone, settings):
    seconds, result = ours(folder, f"model.backbone=timm/{backbone}", "data.test=false", *settings)
    scores = ", ".join(f"{each['val_accuracy']:.1%}" for each in result["history"])
    print(
        f"{backbone}: validation {scores}, of which the first is frozen; {seconds:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--times", type=float, nargs="+", default=[], metavar="SECONDS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fastai", type=int, metavar="EPOCHS")
    parser.add_argument("--autogluon", type=int, metavar="SECONDS")
    parser.add_argument("--python", default=ROOT / ".rivals/bin/python", help="The rival's.")
    parser.add_argument("--rival-backbone", default=RIVAL_BACKBONE, metavar="NAME")
    parser.add_argument("--backbones", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--set", action="append", default=[], help="For --backbones.")
    arguments = parser.parse_args()
    folder, python = arguments.folder, Path(arguments.python).absolute()
    rival_backbone = arguments.rival_backbone
    for limit in arguments.times:
        within(folder, limit, arguments.seeds)
    if arguments.fastai:
        against(
            folder, python, "fastai_fine_tune.py", rival_backbone, arguments.fastai, arguments.seeds
        )
    if arguments.autogluon:
        against(
            folder, python, "autogluon_fit.py", rival_backbone, arguments.autogluon, arguments.seeds
        )
    for backbone in arguments.backbones:
        fine_tune(folder, backbone, arguments.set)
