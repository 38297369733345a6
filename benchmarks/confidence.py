"""Measures a finished run's calibration, its `unfamiliar` marks and its ONNX export.

    python benchmarks/confidence.py runs/flowers --photos flowers/test --others cells/test strangers
    python benchmarks/confidence.py runs/mnist --others FashionMNIST/raw --photos strangers

The calibration error and the false alarms are those of the run's own test set. With --cost, it
also gives the time that they add to predicting and to the end of the run.
"""

import argparse
import gc
import json
import tempfile
import time
from statistics import mean

import numpy as np
import onnxruntime
import torch
from PIL import Image

import orchestrator
from orchestrator.data.run_images import dataset_of
from orchestrator.inference.calibration import calibrate, score_outputs
from orchestrator.inference.chunks import list_inputs
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.validation import familiarity_weights
from orchestrator.runs.folder import RunFolder
from orchestrator.tasks import task_for_prediction
from orchestrator.workflows.finalize import cached_layers, validation_outputs


def own_test_set(run, model, test):
    images = test.pool.images
    marks, outputs = [], []
    for rows in np.array_split(test.rows, len(test) // model.batch_size + 1):
        pixels = torch.from_numpy(np.array(images[rows])).permute(0, 3, 1, 2).float()
        with torch.no_grad():
            output, features = model.with_features(pixels, model.model)
        outputs.append(output)
        marks += model.detector(pixels, features).tolist()
    if "ece" in (scores := run.result.test).metrics:
        plain = task_for_prediction(model.card.model_copy(update={"calibration": None}), "loss")
        before = score_outputs(plain, torch.cat(outputs), torch.tensor(test.pool.labels[test.rows]))
        low, high = scores.intervals["ece"]
        print(
            f"ECE {scores.metrics['ece']:.3f} (95% interval {low:.3f} to {high:.3f}); "
            f"uncalibrated {before.metrics['ece']:.3f}"
        )
    print(f"Unfamiliar: {mean(marks):.1%} of the {len(marks):,} test images")
    if model.summary.source == "mnist":
        marked("inverted test digits", run.predict(255 - images[test.rows]))


def marked(name, predictions):
    share = mean(each.unfamiliar for each in predictions)
    print(f"Unfamiliar: {share:.1%} of {len(predictions):,} {name}", flush=True)


def exported(run, predictions):
    """Compares the run with ONNX Runtime, which gets each photo at its own size."""
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(run.export(f"{folder}/model.onnx", answers=True))
    facts = session.get_modelmeta().custom_metadata_map
    classes, mode = json.loads(facts["classes"]), "L" if "grey" in facts["input"] else "RGB"
    labels, marks = [], []
    for each in predictions:
        with Image.open(each.path) as picture:
            pixels = np.atleast_3d(np.array(picture.convert(mode), np.float32))
        inputs = {"images": pixels.transpose(2, 0, 1)[None]}
        (label,), (unfamiliar,) = session.run(["label", "unfamiliar"], inputs)
        labels.append(classes[label] == each.label)
        marks.append(bool(unfamiliar) == each.unfamiliar)
    print(f"ONNX: of {len(labels):,} photos, {sum(labels):,} have predict's label", end="")
    print(f" ({mean(labels):.1%}), and {sum(marks):,} its mark")


def cost(run, model, dataset):
    started, spec = time.perf_counter(), model.folder.spec
    frozen = cached_layers(model, run.result.best_epoch, dataset)
    found = validation_outputs(model, spec, dataset, frozen)
    calibrate(model.card, found.outputs, found.labels)
    familiarity_weights(model, dataset.train, found.features, frozen)
    print(f"Fitting takes {time.perf_counter() - started:.2f} s of {run.result.seconds:.1f} s")

    images = np.array(dataset.test.pool.images[dataset.test.rows[: 4 * model.batch_size]])
    detector, plain, whole = model.detector, [], []
    gc.disable()
    for _ in range(10):
        for seconds, model.detector in ((plain, no_marks), (whole, detector)):
            started = time.process_time()
            model.predict(list_inputs(images))
            seconds.append(time.process_time() - started)
    print(f"Marking makes predicting on arrays take {min(whole) / min(plain):.3f} times as long")


def no_marks(pixels, features):
    return torch.zeros(len(pixels), dtype=torch.bool)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--others", nargs="+", default=[], help="Pictures of other kinds.")
    parser.add_argument("--photos", help="A folder of photos on which to check the export.")
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    run = orchestrator.load_run(arguments.run)
    model = Predictor(RunFolder(run.path), torch.device("cpu"))
    dataset = dataset_of(model.folder)
    if run.result.test:
        own_test_set(run, model, dataset.test)
    for other in arguments.others:
        marked(f"images of {other}", run.predict(other))
    if arguments.photos:
        exported(run, run.predict(arguments.photos))
    if arguments.cost:
        cost(run, model, dataset)
