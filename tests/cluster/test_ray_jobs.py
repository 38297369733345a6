"""Jobs on a real Ray head of one node, which this file starts on loopback with our silent settings.

tests/cluster covers what needs several nodes, and test_jobs.py what needs no Ray.
"""

import io
import json
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import cli, digits, saved_epochs, started, tiny, tiny_file, wait_until, write_pictures
from painted import paint
from ray_nodes import HEAD, SECOND_NODE, ray_node
from s3_server import s3_server
from smooth_photos import write_photos

from orchestrator import InputError, Job, check, list_jobs, resume, submit, submit_job
from orchestrator.api.batch_prediction import start_prediction
from orchestrator.launchers.ray.private import end_session, private_environment
from orchestrator.runs.folder import RunFolder

NET = """
from torch import nn

def net(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))
"""
# On a cluster, each worker notes its process and its node at every large batch, and waits until
# the file `go` is there.
WAITING_NET = """
import os, time
from pathlib import Path
from torch import nn

class Net(nn.Linear):
    def forward(self, images):
        if "RAY_JOB_ID" in os.environ and len(images) > 10:
            Path({folder!r}, f"worker-{{os.getpid()}}-{{os.getsid(0)}}").touch()
            while not Path({folder!r}, "go").exists():
                time.sleep(0.02)
        return super().forward(images.flatten(1))

def net(classes):
    return Net(784, classes)
"""
# As a node's sitecustomize.py, this makes a process that opens a photo note that, and then hang.
HANGING_READS = """
import sys, time

def hang(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".jpg"):
        open({mark!r}, "w").close()
        time.sleep(600)

sys.addaudithook(hang)
"""
METRICS = ("epoch", "lr", "train_loss", "train_accuracy", "val_loss", "val_accuracy")


@pytest.fixture(scope="module")
def head_home():
    # The paths of Ray's sockets would be too long under pytest's folder.
    with tempfile.TemporaryDirectory(prefix="orchestrator-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as client:
        yield client


@pytest.fixture(scope="module")
def node_environment(head_home, bucket):
    env = private_environment(head_home)
    env |= {
        "PYTHONPATH": f"{Path(__file__).parent}{os.pathsep}{env['PYTHONPATH']}",
        "XDG_STATE_HOME": str(head_home / "state"),  # The head trusts none of the user's code.
        "HF_HUB_CACHE": str(head_home / "hub-cache"),  # It has no pretrained weights.
        "RAY_TRAIN_CALLBACKS": "ray_callbacks.TrainRecorder",
        "RAY_TUNE_CALLBACKS": "ray_callbacks.TuneRecorder",
        "RECEIVED_METRICS": str(head_home),
    }
    return env


@pytest.fixture(scope="module")
def address(head_home, node_environment):
    with (
        ray_node(HEAD, head_home, node_environment) as (_, url),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_AUTH_TOKEN", node_environment["RAY_AUTH_TOKEN"])
        assert url.startswith("127.0.0.1:")
        yield url


@pytest.fixture
def silent_address():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def received(head_home, library):
    reports = map(json.loads, (head_home / library).read_text().splitlines())
    return [{name: each[name] for name in METRICS} for each in reports]


def metrics_of(epochs):
    return [{name: getattr(epoch, name) for name in METRICS} for epoch in epochs]


def test_a_wrong_address_token_or_job_is_refused(address, silent_address, monkeypatch):
    with pytest.raises(InputError, match="no Ray dashboard answers"):
        list_jobs(silent_address)
    with pytest.raises(InputError, match="has no job 'no/such job'"):
        Job("no/such job", address).stop()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with pytest.raises(InputError, match="refused the token"):
        list_jobs(address)


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "http_proxy"])
def test_no_variable_sends_the_token_elsewhere(address, silent_address, monkeypatch, variable):
    jobs = list_jobs(address)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv(variable, silent_address)
    assert list_jobs(address) == jobs


