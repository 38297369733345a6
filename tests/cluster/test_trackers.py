"""Runs reach a real MLflow server and W&B's offline files, and survive a tracker that is down."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests
from helpers import saved_epochs, started, tiny, tiny_file, wait_until

from orchestrator import Callback, RunFailedError, load_run, resume, submit
from orchestrator.launchers.ray.private import end_session
from orchestrator.loggers.trackers import sender_client
from orchestrator.runs.folder import RunFolder

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"
BOTH = {"loggers": ["mlflow", "wandb"]}
PASSWORD = "hunter2" * 6


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--port", str(port)]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=60).ok

    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            wait_until(is_up)
            yield url
        finally:
            end_session(process.pid)


@pytest.fixture(autouse=True)
def settings(server, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        if name != "MLFLOW_DISABLE_TELEMETRY":
            monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    # A busy test machine must not look like a tracker that is slow.
    monkeypatch.setattr("orchestrator.loggers.trackers.session.MOST_SECONDS_AFTER_A_RUN", 300)
    monkeypatch.setattr(sender_client, "CALL_SECONDS", 120)


@pytest.fixture
def client(server):
    from mlflow import MlflowClient

    return MlflowClient(server)


def mlflow_runs(client, name=None):
    experiment = client.get_experiment_by_name(name or os.environ["MLFLOW_EXPERIMENT_NAME"])
    runs = client.search_runs([experiment.experiment_id]) if experiment else []
    return sorted(runs, key=lambda run: run.info.run_name)


def curve(client, run, name="val_loss"):
    points = client.get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def losses(history):
    return [(epoch.epoch, epoch.val_loss) for epoch in history]


def wandb_records(file):
    """Reads LevelDB's log format, in which records are cut to fit blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at < len(data):
        if (room := -at % 32768) < 7:
            at += room
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_runs():
    """Joins the offline files of each run, as `wandb sync` does."""

    def values(items):
        return {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}

    runs = defaultdict(lambda: SimpleNamespace(curve=[], summary={}, exits=[], files=set()))
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        run = runs[file.name]
        for record in wandb_records(file):
            kind = record.WhichOneof("record_type")
            assert kind not in ("stats", "output_raw")
            if kind == "run":
                run.info, run.config = record.run, values(record.run.config.update)
            elif kind == "history":
                run.curve.append((record.history.step.num, values(record.history.item)["val_loss"]))
            elif kind == "exit":
                run.exits.append(record.exit.exit_code)
            run.summary |= values(record.summary.update)
            run.files |= {each.path for each in record.artifact.manifest.contents}
    return sorted(runs.values(), key=lambda run: run.info.display_name)


def senders():
    children = psutil.Process().children()
    return [each for each in children if "trackers.sender" in " ".join(each.cmdline())]


def test_a_run_that_fails_and_is_resumed_is_one_run_in_each_tracker(client):
    class FailInSecond(Callback):
        def on_epoch_start(self, state):
            if state.epoch == 2:
                # The first epoch arrives while the run is still training.
                wait_until(lambda: any(curve(client, each) for each in mlflow_runs(client, "a b")))
                raise ValueError("oops")

    loggers = [{"mlflow": "a b"}, {"wandb": "digits"}]
    with pytest.raises(RunFailedError) as failure:
        submit(tiny({"loggers": loggers, "data.test": True}), callbacks=[FailInSecond()])
    (stored,) = mlflow_runs(client, "a b")
    assert stored.info.status == "FAILED"
    assert "oops" in stored.data.tags["orchestrator.reason"]

    run = resume(failure.value.run, epochs=3, overrides={"train.accumulate": 2})
    assert not [note for note in run.result.notes if "does not have" in note]
    (stored,), (offline,) = mlflow_runs(client, "a b"), wandb_runs()
    assert curve(client, stored) == offline.curve == losses(run.history)
    assert (stored.info.status, offline.exits) == ("FINISHED", [1, 0])
    assert "orchestrator.reason" not in stored.data.tags
    for scores in (stored.data.metrics, offline.summary):
        assert scores["test_accuracy"] == run.result.test.accuracy
        assert scores["best_val_loss"] == run.result.validation.loss
    assert stored.data.params["model.layers.0.conv.filters"] == "4"
    assert stored.data.tags["changed.train.accumulate"] == "2"
    assert (offline.info.project, offline.config["train"]["batch_size"]) == ("digits", 32)

    model, image = client.download_artifacts(stored.info.run_id, "model", "."), np.ones((1, 28, 28))
    assert load_run(model).predict(image) == run.predict(image)
    assert offline.files == {file.name for file in Path(model).iterdir()}
    assert not senders()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_run_gets_that_status(client, how):
    with started("submit", tiny_file({**BOTH, "train.epochs": 9999}), "--out", "run") as process:
        wait_until(lambda: saved_epochs("run") > 1)
        children = psutil.Process(process.pid).children()
        process.send_signal(how)
        process.communicate()
    wait_until(lambda: not any(map(is_alive, children)))
    (stored,), (offline,) = mlflow_runs(client), wandb_runs()
    assert (stored.info.status, offline.exits) == ("KILLED", [255])
    assert curve(client, stored) == offline.curve == losses(RunFolder(Path("run")).history().epochs)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_search_on_ray_has_a_run_for_each_trial(client):
    tune = {"trials": 2, "space": {"train.optimizer.lr": {"choice": [0.01, 0.02]}}}
    run = submit(tiny({**BOTH, "tune": tune}))
    (search, *trials), (group, *members) = mlflow_runs(client), wandb_runs()
    assert search.data.metrics["best_trial"] == group.summary["best_trial"] == run.result.best_trial
    assert "best.yaml" in group.files
    for ours, stored, offline in zip(RunFolder(run.path).trials(), trials, members, strict=True):
        assert curve(client, stored) == offline.curve == losses(ours.history.epochs)
        assert stored.data.tags["mlflow.parentRunId"] == search.info.run_id
        assert offline.info.run_group == group.info.run_group != ""
        assert stored.data.params["train.optimizer.lr"] == str(ours.params["train.optimizer.lr"])


