"""Recognises the activation functions that Braid has kernels for, however they are written."""

import torch
from torch.nn import functional

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node
from braid.exporter.probe import Probe, agree, is_constant_number
from braid.exporter.reference import ACTIVATIONS

_KINDS = {kind: ACTIVATIONS[kind] for kind in ("gelu", "gelu_new")} | {"silu": functional.silu}


def lower_activations(graph: Graph, probe: Probe) -> None:
    # It reaches far enough to show any clipping.
    magnitudes = torch.cat([torch.linspace(0, 8, 161), torch.logspace(1, 5, 17)]).double()
    points = torch.cat([-magnitudes, magnitudes])
    # For each value that is an elementwise function of just one other: the earliest such other.
    arguments: dict[Node, Node] = {}

    def lowered(node: Node) -> Node | None:
        if (
            not node.is_aten
            or not nodes.is_pointwise(node)
            or not node.is_activation
            or node.name == "detach"
        ):
            return None
        # Only the operator itself counts: a clamp has another gradient at 0, and may have a tiny lower bound.
        if node.name == "relu":
            return nodes.like(node, "braid.activation", input=node.args["self"], kind="relu")
        inputs = {each for each in node.inputs if not is_constant_number(each)}
        earliest = {arguments.get(each, each) for each in inputs}
        if len(earliest) > 1:
            return None
        arguments[node] = next(iter(earliest))
        for x in dict.fromkeys([*earliest, *(inputs if len(inputs) == 1 else ())]):
            if x.shape != node.shape or not x.dtype.is_floating_point or x.dtype != node.dtype:
                continue
            values = probe.value(node, {x: points}).flatten()
            for kind, function in _KINDS.items():
                if agree(values, function(points)):
                    if kind == "silu":
                        return nodes.like(node, "aten.silu.default", self=x)
                    return nodes.like(node, "braid.activation", input=x, kind=kind)
        return None

    graph.rewrite(lowered)
