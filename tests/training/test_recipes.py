"""Muon, weight averaging, class weights, test-time augmentation and ensembles."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import NOISY_LAYERS, hooks, make_trainer, tiny, trained

from orchestrator import InputError, check, load_run, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.data.loader import BatchLoader
from orchestrator.inference.predictor import Predictor
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.train import Muon, TrainSpec
from orchestrator.tasks.multiclass import class_weights
from orchestrator.training.optimizers import FusedOptimizer

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(8, 20), (20, 8), (8, 4, 3, 3)])
def test_muon_makes_the_updates_of_pytorchs_own(shape):
    generator = torch.Generator().manual_seed(0)
    ours, head = (torch.nn.Parameter(torch.zeros(each)) for each in (shape, (2, 2)))
    network = torch.nn.Module()
    network.hidden_weight, network.head_weight = ours, head
    theirs = torch.zeros(shape).flatten(1).requires_grad_()
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.5}
    optimizer = FusedOptimizer(Muon(**options), network, [], torch.bfloat16)
    reference = torch.optim.Muon([theirs], **options, adjust_lr_fn="match_rms_adamw")
    optimizer.lr.fill_(0.1)
    for _ in range(5):
        ours.grad, head.grad = torch.randn(shape, generator=generator), torch.ones(2, 2)
        theirs.grad = ours.grad.flatten(1).clone()
        optimizer.step(None, None)
        reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * theirs.norm()
    assert "head_weight.square" in optimizer.state


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_fp16_skips_steps_that_overflow_and_recovers(optimizer):
    trainer = make_trainer({"data.limit": 4000, "train.optimizer": optimizer}, precision="fp16")
    trainer.loss_scale.fill_(2.0**40)
    trainer.run_epoch()
    assert trainer.loss_scale < 2.0**24
    assert trainer.history.validation.accuracy > 0.6


def test_the_average_follows_its_definition_and_is_what_is_kept():
    trainer = make_trainer({"model.layers": NOISY_LAYERS, "train.weight_averaging": 0.5})
    states = [deepcopy(trainer.model.state_dict())]
    trainer.run_epoch(hooks(on_step_end=lambda t: states.append(deepcopy(t.model.state_dict()))))
    for name in ("dense1.weight", "batch_norm1.running_var"):
        expected = states[0][name]
        for step, state in enumerate(states[1:], start=1):
            expected = state[name].lerp(expected, min(0.5, step / (step + 10)))
        torch.testing.assert_close(trainer.best_weights[name], expected)
        assert not torch.allclose(expected, states[-1][name])


def test_class_weights_scale_each_images_gradient_as_pytorch_does():
    changes = {"train.batch_size": 540, "train.class_weights": {"3": 5}}
    trainer = make_trainer(changes)
    reference = deepcopy(trainer.model)
    (batch,) = trainer.loader(1, 0)
    weights = torch.ones(10).index_fill(0, torch.tensor(3), 5)
    F.cross_entropy(reference(batch.images), batch.labels, weight=weights).backward()
    trainer.train_step(batch)
    torch.testing.assert_close(trainer.model.dense1.weight.grad, reference.dense1.weight.grad)


def test_balanced_weights_give_every_class_the_same_total():
    data = check(tiny()).data
    weights = class_weights(TrainSpec(class_weights="balanced"), data)
    assert weights * data.class_counts["train"] == pytest.approx([54] * 10)


def test_a_weight_for_an_unknown_class_is_refused():
    with pytest.raises(InputError, match=r"train\.class_weights\.ten: the data has no such class"):
        check(tiny({"train.class_weights": {"ten": 2}}))


def test_test_augmentation_averages_probabilities_and_leaves_training_alone():
    plain, viewed = trained(), trained({"data.test_augment": ["flip"]})
    torch.testing.assert_close(plain.model.state_dict(), viewed.model.state_dict())
    ((pixels, labels),) = plain.factory.validation_loader.in_order(1000)
    mean = sum(plain.model(plain.scaler(each)).softmax(1) for each in (pixels, pixels.flip(3))) / 2
    assert viewed.validate(viewed.model).loss == pytest.approx(
        F.nll_loss(mean.log(), labels).item()
    )


@pytest.mark.parametrize(
    "tune",
    [
        None,
        {
            "trials": 5,
            "space": {
                "model.layers.0.conv": {"integer": [3, 9]},
                "data.scaling": {"choice": ["unit", "standardize"]},
            },
        },
    ],
    ids=["seeds", "search"],
)
@pytest.mark.slow
def test_an_ensemble_averages_the_members_that_were_best_on_validation(tune):
    changes = {"ensemble": 3, "tune": tune, "data.test": True, "data.test_augment": ["shift"]}
    run = submit(tiny(changes))
    result, folder = run.result, RunFolder(run.path)
    trials = {trial.id: trial for trial in folder.trials()}
    accuracies = sorted((trial.val_accuracy for trial in result.trials), reverse=True)
    kept = [trials[member].history.validation.accuracy for member in result.members]
    assert kept == accuracies[: len(kept) if tune else 3]
    assert tune or [trial.params for trial in result.trials] == [{"seed": n} for n in range(3)]

    model, dataset = Predictor(folder, CPU), load_dataset(folder.spec.data)
    assert model.evaluate(dataset.test) == result.test
    assert result.parameters == sum(each.numel() for each in model.model.parameters())
    ((pixels, labels),) = BatchLoader(dataset.validation, CPU).in_order(1000)
    whole, answers = model.model, []
    for member, *parts in zip(result.members, whole.scalers, whole.networks, strict=True):
        answers.append(type(whole)([parts], whole.views, whole.task)(pixels))
        own_loss = F.nll_loss(answers[-1], labels).item()
        assert own_loss == pytest.approx(trials[member].history.validation.loss, rel=1e-4)
    mean = torch.stack(answers).exp().mean(0)
    assert result.validation.loss == pytest.approx(F.nll_loss(mean.log(), labels).item(), rel=1e-4)
    assert load_run(run.path.rename("moved")).evaluate() == result.test


def test_a_searchs_ensemble_drops_members_that_make_it_worse():
    tune = {"trials": 3, "space": {"train.optimizer.lr": {"choice": [1e-2, 1e-8, 1e-9]}}}
    result = submit(tiny({"tune": tune, "ensemble": 3, "train.metric": "loss"})).result
    assert result.members == [result.best_trial]
    assert result.validation.loss == min(epoch.val_loss for epoch in result.history)
    assert "1 of 3 members" in result.notes[0]
