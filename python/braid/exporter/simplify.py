"""Passes that remove needless nodes, and one that makes the tokens' positions explicit."""

from typing import Any

import torch

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node, mapped
from braid.exporter.probe import Probe
from braid.exporter.sizes import POSITIONS, SAMPLES


def merge_equal_constants(graph: Graph) -> None:
    """Layers that each build the same mask or table then share it."""
    known: dict[str, Node] = {}

    def key_of(item: Any) -> Any:
        return f"node {id(item)}" if isinstance(item, Node) else item

    def first_equal(node: Node) -> Node | None:
        if node.is_learned:
            return None
        args = {name: mapped(value, key_of) for name, value in node.args.items()}
        return known.setdefault(f"{node.op} {args}", node)

    graph.rewrite(first_equal)


def merge_views(graph: Graph, probe: Probe) -> None:
    """Reshapes and permutations that together leave the elements in order become one reshape, or none."""

    def merged(node: Node) -> Node | None:
        if node.name not in ("reshape", "permute"):
            return None
        run = [node]
        while run[-1].name in ("reshape", "permute"):
            run.append(run[-1].args["self"])
        for source in reversed(run[2:]):
            numbered = probe.numbered(source)
            if torch.equal(probe.value(node, {source: numbered}).flatten(), numbered.flatten()):
                return nodes.reshape(source, node.shape)
        return None

    graph.rewrite(merged)


def keep_samples_first(graph: Graph) -> None:
    """Elementwise operators and norms work on their inputs as they were before the samples were moved back.

    So a module that has its positions first, as nn.Transformer does by default, copies nothing between
    layers.
    """

    def before_permutation(node: Node) -> Node | None:
        moved = [x for x in node.inputs if x.shape]
        if not moved or not (nodes.is_pointwise(node) or node.op == "braid.norm") or node.shape[0] == SAMPLES:
            return None
        dims = moved[0].args.get("dims", [])
        if not all(x.name == "permute" and x.args["dims"] == dims and x.shape == node.shape for x in moved):
            return None
        first = moved[0].args["self"]
        if first.shape[0] != SAMPLES or (node.op == "braid.norm" and dims[-1] != len(dims) - 1):
            return None
        args = node.map_inputs(lambda x: x.args["self"] if x.shape else x)
        return nodes.permute(nodes.like(node, node.op, first.shape, **args), dims)

    def rewritten(node: Node) -> Node | None:
        if node.name == "permute" and node.args["self"].name == "permute":
            return nodes.permute(node.args["self"], node.args["dims"])
        return before_permutation(node)

    graph.rewrite(rewritten)


def find_positions(graph: Graph, probe: Probe) -> None:
    """Whatever counts the tokens, or takes a table's row for each, then uses `braid.positions`.

    Those start again at each sample of a packed row.
    """
    if probe.positions is None or len(probe.positions) == 1:
        return
    longest = probe.reference(positions=probe.positions[-1])
    positions = Node("braid.positions", {}, (POSITIONS,), torch.int64, graph.nodes[0].origin)

    def counted_from(start: int) -> Node:
        return nodes.binary("add", positions, start) if start else positions

    def replacement(node: Node) -> Node | None:
        if node.name == "slice" and not node.fields and not node.is_activation:
            x, dim, start = node.args["self"], node.args["dim"], node.args["start"] or 0
            is_table = isinstance(x.shape[dim], int) and isinstance(start, int) and start >= 0
            if is_table and node.shape[dim] == POSITIONS and node.args["step"] == 1:
                return nodes.like(
                    node, "aten.index_select.default", self=x, dim=dim, index=counted_from(start)
                )
        is_row = node.shape[-1:] == (POSITIONS,) and all(size in (1, SAMPLES) for size in node.shape[:-1])
        if node.name not in ("arange", "cumsum") or not node.is_static or not is_row:
            return None
        starts = (longest.value(node) - longest.positions()).unique()
        if len(starts) > 1 or starts[0] != int(starts[0]):
            return None
        counted = counted_from(int(starts[0]))
        return nodes.expand(
            counted if node.dtype == torch.int64 else nodes.cast(counted, node.dtype), node.shape
        )

    graph.rewrite(replacement)
