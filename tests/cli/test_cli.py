import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import CLI, cli, started, tiny, tiny_file
from PIL import Image

from orchestrator import load_run, submit

HEAVY = {"torch", "ray", "torchvision"}


def imports_of(*arguments, status=0):
    """Runs a command, which must end with `status`, and returns the modules that it imported."""
    command = [sys.executable, "-X", "importtime", *CLI[1:], *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[-1000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_json_goes_alone_to_standard_output_and_is_the_stored_result():
    done = cli("submit", tiny_file(), "--set", "train.epochs=3", "--out", "run", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0
    assert result == json.loads(Path("run/result.json").read_text())
    assert result == json.loads(cli("show", "run", "--json").stdout)
    assert (result["format"], result["status"], result["parameters"]) == (1, "finished", 1490)
    assert (result["validation"]["count"], result["test"]) == (60, None)
    assert [row["epoch"] for row in result["history"]] == [1, 2, 3]
    assert "Epoch 3/3" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_failed_run_exits_1_with_its_cause_and_its_result():
    done = cli("submit", tiny_file({"train.optimizer": {"name": "sgd", "lr": 1e30}}), "--json")
    assert done.returncode == 1
    assert "error: training diverged" in done.stderr
    assert "Traceback" not in done.stderr
    assert json.loads(done.stdout)["status"] == "failed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "tiny.yaml", "--set", "train.epoch=1"], "did you mean 'epochs'?"),
        (["submit", "tiny.yaml", "--set", "data.limit=1"], "leaves none"),
        (["submit", "tiny.yaml", "--out", "tiny.yaml"], "already in use"),
        (["submit", "missing.yaml"], "No such file"),
        (["check", "~no-such-user/x.yaml"], "No such file"),
        (["check", "."], "holds no pictures"),
        (["show", "."], "is not a run"),
        (["resume", "nowhere"], "no such folder"),
        (["list", "nowhere"], "no folder"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_leaves_no_run(arguments, message):
    tiny_file()
    done = cli(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
    assert not Path("runs").exists()


def test_commands_import_only_what_they_need():
    submit(tiny(), out="runs/a")
    watched = {*HEAVY, "boto3", "matplotlib", "numpy", "typer"}
    typo = ["submit", tiny_file(), "--set", "trian.epochs=1"]
    assert imports_of(*typo, status=2) & watched == {"typer"}
    for arguments in (["show", "runs/a"], ["list"], ["schema"]):
        assert imports_of(*arguments) & watched == {"typer"}
    assert imports_of("check", "tiny.yaml") & watched == {"typer", "numpy"}
    Image.new("L", (28, 28)).save("digit.png")
    assert imports_of("predict", "runs/a", "digit.png") & HEAVY == {"torch"}
    assert imports_of("submit", "tiny.yaml") & {*HEAVY, "torch._dynamo", "sympy"} == {"torch"}


def test_check_shows_the_layers_and_the_data():
    out = cli("check", tiny_file({"data.limit": 30})).stdout
    for text in ("27 train, 3 validation", "4x13x13", "1,490", "7 of the 10 classes have no valid"):
        assert text in out


def test_names_stay_text():
    name = "[red]a :smile: [/b]"
    run = submit(tiny({"name": name}))
    moved = run.path.rename("runs/[bold] $(x)")
    shown = cli("show", moved).stdout
    assert f"{name} finished" in shown
    assert "resume 'runs/[bold] $(x)' --epochs 4" in shown
    assert "runs/[bold] $(x)" in cli("list").stdout


@pytest.mark.slow
def test_a_terminal_gets_live_progress_and_its_cursor_back():
    ours, theirs = pty.openpty()
    command = [*CLI, "submit", tiny_file({"data.limit": None, "train.batch_size": 16})]
    environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b" s left" in screen
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l") >= 0


def test_training_outlives_a_reader_that_leaves():
    with started("submit", tiny_file(), "--out", "run") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert load_run("run").result.status == "finished"
