"""Several specs, seeds and folds train in one command, each as an ordinary run."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import CLI, tiny, tiny_file
from painted import paint

import orchestrator
from orchestrator.launchers import worker
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement
from orchestrator.workflows import packing

QUICK = {"train.epochs": 1, "data.limit": 300}
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Flatten(), nn.Linear(784, classes))
"""


def scores(run):
    return run.result.validation, [each.train_loss for each in run.history]


@pytest.fixture
def interrupt_second_run(monkeypatch):
    fit, calls = worker.fit, []

    def interrupted(folder, *arguments, **options):
        calls.append(folder)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return fit(folder, *arguments, **options)

    monkeypatch.setattr(worker, "fit", interrupted)
    return calls


def test_a_folder_of_specs_ends_with_one_comparison_and_a_failure_stops_nothing():
    Path("specs").mkdir()
    tiny_file({**QUICK, "train.optimizer": {"name": "sgd", "lr": 1e30}}, "specs/a_diverges.yaml")
    tiny_file({"published": 0.3, "data.test": True}, "specs/b.yaml")
    tiny_file({**QUICK, "published": 0.999, "data.test": True}, "specs/c.yml")
    Path("specs/cluster.yaml").write_text("cluster_name: mine\n")
    done = subprocess.run(
        [*CLI, "submit", "specs", "--out", "all", "--json"], capture_output=True, text=True
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (1, "failed")
    statuses = [(run["name"], run["status"]) for run in result["runs"]]
    assert statuses == [("a_diverges", "failed"), ("b", "finished"), ("c", "finished")]
    assert "The published test score is reached by 1 of 2 specs." in done.stderr
    assert "error: 1 of 3 runs failed: a_diverges" in done.stderr
    assert "Traceback" not in done.stderr
    alone, member = orchestrator.submit("specs/b.yaml"), orchestrator.load_run("all/b")
    assert scores(member) == scores(alone)
    assert result["runs"][1]["test"]["accuracy"] == member.evaluate().accuracy
    with pytest.raises(orchestrator.InputError, match="is a sweep; name one of the runs"):
        orchestrator.load_run("all")


def test_a_mistake_in_any_spec_is_found_before_anything_trains():
    bad = tiny_file({"model.layers.0.conv.kernel": 99}, "bad.yaml")
    with pytest.raises(orchestrator.InputError, match=r"bad.yaml:\d+"):
        orchestrator.submit([tiny_file(), bad], out="all")
    assert not Path("all").exists()


def test_repeats_give_means_and_a_paired_verdict():
    weak = tiny({**QUICK, "name": "weak", "train.optimizer.lr": 1e-6})
    common = {"repeats": 3, "seed": 5, "data.validation": 0.5}
    sweep = orchestrator.submit(
        [weak, tiny({"name": "good"})], overrides=common | {"data.limit": 800}
    )
    assert [RunFolder(run.path).spec.seed for run in sweep.runs] == [5, 6, 7] * 2
    best, other = sweep.compare().specs
    values = [run.result.validation.accuracy for run in sweep.runs[3:]]
    assert (best.name, best.validation.mean) == ("good", pytest.approx(sum(values) / 3))
    assert best.validation.std > 0
    assert (other.gap.is_real, other.gap.paired_by, other.gap.pairs) == (True, "seeds", 3)
    assert set(other.values) == {"train.epochs", "train.optimizer.lr"}
    for run in sweep.runs:
        wrong, scores = json.loads((run.path / "mistakes.json").read_text()), run.result.validation
        assert len(wrong["positions"]) == round(scores.count * (1 - scores.accuracy))
    assert "real: " in orchestrator.report(sweep.path).read_text()
    assert len(orchestrator.list_runs()[0]) == 6


def test_a_moved_sweep_resumes_with_the_code_that_it_began_with(interrupt_second_run):
    Path("net.py").write_text(NET)
    spec = tiny({**QUICK, "model": {"module": "net.py:Net"}, "data.folds": 3})
    with pytest.raises(orchestrator.SweepInterrupted) as stop:
        orchestrator.submit(spec, out="first")
    statuses = [each.status for each in stop.value.sweep.result.runs]
    assert statuses == ["finished", "interrupted", "waiting"]
    stop.value.sweep.copy("second")
    shutil.rmtree("first")
    # This is what a kill leaves that comes just before a run has its manifest.
    shutil.copytree("second/specs/run", "second/run.fold3")
    whole = orchestrator.submit(spec)
    Path("net.py").write_text("raise SystemExit")
    resumed = orchestrator.resume("second", progress=(console := io.StringIO()))
    assert list(map(scores, resumed.runs)) == list(map(scores, whole.runs))
    assert "A sweep of 3 runs, of which 1 had finished" in console.getvalue()
    assert "run.fold1" not in console.getvalue()


def test_the_code_of_a_run_that_has_not_begun_needs_trust(interrupt_second_run):
    Path("net.py").write_text(NET)
    with pytest.raises(orchestrator.SweepInterrupted):
        orchestrator.submit(
            [tiny(QUICK), tiny(QUICK), tiny({"model": {"module": "net.py:Net"}})], out="all"
        )
    Path("all/specs/run-3/code/net.py").write_text(NET + "open('executed', 'w').close()")
    with pytest.raises(orchestrator.InputError, match="--trust-code"):
        orchestrator.resume("all")
    assert not Path("executed").exists()


def test_the_runs_divide_the_time_of_the_command():
    specs = [tiny(QUICK), tiny({**QUICK, "repeats": 2})]
    sweep = orchestrator.submit(specs, overrides={"train.time": "10m"})
    (seconds,) = {RunFolder(run.path).spec.train.time for run in sweep.runs}
    assert 100 < seconds <= 200
    with pytest.raises(orchestrator.InputError, match="is for all 3 runs, and is too short"):
        orchestrator.submit(specs, overrides={"train.time": "3s"})


def test_a_dataset_that_holds_its_own_spec_is_still_data():
    from orchestrator.api.specs import _specs_in

    Path("camera.yaml").write_text("model: EOS\nlens:\n  data: 3\n# data: none\n")
    assert _specs_in(".") == []
    tiny_file({"data": {"source": "folder", "path": "."}})
    assert _specs_in(".") == []


@pytest.mark.parametrize(
    ("seconds", "shared"),
    [([1] * 8, 0), ([60] * 8, 8), ([60] * 3, 2), ([900, 60, 60, 60, 60], 4)],
)
def test_only_the_runs_that_gain_by_it_share_the_cores(seconds, shared):
    hardware = {"device": "cpu", "hardware": "", "precision": "fp32", "memory": 1}
    pool = Placement(runner="ray_tasks", workers=2, threads=1, **hardware)
    assert packing.count_side_by_side(seconds, pool) == shared


def test_each_run_gets_its_own_copy_of_a_callback():
    class StopAfterOne(orchestrator.Callback):
        seen = 0

        def on_epoch_end(self, state):
            self.seen += 1
            state.should_stop = self.seen == 1

    sweep = orchestrator.submit(tiny({"repeats": 2}), callbacks=[StopAfterOne()])
    assert [len(run.history) for run in sweep.runs] == [1, 1]


def test_a_resumed_sweep_checks_its_changes_and_stays_one_spec(interrupt_second_run):
    with pytest.raises(orchestrator.SweepInterrupted):
        orchestrator.submit(tiny({**QUICK, "data.folds": 3}), out="all")
    with pytest.raises(orchestrator.InputError, match="nowhere"):
        orchestrator.resume("all", overrides={"data.path": "nowhere"})
    sweep = orchestrator.resume("all", overrides={"train.accumulate": 2})
    (row,) = sweep.compare().specs
    assert len(row.paths) == 3
    assert len({RunFolder(run.path).manifest().outline.data.cache_key for run in sweep.runs}) == 1
    assert RunFolder(sweep.runs[2].path).spec.train.accumulate == 2


def test_a_fold_that_cannot_be_scored_is_found_before_training():
    paint("data/{}", 3)
    data = {"source": "folder", "path": "data", "folds": 4}
    point = {"label": "red", "recall": 0.9}
    with pytest.raises(orchestrator.InputError, match=r"in fold \d"):
        orchestrator.submit(tiny({"data": data, "train.operating_point": point}))
