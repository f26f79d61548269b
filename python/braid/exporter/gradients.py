"""Handles the parts of a graph that no gradient reaches, as under `torch.no_grad`."""

from braid.exporter import nodes
from braid.exporter.errors import ExportError
from braid.exporter.graph import Graph, Node, ancestors


def _differentiated(graph: Graph) -> set[Node]:
    def stops(node: Node) -> bool:
        return node.name == "detach" or not node.dtype.is_floating_point

    return set(ancestors(graph.outputs.values(), stops))


def freeze_unreached_parameters(graph: Graph) -> None:
    """PyTorch's optimizers skip a parameter that has no gradient, so it does not decay either."""
    reached = {each.tensor for node in _differentiated(graph) for each in node.parameters}
    if not reached:
        raise ExportError(
            "no gradient flows from what forward returns to any parameter",
            "Remove the no_grad or the detach.",
            graph.nodes[-1].origin,
        )
    for parameter in (each for node in graph.nodes for each in node.parameters):
        if parameter.role == "trained" and parameter.tensor not in reached:
            parameter.role = "frozen"


def keep_statistics_moving(graph: Graph) -> None:
    """The engine updates BatchNorm's statistics in backward, so a gradient must reach it, if only zeros."""

    def unreached() -> set[Node]:
        return {node for node in graph.nodes if node.op == "braid.batch_norm"} - _differentiated(graph)

    def with_zero_gradient(node: Node) -> Node | None:
        if node.name != "detach" or norms.isdisjoint(ancestors([node])):
            return None
        return nodes.binary("add", node, nodes.binary("mul", node.args["self"], 0.0))

    if norms := unreached():
        graph.rewrite(with_zero_gradient)
    if norms := unreached():
        raise ExportError(
            "the loss depends on a BatchNorm only through integers, so Braid cannot update its statistics",
            "Put that layer in eval mode.",
            min(norms, key=graph.order.__getitem__).origin,
        )
