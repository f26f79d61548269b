"""Chooses each real value's type, so that one graph serves every precision.

The rules are those of autocast. Products and Braid's layers take the model's type. Data, constants and the
operators that need the range are wide, which is fp32 unless the run is in fp64. Any other operator is wide if
an input is.
"""

import re

import torch

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node, leaves
from braid.exporter.nodes import WIDE_TYPES

_WIDE = re.compile(
    r"exp[2m]?1?|log(?!ical).*|pow|square|r?sqrt|reciprocal|softmax|softplus|sum|prod|cum.*|var.*|std.*|norm"
    r"|linalg_.*|cdist|cosine_.*|pairwise_.*|kl_div|binary_cross_entropy.*|.*_loss.*"
    # LibTorch has these only for wide types on some devices.
    r"|grid_sampler|.*_pool3d|upsample_bicubic2d"
)
_OF_ANY_TYPE = ("item", "shard", "all_reduce_gradient")
_LARGEST_NARROW = torch.finfo(torch.float16).max


def _needs_range(node: Node) -> bool:
    numbers = [value for value in leaves(list(node.args.values())) if isinstance(value, float)]
    return bool(_WIDE.fullmatch(node.name)) or any(_LARGEST_NARROW < abs(x) < torch.inf for x in numbers)


def _type_of(node: Node, inputs: set[str]) -> str:
    """That of its real inputs and of its result."""
    if node.name in ("field", "constant"):
        return "wide"
    if not node.is_aten and node.name not in _OF_ANY_TYPE:
        return "model"
    if node.dtype.is_floating_point and node.dtype not in WIDE_TYPES:
        return str(node.dtype).removeprefix("torch.")
    if node.is_learned and nodes.is_product(node):
        return "model"
    # A narrow type would round a timestep or a position.
    if node.name in ("add", "sub", "mul", "div") and any(
        x.dtype in (torch.int32, torch.int64) for x in node.inputs
    ):
        return "wide"
    return "model" if inputs == {"model"} and not _needs_range(node) else "wide"


def choose_types(graph: Graph) -> None:
    """For one block."""
    types: dict[Node, str] = {}
    casts: dict[tuple[Node, str], Node] = {}

    def as_type(x: Node, wanted: str) -> Node:
        if not x.dtype.is_floating_point or types[x] == wanted:
            return x
        if (x, wanted) not in casts:
            casts[x, wanted] = nodes.like(x, "aten._to_copy.default", self=x, dtype=wanted)
            types[casts[x, wanted]] = wanted
        return casts[x, wanted]

    def typed(node: Node) -> Node | None:
        inputs = {types[x] for x in node.inputs if x.dtype.is_floating_point}
        own = types[node] = _type_of(node, inputs)
        if node.name not in ("_to_copy", "item"):
            node.args = node.map_inputs(lambda x: as_type(x, own))
        if isinstance(node.args.get("dtype"), torch.dtype) and node.dtype.is_floating_point:
            node.args["dtype"] = own
        elif node.is_aten and node.dtype.is_floating_point and not inputs:
            # Integers were promoted to PyTorch's default type.
            types[node] = "float32"
            return as_type(node, own)
        return None

    graph.rewrite(typed)
    graph.outputs = {name: as_type(x, "model") if x.shape else x for name, x in graph.outputs.items()}
    graph.refresh()