def test_a_job_is_stopped_fetched_and_resumed_and_ray_train_gets_its_metrics(address, head_home):
    Path("net.py").write_text(NET)
    job = submit_job(tiny({"model": {"module": "net.py:net"}, "train.epochs": 10**6}), address)
    Path("net.py").unlink()
    wait_until(lambda: saved_epochs(head_home / "runs" / job.name) > 1, seconds=120)
    assert (job.stop(), job.stop()) == (True, False)
    assert {each.name: each.status for each in list_jobs(address)}[job.name] == "stopped"
    assert job.fetch("stopped").result.status == "interrupted"

    (head_home / "train").unlink(missing_ok=True)
    total = saved_epochs("stopped") + 20
    run = resume(job.name, epochs=total, address=address)
    assert (run.result.status, len(run.history)) == ("finished", total)
    reports, epochs = received(head_home, "train"), metrics_of(run.history)
    assert reports[-1] == epochs[-1]
    assert all(each in epochs for each in reports)


def test_a_search_takes_its_pictures_along_and_ray_tune_gets_its_metrics(
    address, head_home, empty_cache, monkeypatch
):
    write_pictures(Path("pictures"), 100)
    tune = {"scheduler": "none", "space": {"train.batch_size": {"grid": [16, 32]}}}
    spec = tiny({"data": {"source": "folder", "path": "pictures"}, "tune": tune})
    job = submit_job(spec, address, storage=head_home / "runs")
    shutil.rmtree("pictures")
    # This hides the head's storage, so the run is followed and copied through the dashboard.
    monkeypatch.setattr("orchestrator.launchers.ray.jobs.Path", lambda path: Path("elsewhere"))
    run = job.attach(progress=(shown := io.StringIO()))
    assert run.path == Path("runs", job.name)
    assert [trial.status for trial in run.result.trials] == ["finished"] * 2
    assert "Trial" in shown.getvalue()
    assert (file := run.path / "model.safetensors").read_bytes() == (head_home / file).read_bytes()
    reports = received(head_home, "tune")
    assert [each["epoch"] for each in reports] == [1, 2, 1, 2]
    assert all(each in reports for each in metrics_of(run.history))


def test_what_the_cluster_can_never_do_is_refused_in_one_line(address):
    done = cli("submit", tiny_file({"resources.device": "gpu"}), "--address", address)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "asks for a GPU; the cluster can have 1 cores and no GPU" in done.stderr


def test_a_folder_is_sent_without_a_spec_and_auto_does_without_the_weights(address):
    paint("colours/{}", count=30)
    overrides = {"train.time": "1h", "train.epochs": 3, "data.size": 16}
    run = submit_job("colours", address, overrides=overrides).attach()
    assert run.result.test.accuracy == 1
    assert any("cannot get the weights" in (each.error or "") for each in run.trials)


@pytest.mark.parametrize("path", ["photos", "s3://lab/photos"])
def test_ray_tasks_decode_the_pictures_that_are_not_sent(
    address, head_home, bucket, monkeypatch, path
):
    monkeypatch.setattr("orchestrator.launchers.job_package._MOST_DECODED_HERE_BYTES", 0)
    for file in write_photos(Path("photos"), 40):
        bucket.upload_file(str(file), "lab", str(file))
    data = {"source": "folder", "path": path, "size": 32, "cache": "compact"}
    job = submit_job(tiny({"data": data}), address, storage=head_home / "runs")
    run = job.attach(progress=(shown := io.StringIO()))
    assert "Decoding 40 pictures: 40 on 127.0.0.1" in shown.getvalue()
    key = RunFolder(run.path).manifest().outline.data.cache_key
    assert len(list(head_home.glob(f"runs/.orchestrator-data/{key}/*.shard"))) == 3
    assert run.evaluate().confusion == run.result.test.confusion


