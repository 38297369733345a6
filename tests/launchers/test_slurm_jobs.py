"""Slurm jobs against scripts that stand in for its commands. tests/cluster has a real Slurm."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import ROOT, tiny, write_pictures

from orchestrator import InputError, Job, RunError, list_jobs, load_run, resume_job, submit_job
from orchestrator.cli.slurm_head import SlurmHeadJob
from orchestrator.launchers.jobs import JobStatus, connect, status_file
from orchestrator.launchers.slurm.batch import BatchProcess, _head_environment
from orchestrator.launchers.slurm.folder import JobFolder, Outcome, jobs_folder
from orchestrator.launchers.slurm.restarts import Restarts
from orchestrator.limits import usable_cores, usable_memory
from orchestrator.search.candidates import BACKBONES
from orchestrator.storage.files import write_record

# It records how it was called, and answers with the files that are named after it.
COMMAND = """#!/bin/sh
printf '%s\\n' "$@" > "$0.arguments"
env > "$0.environment"
cat "$0.out" 2>/dev/null
! cat "$0.error" >&2 2>/dev/null
"""


class FakeSlurm:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name in ("sbatch", "squeue", "scancel", "scontrol"):
            (folder / name).write_text(COMMAND)
            (folder / name).chmod(0o755)

    def reports(self, job, state, reason="None", preempted="N/A", restarts=0):
        line = f"7|{job.name}|{state}|1000|{preempted}|{restarts}|{reason}|\n"
        (self.folder / "squeue.out").write_text(line)

    def fails(self, command, text):
        (self.folder / f"{command}.error").write_text(text)

    def received(self, command, what="arguments"):
        file = self.folder / f"{command}.{what}"
        return file.read_text().splitlines() if file.exists() else None


@pytest.fixture(autouse=True)
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return FakeSlurm(tmp_path / "bin")


def submitted(changes=None, address="slurm", **options):
    return JobFolder(jobs_folder() / submit_job(tiny(changes), address, **options).name)


@pytest.fixture
def job():
    return submitted()


def start(job):
    head = SlurmHeadJob(job)
    return head.execute(head.request()), head.status.refusal


def with_run(job):
    (run := Path("run").absolute()).mkdir()
    write_record(status_file(jobs_folder(), job.name), JobStatus(run=str(run)))
    return run


def test_sbatch_gets_the_options_but_nothing_of_the_job_that_submits(slurm, monkeypatch):
    inherited = {"SLURM_MEM_PER_CPU": "5", "CUDA_VISIBLE_DEVICES": "3", "SBATCH_WAIT": "1"}
    for name, value in {**inherited, "SLURM_CONF": "site.conf", "SBATCH_ACCOUNT": "lab"}.items():
        monkeypatch.setenv(name, value)
    submitted(address="slurm -p gpu --wait-all-nodes=1 --comment='a b; $c'")
    assert slurm.received("sbatch")[-4:] == ["-p", "gpu", "--wait-all-nodes=1", "--comment=a b; $c"]
    names = {line.partition("=")[0] for line in slurm.received("sbatch", "environment")}
    assert names >= {"SLURM_CONF", "SBATCH_ACCOUNT"}
    assert names.isdisjoint(inherited)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-Jmine", "--job-name is set by orchestrator"),
        ("--out=log", "--output is set by orchestrator"),
        ("--array 1-3", "all its tasks would write to one run"),
        ("gpu", "takes sbatch's options, as in"),
        ("--comment='a", "No closing quotation"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        submitted(address=f"slurm {options}")


def test_a_machine_without_slurm_says_so_and_keeps_no_job(monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    with pytest.raises(InputError, match=r"has no sbatch; .* login node"):
        submitted()
    assert [*jobs_folder().iterdir(), *Path("runs").iterdir()] == []


def test_the_login_node_downloads_weights_and_leaves_pictures_to_the_job(empty_cache, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        "orchestrator.models.backbones.fetch_weights",
        lambda model, *_, **__: fetched.append(model.backbone),
    )
    data = {"source": "folder", "path": "pictures"}
    with pytest.raises(InputError, match=r"data.path: there is no .*pictures"):
        submitted({"data": data})
    write_pictures(Path("pictures"), 30)
    job = JobFolder(jobs_folder() / submit_job({"data": data, "model": "auto"}, "slurm").name)
    assert fetched == list(BACKBONES)
    assert [each.name for each in job.package.iterdir()] == ["request.json"]
    assert not list(empty_cache.glob("folder-*"))


@pytest.mark.parametrize(
    ("answer", "outcome", "is_requeued"),
    [
        ({"state": "COMPLETING"}, "stopped", False),
        ({"state": "COMPLETING", "preempted": 999}, "stopped", False),
        ({"state": "COMPLETING", "preempted": 1001}, None, True),
        ({"state": "RUNNING", "preempted": 1001}, None, True),
        ({"state": "COMPLETING", "preempted": 1001, "restarts": 1}, None, False),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, None, True),
        ({"state": "RUNNING"}, "failed", False),
    ],
)
def test_only_preemption_and_the_time_limit_requeue_a_job(job, slurm, answer, outcome, is_requeued):
    slurm.reports(job, **answer)
    assert BatchProcess(job)._decide(1) == (outcome and Outcome(state=outcome))
    assert slurm.received("scontrol") == (["requeue", "7"] if is_requeued else None)


def test_the_users_stop_wins_over_a_preemption(job, slurm):
    slurm.reports(job, "COMPLETING", preempted=1001)
    job.stop_file.touch()
    assert BatchProcess(job)._decide(None) == BatchProcess(job).run() == Outcome(state="stopped")
    assert slurm.received("scontrol") is None


def test_a_site_that_requeues_nothing_is_named_as_the_cause(job, slurm):
    slurm.reports(job, "COMPLETING", "TimeLimit")
    slurm.fails("scontrol", "Requested operation is presently disabled for job 7\n")
    job.close(BatchProcess(job)._decide(None))
    with pytest.raises(RunError, match=r"time limit, and cannot be requeued \(scontrol: Requested"):
        Job(job.name, "slurm").attach()


def test_restarts_end_only_when_they_save_nothing(job):
    restarts, run = Restarts(job), with_run(job)
    for epoch in range(10):
        assert restarts.count_start() is None
        (run / "checkpoint.safetensors").write_text("." * epoch)
        assert restarts.count_time_limit() is None
    assert [restarts.count_start(), restarts.count_time_limit(), restarts.count_start()] == [
        None
    ] * 3
    assert "time limit 2 times in a row" in restarts.count_time_limit()
    (trial := run / "trials/0001").mkdir(parents=True)
    for _ in range(6):
        (trial / "trial.json").write_text("a resumed trial's record is written again")
        assert restarts.count_start() is None
    assert "interrupted 6 times in a row" in restarts.count_start()


def test_a_job_that_could_not_say_how_it_ended_is_explained_and_remembered(job, slurm):
    slurm.reports(job, "PENDING", "Priority", restarts=1)
    status = connect("slurm").status(job.name)
    assert status.notice == "Slurm job 7 is waiting in the queue again (Priority)"
    with pytest.raises(InputError, match="has not ended"):
        resume_job(job.name, "slurm")
    slurm.reports(job, "OUT_OF_MEMORY")
    for _ in range(2):
        with pytest.raises(RunError, match="Slurm ended the job as OUT_OF_MEMORY"):
            Job(job.name, "slurm").attach()
        slurm.fails("squeue", "it is not asked again")
    assert [(each.name, each.status) for each in list_jobs("slurm")] == [(job.name, "failed")]
    assert not job.package.exists()


def test_a_controller_that_does_not_answer_ends_no_job(job, slurm):
    slurm.fails("squeue", "slurm_load_jobs error: Unable to contact slurm controller\n")
    with pytest.raises(OSError, match="Unable to contact"):
        connect("slurm").status(job.name)
    (process := BatchProcess(job)).on_signal()
    assert (process._decide(None), job.outcome()) == (None, None)


def test_a_requeued_job_does_not_extend_its_run_twice(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    first = submitted({"data.limit": 100}, storage="kept")
    assert start(first) == start(first) == (0, None)
    first.close(Outcome(state="succeeded"))
    second = JobFolder(jobs_folder() / resume_job(first.name, "slurm", epochs=3).name)
    assert start(second) == start(second) == (0, None)
    assert len(load_run(run := Path("kept", first.name)).history) == 3
    assert len(json.loads((run / "run.json").read_text())["attempts"]) == 2


@pytest.mark.parametrize(
    ("repeats", "preempted_at"),
    [
        (1, "orchestrator.workflows.attempts.write_record"),
        (1, "orchestrator.cli.head.HeadJob.link"),
        (2, "orchestrator.workflows.sweep.write_record"),
        (2, "orchestrator.cli.head.HeadJob.link"),
    ],
    ids=["run without manifest", "run", "sweep without manifest", "sweep"],
)
def test_a_job_that_is_preempted_before_it_reports_its_folder_keeps_it(
    repeats, preempted_at, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    spec = {"data.limit": 100, "train.epochs": 1, "repeats": repeats}
    job, other = submitted(spec, out="out"), submitted(spec, out="out")
    with patch(preempted_at, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        start(job)
    assert job.status().run is None
    assert "already in use" in start(other)[1]
    assert start(job) == (0, None)
    assert job.status().run == str(Path("out").resolve())
    assert not list(Path("out").glob(f"*{job.name}"))


def test_a_job_keeps_to_its_allocation_where_slurm_does_not_enforce_it(monkeypatch):
    for name, value in {"CPUS_ON_NODE": "1", "MEM_PER_CPU": "100", "MEM_PER_NODE": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (usable_cores(), usable_memory()) == (1, 100 * 2**20)
    environment = _head_environment("scratch")
    assert (environment["OMP_NUM_THREADS"], environment["CUDA_VISIBLE_DEVICES"]) == ("1", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert _head_environment("scratch")["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_a_job_has_not_loaded_ray_before_it_makes_it_private():
    script = "import sys, orchestrator.cli.slurm_head; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"set()\n"
