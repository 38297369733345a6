"""Fashion-MNIST as 70,000 PNG files: training and prediction, against ImageFolder."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from work import ROOT, ours, rival, seconds_to_first_step, write_work

from orchestrator.data.cache import load_decoded
from orchestrator.spec.data import DataSpec

CLI = [sys.executable, "-m", "orchestrator"]


def write_pictures(data, folder):
    decoded = load_decoded(data)
    for split in ("train", "test"):
        for row in decoded.rows(split):
            (home := folder / split / str(decoded.pool.labels[row])).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(decoded.pool.images[row, ..., 0]).save(home / f"{row}.png")


def seconds_of(*arguments):
    started = time.perf_counter()
    subprocess.run([*CLI, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def main(home, source):
    os.environ["ORCHESTRATOR_CACHE"] = str(home / "cache")
    write_pictures(DataSpec(**source), pictures := home / "pictures")
    write_work(
        home,
        ROOT / "specs" / "cnn_small.yaml",
        {"data": source, "train.epochs": 2, "train.batch_size": 64},
    )
    spec, as_files = home / "spec.json", f"data={{source: folder, path: {pictures}}}"
    print(f"Decoding the files: {seconds_of('check', spec, '--set', as_files):.1f} s")
    second = seconds_to_first_step(spec, run := home / "run", as_files)
    print(f"A second run's first step: after {second:.1f} s")
    files, built_in = json.loads((run / "result.json").read_text()), ours(home).output
    print(
        f"Test accuracy: {files['test']['accuracy']:.2%} from files, "
        f"{built_in['test']['accuracy']:.2%} built in"
    )

    own = files["history"][-1]["seconds"]
    first_predict, own_predict = (
        seconds_of("predict", run, pictures / "test", "--json") for _ in range(2)
    )
    print(f"The first 10,000 answers, for which the model is converted: {first_predict:.1f} s")
    for workers in range(min(os.cpu_count(), 4) + 1):
        epoch = rival("image_folder", pictures / "train", workers, "train", folder=home).output[
            "history"
        ][-1]["seconds"]
        predict = rival("image_folder", pictures / "test", workers, "predict", folder=home).seconds
        print(
            f"ImageFolder with {workers} workers: an epoch {epoch:.1f} s, "
            f"{epoch / own:.2f}x our {own:.1f} s; "
            f"10,000 answers {predict:.1f} s, {predict / own_predict:.2f}x our {own_predict:.1f} s"
        )
    print(f"One answer: {seconds_of('predict', run, next(pictures.rglob('*.png'))):.2f} s")
    for number in range(500):
        shutil.copytree(run, home / "runs" / str(number), copy_function=os.link)
    print(
        f"With 500 runs: list {seconds_of('list', home / 'runs'):.2f} s, "
        f"show {seconds_of('show', run):.2f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-path", help="A folder that has Fashion-MNIST's files already.")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), {"source": "fashion_mnist", "path": parser.parse_args().fashion_path})