def test_the_shards_of_a_lost_node_are_decoded_again(
    address, head_home, node_environment, tmp_path, monkeypatch
):
    monkeypatch.setattr("orchestrator.launchers.job_package._MOST_DECODED_HERE_BYTES", 0)
    write_photos(Path("photos"), 96)
    Path("sitecustomize.py").write_text(HANGING_READS.format(mark=str(tmp_path / "reading")))
    hanging = {"PYTHONPATH": f"{Path.cwd()}{os.pathsep}{node_environment['PYTHONPATH']}"}
    data = {"source": "folder", "path": "photos", "size": 32, "cache": "compact"}
    spec = tiny({"data": data, "resources.workers": 1})
    with ray_node(SECOND_NODE, head_home, node_environment | hanging) as (node, node_id):
        assert node_id
        job = submit_job(spec, address, storage=head_home / "runs")
        wait_until((tmp_path / "reading").exists, seconds=90)
        end_session(node.pid)
    run = job.attach(progress=(shown := io.StringIO()))
    # The head's own process took over none of them.
    assert "Decoding 96 pictures: 96 on 127.0.0.1" in shown.getvalue()
    assert run.result.status == "finished"
    assert RunFolder(run.path).manifest().outline.data.digest == check(spec).data.digest


@pytest.fixture
def waiting_run(tmp_path):
    Path("net.py").write_text(WAITING_NET.format(folder=str(tmp_path)))
    return submit(tiny({"model": {"module": "net.py:net"}, "data.limit": 100}), out="run")


def busy_workers(count):
    """Waits until so many workers have had a chunk, and maps each one's process to its node's."""
    wait_until(lambda: len(list(Path().glob("worker-*"))) >= count, seconds=90)
    return dict(map(int, file.name.split("-")[1:]) for file in Path().glob("worker-*"))


def test_predict_outlives_a_killed_worker_and_prints_what_it_does_here(
    address, bucket, waiting_run
):
    files = write_pictures(Path("my pictures"), 1100)
    Path("my pictures/3/broken.png").write_text("no picture")
    for file in (*files[:20], Path("my pictures/3/broken.png")):
        bucket.upload_file(str(file), "lab", f"new/{file}")
    np.savez("more.npz", x=digits(10)[0])
    arguments = ["predict", "run", "my pictures", "s3://lab/new", "more.npz", "--json", "--top", 3]
    with started(*arguments, "--address", address) as job:
        # The variable must not send this one to the cluster, where it would wait.
        here = cli(*arguments, env=os.environ | {"ORCHESTRATOR_ADDRESS": address})
        (worker,) = busy_workers(1)
        os.kill(worker, signal.SIGKILL)
        Path("go").touch()
        output, errors = job.communicate(timeout=120)
    assert (job.returncode, len(json.loads(output))) == (2, 1130)
    assert output == here.stdout
    assert errors.endswith(here.stderr)
    assert "s3://lab/new/my pictures/3/broken.png: not a picture" in errors
    assert "A worker was lost (1 so far)" in errors
    assert len(busy_workers(2)) == 2


def test_predict_outlives_a_lost_node(address, head_home, node_environment, waiting_run):
    write_pictures(Path("pictures"), 1100)
    with ray_node(SECOND_NODE, head_home, node_environment) as (node, node_id):
        assert node_id
        job = start_prediction("run", "pictures", address)
        assert node.pid in busy_workers(2).values()
        end_session(node.pid)
    Path("go").touch()
    assert job.predictions(progress=(shown := io.StringIO())) == waiting_run.predict("pictures")
    assert "A worker was lost" in shown.getvalue()


def test_ctrl_c_stops_a_job_that_predicts(address, waiting_run):
    write_pictures(Path("pictures"), 20)
    with started("predict", "run", "pictures", "--address", address) as job:
        (worker,) = busy_workers(1)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 130
    assert list_jobs(address)[-1].status == "stopped"
    wait_until(lambda: not psutil.pid_exists(worker), seconds=30)
