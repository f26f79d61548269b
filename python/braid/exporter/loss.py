"""Ends a graph with the sum of its samples' losses."""

import torch

from braid.exporter import nodes
from braid.exporter.details import TASKS
from braid.exporter.graph import Graph, Node, Split
from braid.exporter.probe import Probe
from braid.exporter.scaling import scaling_of
from braid.exporter.tensor_parallel import feature_split


def _vocabulary_loss(graph: Graph, logits: Node, probe: Probe, splits: list[Split]) -> Node | None:
    """With the vocabulary split, if the logits come from a linear layer that is tied only to embeddings."""
    scaling = scaling_of(logits, probe)
    layer = scaling.source
    if layer.op != "braid.linear":
        return None
    (weight,), biases, x = layer.args["weights"], layer.args["biases"], layer.args["input"]
    others = [user for user in graph.users[weight] if user is not layer]
    if any(user.op != "braid.embedding" for user in others) or not all(map(graph.is_used_once, biases)):
        return None
    if scaling.factor != 1:
        if biases:
            return None
        x = nodes.binary("mul", x, scaling.factor)
    split = feature_split(len(splits), "vocabulary", weight.shape[0], "token")
    splits.append(split)
    tables = [user.args["weight"] for user in graph.nodes if _looks_up_tokens(user, graph, split.count)]
    for parameter in (weight, *biases, *tables):
        parameter.split = split
    args = {
        "input": x,
        "weight": weight,
        "bias": biases[0] if biases else None,
        "soft_cap": float(scaling.cap),
    }
    return Node("braid.predict_tokens", args, (), torch.float64, layer.origin)


def _looks_up_tokens(node: Node, graph: Graph, vocab: int) -> bool:
    if node.op != "braid.embedding" or node.args["input"].op != "braid.field":
        return False
    return node.args["weight"].shape[0] == vocab and graph.is_used_once(node.args["weight"])


def add_loss(graph: Graph, task: str, probe: Probe, splits: list[Split]) -> None:
    """The graph's result is each sample's loss or, in the other tasks, the logits."""
    result = graph.outputs["result"]
    if task == "custom":
        args = {"self": result, "dtype": "float64"}
        graph.outputs = {"loss": Node("aten.sum.default", args, (), torch.float64, result.origin)}
    elif task.endswith("_lm") and (loss := _vocabulary_loss(graph, result, probe, splits)):
        graph.outputs = {"loss": loss}
    else:
        targets = Node("braid.field", {"name": TASKS[task][1]}, result.shape[:-1], torch.int64, result.origin)
        both = Node("braid.classify", {"input": result, "targets": targets}, (), torch.float64, result.origin)
        graph.outputs = {"loss": nodes.item(both, 0), "hits": nodes.item(both, 1)}
    graph.refresh()
