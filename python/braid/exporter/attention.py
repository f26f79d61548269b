"""Lowers attention, whether a module calls scaled_dot_product_attention or writes it out.

The result is `braid.attend`, which has q, k and v apart until fusion.py puts them side by side.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node
from braid.exporter.heads import Heads, as_they_are, heads_of
from braid.exporter.masks import HIDDEN, Mask, Offset, Padding, mask_of
from braid.exporter.probe import Probe, agree
from braid.exporter.samples import sample_axis
from braid.exporter.scaling import as_multiple, scaling_of
from braid.exporter.sizes import SAMPLES, quotient


@dataclass
class Attention:
    """As the module has it."""

    q: Node
    k: Node
    v: Node
    scale: float
    offsets: tuple[Offset, ...]
    rate: float = 0
    soft_cap: float = 0
    is_causal: bool = False


def _from_operator(node: Node) -> Attention:
    args = node.args
    mask = args["attn_mask"]
    offsets = () if mask is None else (Offset(mask, hides=False if mask.dtype == torch.bool else None),)
    scale = args["query"].shape[-1] ** -0.5 if args["scale"] is None else args["scale"]
    return Attention(
        args["query"], args["key"], args["value"], scale, offsets, args["dropout_p"], 0, args["is_causal"]
    )


def _hides(value: object, probe: Probe) -> bool:
    number = probe.number(value)
    return number is not None and number <= HIDDEN


def _last_step(scores: Node, probe: Probe) -> tuple[Node, Offset | None] | None:
    """The scores before an operator that masks them, adds to them or only regroups their heads."""
    args = scores.args
    if scores.name == "reshape" and args["self"].shape[-2:] == scores.shape[-2:]:
        return args["self"], None
    if scores.name in ("max", "maximum") and _hides(args.get("other"), probe):
        return args["self"], None
    if scores.name == "masked_fill" and _hides(args["value"], probe):
        return args["self"], Offset(args["mask"], hides=True)
    if scores.name == "where":
        for kept, filled, hides in (("self", "other", False), ("other", "self", True)):
            if isinstance(args[kept], Node) and _hides(args[filled], probe):
                return args[kept], Offset(args["condition"], hides=hides)
    for x, term in nodes.operands(scores, "add"):
        if isinstance(term, Node) and not term.is_learned and getattr(x, "is_learned", False):
            return x, Offset(term)
    return None


def _from_product(node: Node, graph: Graph, probe: Probe) -> Attention | None:
    """`node` may be the product of attention's probabilities and its values."""
    weights, rate = node.args["self"], 0.0
    while weights.name == "reshape" or (weights.name == "dropout" and rate == 0):
        # The module may use the probabilities for something else, which must then see the same dropout.
        if len(graph.users[weights]) > 1:
            return None
        rate += weights.args.get("p", 0)
        (weights,) = weights.inputs
    if weights.name != "softmax" or weights.args["dim"] not in (-1, len(weights.shape) - 1):
        return None
    if weights.shape[-2:] != node.args["self"].shape[-2:]:
        return None
    scores, factor, offsets = weights.args["self"], 1.0, []
    while True:
        if step := _last_step(scores, probe):
            scores = step[0]
            offsets += [step[1].scaled(factor)] if step[1] else []
        elif (
            (multiple := as_multiple(scores, probe)) and multiple[1] > 0 and not scaling_of(scores, probe).cap
        ):
            scores, factor = multiple[0], factor * multiple[1]
        else:
            break
    scaling = scaling_of(scores, probe)
    if scaling.source.op != "aten.matmul.default" or len(scaling.source.args["other"].shape) < 2:
        return None
    q, k = scaling.source.args["self"], nodes.transpose(scaling.source.args["other"], -1, -2)
    return Attention(
        q, k, node.args["other"], factor * scaling.factor, tuple(offsets), rate, factor * scaling.cap
    )


def _by_head(x: Node) -> Node | None:
    """As [samples, heads, positions, head size]."""
    if len(x.shape) == 4 and x.shape[0] == SAMPLES:
        heads = x.shape[1]
    elif len(x.shape) == 3 and sample_axis(x) == (0, quotient(x.shape[0], SAMPLES)):
        heads = quotient(x.shape[0], SAMPLES)
    else:
        return None
    is_fixed = isinstance(heads, int) and isinstance(x.shape[-1], int)
    return nodes.reshape(x, (SAMPLES, heads, *x.shape[-2:])) if is_fixed else None


def _fit_together(q: Heads, k: Heads, v: Heads, is_self_attention: bool) -> bool:
    rotations = [
        torch.tensor([*each.frequencies, each.rotary_factor], dtype=torch.float64) for each in (q, k)
    ]
    return (
        agree(rotations[0], rotations[1], 1e-12)
        and (is_self_attention or not q.frequencies)
        and q.is_reordered == k.is_reordered
        and k.count == v.count
        and (v.scale, v.frequencies) == (1, ())
        and q.scale * k.scale > 0
    )


