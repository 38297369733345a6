"""A run's code is executed only if this user has submitted it or allowed it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, tiny

from orchestrator import (
    InputError,
    check,
    clear_cache,
    load_run,
    report,
    resume,
    submit,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.search import PbtStage, Trial
from orchestrator.runs.results import spec_of_trial

# It leaves a file whenever it is imported or called. That path makes each test's code unique.
NET = """
from pathlib import Path
from torch import nn

def net(classes):
    Path({mark!r}).touch()
    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))

other = net
Path({mark!r}).touch()
"""
SPEC = {"model": {"module": "net.py:net"}, "data.test": True, "data.limit": 100}
IMAGE = np.zeros((1, 28, 28))
USES = {
    "predict": lambda **trust: load_run("run", **trust).predict(IMAGE),
    "evaluate": lambda **trust: load_run("run", **trust).evaluate(),
    "export": lambda **trust: load_run("run", **trust).export("model.pt2"),
    "resume": lambda **trust: resume("run", epochs=3, **trust),
    "check": lambda **trust: check("run/spec.yaml", **trust),
    "submit": lambda **trust: submit("run/spec.yaml", **trust),
}


@pytest.fixture
def own_run(tmp_path):
    Path("net.py").write_text(NET.format(mark=str(tmp_path / "executed")))
    run = submit(tiny(SPEC), out="run")
    Path("executed").unlink()
    return run


@pytest.fixture
def untrusted_run(own_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    return own_run


def assert_refused(use):
    with pytest.raises(InputError, match=r"\.py, which you have not submitted.*--trust-code"):
        use()
    assert not Path("executed").exists()


def replace_in(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.mark.parametrize("use", USES)
def test_untrusted_code_runs_only_once_it_is_allowed_and_that_is_remembered(untrusted_run, use):
    assert_refused(USES[use])
    assert USES[use](trust_code=True)
    assert load_run("run").predict(IMAGE)
    assert Path("executed").exists()


def test_the_commands_refuse_in_one_line_and_take_the_flag(untrusted_run):
    refused = cli("evaluate", "run")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
    assert not Path("executed").exists()
    allowed = cli("evaluate", "run", "--trust-code", "--json")
    assert json.loads(allowed.stdout)["accuracy"] == untrusted_run.result.test.accuracy
    assert load_run("run").predict(IMAGE)


def test_a_report_does_without_an_untrusted_model_and_says_why(untrusted_run):
    page = report(["run"]).read_text()
    assert ("--trust-code" in page, "A random sample" in page) == (True, False)
    assert not Path("executed").exists()
    assert "A random sample" in report(["run"], trust_code=True).read_text()


def test_own_code_stays_trusted_after_a_move_and_a_cleared_cache(empty_cache, own_run):
    clear_cache()
    Path("net.py").unlink()
    assert load_run(shutil.move("run", "moved")).evaluate() == own_run.result.test


@pytest.mark.parametrize("use", USES)
def test_changed_code_is_no_longer_trusted(own_run, use):
    replace_in("run/code/net.py", "other = net", "other = net  # Changed.")
    assert_refused(USES[use])


@pytest.mark.parametrize("module", ["../elsewhere.py:net", "code/net.py:other"])
@pytest.mark.parametrize(
    ("file", "use"), [("model.json", "predict"), ("spec.yaml", "resume"), ("spec.yaml", "submit")]
)
def test_a_run_cannot_name_another_file_or_function(own_run, file, use, module):
    Path("elsewhere.py").write_text(Path("net.py").read_text() + "# Other code.")
    replace_in(f"run/{file}", "code/net.py:net", module)
    assert_refused(USES[use])


def test_a_trusted_file_elsewhere_does_not_vouch_for_the_copy_in_the_run(own_run):
    replace_in("run/spec.yaml", "code/net.py", "../net.py")
    replace_in("run/code/net.py", "other = net", "")
    Path("run/model.json").unlink()
    assert_refused(USES["resume"])


def test_a_checkpoint_needs_the_same_trust_as_a_final_model(untrusted_run):
    for name in ("result.json", "model.json", "model.safetensors"):
        Path("run", name).unlink()
    assert_refused(USES["predict"])


def test_a_trials_record_cannot_name_other_code(own_run):
    spec, values = RunFolder(own_run.path).spec, {"model.module": "elsewhere.py:net"}
    lineage = [PbtStage(epoch=1, trial=1, params={}), PbtStage(epoch=2, trial=2, params=values)]
    for record in ({"params": values}, {"params": {}, "lineage": lineage}):
        with pytest.raises(InputError, match=r"another model\.module"):
            spec_of_trial(spec, Trial(id=2, status="running", **record))


def test_a_state_folder_that_cannot_be_written_stops_no_run(tmp_path, monkeypatch):
    Path("not a folder").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "not a folder"))
    Path("net.py").write_text(NET.format(mark=str(tmp_path / "executed")))
    assert submit(tiny(SPEC)).predict(IMAGE)
