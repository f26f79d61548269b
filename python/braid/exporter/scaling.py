"""Reads how attention's scores or a model's logits are scaled and capped."""

from dataclasses import dataclass

from braid.exporter import nodes
from braid.exporter.graph import Node
from braid.exporter.probe import Probe


@dataclass(frozen=True)
class Scaling:
    """A value is `cap * tanh(factor * source / cap)` or, without a cap, `factor * source`."""

    source: Node
    factor: float = 1
    cap: float = 0


def as_multiple(node: Node, probe: Probe) -> tuple[Node, float] | None:
    """The value and the number whose product the node is."""
    for x, other in nodes.operands(node, "mul"):
        if (factor := probe.number(other)) is not None and getattr(x, "shape", None) == node.shape:
            return x, factor
    if node.op in ("aten.div.Tensor", "aten.div.Scalar") and (divisor := probe.number(node.args["other"])):
        return (node.args["self"], 1 / divisor) if node.args["self"].shape == node.shape else None
    return None


def scaling_of(node: Node, probe: Probe) -> Scaling:
    factor = 1.0
    while multiple := as_multiple(node, probe):
        node, factor = multiple[0], factor * multiple[1]
    if node.op != "aten.tanh.default" or factor <= 0:
        return Scaling(node, factor)
    inner = scaling_of(node.args["self"], probe)
    return Scaling(node, factor) if inner.cap else Scaling(inner.source, inner.factor * factor, factor)
