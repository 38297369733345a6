"""Packing, following and trusting jobs, with a scripted client and no Ray running."""

import io
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny, tiny_file, write_idx_set, write_pictures

from orchestrator import InputError, Job, RunError, load_run, resume_job, submit, submit_job
from orchestrator.cli.head import HeadJob
from orchestrator.data.cache import load_entry
from orchestrator.launchers import job_package, jobs
from orchestrator.launchers.jobs import (
    REQUEST_FILE,
    JobClient,
    JobRequest,
    JobStatus,
    Resumption,
    data_archive,
)
from orchestrator.runs.trust import trusted_digests
from orchestrator.workflows.train import TrainWorkflow

# It leaves a file whenever it is imported. That path makes each test's code unique.
NET = """
from pathlib import Path
from torch import nn

def net(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))

Path({mark!r}).touch()
"""
SPEC = {"model": {"module": "net.py:net"}, "data.limit": 100}


class ScriptedClient(JobClient):
    """Keeps the packages that it is sent, and answers with `statuses` in turn."""

    poll_seconds = 0

    def __init__(self):
        self.packages, self.statuses = [], []

    def submit(self, name, package):
        self.packages.append(zipfile.ZipFile(io.BytesIO(package)))

    def status(self, name):
        if isinstance(status := self.statuses.pop(0), OSError):
            raise status
        return status

    def stop(self, name):
        return False

    def open_run(self, name):
        return f"the run of {name}"

    def read_predictions(self, name):
        return b""

    def list_jobs(self):
        return []

    def last_request(self):
        return JobRequest.model_validate_json(self.packages[-1].read(REQUEST_FILE))


@pytest.fixture
def client(monkeypatch):
    client = ScriptedClient()
    monkeypatch.setattr("orchestrator.api.jobs.connect", lambda address: client)
    return client


@pytest.fixture
def own_run(tmp_path):
    Path("net.py").write_text(NET.format(mark=str(tmp_path / "executed")))
    run = submit(tiny(SPEC), out="run")
    Path("executed").unlink()
    return run


def test_following_outlasts_a_lost_connection_and_gives_each_notice_once(client):
    waiting, notices, watched = JobStatus(state="running", notice="Waiting"), [], []
    done = JobStatus(state="succeeded", notice="Waiting", run="there")
    client.statuses = [JobStatus(), waiting, OSError("no route"), waiting, done]
    folder = client.follow("job", notices.append, lambda run: nullcontext(watched.append(run)))
    assert (notices, watched, folder) == (["Waiting"], ["the run of job"], "the run of job")


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (JobStatus(state="failed", refusal="too big"), InputError, "^too big$"),
        (JobStatus(state="failed", last_output="No module"), RunError, "job failed: No module"),
        (JobStatus(state="stopped"), RunError, "before it had a run, the job job was stopped"),
        (OSError("no route"), RunError, "lost touch with the job job, which goes on: no route"),
    ],
)
def test_a_job_that_gives_no_run_says_why(client, monkeypatch, status, error, message):
    monkeypatch.setattr(jobs, "_RECONNECT_SECONDS", -1)
    client.statuses = [status]
    with pytest.raises(error, match=message):
        Job("job", "a mock").attach()


def test_data_that_is_too_big_to_send_must_be_on_the_head(client, monkeypatch):
    monkeypatch.setattr(job_package, "_MOST_CARRIED_BYTES", 100)
    write_pictures(Path("pictures"), 100)
    submit_job(tiny({"data": {"source": "folder", "path": "pictures"}}), "a mock", out="run")
    assert client.packages[0].namelist() == [REQUEST_FILE]
    Path("pictures").rename("only on the laptop")
    with pytest.raises(InputError, match=r"head has no .*pictures, and it is too big to send"):
        HeadJob("job", Path("logs")).run(client.last_request())


@pytest.mark.parametrize("may_write", [True, False])
def test_out_is_used_on_the_head_only_where_it_may_write(client, tmp_path, monkeypatch, may_write):
    job = submit_job(tiny(), "a mock", out="mine/run")
    monkeypatch.setattr("os.access", lambda path, mode: may_write)  # Root may write anywhere.
    folder = client.last_request().task.folder(job.name, tmp_path / "head")
    assert folder == tmp_path / ("mine/run" if may_write else f"head/runs/{job.name}")


def unpack_data(client):
    key = client.last_request().task.specs[0].carried_data
    zipfile.ZipFile(io.BytesIO(client.packages[0].read(data_archive(key)))).extractall(
        "on the head"
    )
    return key


def test_a_table_is_read_for_the_stated_task_when_it_is_packed(client, empty_cache):
    files = write_pictures(Path("pictures"), 60)
    weights = [1.5 + 0.25 * row for row in range(60)]
    rows = (f"{file},{weight}\n" for file, weight in zip(files, weights, strict=True))
    Path("weights.csv").write_text("image,label\n" + "".join(rows))
    data = {"source": "csv", "path": "weights.csv"}
    submit_job(tiny({"task": "regression", "data": data}), "a mock")
    key = unpack_data(client)
    shutil.rmtree(empty_cache)
    arrived = load_entry(key, Path("on the head"))
    assert (arrived.task, arrived.pool.labels.ravel().tolist()) == ("regression", weights)


def test_a_built_in_dataset_in_a_local_folder_goes_with_the_job(client, empty_cache):
    images, _ = write_idx_set(Path("digits"))
    submit_job(tiny({"data.path": "digits"}), "a mock")
    shutil.rmtree(empty_cache)
    key = unpack_data(client)
    assert np.array_equal(load_entry(key, Path("on the head")).pool.images[:40, ..., 0], images)


def test_code_that_is_sent_to_a_cluster_is_trusted_here_and_for_a_later_job(
    own_run, client, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    submit_job(tiny_file(SPEC), "a mock")
    assert client.packages[0].read("code/0/net.py") == Path("net.py").read_bytes()
    assert load_run("run").predict(np.zeros((1, 28, 28)))
    resume_job(own_run, "a mock")
    (digest,), task = trusted_digests(), client.last_request().task
    assert (task.trusted_digests, task.run) == ({digest}, str(own_run.path.absolute()))


def test_a_clusters_head_goes_by_the_trust_of_the_jobs_user(own_run, monkeypatch):
    def reached(*_):
        raise RunError("the run was resumed")

    def resume_on_head(name, **trust):
        task = Resumption(run="./run", epochs=3, trials=None, overrides={}, **trust)
        HeadJob(name, Path("logs")).run(JobRequest(job=name, task=task))

    monkeypatch.setattr(TrainWorkflow, "resume", reached)
    with pytest.raises(InputError, match=r"\.py, which you have not submitted.*--trust-code"):
        resume_on_head("stranger")
    assert not Path("executed").exists()
    for name, value in {"trusted_digests": trusted_digests(), "trust_code": True}.items():
        with pytest.raises(RunError, match="was resumed"):
            resume_on_head(name, **{name: value})
