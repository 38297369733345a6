"""Jobs on a real Ray head of one node, which this file starts on loopback with our silent settings.

tests/cluster covers what needs several nodes, and test_jobs.py what needs no Ray.
"""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import cli, saved_epochs, tiny, tiny_file, wait_until, write_pictures
from painted import paint
from smooth_photos import write_photos

from orchestrator import InputError, Job, list_jobs, resume, submit_job
from orchestrator.launchers.ray.private import end_session, private_environment

HEAD = """
import sys, ray
context = ray.init(
    address="local", num_cpus=1, num_gpus=0, object_store_memory=100 * 2**20,
    include_dashboard=True, dashboard_port=0, log_to_driver=False, _temp_dir=sys.argv[1],
)
print(context.dashboard_url, flush=True)
sys.stdin.read()
"""
NET = """
from torch import nn

def net(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))
"""
METRICS = ("epoch", "lr", "train_loss", "train_accuracy", "val_loss", "val_accuracy")


@pytest.fixture(scope="module")
def head_home():
    # The paths of Ray's sockets would be too long under pytest's folder.
    with tempfile.TemporaryDirectory(prefix="orchestrator-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="module")
def address(head_home):
    env = private_environment(head_home)
    env |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        "PYTHONPATH": f"{Path(__file__).parent}{os.pathsep}{env['PYTHONPATH']}",
        "XDG_STATE_HOME": str(head_home / "state"),  # The head trusts none of the user's code.
        "HF_HUB_CACHE": str(head_home / "hub-cache"),  # It has no pretrained weights.
        "RAY_TRAIN_CALLBACKS": "ray_callbacks.TrainRecorder",
        "RAY_TUNE_CALLBACKS": "ray_callbacks.TuneRecorder",
        "RECEIVED_METRICS": str(head_home),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", HEAD, head_home]
    with (
        subprocess.Popen(command, env=env, cwd=head_home, start_new_session=True, **pipes) as head,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("RAY_AUTH_TOKEN", env["RAY_AUTH_TOKEN"])
            url = head.stdout.readline().strip()
            assert url.startswith("127.0.0.1:")
            yield url
        finally:
            end_session(head.pid)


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


def test_ray_tasks_decode_the_pictures_that_are_not_sent(address, head_home, monkeypatch):
    monkeypatch.setattr("orchestrator.launchers.job_package._MOST_DECODED_HERE_BYTES", 0)
    write_photos(Path("photos"), 40)
    data = {"source": "folder", "path": "photos", "size": 32, "cache": "compact"}
    job = submit_job(tiny({"data": data}), address, storage=head_home / "runs")
    run = job.attach(progress=(shown := io.StringIO()))
    assert "Decoding 40 pictures: 40 on 127.0.0.1" in shown.getvalue()
    assert len(list(head_home.glob("runs/.orchestrator-data/*/*.shard"))) == 3
    assert run.evaluate().confusion == run.result.test.confusion
