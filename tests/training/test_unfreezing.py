"""The diagnosis reports fine-tuning that ruins a backbone, and keeps quiet about noise."""

import pytest
from helpers import make_trainer, tiny, trained

from orchestrator import submit
from orchestrator.runs.records.training import History


@pytest.fixture
def fine_tuning(pretrained):
    return {"model": {**pretrained, "freeze_epochs": 1}, "data.limit": 1000}


@pytest.mark.slow
def test_an_lr_that_ruins_the_backbone_is_named_and_the_advice_works(fine_tuning, pretrained):
    run = submit(tiny({**fine_tuning, "train.optimizer.lr": 0.2}))
    (finding,), (frozen, unfrozen) = run.result.diagnosis, run.history
    assert (finding.kind, finding.path) == ("forgetting", "train.optimizer.lr")
    assert f"from {frozen.val_accuracy:.1%} in epoch 1" in finding.seen
    assert f"to {unfrozen.val_accuracy:.1%} in epoch 2" in finding.seen
    assert "from 0.2 to 3e-05" in finding.advice
    assert run.result.validation.accuracy == frozen.val_accuracy > 0.7

    by_default = tiny({"model": pretrained, "data.limit": 1000, "train.optimizer.lr": 0.5})
    assert [each.kind for each in submit(by_default).result.diagnosis] == ["forgetting"]

    advised = trained({**fine_tuning, "train.optimizer.lr": 3e-5}).history
    assert advised.findings == []
    assert advised.validation.accuracy > unfrozen.val_accuracy + 0.2


@pytest.mark.parametrize(
    ("validation", "accuracies", "is_reported"),
    [
        (100, [0.83, 0.26], True),
        (100, [0.83, 0.26, 0.70], True),
        (20, [0.85, 0.25], True),
        (20, [0.85, 0.60], False),
        (10, [0.90, 0.50], False),
        (100, [0.83, 0.50, 0.90], False),
        (400, [0.95, 0.88], False),
    ],
)
def test_only_a_large_and_lasting_fall_is_reported(
    fine_tuning, validation, accuracies, is_reported
):
    trainer = make_trainer({**fine_tuning, "data.validation": validation / 1000})
    trainer.run_epoch()
    (first,), scores = trainer.history.epochs, trainer.history.validation
    assert scores.count == validation
    epochs = [
        first.model_copy(update={"epoch": n, "val_accuracy": each, "val_balanced_accuracy": each})
        for n, each in enumerate(accuracies, 1)
    ]
    history = History(epochs=epochs, best_epoch=1, validation=scores)
    finding = trainer.callbacks[-1].review(history, is_last=True)
    assert (finding is not None and finding.kind == "forgetting") == is_reported
