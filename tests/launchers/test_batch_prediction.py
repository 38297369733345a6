"""What a job that labels pictures sends, refuses and stores, with no Ray running."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny, write_pictures
from test_jobs import NET, SPEC, ScriptedClient

from orchestrator import InputError, Job, RunError, load_run, submit
from orchestrator.api.batch_prediction import PredictionJob, start_prediction
from orchestrator.cli.head import HeadJob
from orchestrator.inference import chunks
from orchestrator.inference.chunks import ChunkResult, list_inputs, read_results, write_results
from orchestrator.launchers import job_package
from orchestrator.launchers.jobs import JobStatus
from orchestrator.launchers.ray.predict import PredictionWorker
from orchestrator.runs.predictions import (
    ClassProbability,
    Prediction,
    TagPrediction,
    ValuePrediction,
)


@pytest.fixture
def client(monkeypatch):
    client = ScriptedClient()
    for module in ("batch_prediction", "jobs"):
        monkeypatch.setattr(f"orchestrator.api.{module}.connect", lambda address: client)
    return client


@pytest.fixture
def run(tmp_path):
    Path("net.py").write_text(NET.format(mark=str(tmp_path / "executed")))
    run = submit(tiny(SPEC), out="run")
    Path("executed").unlink()
    return run


def on_head(client, **changes):
    task = client.last_request().task.model_copy(update=changes)
    shutil.rmtree("logs", ignore_errors=True)
    HeadJob("job", Path("logs")).predict(task)


def test_only_the_model_goes_with_the_job_and_it_predicts_the_same(run, client):
    start_prediction("run", "pictures", "a mock")
    names = ["code/net.py", "model.json", "model.safetensors", "run.json", "spec.yaml"]
    assert sorted(client.packages[0].namelist()) == ["request.json", *(f"run/{n}" for n in names)]
    client.packages[0].extractall("sent")
    files = write_pictures(Path("pictures"), 10)
    assert load_run("sent/run").predict(files) == run.predict(files)


def test_untrusted_code_is_refused_here_and_on_the_head(run, client, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(InputError, match="--trust-code"):
        run.predict("pictures", address="a mock")
    start_prediction("only/on/the/cluster", "pictures", "a mock")
    with pytest.raises(InputError, match="on the cluster's head, only/on/the/cluster is not a run"):
        on_head(client)
    with pytest.raises(InputError, match="--trust-code"):
        on_head(client, run="./run")
    with pytest.raises(InputError, match=f"the cluster's head cannot see {tmp_path}/pictures"):
        on_head(client, run="./run", trust_code=True)
    assert not Path("executed").exists()


def test_a_model_that_is_too_big_to_send_must_be_the_same_on_the_head(run, client, monkeypatch):
    monkeypatch.setattr(job_package, "_MOST_CARRIED_BYTES", 100)
    start_prediction("run", "pictures", "a mock")
    assert client.packages[0].namelist() == ["request.json"]
    with pytest.raises(InputError, match="cannot see"):
        on_head(client)
    shutil.rmtree("run")
    with pytest.raises(InputError, match=r"too big to send.*there is no such folder"):
        on_head(client)
    submit(tiny(SPEC | {"train.epochs": 1}), out="run")
    with pytest.raises(InputError, match=r"too big to send.*has other weights"):
        on_head(client)


def test_a_node_that_has_only_the_mount_point_says_so(client, monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "of this test")
    Path("mounted").mkdir()
    start_prediction("a-job", "mounted", "a mock")
    with pytest.raises(InputError, match=r"the node of this test cannot see /.*/mounted/0\.png"):
        PredictionWorker(client.last_request().task).load({}, ["mounted/0.png"], 1)


def test_arrays_are_not_sent(client):
    with pytest.raises(InputError, match="not images or arrays in memory"):
        start_prediction("a-job", np.zeros((2, 28, 28)), "a mock")


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (JobStatus(state="failed", failure="6 workers died"), "job failed: 6 workers died"),
        (JobStatus(state="stopped", labelled=(1, 2)), "the job job was stopped"),
    ],
)
def test_a_job_that_gives_no_predictions_says_why(client, status, message):
    client.statuses = [status]
    with pytest.raises(RunError, match=message):
        PredictionJob("job", "a mock").predictions()


def test_attach_points_to_predict(client):
    client.statuses = [JobStatus(state="running", labelled=(1, 2))]
    with pytest.raises(InputError, match="`predict job --address` follows it"):
        Job("job", "a mock").attach()


def test_every_kind_of_prediction_is_read_back_exactly_and_in_order():
    third = float(np.float32(1 / 3))
    kinds = [
        Prediction("é\n.png", "1", third, [ClassProbability("1", third)], unfamiliar=True),
        TagPrediction("a.png", [], {"red": 1.0}),
        TagPrediction("a.png", ["red"], {"red": 1e-45}, unfamiliar=True),
        ValuePrediction("b.png", {"price": 4000.0, "mass": float("nan")}),
        ValuePrediction("b.png", float("inf"), unfamiliar=True),
    ]
    results = [ChunkResult([each], {"c.png": "not a picture"}) for each in kinds]
    write_results(Path("results"), reversed(list(enumerate(results))))
    assert repr(read_results(Path("results").read_bytes())) == repr(results)


def test_a_bucket_is_listed_as_a_folder_is(monkeypatch):
    kept = ["a/1.png", "a/b/2.JPG", "a-b/1.png", "a.png", "b.png"]
    left_out = ["a/.1.png", "__MACOSX/1.png", "notes.txt", "r/run.json", "r/spec.yaml", "r/x/1.png"]
    for name in kept + left_out:
        Path("lab", name).parent.mkdir(parents=True, exist_ok=True)
        Path("lab", name).touch()
    monkeypatch.setattr(chunks, "files_under", lambda place: sorted(kept + left_out))
    here, there = list_inputs(["lab", "s3://lab/"])
    assert here.names == [f"lab/{name}" for name in kept]
    assert there.names == [f"s3://lab/{name}" for name in kept]
