"""Callbacks that a test's cluster loads into Ray Train and Ray Tune, to record their metrics."""

import json
import os
from pathlib import Path

import ray.tune
from ray.train.v2._internal.execution.callback import ReportCallback


def record(library, metrics):
    with Path(os.environ["RECEIVED_METRICS"], library).open("a") as file:
        print(json.dumps(metrics, default=str), file=file)


class TrainRecorder(ReportCallback):
    def after_report(self, training_report, metrics):
        record("train", metrics[0])


class TuneRecorder(ray.tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        record("tune", result)
