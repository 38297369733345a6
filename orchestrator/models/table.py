"""A blueprint as the rows of a layer table."""

from collections.abc import Iterator

from orchestrator.models.plan import Node
from orchestrator.runs.records.run import LayerRow
from orchestrator.spec.model import Activation, Conv, Dropout, GlobalPool, Pool


def layer_rows(nodes: list[Node], depth: int = 0, role: str = "") -> Iterator[LayerRow]:
    """An activation shares the row of the layer before it."""
    for index, node in enumerate(nodes):
        if isinstance(node.layer, Activation) and index and _takes_activation(nodes[index - 1]):
            continue
        details = [role, *_details(node)]
        follower = nodes[index + 1].layer if index + 1 < len(nodes) else None
        if isinstance(follower, Activation) and _takes_activation(node):
            details.append(follower.name)
        yield LayerRow(
            name=node.name,
            detail=", ".join(filter(None, details)),
            depth=depth,
            shape=node.output,
            parameters=node.parameters,
        )
        yield from layer_rows(node.branch, depth + 1)
        yield from layer_rows(node.shortcut, depth + 1, "shortcut")


def _takes_activation(node: Node) -> bool:
    return not isinstance(node.layer, Activation)


def _details(node: Node) -> list[str]:
    match layer := node.layer:
        case Conv():
            return _window(layer.kernel, layer.stride if layer.stride > 1 else None, layer.padding)
        case Pool():
            return _window(layer.size, layer.stride, layer.padding)
        case GlobalPool():
            return [layer.mode]
        case Dropout():
            return [f"{layer.rate:.3g}"]
        case _:
            return []


def _window(size: int, stride: int | None, padding: str | int) -> list[str]:
    return [
        f"{size}x{size}",
        f"stride {stride}" if stride else "",
        f"padding {padding}" if padding != "valid" else "",
    ]
