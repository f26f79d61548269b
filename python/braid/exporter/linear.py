"""Lowers products with a weight to `braid.linear`, and takes fused ones apart and together again."""

import itertools
from collections.abc import Sequence

import torch

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node, Parameter
from braid.exporter.probe import Probe
from braid.exporter.samples import samples_first


def _parts(slices: list[Node], dim: int, size: int) -> list[tuple[int, int]] | None:
    """Their ranges, if the nodes are slices that cut a dimension into consecutive parts."""
    if not all(each.name == "slice" and each.args["dim"] % len(each.shape) == dim for each in slices):
        return None
    if not all(isinstance(each.shape[dim], int) and each.args["step"] == 1 for each in slices):
        return None
    ranges = sorted({_range_of(each, size) for each in slices})
    borders = [0, *(end for _, end in ranges)]
    return ranges if ranges == list(itertools.pairwise(borders)) and borders[-1] == size else None


def _range_of(node: Node, size: int) -> tuple[int, int]:
    start, end, _ = slice(node.args["start"], node.args["end"]).indices(size)
    return start, end


def separate_sliced_weights(graph: Graph) -> None:
    """A weight that is used only in parts, as cross-attention does with q, k and v, becomes several."""
    replaced: dict[Node, Node] = {}
    for node in graph.nodes:
        parameter, users = nodes.parameter_of(node), graph.users[node]
        ranges = _parts(users, 0, parameter.shape[0]) if parameter and parameter.shape else None
        if parameter and ranges:
            parts = {rows: nodes.weight(parameter.part(*rows), node) for rows in ranges}
            replaced |= {user: parts[_range_of(user, parameter.shape[0])] for user in users}
    graph.rewrite(replaced.get)


def lower_linear_layers(graph: Graph) -> None:
    """The samples come first in each one's input, as LoRA's dropout needs."""

    def weight_of(matrix: Node) -> Parameter | None:
        """The parameter whose transpose is `matrix`."""
        if len(matrix.shape) != 2:
            return None
        if matrix.name == "permute":
            return nodes.parameter_of(matrix.args["self"])
        parameter = nodes.parameter_of(matrix)
        if parameter is None or parameter.first_row is not None or not graph.is_used_once(matrix):
            return None
        (user,) = graph.users[matrix]
        if user.name == "permute" and not graph.is_used_once(user):
            return None
        parameter.transposed, parameter.shape = True, parameter.shape[::-1]
        return parameter

    def lowered(node: Node) -> Node | None:
        args = node.args
        if node.op == "aten.linear.default":
            x, matrix, bias = args["input"], nodes.transpose(args["weight"], 0, -1), args["bias"]
        elif node.op == "aten.addmm.default" and args["alpha"] == args["beta"] == 1:
            x, matrix, bias = args["mat1"], args["mat2"], args["self"]
        elif node.op == "aten.matmul.default":
            x, matrix, bias = args["self"], args["other"], None
        else:
            return None
        moved = samples_first(x) if isinstance(x.shape[-1], int) else None
        weight = weight_of(matrix) if moved else None
        if not moved or not weight:
            return None
        rows, restore = moved
        own = nodes.parameter_of(bias)
        biases = [own] if own and own.shape == weight.shape[:1] else []
        shape = (*rows.shape[:-1], weight.shape[0])
        y = restore(nodes.like(node, "braid.linear", shape, input=rows, weights=[weight], biases=biases))
        return y if biases or bias is None else nodes.binary("add", y, bias)

    def with_bias(node: Node) -> Node | None:
        for x, other in nodes.operands(node, "add"):
            bias = nodes.parameter_of(other)
            takes_bias = (
                getattr(x, "op", "") == "braid.linear" and graph.is_used_once(x) and not x.args["biases"]
            )
            if takes_bias and bias and bias.shape == x.shape[-1:]:
                return nodes.like(x, x.op, **x.args | {"biases": [bias]})
        return None

    graph.rewrite(lowered)
    graph.rewrite(with_bias)


