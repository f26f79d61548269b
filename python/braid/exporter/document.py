"""Writes blocks as the JSON of graph.json."""

import hashlib
import json
import math
from collections import defaultdict
from typing import Any

import torch

from braid.exporter import sizes
from braid.exporter.blocks import Block
from braid.exporter.errors import ExportError
from braid.exporter.graph import Node, Parameter, Split, mapped

FORMAT_VERSION = 1


def module_of(parameter: Parameter) -> str:
    return parameter.tensor.rpartition(".")[0] or parameter.tensor


class ParameterTable:
    """Names the parameters, and orders them by bucket, with each stack and each tensor's parts together."""

    def __init__(self, blocks: list[Block]) -> None:
        parts: dict[str, dict[Parameter, None]] = defaultdict(dict)
        users: dict[str, set[int]] = defaultdict(set)
        for index, block in enumerate(blocks):
            for parameter in (each for node in block.graph.nodes for each in node.parameters):
                parts[parameter.tensor][parameter] = None
                users[parameter.tensor].add(index)
        buckets: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for tensor in parts:
            buckets[tuple(sorted(users[tensor]))].append(tensor)
        self.names: dict[Parameter, str] = {}
        self.buckets: dict[Parameter, int | str] = {}
        # A shared bucket comes before the first block that uses it.
        for key in sorted(buckets, key=lambda key: (key[0], len(key) == 1)):
            for tensor in buckets[key]:
                for number, part in enumerate(sorted(parts[tensor], key=lambda each: each.first_row or 0)):
                    module, dot, leaf = tensor.rpartition(".")
                    self.names[part] = (
                        tensor if part.first_row is None else f"{module}{dot}part{number}.{leaf}"
                    )
                    self.buckets[part] = key[0] if len(key) == 1 else buckets[key][0]

    def entry(self, parameter: Parameter) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "name": self.names[parameter],
            "shape": parameter.shape,
            "block": self.buckets[parameter],
        }
        entry |= {"tensor": parameter.tensor, "role": parameter.role}
        if parameter.transposed:
            entry["transposed"] = True
        if parameter.momentum is not None:
            entry["momentum"] = float(parameter.momentum)
        if parameter.split:
            entry |= {"split": parameter.split.index, "axis": parameter.axis}
        return entry


def _argument(item: Any, node: Node, numbers: dict[Node, int], table: ParameterTable) -> Any:
    if isinstance(item, Node):
        return {"value": numbers[item]}
    if isinstance(item, Parameter):
        return table.names[item]
    if isinstance(item, Split):
        return item.index
    if isinstance(item, torch.device):
        return {"device": True}
    if sizes.is_symbolic(item):
        return {"size": sizes.encoded(item)}
    if isinstance(item, float) and not math.isfinite(item):
        return {"real": str(item)}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise ExportError(
        f"{node.op} has the argument {item!r}, which the format lacks", "Leave it out.", node.origin
    )


def _node_entry(node: Node, numbers: dict[Node, int], table: ParameterTable) -> dict[str, Any]:
    args = {}
    for name, value in node.args.items():
        if name == "dtype" and value is not None:
            args[name] = {"dtype": str(value).removeprefix("torch.")}
        else:
            args[name] = mapped(value, lambda item: _argument(item, node, numbers, table))
    return {"op": node.op, "args": args, "source": node.origin.module}


def _kind(block: Block) -> str:
    """It is the same for blocks that differ only in their names and their weights' values."""

    def costs_of(node: Node) -> Any:
        weights = [
            (each.shape, each.role, each.split and (each.split.count, each.axis)) for each in node.parameters
        ]
        options = {
            name: value for name, value in node.args.items() if isinstance(value, int) and name != "index"
        }
        inputs = [block.graph.order[each] for each in node.inputs]
        return (
            node.op,
            str(node.shape),
            inputs,
            weights,
            options,
            node.args.get("kind"),
            bool(node.args.get("rate")),
        )

    costs = [costs_of(node) for node in block.graph.nodes]
    return "imported " + hashlib.sha256(json.dumps(costs).encode()).hexdigest()[:8]


def block_entry(block: Block, table: ParameterTable) -> dict[str, Any]:
    computed = [node for node in block.graph.nodes if node.op != "braid.input"]
    numbers = {node: index for index, node in enumerate([*block.inputs, *computed])}
    return {
        "name": block.name,
        "kind": _kind(block),
        "inputs": [node.args["name"] for node in block.inputs],
        "nodes": [_node_entry(node, numbers, table) for node in computed],
        "outputs": {name: numbers[node] for name, node in block.graph.outputs.items()},
    }
