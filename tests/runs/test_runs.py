"""The run folder: what it holds, and how it survives kills, moves and a full disk."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    NOISY_LAYERS,
    checkpoint_tensors,
    cli,
    saved_epochs,
    started,
    tiny,
    tiny_file,
    untimed,
    wait_until,
    write_idx_set,
)

from orchestrator import InputError, clear_cache, list_runs, load_run, resume, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder

ENDLESS = {"train.epochs": 100_000}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def flip_a_bit(file):
    *most, last = file.read_bytes()
    file.write_bytes(bytes([*most, last ^ 1]))


def test_the_stored_model_is_the_best_epoch_and_not_the_last():
    # Fifty images are soon overfitted, and the validation loss rises again.
    overfits = {"data.limit": 100, "data.validation": 0.5, "train.schedule": "constant"}
    run = submit(tiny({**overfits, "train.epochs": 30, "train.metric": "loss", "data.test": True}))
    result, folder = run.result, RunFolder.open(run.path)
    assert result.best_epoch < 30
    assert result.validation.loss == min(epoch.val_loss for epoch in result.history)
    model, dataset = Predictor(folder, torch.device("cpu")), load_dataset(folder.spec.data)
    assert model.evaluate(dataset.validation) == result.validation
    assert model.evaluate(dataset.test) == result.test
    assert result.test.count == 10_000
    assert load_run(run.path) == run


@pytest.mark.parametrize(
    "recipe", [{}, {"train.optimizer": "muon", "train.weight_averaging": 0.99}]
)
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_and_rows(recipe):
    noisy = {"model.layers": NOISY_LAYERS, "data.augment": ["translate", "mixup"], **recipe}
    spec = tiny_file({**noisy, "data.limit": 12_000, "train.epochs": 4})
    with started("submit", spec, "--out", "killed") as process:
        wait_until(lambda: saved_epochs("killed") >= 2)
        process.kill()
    interim = load_run("killed").result
    assert interim.status == "interrupted"
    assert len(interim.history) < 4

    resumed, whole = resume("killed").result, submit(spec, out="whole").result
    assert untimed(resumed.history) == untimed(whole.history)
    torch.testing.assert_close(*map(checkpoint_tensors, ["killed", "whole"]), rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_says_so_and_gives_the_resume_command(number):
    with started("submit", tiny_file(ENDLESS), "--out", "my run") as process:
        wait_until(lambda: saved_epochs("my run") >= 1)
        assert load_run("my run").result.status == "running"
        with pytest.raises(InputError, match="running in another process"):
            resume("my run")
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (130, "")
    assert "interrupted" in out
    assert "python -m orchestrator resume 'my run'" in out
    assert json.loads(Path("my run/result.json").read_text())["status"] == "interrupted"


def test_a_save_that_runs_out_of_disk_space_leaves_the_checkpoint_before_it():
    submit(tiny(), out="run")
    before = Path("run/checkpoint.safetensors").read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 1,) * 2)

    done = cli("resume", "run", "--epochs", 4, preexec_fn=limit_file_size)
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot write run/checkpoint.safetensors: File too large")
    assert len(done.stderr.splitlines()) == 1
    assert Path("run/checkpoint.safetensors").read_bytes() == before
    assert [file.name for file in Path("run").glob(".*")] == [".lock"]
    assert len(resume("run").result.history) == 4


def test_a_renamed_run_is_shown_listed_and_trained_longer_on_a_stated_schedule():
    first = submit(tiny())
    moved = first.path.rename("runs/new name")
    assert not any(first.path.name.encode() in content for content in contents(moved).values())
    assert load_run(moved).result == first.result == resume(moved).result
    assert [run.path for run in list_runs()[0]] == [moved]

    (moved / "model.onnx").touch()
    longer = resume(moved, epochs=5).result
    assert longer.notes[-1].startswith("model.onnx is from before")
    assert longer.history[:2] == first.result.history
    rates = [epoch.lr for epoch in longer.history]
    assert rates[1] < rates[2] > rates[3] > rates[4]
    assert "From epoch 3, a new cosine schedule" in longer.notes[0]


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_early_stopping_says_when_it_cut_a_decay_short(schedule):
    stopping = {"train.early_stopping": {"patience": 1, "min_delta": 0.9}, "train.epochs": 9}
    run = submit(tiny({**stopping, "train.schedule": schedule}))
    assert "after epoch 2 of 9" in run.result.notes[0]
    assert ("had not finished decaying" in run.result.notes[0]) == (schedule == "cosine")
    assert len(resume(run.path, epochs=9).result.history) == 4


def test_a_run_is_never_overwritten():
    submit(tiny(), out="run")
    before = contents("run")
    with pytest.raises(InputError, match="already in use"):
        submit(tiny(), out="run")
    assert contents("run") == before
    assert submit(tiny()).path != submit(tiny()).path


@pytest.mark.parametrize(
    ("damage", "epochs", "message"),
    [
        (lambda: None, 2, "has trained 2 already"),
        (lambda: Path("run/checkpoint.safetensors").write_bytes(b"x" * 99), 3, "damaged"),
        (lambda: flip_a_bit(Path("run/checkpoint.safetensors")), 3, "do not match their checksum"),
        (lambda: Path("run/checkpoint.safetensors").unlink(), 3, "missing"),
        (
            lambda: (write_idx_set(Path("data"), seed=1), clear_cache()),
            3,
            "not what run was trained on",
        ),
        (lambda: Path("run/run.json").write_text('{"format": 2}'), 3, "upgrade"),
    ],
)
def test_a_resume_that_cannot_work_changes_nothing(damage, epochs, message, empty_cache):
    write_idx_set(Path("data"))
    submit(tiny({"data.path": "data"}), out="run")
    damage()
    before = contents("run")
    with pytest.raises(InputError, match=message):
        resume("run", epochs=epochs)
    assert contents("run") == before


def test_one_damaged_run_does_not_hide_the_others():
    good, bad = submit(tiny()), submit(tiny())
    (bad.path / "result.json").write_text("{")
    runs, (problem,) = list_runs()
    assert runs == [good]
    assert "result.json is damaged" in problem


def test_a_run_that_is_copied_onto_itself_stays_whole():
    run = submit(tiny(), out="runs/one")
    before = contents("runs/one")
    assert load_run(run.path.resolve()).copy().result == run.result
    assert contents("runs/one") == before


def test_a_finished_run_can_be_told_where_its_data_has_moved(empty_cache):
    write_idx_set(Path("data")), write_idx_set(Path("other"), seed=1)
    run = submit(tiny({"data.path": "data", "data.test": True}), out="run")
    Path("data").rename("moved"), shutil.rmtree(empty_cache)
    with pytest.raises(InputError, match="not what run was trained on"):
        resume("run", overrides={"data.path": "other"})
    assert resume("run", overrides={"data.path": "moved"}).evaluate() == run.result.test


def test_numpys_numbers_are_numbers_and_a_change_that_never_comes_is_noted():
    late = {"changes": [{"epoch": 5, "set": {"train.batch_size": 16}}]}
    run = submit(tiny(late), overrides={"train.epochs": np.int64(1)})
    assert run.result.notes == ["The changes from epoch 5 on come after the last epoch."]