def slice_outputs_first(graph: Graph, probe: Probe) -> None:
    """Moves a slice of a layer's output in front of any views, which nn.MultiheadAttention has there."""

    def sliced(node: Node) -> Node | None:
        if node.name not in ("select", "slice") or node.args["self"].name not in ("reshape", "permute"):
            return None
        layer = node.args["self"]
        while layer.name in ("reshape", "permute"):
            layer = layer.args["self"]
        if layer.op != "braid.linear" or len(layer.shape) != 3 or len(node.shape) < 3:
            return None
        numbered = probe.numbered(layer)
        found = probe.value(node, {layer: numbered}).flatten(2)
        start, width = int(found[0, 0, 0]), found.shape[-1]
        for dims in ([0, 1, 2], [1, 0, 2]):
            if torch.equal(found, numbered[..., start : start + width].permute(dims)):
                return nodes.reshape(nodes.permute(nodes.narrow(layer, -1, start, width), dims), node.shape)
        return None

    graph.rewrite(sliced)


def separate_fused_layers(graph: Graph) -> None:
    """A layer whose output is used only in parts becomes one for each, which tensor ranks can divide."""
    for node in graph.nodes:
        if node.op != "braid.linear" or not all(map(graph.is_used_once, node.parameters)):
            continue
        users, width = graph.users[node], node.shape[-1]
        if len(_parts(users, len(node.shape) - 1, width) or ()) != len(users):
            continue
        for user in users:
            rows = _range_of(user, width)
            parts = {key: [each.part(*rows) for each in node.args[key]] for key in ("weights", "biases")}
            user.op, user.args, user.origin = node.op, node.args | parts, node.origin
    graph.refresh()


def _are_consecutive(parameters: list[Parameter]) -> bool:
    """Whether they can lie next to each other in a bucket, where each tensor's parts are in order."""
    if all(each.first_row is None for each in parameters):
        return True
    return all(
        first.tensor == second.tensor and (first.first_row or 0) + first.shape[0] == second.first_row
        for first, second in itertools.pairwise(parameters)
    )


def stacked(layers: Sequence[Node], graph: Graph) -> Node | None:
    """One linear layer that gives their outputs side by side, if there can be one."""
    first = layers[0]
    if len(set(layers)) < len(layers) or not all(each.op == "braid.linear" for each in layers):
        return None
    if not all(graph.is_used_once(each) for layer in layers for each in layer.parameters):
        return None
    weights = [each for layer in layers for each in layer.args["weights"]]
    biases = [each for layer in layers for each in layer.args["biases"]]
    is_alike = all(
        each.args["input"] is first.args["input"] and each.divided == first.divided for each in layers
    )
    if not is_alike or any(each.split and each.axis == 1 for each in weights):
        return None
    if len(biases) not in (0, len(weights)) or not _are_consecutive(weights) or not _are_consecutive(biases):
        return None
    shape = (*first.shape[:-1], sum(each.shape[-1] for each in layers))
    layer = nodes.like(first, first.op, shape, input=first.args["input"], weights=weights, biases=biases)
    layer.divided = first.divided
    return layer


def rejoin_fused_layers(graph: Graph) -> None:
    """The parts of a fused layer that nothing has stacked become one layer again, whose output is sliced."""
    groups: dict[object, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "braid.linear" and node.args["weights"][0].first_row is not None:
            groups.setdefault((node.args["weights"][0].tensor, node.args["input"], node.divided), []).append(
                node
            )
    for parts in groups.values():
        parts.sort(key=lambda part: part.args["weights"][0].first_row)
        whole = stacked(parts, graph) if len(parts) > 1 else None
        start = 0
        for part in parts if whole else ():
            end = start + part.local_shape[-1]
            part.op, part.args = (
                "aten.slice.Tensor",
                {"self": whole, "dim": -1, "start": start, "end": end, "step": 1},
            )
            start = end
    graph.refresh()