class _Lowering:
    def __init__(self, probe: Probe, padding: Padding | None) -> None:
        self.probe = probe
        self.padding = padding
        self.masks: dict[object, Mask | None] = {}

    def mask(self, attention: Attention, q: Node, k: Node) -> Mask | None:
        if q.shape[2] != k.shape[2]:
            return None if attention.offsets or attention.is_causal else Mask()
        if attention.is_causal:
            return None if attention.offsets else Mask(causal=True)
        key = attention.offsets, k.shape[2], q.shape[1]
        if key not in self.masks:
            self.masks[key] = mask_of(*key, self.probe, self.padding)
        return self.masks[key]

    def lowered(self, attention: Attention, node: Node) -> Node | None:
        q, k, v = (_by_head(x) for x in (attention.q, attention.k, attention.v))
        if not q or not k or not v or k.shape != v.shape or q.shape[1] % k.shape[1] != 0:
            return None
        samples, heads, length, size = q.shape
        mask = self.mask(attention, q, k)
        if mask is None or attention.scale <= 0 or attention.rate >= 1:
            return None
        parts = [heads_of(x, self.probe) or as_they_are(x) for x in (q, k, v)]
        if parts[0].count != heads or not _fit_together(parts[0], parts[1], parts[2], length == k.shape[2]):
            parts = [as_they_are(x) for x in (q, k, v)]
        result = nodes.like(
            node,
            "braid.attend",
            (samples, length, heads * size),
            **{name: part.rows for name, part in zip("qkv", parts, strict=True)},
            heads=heads,
            kv_heads=parts[1].count,
            head_size=size,
            split=None,
            **dataclasses.asdict(mask),
            scale=attention.scale * parts[0].scale * parts[1].scale,
            soft_cap=float(attention.soft_cap),
            rate=float(attention.rate),
            site="",
            frequencies=parts[0].frequencies,
            rotary_factor=float(parts[0].rotary_factor),
        )
        return nodes.reshape(
            nodes.transpose(nodes.reshape(result, (samples, length, heads, size)), 1, 2), node.shape
        )


def _written_out(attention: Attention, node: Node) -> Node:
    """In plain operators, so that its dropout can be keyed. A query that sees no key gives zeros."""
    q, k, v = attention.q, attention.k, attention.v
    if node.args.get("enable_gqa"):
        args = {"repeats": q.shape[-3] // k.shape[-3], "dim": -3}
        k, v = (
            nodes.like(x, "aten.repeat_interleave.self_int", (*q.shape[:-2], *x.shape[-2:]), self=x, **args)
            for x in (k, v)
        )
    shape = (*node.shape[:-1], k.shape[-2])
    scores = nodes.like(
        node,
        "aten.matmul.default",
        shape,
        self=nodes.binary("mul", q, attention.scale),
        other=nodes.transpose(k, -1, -2),
    )
    offsets = list(attention.offsets)
    if attention.is_causal:
        ones = nodes.full(shape[-2:], True, torch.bool, node.origin)
        offsets.append(Offset(nodes.unary("tril", ones), hides=False))
    is_empty = None
    for offset in offsets:
        term = offset.node
        if offset.hides is not None:
            zeros = nodes.full(term.shape, 0.0, node.dtype, node.origin)
            term = nodes.like(zeros, "aten.where.ScalarOther", condition=term, self=zeros, other=-math.inf)
        is_hidden = Node(
            "aten.eq.Scalar", {"self": term, "other": -math.inf}, term.shape, torch.bool, node.origin
        )
        is_empty = nodes.like(
            is_hidden, "aten.all.dim", (*term.shape[:-1], 1), self=is_hidden, dim=-1, keepdim=True
        )
        scores = nodes.binary(
            "add", scores, nodes.like(term, "aten.masked_fill.Scalar", self=term, mask=is_empty, value=0)
        )
    weights = nodes.like(scores, "aten.softmax.int", self=scores, dim=-1)
    weights = nodes.like(weights, "aten.dropout.default", input=weights, p=attention.rate, train=True)
    y = nodes.like(node, "aten.matmul.default", self=weights, other=v)
    return y if is_empty is None else nodes.like(y, "aten.masked_fill.Scalar", self=y, mask=is_empty, value=0)


def lower_attention(graph: Graph, probe: Probe, padding: Padding | None) -> None:
    lowering = _Lowering(probe, padding)

    def lowered(node: Node) -> Node | None:
        if node.op == "aten.matmul.default" and (attention := _from_product(node, graph, probe)):
            return lowering.lowered(attention, node)
        if node.op != "aten.scaled_dot_product_attention.default":
            return None
        attention = _from_operator(node)
        return lowering.lowered(attention, node) or (
            _written_out(attention, node) if attention.rate else None
        )

    graph.rewrite(lowered)
