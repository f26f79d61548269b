"""Constructors of nodes, and facts about PyTorch's operators."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from braid.exporter.errors import Origin
from braid.exporter.graph import Node, Parameter
from braid.exporter.sizes import Shape, Size, simplified

CPU = torch.device("cpu")
WIDE_TYPES = (torch.float32, torch.float64)

_UNTAGGED_POINTWISE = {"_to_copy", "detach", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "hardtanh"}
_UNTAGGED_POINTWISE |= {
    "elu",
    "leaky_relu",
    "relu6",
    "softplus",
    "log_sigmoid",
    "where",
    "masked_fill",
    "rsub",
}
_UNTAGGED_POINTWISE |= {"__and__", "__or__", "__xor__", "square"}
_PRODUCTS = re.compile(
    r"(bi)?linear|matmul|add(b?mm|mv)|mv|einsum|tensordot|conv.*|scaled_dot.*|lstm.*|gru.*|rnn_.*"
)


@functools.cache
def overload(op: str) -> Any:
    _, name, variant = op.split(".")
    return getattr(getattr(torch.ops.aten, name), variant)


def is_pointwise(node: Node) -> bool:
    if not node.is_aten:
        return node.op == "braid.activation"
    return node.name in _UNTAGGED_POINTWISE or torch.Tag.pointwise in overload(node.op).tags


def is_product(node: Node) -> bool:
    return bool(_PRODUCTS.fullmatch(node.name))


def like(model: Node, op: str, shape: Sequence[Size] | None = None, /, **args: Any) -> Node:
    """A node with the type and the origin of `model`, and by default its shape."""
    return Node(op, args, model.shape if shape is None else tuple(shape), model.dtype, model.origin)


def weight(parameter: Parameter, model: Node) -> Node:
    return like(model, "braid.weight", parameter.shape, parameter=parameter)


def parameter_of(value: object) -> Parameter | None:
    """The parameter, if the value is one as it stands."""
    return value.args["parameter"] if isinstance(value, Node) and value.op == "braid.weight" else None


def full(shape: Shape, value: Any, dtype: torch.dtype, origin: Origin) -> Node:
    args = {"size": list(shape), "fill_value": value, "dtype": dtype, "device": CPU}
    return Node("aten.full.default", args, shape, dtype, origin)


def cast(x: Node, dtype: torch.dtype) -> Node:
    return Node("aten._to_copy.default", {"self": x, "dtype": dtype}, x.shape, dtype, x.origin, x.divided)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    if x.name == "reshape":
        x = x.args["self"]
    if tuple(shape) == x.shape:
        return x
    return Node("aten.reshape.default", {"self": x, "shape": list(shape)}, tuple(shape), x.dtype, x.origin)


def expand(x: Node, shape: Sequence[Size]) -> Node:
    return x if tuple(shape) == x.shape else like(x, "aten.expand.default", shape, self=x, size=list(shape))


def permute(x: Node, dims: Sequence[int]) -> Node:
    if x.name == "permute":
        x, dims = x.args["self"], [x.args["dims"][dim] for dim in dims]
    if list(dims) == sorted(dims):
        return x
    return like(x, "aten.permute.default", [x.shape[dim] for dim in dims], self=x, dims=list(dims))


def inverse(dims: Sequence[int]) -> list[int]:
    return sorted(range(len(dims)), key=dims.__getitem__)


def transpose(x: Node, first: int, second: int) -> Node:
    dims = list(range(len(x.shape)))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def with_size(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], simplified(size), *shape[dim + 1 :])


def narrow(x: Node, dim: int, start: Size, length: Size) -> Node:
    dim %= len(x.shape)
    if length == x.shape[dim]:
        return x
    shape = with_size(x.shape, dim, length)
    return like(x, "aten.slice.Tensor", shape, self=x, dim=dim, start=start, end=start + length, step=1)


def cat(parts: Sequence[Node], dim: int) -> Node:
    dim %= len(parts[0].shape)
    shape = with_size(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return like(parts[0], "aten.cat.default", shape, tensors=list(parts), dim=dim)


def binary(name: str, x: Node, other: Node | float) -> Node:
    """Such as "add". `other` must broadcast to the shape of `x`."""
    return like(x, f"aten.{name}.Tensor", self=x, other=other)


def unary(name: str, x: Node) -> Node:
    return like(x, f"aten.{name}.default", self=x)


def item(results: Node, index: int) -> Node:
    return like(results, "braid.item", input=results, index=index)


def operands(node: Node, name: str) -> list[tuple[Any, Any]]:
    """Both orders of the operands of an "add" or a "mul", or none if the node is anything else."""
    if not node.is_aten or node.name != name or node.args.get("alpha", 1) != 1:
        return []
    return [(node.args["self"], node.args["other"]), (node.args["other"], node.args["self"])]
