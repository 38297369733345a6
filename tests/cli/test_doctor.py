"""`doctor` really trains, and names what is wrong together with its fix."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import cli

import orchestrator
from orchestrator.tasks.multiclass import Multiclass
from orchestrator.workflows import doctor


@pytest.mark.slow
def test_a_sound_machine_passes_and_an_unusable_gpu_fails_with_its_fix(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    (tool := Path("nvidia-smi")).write_text("#!/bin/sh\necho 'Tesla T4, 470.57.02'")
    tool.chmod(0o755)
    done = cli("doctor", "--json", env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    checkup = json.loads(done.stdout)
    cpu, gpu, ray = checkup["checks"]
    assert (done.returncode, checkup["ok"], checkup["versions"]["driver"]) == (
        1,
        False,
        "470.57.02",
    )
    assert (cpu["fix"], ray["fix"]) == (None, None)
    assert cpu["images_per_second"] > 0
    assert "with 2 workers, the losses equal" in ray["found"]
    assert "Tesla T4" in gpu["found"] + gpu["fix"]
    assert gpu["fix"] in done.stderr


def test_a_device_that_does_not_learn_fails(monkeypatch):
    loss = Multiclass.loss
    monkeypatch.setattr(
        Multiclass, "loss", lambda self, logits, *rest: loss(self, logits * 0, *rest)
    )
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)
    checkup = orchestrator.doctor()
    failed = {check.name: check.found for check in checkup.checks if check.fix}
    assert not checkup.ok
    assert "learnt only" in failed["CPU"]
    assert failed["Ray"] == "it is not installed"


def test_losses_that_are_slightly_off_are_a_failure():
    right = doctor._train(doctor._COMPARED, torch.device("cpu"), "fp32")
    off = [each.model_copy(update={"val_loss": each.val_loss * 1.01}) for each in right.epochs]
    with pytest.raises(orchestrator.RunError, match="where one worker on the CPU has"):
        doctor._compared(off, right)