def test_a_sweeps_members_are_grouped(client):
    sweep = submit(tiny({"name": "sweep", "repeats": 3, "loggers": ["wandb"]}))
    resume(sweep, overrides=BOTH)
    runs = mlflow_runs(client)
    (parent,) = (each for each in runs if each.info.run_name == "sweep")
    members = sorted((each for each in runs if each != parent), key=lambda each: each.info.run_name)
    for member, run in zip(members, sweep.runs, strict=True):
        assert member.info.run_name == run.path.name
        assert curve(client, member) == [(each.epoch, each.val_loss) for each in run.history]
    assert [each.data.tags["mlflow.parentRunId"] for each in members] == [parent.info.run_id] * 3
    assert {each.info.status for each in (parent, *members)} == {"FINISHED"}
    groups = [each.info.run_group for each in wandb_runs()]
    assert groups == [groups[0]] * 3
    assert groups[0].startswith("sweep-")


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.add(self.path.partition("?")[0])
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(401, explain=f"{PASSWORD} is wrong")

    do_POST = do_GET  # noqa: N815


@pytest.mark.parametrize(
    ("fault", "problems"),
    [
        ("down", ["it could not be reached", "it did not answer"]),
        ("hangs", ["it did not answer"] * 2),
        ("refuses", ["the credentials are missing or were refused"] * 2),
    ],
)
def test_a_broken_tracker_costs_one_note_and_a_resume_sends_the_run(client, fault, problems):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        if fault == "refuses":
            broken = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Refusing))
            broken.paths, port = set(), broken.server_port
            threading.Thread(target=broken.serve_forever, daemon=True).start()
            stack.callback(broken.shutdown)
        else:
            (broken := stack.enter_context(closing(socket.socket()))).bind(("127.0.0.1", 0))
            port = broken.getsockname()[1]
            patch.setattr(sender_client, "CALL_SECONDS", 3)
            if fault == "hangs":
                broken.listen()
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{port}")
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port}")
        patch.setenv("WANDB_API_KEY", PASSWORD[:40])
        patch.setenv("WANDB_MODE", "online")
        run = submit(tiny(BOTH))
    assert [note.split(": ")[1].split(".")[0] for note in run.result.notes] == problems
    assert load_run(run.path).result == run.result
    assert not any(b"hunter2" in x.read_bytes() for x in run.path.rglob("*") if x.is_file())
    assert not senders()
    if fault == "refuses":
        assert broken.paths == {"/graphql", "/api/2.0/mlflow/experiments/get-by-name"}
        assert resume(run).result.notes == load_run(run.path).result.notes == []
        (stored,), (offline,) = mlflow_runs(client), wandb_runs()
        assert curve(client, stored) == offline.curve == losses(run.history)


def test_mlflow_is_asked_what_it_has_if_the_record_of_that_is_lost(client):
    run = resume(submit(tiny()), overrides={"loggers": ["mlflow"]})
    (record,) = (run.path / "trackers").iterdir()
    record.unlink()
    resume(run)
    (stored,) = mlflow_runs(client)
    assert curve(client, stored) == losses(run.history)
    assert len(curve(client, stored, "best_val_loss")) == 1
