"""A run that has saved any weights gives its best model, and `show` describes that same model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    cli,
    saved_epochs,
    started,
    stored_validation,
    tiny,
    tiny_file,
    wait_until,
    write_pictures,
)
from test_controller import LR_SPACE, POPULATION, new_search, work
from test_runs import contents

from orchestrator import InputError, RunFailedError, RunInterrupted, load_run, resume, submit
from orchestrator.runs.folder import RunFolder
from orchestrator.storage.files import write_record
from orchestrator.training.trainer import Trainer
from orchestrator.workflows.attempts import reopen


def interrupt_after(monkeypatch, epochs):
    run_epoch = Trainer.run_epoch

    def run_or_interrupt(trainer, *arguments, **options):
        if len(trainer.history.epochs) == epochs:
            raise KeyboardInterrupt
        run_epoch(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "run_epoch", run_or_interrupt)


def assert_shows_its_model(path):
    shown, scored = load_run(path).result.validation, stored_validation(RunFolder(Path(path)))
    assert scored.confusion == shown.confusion
    assert scored.loss == pytest.approx(shown.loss, rel=1e-5)


def test_an_interrupted_run_is_used_without_its_data_and_is_not_changed(empty_cache, monkeypatch):
    write_pictures(Path("pictures"), 150, "abc")
    new = write_pictures(Path("new"), 30, "abc", first=150)
    spec = tiny({"data": {"source": "folder", "path": "pictures"}, "train.epochs": 9})
    interrupt_after(monkeypatch, 5)
    with pytest.raises(RunInterrupted):
        submit(spec, out="run")
    assert_shows_its_model("run")
    assert "Answers on the validation set" in load_run("run").report("report.html").read_text()
    shutil.rmtree("pictures"), shutil.rmtree(empty_cache)

    before, run = contents("run"), load_run("run")
    hits = [each.label == Path(each.path).parent.name for each in run.predict(new)]
    assert run.evaluate("new").accuracy == pytest.approx(np.mean(hits))
    assert np.mean(hits) > 0.7
    assert run.export("model.pt2").exists()
    assert "The pictures are left out" in run.report("report.html").read_text()
    done = cli("predict", "run", new[0])
    assert (done.returncode, f"from epoch {run.result.best_epoch} of 5" in done.stderr) == (0, True)
    assert contents("run") == before


def test_a_running_and_then_killed_run_gives_its_model():
    endless = {"train.epochs": 100_000, "train.schedule": {"name": "cosine", "warmup": 0}}
    with started("submit", tiny_file(endless), "--out", "run") as process:
        wait_until(lambda: saved_epochs("run") >= 2)
        assert load_run("run").evaluate().accuracy > 0.3
        process.kill()
    assert_shows_its_model("run")


def test_a_failed_run_gives_the_model_from_before_its_failure():
    diverging = [{"epoch": 3, "set": {"train.optimizer.lr": 1e30}}]
    spec = tiny({"train.optimizer": {"name": "sgd", "lr": 0.1}, "train.epochs": 4})
    with pytest.raises(RunFailedError):
        submit(spec, overrides={"changes": diverging}, out="run")
    assert_shows_its_model("run")


def test_a_run_without_weights_says_so(monkeypatch):
    interrupt_after(monkeypatch, 0)
    with pytest.raises(RunInterrupted):
        submit(tiny(), out="run")
    with pytest.raises(InputError, match="has not saved any weights"):
        load_run("run").evaluate()


def test_an_interrupted_extension_has_one_model_and_a_finished_one_counts_its_tests(monkeypatch):
    first = submit(tiny({"train.epochs": 1, "data.test": True}), out="run")
    earlier_history = Path("run/history.json").read_bytes()
    with monkeypatch.context() as patch:
        interrupt_after(patch, 4)
        with pytest.raises(RunInterrupted):
            resume(first, epochs=6)
    assert load_run("run").result.best_epoch > 1
    assert_shows_its_model("run")
    images = torch.rand(2, 1, 28, 28) * 255
    exported = torch.export.load(load_run("run").export("model.pt2")).module()(images)
    confidences = [each.confidence for each in load_run("run").predict(images.numpy())]
    assert exported.max(dim=1).values.tolist() == pytest.approx(confidences, abs=0.02)

    # This is what a kill leaves if it comes between the checkpoint and history.json.
    Path("run/result.json").unlink()
    Path("run/history.json").write_bytes(earlier_history)
    assert len(load_run("run").history) == 4
    assert_shows_its_model("run")

    assert not any("test set" in note for note in first.result.notes)
    assert "scored more than once (twice)" in resume("run").result.notes[-1]
    assert "(3 times)" in resume("run", epochs=7).result.notes[-1]


@pytest.mark.parametrize("epochs", [1, 2, 5, 6])
@pytest.mark.parametrize(
    "changes", [{"tune": {"trials": 4, "space": LR_SPACE}}, {"ensemble": 4}, POPULATION]
)
def test_a_search_that_is_cut_off_gives_its_best_saved_trial(changes, epochs):
    # The last epoch's weights are written, but the trial's record is not.
    work(new_search(changes), epochs)
    assert_shows_its_model("run")


def test_an_extended_ensemble_has_one_model_and_says_that_it_was_tested_twice():
    folder = new_search({"ensemble": 2, "data.test": True})
    write_record(folder.result_file, work(folder))
    reopen(folder, (manifest := folder.manifest()).outline, manifest.placement, None, None)
    folder.write_spec(folder.spec.model_copy(update={"ensemble": 4}))
    work(folder, epochs=2)
    assert "its best trial is its model" in load_run("run").result.notes[0]
    assert_shows_its_model("run")
    assert "scored more than once (twice)" in work(folder).notes[-1]
