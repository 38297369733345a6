"""A real `ray up` of cluster/own-machines.yaml, used from outside. `make test-cluster` runs it."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import ROOT, cli, saved_epochs, started, tiny_file, trained, wait_until, write_pictures
from nodes import Node, make_network
from smooth_photos import write_photos

from orchestrator import load_run
from orchestrator.training.checkpoints import Checkpoint

pytestmark = pytest.mark.skipif(
    "ORCHESTRATOR_ISOLATED" not in os.environ, reason="make test-cluster"
)
RAY, CONFIG = Path(sys.executable).with_name("ray"), Path("/mnt/user/cluster.yaml")
ADDRESS = "--address", "http://127.0.0.1:8265"
EXACT = {"train.precision": "fp32", "train.optimizer": {"name": "sgd", "lr": 0.02}}
FAULTY_NET = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, classes, steps):
        super().__init__(28 * 28, classes)
        self.steps = steps

    def forward(self, images):
        self.steps -= self.training
        if self.steps < 0:
            raise ValueError("my own mistake")
        return super().forward(images.flatten(1))
"""


def ray(*arguments):
    done = subprocess.run(
        [RAY, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def nodes():
    make_network()
    head, worker = Node("head", 10, cores=1), Node("worker", 11, cores=1)
    Path("/mnt/user/.ray/auth_token").write_text(secrets.token_hex(32))
    link_venv = f"ln -sfn {sys.prefix} ~/.orchestrator-venv"
    CONFIG.write_text(
        (ROOT / "cluster" / "own-machines.yaml")
        .read_text()
        .replace("192.0.2.10", head.address)
        .replace("192.0.2.11", worker.address)
        .replace("ssh_user: ubuntu", "ssh_user: root")
        .replace("~/.ssh/orchestrator", "/mnt/key")
        # The nodes have no network to install from.
        .replace("sh ~/orchestrator/cluster/install.sh", link_venv)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", "/mnt/user")
        patch.setenv("RAY_TMPDIR", "/mnt/user")
        ray("up", CONFIG, "--yes", "--no-config-cache", "--disable-usage-stats")
        quiet = dict.fromkeys(("stdout", "stderr", "stdin"), subprocess.DEVNULL)
        tunnel = subprocess.Popen(
            [RAY, "dashboard", CONFIG], cwd=ROOT, start_new_session=True, **quiet
        )
        wait_until(lambda: cli("list", *ADDRESS).returncode == 0)
        wait_until(lambda: any("raylet" in each for each in worker.commands()))
        yield head, worker
        os.killpg(tunnel.pid, signal.SIGKILL)
        ray("down", CONFIG, "--yes")

    def left_behind():
        commands = head.commands() + worker.commands()
        return [each for each in commands if re.search(r"\bray\b|raylet|gcs_|orchestrator", each)]

    with suppress(AssertionError):
        wait_until(lambda: not left_behind(), seconds=240)
    assert left_behind() == []


def job_in(text):
    return re.search(r"Job (\S+)", text)[1]


def test_only_ssh_and_the_token_lead_in(nodes):
    head, _ = nodes
    assert not head.listens(8265)
    done = cli("list", *ADDRESS, env={**os.environ, "RAY_AUTH_TOKEN": "wrong"})
    assert (done.returncode, "refused the token" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--set", "resources.device=gpu"],
            "asks for a GPU; the cluster can have 2 cores and no GPU",
        ),
        (["--set", "resources.workers=3"], "asks for 3 workers, but the cluster can have 2 cores"),
        (["--storage", "/tmp/runs"], "cannot see /tmp/runs"),
    ],
)
def test_what_the_cluster_can_never_do_is_refused(nodes, options, message):
    done = cli("submit", tiny_file(), *ADDRESS, *options)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_two_nodes_train_as_one_and_outlive_the_loss_of_one(nodes):
    _, worker = nodes
    changes = {**EXACT, "data.limit": 6000, "train.epochs": 12, "data.test": True}
    spec = tiny_file({**changes, "resources.workers": {"min": 1, "max": 2}})
    with started("submit", spec, *ADDRESS, "--out", "run") as process:
        wait_until(
            lambda: any(saved_epochs(run) >= 2 for run in Path("/mnt/nfs/runs").glob("tiny-*"))
        )
        assert any("RayTrainWorker" in each for each in worker.commands())
        worker.pull_the_plug()
        try:
            out, err = process.communicate(timeout=300)
        finally:
            worker.boot()
    assert process.returncode == 0, out + err
    assert "A worker was lost" in out
    assert re.findall(r"Epoch +(\d+)/12  loss", out) == list(map(str, range(1, 13)))
    result, alone = load_run("run").result, trained(changes).history.epochs
    assert [each.epoch for each in result.history] == list(range(1, 13))
    assert [each.val_loss for each in result.history] == pytest.approx(
        [each.val_loss for each in alone], rel=0.03
    )
    assert result.test.accuracy > 0.9
    assert load_run("run").evaluate().confusion == result.test.confusion


def test_a_search_takes_its_pictures_along_and_goes_on_when_its_user_leaves(nodes):
    write_pictures(Path("pictures"), 300)
    tune = {"trials": 4, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    spec = tiny_file({"data": {"source": "folder", "path": "pictures"}, "tune": tune})
    with started("submit", spec, *ADDRESS) as process:
        job = job_in(process.stdout.readline())
    done = cli("attach", job, *ADDRESS, "--out", "run", "--json")
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["trials"]) == 4
    assert load_run("run").evaluate().confusion == json.loads(done.stdout)["test"]["confusion"]


def test_a_job_is_stopped_and_then_resumed_from_the_head_on_both_nodes(nodes):
    head, worker = nodes
    job = job_in(cli("submit", tiny_file({"train.epochs": 10**5}), *ADDRESS, "--detach").stdout)
    wait_until(lambda: saved_epochs(f"/mnt/nfs/runs/{job}"))
    assert "Stopped" in cli("stop", job, *ADDRESS).stdout
    assert re.search(rf"{job} +stopped", cli("list", *ADDRESS).stdout)
    assert cli("fetch", job, *ADDRESS, "--out", "run").returncode == 0
    assert load_run("run").result.status == "interrupted"

    total = len(Checkpoint.load(Path("run/checkpoint.safetensors")).history.epochs) + 5
    done = head.ssh(f"orchestrator resume {job} --epochs {total} --set resources.workers=2 --json")
    assert done.returncode == 0, done.stderr
    assert "2 workers" in done.stderr
    assert [each["epoch"] for each in json.loads(done.stdout)["history"]] == list(
        range(1, total + 1)
    )
    assert len(list((worker.root / "home").glob(".cache/orchestrator/mnist-*/pixels"))) == 1


def test_each_node_decodes_about_half_of_the_pictures_and_copies_no_shard(nodes):
    # The work must last for seconds, as one node's process may start a second after the other's.
    write_photos(Path("/mnt/nfs/photos"), 1024, side=860)
    data = {"source": "folder", "path": "/mnt/shared/photos", "size": 448, "cache": "compact"}
    spec = tiny_file({"data": data, "data.limit": 200, "resources.workers": 2})
    done = cli("submit", spec, *ADDRESS, "--out", "run")
    assert done.returncode == 0, done.stderr
    last = re.findall(r"Decoding 1,024 pictures: .*", done.stdout + done.stderr)[-1]
    shares = {address: int(count) for count, address in re.findall(r"(\d+) on ([\d.]+)", last)}
    print(last)
    assert sum(shares.values()) == 1024
    assert shares == pytest.approx({node.address: 512 for node in nodes}, rel=0.3)
    assert load_run("run").result.status == "finished"
    assert len(list(Path("/mnt/nfs/runs").glob(".orchestrator-data/*/*.shard"))) == 64
    for node in nodes:
        (table,) = (node.root / "home").glob(".cache/orchestrator/folder-*/shards.npy")
        assert not list(table.parent.glob("*.shard"))


def test_trials_may_span_the_nodes(nodes):
    tune = {"space": {"train.batch_size": {"grid": [16, 32]}}}
    done = cli("submit", tiny_file({"tune": tune, "resources.workers": 2}), *ADDRESS, "--json")
    assert done.returncode == 0, done.stderr
    assert [trial["error"] for trial in json.loads(done.stdout)["trials"]] == [None, None]


def test_a_mistake_in_the_users_model_fails_once_in_its_own_words(nodes):
    Path("my nets.py").write_text(FAULTY_NET)
    done = cli(
        "submit",
        tiny_file({"model": {"module": "my nets.py:Net", "args": {"steps": 25}}}),
        *ADDRESS,
    )
    assert (done.returncode, done.stderr) == (1, "error: ValueError: my own mistake\n")
    assert "lost" not in done.stdout
