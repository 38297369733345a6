"""The local Ray is private. It runs where it can reach nothing, and is watched for trying."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CLI, ROOT, tiny_file

LOOPBACK_ONLY = ROOT / "tests" / "loopback-only"
JOBS = {
    "train": {"resources.workers": 2},
    "tune": {"tune": {"trials": 2, "space": {"train.epochs": {"integer": [1, 3]}}}},
}


@pytest.mark.parametrize("job", JOBS)
def test_ray_stays_on_loopback_wants_a_token_and_leaves_nothing(job, tmp_path):
    if subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True).returncode:
        pytest.skip("this system offers no network namespaces")
    (home := tmp_path / "home").mkdir()
    careless = {"HOME": str(home), "RAY_ADDRESS": "auto", "RAY_USAGE_STATS_ENABLED": "1"}
    probe = [LOOPBACK_ONLY, sys.executable, ROOT / "tests" / "privacy_probe.py"]
    command = [*probe, *CLI, "submit", tiny_file(JOBS[job]), "--out", "run"]
    done = subprocess.run(command, env=os.environ | careless, stdout=subprocess.PIPE, timeout=240)
    report = json.loads(done.stdout)

    assert report["status"] == 0
    assert (report["attempts"], report["control"]) == (0, 1)
    assert {ip.removeprefix("::ffff:") for ip in report["listeners"]} == {"127.0.0.1"}
    assert report["right_token"] == 0
    assert "token" in report["wrong_token"].lower()
    assert report["left_behind"] == []
    assert list(home.iterdir()) == []
    files = (file for file in Path("run").rglob("*") if file.is_file())
    assert not any(report["token"].encode() in file.read_bytes() for file in files)
