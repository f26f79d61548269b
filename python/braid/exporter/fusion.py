"""Joins nodes into the fused operators that Braid's own models use."""

from collections.abc import Sequence

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node
from braid.exporter.linear import rejoin_fused_layers, stacked
from braid.exporter.probe import Probe
from braid.exporter.scaling import as_multiple


def _as_divided(node: Node, model: Node) -> Node:
    node.divided = model.divided
    return node


def _regrouped(parts: Sequence[Node]) -> Node | None:
    """Parts that lie head by head in one projection's output, as in GPT-NeoX, in one copy."""
    slices = [part.args["self"] if part.name == "reshape" else part for part in parts]
    if not all(each.name == "slice" and each.args["self"].name == "reshape" for each in slices):
        return None
    groups, size = slices[0].args["self"], slices[0].shape[-1]
    if (
        len({(each.args["self"].args["self"], each.args["self"].shape, each.args["dim"]) for each in slices})
        > 1
    ):
        return None
    ranges = [(each.args["start"], each.args["end"]) for each in slices]
    if len(groups.shape) != 4 or groups.shape[-1] != len(parts) * size:
        return None
    if ranges != [(index * size, (index + 1) * size) for index in range(len(parts))]:
        return None
    apart = nodes.reshape(groups, (*groups.shape[:3], len(parts), size))
    ordered = nodes.transpose(apart, 2, 3)
    joined = nodes.reshape(ordered, (*groups.shape[:2], len(parts) * parts[0].shape[-1]))
    if groups.divided:
        for node, dim in ((apart, 2), (ordered, 3), (joined, 2)):
            node.divide(groups.divided[0], dim)
    return joined


def _stacked_if_unshared(layers: Sequence[Node], graph: Graph) -> Node | None:
    return stacked(layers, graph) if all(map(graph.is_used_once, layers)) else None


def _side_by_side(parts: Sequence[Node], graph: Graph) -> Node:
    joined = _stacked_if_unshared(parts, graph) or _regrouped(parts) or nodes.cat(parts, -1)
    return _as_divided(joined, parts[0])


def _attention(node: Node, graph: Graph) -> Node:
    options = dict(node.args)
    q, k, v = (options.pop(name) for name in "qkv")
    if q.shape[1] == k.shape[1]:
        options |= {"input": _side_by_side([q, k, v], graph), "memory": None}
    else:
        own = q if graph.is_used_once(q) else _as_divided(nodes.unary("clone", q), q)
        options |= {"input": own, "memory": _side_by_side([k, v], graph)}
    return _as_divided(nodes.like(node, "braid.attention", **options), node)


def _gated_activation(node: Node, graph: Graph) -> Node | None:
    for gate, up in nodes.operands(node, "mul"):
        if not isinstance(gate, Node) or not isinstance(up, Node) or not graph.is_used_once(gate):
            continue
        kind = "swiglu" if gate.name == "silu" else "geglu" if gate.args.get("kind") == "gelu_new" else None
        both = _stacked_if_unshared([gate.inputs[0], up], graph) if kind and gate.shape == up.shape else None
        if both:
            return _as_divided(nodes.like(node, "braid.activation", input=both, kind=kind), node)
    return None


def stack_projections(graph: Graph) -> None:
    """One product then gives q, k and v, and one an MLP's gate and what that gates."""
    graph.rewrite(
        lambda node: _attention(node, graph) if node.name == "attend" else _gated_activation(node, graph)
    )
    rejoin_fused_layers(graph)


def _is_layer_output(value: object, shape: object) -> bool:
    """Whether one of Braid's layers gives it, and so it has the model's type."""
    if not isinstance(value, Node) or value.is_aten or value.name in ("all_reduce_gradient", "shard"):
        return False
    return (
        value.is_activation
        and value.shape == shape
        and not (value.name == "item" and value.inputs[0].is_aten)
    )


def _elementwise(node: Node, graph: Graph, probe: Probe) -> Node | None:
    """As one of Braid's operators, whose cost is known without running it."""
    if (
        node.args.get("kind") == "relu"
        and (x := node.args["input"]).name == "batch_norm"
        and graph.is_used_once(x)
    ):
        return _as_divided(nodes.like(x, x.op, **x.args | {"relu": True}), x)
    if len(node.shape) < 3:
        return None
    if (multiple := as_multiple(node, probe)) and _is_layer_output(multiple[0], node.shape):
        return _as_divided(nodes.like(node, "braid.scale", input=multiple[0], factor=multiple[1]), node)
    terms = [
        pair for pair in nodes.operands(node, "add") if all(_is_layer_output(x, node.shape) for x in pair)
    ]
    for x, residual in terms:
        if x.op == "braid.dropout" and x.args["residual"] is None and graph.is_used_once(x):
            return _as_divided(nodes.like(x, x.op, **x.args | {"residual": residual}), x)
    return (
        _as_divided(nodes.like(node, "braid.add", input=terms[0][1], other=terms[0][0]), node)
        if terms
        else None
    )


def _fuse_norm(norm: Node, graph: Graph) -> None:
    """With the sum before it, and with the gradient that reaches its input from later users."""
    x = norm.args["input"]
    users = graph.users[x]
    if len(norm.shape) != 3 or norm.divided or not x.is_activation or users[0] is not norm:
        return
    args = {"residual": None, "rate": 0.0, "site": ""}
    if x.op == "braid.add":
        args |= {"input": x.args["input"], "residual": x.args["other"]}
    elif x.op == "braid.dropout" and x.args["residual"] is not None:
        args = {name: x.args[name] for name in ("input", "residual", "rate", "site")}
    elif graph.is_used_once(x):
        return
    both = nodes.like(norm, "braid.add_norm", **norm.args | args)
    stream = nodes.item(both, 1)
    norm.op, norm.args = "braid.item", {"input": both, "index": 0}
    for user in users[1:]:
        user.args = user.map_inputs(lambda each: stream if each is x else each)
    graph.outputs = {name: stream if value is x else value for name, value in graph.outputs.items()}
    graph.refresh()


def fuse_within_block(graph: Graph, probe: Probe) -> None:
    graph.rewrite(lambda node: _elementwise(node, graph, probe))
    for node in graph.nodes:
        if node.op == "braid.norm":
            _fuse_norm(node, graph)
