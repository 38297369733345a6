"""Divides a network into blocks, so that the last ones can train faster than the first, or alone.

A block is a part with weights that is not taken apart further: a transformer block, a residual
block, or a convolution or dense layer outside any of those.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, Self

from torch import fx, nn

from orchestrator.devices.global_state import GLOBAL_STATE_LOCK
from orchestrator.models.parameters import weight_matrices

_LISTS = (nn.Sequential, nn.ModuleList)


def parameter_depths(network: nn.Module, heads: Sequence[str]) -> dict[str, int]:
    """Gives each parameter's distance from the output: 0 in a head, 1 in the last block, and so on.

    A parameter outside the blocks, such as a final norm's, goes with the block before it.
    """
    parts = _parts(network, heads)
    blocks = [name for name, part in parts if name not in heads and weight_matrices(part)]
    if not heads:  # In a list of layers, the last block is the head.
        *blocks, last = blocks or [""]
        heads = [last]
    depth_of = {name: len(blocks) - index for index, name in enumerate(blocks)}
    depth_of |= dict.fromkeys(heads, 0)
    depths, depth = {}, len(blocks)
    for name, _ in network.named_parameters():
        owners = [name[:index] for index, letter in enumerate(name) if letter == "."]
        depth = next((depth_of[each] for each in owners if each in depth_of), depth)
        depths[name] = depth
    return depths


def freeze(network: nn.Module, heads: Sequence[str], trainable_blocks: int) -> None:
    """Leaves only the heads and so many of the last blocks trainable."""
    for name, depth in parameter_depths(network, heads).items():
        if depth > trainable_blocks:
            network.get_parameter(name).requires_grad_(False)


def set_training_mode(network: nn.Module, trainable_blocks: int | None, frozen_norms: bool) -> None:
    """Puts the network in training mode, except for the layers that keep their batch statistics."""
    network.train(trainable_blocks != 0)
    for part in network.modules() if trainable_blocks or frozen_norms else ():
        is_frozen = {each.requires_grad for each in part.parameters()} == {False}
        if is_frozen or (frozen_norms and isinstance(part, nn.modules.batchnorm._BatchNorm)):
            part.eval()


class BlockGraph:
    """The calls of a network's forward pass, which can be cut between its blocks.

    A cut is the number of calls before it. A network that cannot be traced has no cuts.
    """

    def __init__(self, network: nn.Module, heads: Sequence[str]) -> None:
        self.depths = parameter_depths(network, heads)
        self.nodes: list[fx.Node] = []
        self.is_same_in_training = False
        tracer, modes = _BlockTracer(network, heads), {m: m.training for m in network.modules()}
        # The network's own code may fail on a traced value in any way.
        with suppress(Exception), GLOBAL_STATE_LOCK:
            # Tracing would fix a choice such as F.dropout(training=self.training) for good.
            in_training, graph = str(tracer.trace(network.train())), tracer.trace(network.eval())
            self.nodes, self.is_same_in_training = list(graph.nodes), in_training == str(graph)
        for module, was_training in modes.items():
            module.training = was_training

    def cut(self, trainable_blocks: int) -> int | None:
        """Finds the last point before the trainable blocks at which the signal is one tensor."""
        if trainable_blocks and not self.is_same_in_training:
            return None
        cut, done, needed_later, has_weights = None, set(), set[fx.Node](), False
        for node in self.nodes[:-1]:
            depths = [depth for name, depth in self.depths.items() if _uses(node, name)]
            if depths and min(depths) <= trainable_blocks:
                break
            has_weights |= bool(depths)
            done.add(node)
            needed_later = {each for each in (*needed_later, node) if each.users.keys() - done}
            if has_weights and needed_later == {node}:
                cut = len(done)
        return cut

    def between(self, network: nn.Module, start: int = 0, end: int | None = None) -> nn.Module:
        """Returns a module for the calls between two cuts. It shares its layers with `network`."""
        graph, nodes = fx.Graph(), self.nodes[start:end]
        copies = {self.nodes[start - 1]: graph.placeholder("features")} if start else {}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if end is not None:
            graph.output(copies[nodes[-1]])
        return fx.GraphModule(network, graph)

    def only_layer_after(self, cut: int) -> str | None:
        """Names the layer that follows a cut, if it gives the network's output by itself."""
        layer, *rest = self.nodes[cut:]
        return str(layer.target) if layer.op == "call_module" and len(rest) == 1 else None


class Structure(NamedTuple):
    """The facts about a backbone that decide how it is best fine-tuned."""

    has_batch_norm: bool
    has_attention: bool
    has_linear_head: bool
    """Whether it ends in one dense layer, from which the rest can be cut off."""

    @classmethod
    def of(cls, network: nn.Module, heads: Sequence[str]) -> Self:
        """Looks at a network's layers, which need no values."""
        graph, head = BlockGraph(network, heads), network.get_submodule(heads[-1] if heads else "")
        is_last = (cut := graph.cut(0)) is not None and [graph.only_layer_after(cut)] == heads
        return cls(
            has_batch_norm=any(isinstance(each, nn.BatchNorm2d) for each in network.modules()),
            has_attention=any("Attention" in type(each).__name__ for each in network.modules()),
            has_linear_head=is_last and isinstance(head, nn.Linear) and head.bias is not None,
        )


class _BlockTracer(fx.Tracer):
    """Records each block as one call, so that the code inside it need not be traceable."""

    def __init__(self, network: nn.Module, heads: Sequence[str]) -> None:
        timm: Any = import_module("timm")  # It takes seconds to load.
        super().__init__(autowrap_functions=tuple(timm.layers.get_notrace_functions()))
        self.names = {name for name, _ in _parts(network, heads)}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        steps = module_qualified_name.split(".")
        return any(".".join(steps[: end + 1]) in self.names for end in range(len(steps)))


def _uses(node: fx.Node, parameter: str) -> bool:
    return node.op in ("call_module", "get_attr") and f"{parameter}.".startswith(f"{node.target}.")


def _parts(
    module: nn.Module, heads: Sequence[str], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules that are not taken apart, in the order of their definition."""
    for name, child in module.named_children():
        path = f"{prefix}{name}"
        holds_head = any(head.startswith(f"{path}.") for head in heads)
        if holds_head or isinstance(child, _LISTS) or any(map(_is_stack, child.children())):
            yield from _parts(child, heads, f"{path}.")
        else:
            yield path, child


def _is_stack(module: nn.Module) -> bool:
    """Recognises a list of blocks, as in a stage of ConvNeXt or the encoder of a transformer."""
    items = list(module.children()) if isinstance(module, _LISTS) else []
    kinds = [type(each) for each in items if any(each.children()) and not isinstance(each, _LISTS)]
    return len(kinds) > len(set(kinds))
