"""Lists of layers: their planned sizes, their modules and their first weights."""

import re
from typing import Literal

import pytest
import torch
from helpers import ROOT
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch import nn

from orchestrator import InputError
from orchestrator.models.build import build_network, initialise
from orchestrator.models.layers import choose_inits
from orchestrator.models.parameters import decayed_parameters
from orchestrator.models.plan import ModelPlan, Node, plan_model
from orchestrator.spec.base import by_tag
from orchestrator.spec.loading import load_spec
from orchestrator.spec.model import BaseLayer, BatchNorm, Layer, MatrixLayer, ModelSpec

HEAD = {"dense": "classes"}
LAYERS = by_tag(Layer, "kind")


def plan_of(layers, shape=(1, 28, 28), **options):
    return plan_model(ModelSpec.model_validate({"layers": layers, **options}), shape, classes=10)


def network_of(model_plan, seed=0):
    network = build_network(model_plan, torch.device("cpu"))
    initialise(network, model_plan, seed)
    return network.eval()


def example_of(kind):
    """Writes any declared layer, with the first of a few values that each required option takes."""
    options = {}
    for name, field in LAYERS[kind].model_fields.items():
        if name != "kind" and field.is_required():
            options[name] = next(
                x for x in (2, 0.5, "relu", [{"dense": 3}]) if takes(kind, name, x)
            )
    return {kind: options}


def takes(kind, name, value):
    try:
        LAYERS[kind].model_validate({"kind": kind, name: value})
    except ValidationError as error:
        return all(each["loc"][:1] != (name,) for each in error.errors())
    return True


def assert_built_as_planned(model_plan):
    network, seen = network_of(model_plan), {}
    for name, module in network.named_modules():
        module.register_forward_hook(
            lambda _, __, out, name=name: seen.update({name.rpartition(".")[2]: out.shape[1:]})
        )
    assert network(torch.randn(2, *model_plan.shape)).isfinite().all()
    for node in model_plan.walk():
        # An activation may run after the pool that follows it.
        assert node.layer.kind == "activation" or seen[node.name] == node.output
    assert sum(each.numel() for each in network.parameters()) == model_plan.parameters
    assert sum(row.parameters for row in model_plan.rows) == model_plan.parameters
    matrices = [node for node in model_plan.walk() if isinstance(node.layer, MatrixLayer)]
    assert len(decayed_parameters(network)) == len(matrices)


@pytest.mark.parametrize("kind", LAYERS)
def test_every_declared_layer_is_built_as_planned(kind):
    layer, inputs = example_of(kind), 0
    for before in ([], ["flatten"]):
        try:
            model_plan = plan_of([*before, layer, HEAD], (4, 6, 8))
        except InputError:
            continue  # A layer may take only images, or only flat values.
        assert_built_as_planned(model_plan)
        inputs += 1
    assert inputs


@pytest.mark.parametrize("kind", ["conv", "max_pool", "global_pool", "channel_dropout"])
def test_a_layer_for_images_refuses_flat_values(kind):
    with pytest.raises(InputError, match=f"model.layers.1.{kind}: needs an image"):
        plan_of(["flatten", example_of(kind), HEAD])


class Unbuilt(BaseLayer):
    kind: Literal["unbuilt"] = "unbuilt"


class Miscounted(BatchNorm):
    def parameter_count(self, input, output):
        return 0


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [(Unbuilt(), AssertionError, "Unbuilt"), (Miscounted(), TypeError, "has 20 parameters")],
)
def test_a_half_added_layer_fails_loudly(layer, error, message):
    node = Node("new1", "model.layers.0", layer, (10,), (10,))
    with pytest.raises(error, match=message):
        network_of(ModelPlan(plan_of([HEAD]).model, (10,), 10, [node]))


def keyed(kinds, **options):
    return st.builds(lambda k, o: {k: o}, st.sampled_from(kinds), st.fixed_dictionaries(options))


small, padding = st.integers(1, 4), st.sampled_from(["valid", "same"])
plain_layers = st.one_of(
    keyed(
        ["conv"],
        filters=small | st.just("same"),
        kernel=small,
        stride=small,
        padding=padding | small,
        batch_norm=st.booleans(),
        bias=st.booleans(),
    ),
    keyed(["max_pool", "avg_pool"], size=small, stride=small | st.none(), padding=padding),
    keyed(["dropout", "channel_dropout"], rate=st.just(0.5)),
    st.sampled_from(["batch_norm", "relu", "gelu", "tanh"]),
)
layers = st.recursive(
    plain_layers,
    lambda inner: (
        keyed(["repeat"], times=st.integers(1, 2), layers=st.lists(inner, min_size=1, max_size=2))
        | keyed(["residual"], layers=st.lists(inner, min_size=1, max_size=2))
    ),
    max_leaves=3,
)
endings = st.sampled_from(
    [[], ["flatten", "batch_norm"], ["global_pool"], [{"global_pool": "max"}, {"residual": [HEAD]}]]
)


@given(st.lists(layers, max_size=4), endings, st.tuples(small, *[st.integers(1, 20)] * 2))
def test_any_valid_network_has_the_shapes_and_size_that_were_promised(body, ending, shape):
    try:
        model_plan = plan_of([*body, *ending, HEAD], shape)
    except InputError:
        assume(False)
    assert_built_as_planned(model_plan)


