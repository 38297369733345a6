"""A network is divided into blocks, and cut between them, with no change to its answers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orchestrator.devices.cpu_convolution import adopt_layers
from orchestrator.models.blocks import BlockGraph, freeze, parameter_depths, set_training_mode
from orchestrator.models.build import InputAdapter, build_network, initialise
from orchestrator.models.plan import plan_model
from orchestrator.search.candidates import BACKBONES
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.train import Sgd
from orchestrator.training.optimizers import FusedOptimizer

CPU = torch.device("cpu")


def network_of(backbone, side=32, **model):
    spec = ModelSpec(backbone=backbone, pretrained=False, input_size=side, **model)
    plan = plan_model(spec, (3, side, side), 5)
    initialise(network := build_network(plan, CPU), plan, seed=0)
    return network.eval(), plan


@pytest.mark.parametrize(
    ("backbone", "blocks"),
    [
        ("resnet18", 9),
        ("mobilenet_v3_small", 14),
        ("timm/test_vit", 7),
        ("timm/test_convnext", 13),
        ("timm/test_efficientnet", 7),
    ],
)
@pytest.mark.parametrize("trainable", [0, 2])
def test_the_two_sides_of_a_cut_give_the_whole_network(backbone, blocks, trainable):
    network, plan = network_of(backbone)
    assert plan.blocks == blocks
    freeze(network, plan.heads, trainable)
    graph, images = BlockGraph(network, plan.heads), torch.randn(3, 3, 32, 32)
    cut = graph.cut(trainable)
    before, after = graph.between(network, 0, cut), graph.between(network, cut)
    assert torch.equal(after(before(images)), network(images))
    assert not any(each.requires_grad for each in before.parameters())
    assert all(each.requires_grad for each in after.parameters())


@pytest.mark.parametrize("backbone", list(BACKBONES.values())[1:], ids=lambda each: each.name)
def test_what_auto_assumes_of_its_backbones_is_true(backbone):
    model = ModelSpec(backbone=backbone.name, pretrained=False, input_size=backbone.sides[0])
    # Its count leaves out the first block, which embeds the pixels.
    assert plan_model(model, (3, 32, 32), 5).blocks == backbone.blocks + 1


def test_a_network_whose_own_code_drops_out_is_not_cut_for_training():
    network, plan = network_of("timm/mobilenetv3_small_050", args={"drop_rate": 0.5})
    graph = BlockGraph(network, plan.heads)
    assert graph.cut(2) is None
    assert graph.cut(0)


def test_frozen_blocks_keep_their_batch_statistics_while_the_last_ones_train():
    network, plan = network_of("resnet18")
    freeze(network, plan.heads, 1)
    set_training_mode(network, 1, frozen_norms=False)
    before = {name: each.clone() for name, each in network.state_dict().items()}
    network(torch.randn(4, 3, 32, 32))
    changed = {name for name, each in network.state_dict().items() if not each.equal(before[name])}
    assert changed
    assert all(name.startswith("backbone.layer4.1.") for name in changed)
    set_training_mode(network, 1, frozen_norms=True)
    assert network.backbone.layer4[1].training
    assert not any(each.training for each in network.modules() if isinstance(each, nn.BatchNorm2d))


def test_each_block_moves_by_its_fraction_of_the_next_ones_rate():
    network = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2), nn.Linear(2, 2))
    assert list(parameter_depths(network, []).values()) == [2, 2, 2, 2, 1, 1, 0, 0]
    optimizer = FusedOptimizer(Sgd(momentum=0), network, [], torch.float32, layer_decay=0.5)
    for each in network.parameters():
        each.data.zero_()
        each.grad = torch.ones_like(each)
    optimizer.lr.fill_(1)
    optimizer.step()
    assert [-layer.bias.mean().item() for layer in network] == [0.25, 0.25, 0.5, 1]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [9, 70])
def test_resizing_is_pytorchs_with_antialiasing(mode, side):
    images = torch.randn(2, 3, 40, 30)
    adapter = InputAdapter((3, 40, 30), (3, side, side), torch.contiguous_format, mode)
    expected = F.interpolate(images, (side, side), mode=mode, antialias=True)
    torch.testing.assert_close(adapter(images), expected)


def test_a_backbone_resizes_as_it_was_trained_to():
    assert network_of("timm/test_vit", interpolation="auto")[0].adapter.interpolation == "bicubic"
    assert network_of("resnet18", interpolation="auto")[0].adapter.interpolation == "bilinear"


@pytest.mark.parametrize("shape", [(2, 7, 12), (2, 3, 5, 12), (0, 7, 12)])
def test_our_dense_layer_scores_as_pytorchs(shape):
    layer, values = nn.Linear(12, 9), torch.randn(shape)
    expected = layer(values)
    adopt_layers(layer)
    with torch.no_grad():
        torch.testing.assert_close(layer(values), expected)
