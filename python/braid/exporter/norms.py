"""Recognises LayerNorm and RMSNorm, however they are written."""

from collections.abc import Iterator

import torch

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node, Parameter
from braid.exporter.probe import Probe, agree, is_constant_number, random_tensor
from braid.exporter.reference import normalised

_FUSED = {"layer_norm", "rms_norm"}
_REDUCTIONS = {"mean", "sum", "var", "std", "norm", "linalg_vector_norm", *_FUSED}
_MOST_NODES = 12


def _gain(value: object, features: int) -> tuple[Parameter, float] | None:
    """A weight for each feature, and the number that is added to it, as in Gemma's 1 + w."""
    terms = [(value, 0), *(nodes.operands(value, "add") if isinstance(value, Node) else ())]
    for term, offset in terms:
        parameter = nodes.parameter_of(term)
        if parameter and parameter.shape == (features,) and isinstance(offset, int | float):
            return parameter, float(offset)
    return None


def _sources(y: Node, graph: Graph) -> Iterator[Node]:
    """Each earlier value of which `y` is a function through a reduction, the nearest first."""
    pending, has_reduction = {y}, False
    for _ in range(_MOST_NODES):
        node = max(pending, key=lambda each: graph.order.get(each, -1))
        if not node.is_aten or not (nodes.is_pointwise(node) or node.name in _REDUCTIONS):
            return
        has_reduction |= node.name in _REDUCTIONS
        pending = (pending - {node}) | {each for each in node.inputs if not is_constant_number(each)}
        if not pending:
            return
        if has_reduction and len(pending) == 1 and next(iter(pending)).shape == y.shape:
            yield next(iter(pending))


def _options(y: Node, x: Node, probe: Probe) -> tuple[bool, float] | None:
    """Whether `y` subtracts the mean of `x`, and its epsilon, if it normalises the rows of `x`."""
    rows = random_tensor([*[2] * (len(x.shape) - 1), x.shape[-1]])
    # The epsilon decides the result for small rows.
    small = 1e-7 * (rows - rows.mean(-1, keepdim=True))
    try:
        epsilon = float((small.norm() / probe.value(y, {x: small}).norm()) ** 2 - small.square().mean())
    except RuntimeError:  # It normalises other dimensions too.
        return None
    epsilon = float(f"{max(epsilon, 0):.7g}") if torch.tensor(epsilon).isfinite() else 0
    trials = [scale * (rows + 1) for scale in (0, 1e-6, 1e-3, 1, 1e3)]
    for centered in (True, False):
        if all(agree(probe.value(y, {x: trial}), normalised(trial, centered, epsilon)) for trial in trials):
            return centered, epsilon
    return None


def _norm(node: Node, x: Node, gain: tuple[Parameter, float], centered: bool, epsilon: float) -> Node:
    weight, offset = gain
    options = {"centered": centered, "epsilon": epsilon, "weight_offset": offset, "divided_rows": False}
    return nodes.like(node, "braid.norm", input=x, weight=weight, bias=None, **options)


def lower_norms(graph: Graph, probe: Probe) -> None:
    def from_operator(node: Node) -> Node | None:
        args = node.args
        gain = _gain(args["weight"], node.shape[-1])
        if gain is None or len(args["normalized_shape"]) != 1:
            return None
        epsilon = torch.finfo(node.dtype).eps if args["eps"] is None else float(args["eps"])
        y = _norm(node, args["input"], gain, node.name == "layer_norm", epsilon)
        return y if args.get("bias") is None else nodes.binary("add", y, args["bias"])

    def lowered(node: Node) -> Node | None:
        if node.is_aten and node.name in _FUSED:
            return from_operator(node)
        for y, factor in nodes.operands(node, "mul"):
            gain = _gain(factor, node.shape[-1]) if node.shape and node.shape[-1] != 1 else None
            if gain and isinstance(y, Node) and y.shape == node.shape:
                found = [(x, options) for x in _sources(y, graph) if (options := _options(y, x, probe))]
                if found:
                    # LayerNorm is also the RMSNorm of a later value.
                    x, options = max(found, key=lambda each: each[1][0])
                    return _norm(node, x, gain, *options)
        return None

    def with_bias(node: Node) -> Node | None:
        for y, other in nodes.operands(node, "add"):
            bias = nodes.parameter_of(other)
            is_own_norm = getattr(y, "op", "") == "braid.norm" and graph.is_used_once(y)
            if (
                is_own_norm
                and bias
                and bias.shape == y.shape[-1:]
                and y.args["centered"]
                and not y.args["bias"]
            ):
                return nodes.like(y, y.op, **y.args | {"bias": bias})
        return None

    graph.rewrite(lowered)
    graph.rewrite(with_bias)