@pytest.mark.parametrize(
    ("name", "parameters", "most_epochs"),
    [
        ("mlp", 623_290, 10),
        ("mlp_sigmoid", 465_706, 10),
        ("cnn", 140_682, 5),
        ("cnn_basic", 542_230, 15),
        ("cnn_batchnorm", 542_294, 15),
        ("cnn_deep", 65_994, 15),
        ("cnn_padded", 356_298, 15),
        ("cnn_small", 21_840, 50),
        ("cnn_small_fashion", 21_840, 50),
        ("vgg16", 33_637_066, 5),
        ("vgg16_glorot", 33_637_066, 5),
    ],
)
def test_reference_experiments_keep_their_published_size(name, parameters, most_epochs):
    spec, _ = load_spec(ROOT / "specs" / f"{name}.yaml")
    assert plan_model(spec.model, (1, 28, 28), 10).parameters == parameters
    assert spec.train.epochs <= most_epochs


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "tanh", "sigmoid", "gelu"])
def test_pooling_before_the_activation_keeps_the_function_and_gradients(activation):
    conv = {"conv": {"filters": 4, "activation": activation}}
    model_plan = plan_of([conv, {"channel_dropout": 0.5}, "max_pool", HEAD])
    fast = network_of(model_plan).double().train()
    as_written = nn.Sequential(*(fast.get_submodule(node.name) for node in model_plan.nodes))
    assert list(fast).index(fast.max_pool1) == (2 if activation == "gelu" else 1)
    images = torch.randn(3, 1, 28, 28, generator=torch.Generator().manual_seed(0)).double()
    outputs = [torch.manual_seed(0) and network(images) for network in (fast, as_written)]
    gradients = [torch.autograd.grad(each.square().sum(), fast.parameters()) for each in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 3), (3, 1)])
@pytest.mark.parametrize("side", [1, 5, 6])
def test_same_padded_pools_see_every_pixel_and_no_padding(kind, size, stride, side):
    layer = {kind: {"size": size, "stride": stride, "padding": "same"}}
    pool = network_of(plan_of([layer, HEAD], (1, side, side)))[0]
    assert (pool(-torch.ones(1, 1, side, side)) == -1).all()
    assert (pool(torch.eye(side * side).view(-1, 1, side, side)).sum((1, 2, 3)) > 0).all()


@pytest.mark.parametrize(
    "ending", [[{"dense": {"units": 10, "activation": "softmax"}}], [HEAD, "softmax"]]
)
def test_a_final_softmax_is_left_to_the_loss(ending):
    images = torch.randn(2, 1, 28, 28)
    logits = [network_of(plan_of(layers))(images) for layers in (ending, [HEAD])]
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["max_pool"] * 5 + [HEAD], "model.layers.4.max_pool: its input is 1x1x1"),
        ([{"dense": 8}, {"conv": 2}, HEAD], "model.layers.1.conv: needs an image"),
        ([{"dense": 12}], "the data has 10 classes"),
        ([{"dense": 8}, "softmax", HEAD], "softmax may only end"),
        ([HEAD, "sigmoid"], "sigmoid would distort"),
        ([HEAD, "relu", "softmax"], "relu would distort"),
        ([{"residual": [{"conv": 2}]}, HEAD], "cannot add its input, 1x28x28"),
        ([{"repeat": {"times": 10**9, "layers": ["relu"]}}, HEAD], "at most 2,000 operations"),
        ([{"dense": 10**8}, HEAD], "the limit is 2,000,000,000"),
    ],
)
def test_a_network_that_cannot_work_is_refused(layers, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan_of(layers)


def test_initialisation_suits_the_activation_unless_chosen():
    layers = [{"conv": 2}, "batch_norm", "max_pool", "relu", {"dense": 4}, "sigmoid"]
    nodes = plan_of([*layers, {"dense": {"units": 4, "init": "pytorch"}}, HEAD]).nodes
    assert [i for _, i, _ in choose_inits(nodes, "auto")] == ["he", "glorot", "pytorch", "lecun"]
    assert [i for _, i, _ in choose_inits(nodes, "he")] == ["he", "he", "pytorch", "he"]


def test_pools_and_dropout_do_not_swell_the_first_logits():
    block = [{"conv": {"filters": 32, "padding": "same", "activation": "relu"}}, "max_pool"]
    layers = [*block, {"dropout": 0.5}] * 3 + [HEAD]
    images = torch.randn(64, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    assert 0.3 < network_of(plan_of(layers)).train()(images).std() < 2
    assert network_of(plan_of(layers, init="he")).train()(images).std() > 5


@pytest.mark.parametrize(
    ("init", "variance"),
    [
        ("he", 2 / 784),
        ("he_uniform", 2 / 784),
        ("glorot", 2 / 984),
        ("glorot_normal", 2 / 984),
        ("lecun", 1 / 784),
        ("pytorch", 1 / (3 * 784)),
    ],
)
def test_each_initialisation_has_its_variance(init, variance):
    weight = network_of(plan_of([{"dense": 200}, HEAD], init=init)).dense1.weight
    assert weight.var().item() == pytest.approx(variance, rel=0.02)


@pytest.mark.parametrize("last", [{"conv": {"filters": 1, "kernel": 1}}, "batch_norm"])
def test_a_residual_block_starts_as_its_shortcut(last):
    layers, images = [{"residual": ["relu", last]}, HEAD], torch.randn(2, 1, 28, 28)
    assert network_of(plan_of(layers)).residual1(images).equal(images)
    assert not network_of(plan_of(layers, init="he")).residual1(images).equal(images)


@pytest.mark.parametrize("is_residual", [False, True])
def test_the_signal_survives_thirty_layers_by_default(is_residual):
    block = [{"dense": {"units": 128, "activation": "relu"}}]
    block = [{"residual": [*block, {"dense": 128}]}] if is_residual else block
    network = network_of(plan_of(["flatten", {"repeat": {"times": 30, "layers": block}}, HEAD]))
    images = torch.randn(64, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    assert 0.01 < network(images).std(dim=0).mean() < 10
