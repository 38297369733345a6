"""Jobs on a real Slurm, used from its login node. `make test-cluster` runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, cli, saved_epochs, started, tiny_file, trained, wait_until, write_pictures
from slurm_site import FOLDER, PROGRAMS, running_slurm, slurm

from orchestrator import list_jobs, load_run

pytestmark = [
    pytest.mark.skipif("ORCHESTRATOR_ISOLATED" not in os.environ, reason="make test-cluster"),
    pytest.mark.skipif(
        not all(map(shutil.which, PROGRAMS)),
        reason="it needs Debian's slurmctld, slurmd, slurm-client and munge",
    ),
]
HOME, SLURM = Path("/mnt/nfs/home"), ("--address", "slurm")
JOBS = HOME / ".local/state/orchestrator/slurm"
# It stands still in its third epoch, for as long as a file exists.
PAUSING_NET = """
import time
from pathlib import Path
from torch import nn

class Net(nn.Linear):
    def __init__(self, classes, pause):
        super().__init__(28 * 28, classes)
        self.pause, self.steps = Path(pause), 0

    def forward(self, images):
        self.steps += self.training
        while self.steps > 45 and self.pause.exists():
            time.sleep(0.1)
        return super().forward(images.flatten(1))
"""
CONNECT = "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info()"


@pytest.fixture(scope="module")
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(FOLDER / "slurm.conf"))
        patch.setenv("HOME", str(HOME))
        patch.setenv("XDG_STATE_HOME", str(HOME / ".local/state"))
        patch.setenv("ORCHESTRATOR_CACHE", str(HOME / "cache"))
        patch.setenv("PYTHONPATH", str(ROOT))  # The environment may have another checkout.
        with running_slurm() as nodes:
            yield nodes


@pytest.fixture(autouse=True)
def shared_folder(nodes, scratch_folder, tmp_path, monkeypatch):
    """Each test works in a folder that the nodes see, and must leave nothing behind on them."""
    (folder := HOME / f"{tmp_path.name} 100% $own").mkdir(parents=True)
    monkeypatch.chdir(folder)
    yield

    def left_behind():
        commands = [each for node in nodes for each in node.commands() if "slurmd -D" not in each]
        files = [each for node in nodes for each in node.root.glob("tmp/*")]
        files = [each for each in files if each.name.startswith(("orchestrator", "ray", "tmp"))]
        files += [*JOBS.glob("*/package"), *folder.rglob(".shared-*")]
        return [*filter(None, commands), *files, *slurm("squeue", "--noheader").splitlines()]

    with suppress(AssertionError):
        wait_until(lambda: not left_behind(), seconds=30)
    found = left_behind()
    slurm("scancel", "--user=root")
    assert found == []


def pausing(name):
    Path("net.py").write_text(PAUSING_NET)
    (pause := Path(f"{name}.pause").absolute()).touch()
    model = {"module": "net.py:Net", "args": {"pause": str(pause)}}
    optimizer = {"name": "sgd", "lr": 0.02}
    return {"model": model, "train": {"epochs": 4, "batch_size": 32, "optimizer": optimizer}}


def detach(name, changes, options=""):
    spec = tiny_file({**changes, "train.precision": "fp32"}, f"{name}.yaml")
    done = cli("submit", spec, "--address", f"slurm {options}", "--out", name, "--detach", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["job"]


def queued(job, field):
    return slurm("squeue", "--noheader", "--states=all", f"--name={job}", f"--Format={field}:40")


def preempt(*options):
    slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true", *options)


def assert_carried_on(name, changes):
    """The run was interrupted once, and has learnt what it would have without that."""
    attempts = json.loads(Path(name, "run.json").read_text())["attempts"]
    result = load_run(name).result
    assert (result.status, len(attempts)) == ("finished", 2)
    losses = [each.val_loss for each in trained(changes).history.epochs]
    assert [each.val_loss for each in result.history] == pytest.approx(losses, rel=1e-3)


def rays_on(node):
    """Maps each job that has a Ray on this node to its head's address and its environment."""
    found = {}
    for process in psutil.Process(node.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            head = re.search(r"^\S*/raylet .*--gcs-address=(\S+)", " ".join(process.cmdline()))
            if head and (environment := process.environ()):
                found[environment["SLURM_JOB_NAME"]] = head[1], environment
    return found


def test_two_jobs_share_two_nodes_and_one_carries_on_after_preemption(nodes):
    write_pictures(Path("pictures"), 300)
    tune = {"trials": 4, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    data = {"source": "folder", "path": "pictures"}
    changes = pausing("run")
    job = detach("run", {**changes, "resources.workers": 2}, "--nodes=2 --cpus-per-task=1")
    search = detach("search", {"data": data, "tune": tune}, "-N 2 -c 1 -p urgent -t 20")
    assert (queued(search, "Partition"), queued(search, "TimeLimit")) == ("urgent", "20:00")

    rays = {}
    wait_until(lambda: rays.update(rays_on(nodes[1])) or len(rays) == 2)
    (address, own), (_, other) = rays[job], rays[search]
    assert own["RAY_AUTH_TOKEN"] != other["RAY_AUTH_TOKEN"]
    assert own["RAY_USAGE_STATS_ENABLED"] == "0"
    commands = " ".join(each for node in nodes for each in node.commands())
    assert own["RAY_AUTH_TOKEN"] not in commands
    assert "dashboard.py" not in commands
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": other["RAY_AUTH_TOKEN"]}
    refused = subprocess.run(
        [sys.executable, "-c", CONNECT, address], env=os.environ | token, capture_output=True
    )
    assert b"AuthenticationError" in refused.stderr

    with started("attach", job, *SLURM) as following:
        wait_until(lambda: saved_epochs("run") == 2)
        preempt("--nodes=2", "--cpus-per-task=2")  # It waits for the search, which ranks as high.
        wait_until(lambda: queued(job, "State") == "PENDING")
        Path("run.pause").unlink()
        out, err = following.communicate(timeout=400)
    assert following.returncode == 0, out + err
    assert "2 workers of 1 thread each (2 nodes" in out
    assert re.findall(r"Epoch (\d)/4  loss", (JOBS / job / "slurm.log").read_text()) == list("1234")
    assert_carried_on("run", changes)

    done = cli("attach", search, *SLURM, "--json")
    assert done.returncode == 0, done.stderr
    assert "2 nodes" in done.stderr
    assert [trial["error"] for trial in json.loads(done.stdout)["trials"]] == [None] * 4
    assert load_run("search").evaluate().confusion == json.loads(done.stdout)["test"]["confusion"]
    for node in nodes:
        with tarfile.open(JOBS / search / "ray" / f"{node.name}.tar.gz") as logs:
            text = b"".join(logs.extractfile(each).read() for each in logs if each.isfile())
        # Ray logs this when it looks for a route to the internet, as there is none here.
        assert b"external connectivity" not in text + (JOBS / search / "slurm.log").read_bytes()


def test_a_job_outlives_its_time_limit_and_a_cancelling_preemption_but_not_its_user(nodes):
    options = {
        "late": "--nodelist=node1 --time=30",
        "stopped": "--nodelist=node1 --time=25",
        "ousted": "--nodelist=node2 --partition=cancels",
        "cancelled": "--nodelist=node2 --partition=urgent",
    }
    changes = {name: pausing(name) for name in options}
    jobs = {name: detach(name, changes[name], options[name]) for name in options}
    wait_until(lambda: all(saved_epochs(name) == 2 for name in jobs))
    assert not any("raylet" in each for node in nodes for each in node.commands())

    slurm("scontrol", "update", f"job={queued(jobs['late'], 'JobID')}", "EndTime=now+1")
    preempt("--nodelist=node2")
    wait_until(lambda: queued(jobs["ousted"], "RestartCnt") == "1")
    slurm("scancel", f"--name={jobs['cancelled']}")
    assert "Stopped" in cli("stop", jobs["stopped"], *SLURM).stdout
    wait_until(lambda: queued(jobs["late"], "RestartCnt") == "1")
    wait_until(lambda: all(queued(job, "State") != "COMPLETING" for job in jobs.values()))
    for name in jobs:
        Path(f"{name}.pause").unlink()
    assert "had ended already" in cli("stop", jobs["stopped"], *SLURM).stdout
    assert cli("fetch", jobs["stopped"], *SLURM, "--out", "copy").returncode == 0
    assert load_run("copy").result.status == "interrupted"

    done = cli("resume", jobs["stopped"], "--address", "slurm --cpus-per-task=2")
    assert done.returncode == 0, done.stderr
    resumed = re.search(r"Job (\S+)", done.stdout)[1]
    assert (queued(resumed, "TimeLimit"), queued(resumed, "NumCPUs")) == ("25:00", "2")
    assert cli("attach", jobs["cancelled"], *SLURM).returncode == 130
    for name in ("late", "ousted"):
        assert cli("attach", jobs[name], *SLURM).returncode == 0
    for name in ("late", "ousted", "stopped"):
        assert_carried_on(name, changes[name])
    states = {each.name: each.status for each in list_jobs("slurm")}
    assert [states[job] for job in jobs.values()] == ["succeeded", "stopped"] * 2
    assert queued(jobs["cancelled"], "RestartCnt") == "0"


def test_a_sweep_on_two_nodes_is_stopped_and_resumed():
    job = detach("sweep", {**pausing("sweep"), "repeats": 2}, "-N 2")
    runs = [Path(f"sweep/sweep.seed{seed}") for seed in (0, 1)]
    wait_until(lambda: all((each / "checkpoint.safetensors").exists() for each in runs))
    assert cli("stop", job, *SLURM).returncode == 0
    Path("sweep.pause").unlink()
    done = cli("resume", job, "--json", "--address", "slurm -N 1")
    assert done.returncode == 0, done.stderr
    assert [each["status"] for each in json.loads(done.stdout)["runs"]] == ["finished"] * 2


def test_a_job_labels_pictures_as_the_login_node_does():
    assert cli("submit", tiny_file(), "--out", "run").returncode == 0
    write_pictures(Path("pictures"), 20)
    here = json.loads(cli("predict", "run", "pictures", "--json").stdout)
    done = cli("predict", "run", "pictures", "--json", *SLURM)
    assert done.returncode == 0, done.stderr
    labels = [(each["path"], each["label"]) for each in json.loads(done.stdout)]
    assert labels == [(each["path"], each["label"]) for each in here]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-p nope", "sbatch: invalid partition specified: nope; Batch job submission failed: Inv"),
        ("--nope", "sbatch: unrecognized option '--nope'\n"),
        ("--gres=gpu:1", "Invalid generic resource"),
    ],
)
def test_what_sbatch_refuses_is_said_in_a_line(options, message):
    before = list_jobs("slurm")
    done = cli("submit", tiny_file(), "--address", f"slurm {options}")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
    assert list_jobs("slurm") == before


def test_a_run_is_not_stored_where_only_one_node_would_have_it(tmp_path):
    done = cli("submit", tiny_file(), *SLURM, "--out", tmp_path / "run")
    assert done.returncode == 2
    assert f"cannot see the login node's {tmp_path}" in done.stderr
    assert not list(tmp_path.glob(".shared-*"))
