"""Rewrites PyTorch's many operators as the few that the passes know.

Each kind of view becomes a reshape, a permutation, an expansion, a slice or a selection, and each factory
becomes `full`. Casts between fp32 and fp64 go, as precision.py chooses the types.
"""

import re
from typing import Any

import torch

from braid.exporter import nodes
from braid.exporter.graph import Node
from braid.exporter.nodes import WIDE_TYPES
from braid.exporter.sizes import Shape, product

_IDENTITIES = {"alias", "clone", "contiguous", "lift_fresh_copy", "lift_fresh", "positive", "resolve_conj"}
_CASTS = {"to", "_to_copy", "type_as"}
RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
RESHAPES |= {"view_as", "reshape_as", "ravel"}
_EXPANSIONS = {"expand", "expand_as", "broadcast_to"}
PERMUTATIONS = {"permute", "transpose", "t", "numpy_T", "mT", "swapaxes", "swapdims", "movedim", "moveaxis"}
SPLITS = {"unbind", "split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk", "tensor_split"}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0}
_ARITHMETIC_SYNONYMS = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_SYNONYMS = {
    "concat": "cat",
    "concatenate": "cat",
    "linalg_matmul": "matmul",
    "bmm": "matmul",
    "mm": "matmul",
}


def _converted(x: Node, dtype: torch.dtype) -> Node:
    is_same = x.dtype == dtype or (x.dtype in WIDE_TYPES and dtype in WIDE_TYPES)
    return x if is_same else nodes.cast(x, dtype)


def permutation(node: Node) -> list[int]:
    """It applies the operator to a tensor whose sizes number its dimensions."""
    numbered = torch.empty([dim + 2 for dim in range(len(node.shape))], device="meta")
    return [size - 2 for size in nodes.overload(node.op)(**node.args | {"self": numbered}).shape]


def _fill_value(node: Node) -> Any:
    """None unless the operator fills a tensor with one number."""
    name = node.name.removeprefix("new_").removesuffix("_like")
    if name in ("full", "fill", "scalar_tensor"):
        return next(node.args[key] for key in ("fill_value", "value", "s") if key in node.args)
    return _FILLS.get(name)


def _standardised(node: Node) -> Node:
    """BatchNorm of a weight, as in weight standardization, is the InstanceNorm of its channels."""
    channels = nodes.transpose(node.args["input"], 0, 1)
    rows = nodes.reshape(channels, (1, channels.shape[0], product(channels.shape[1:])))
    args = {name: value for name, value in node.args.items() if name != "training"}
    y = nodes.like(
        node, "aten.instance_norm.default", rows.shape, **args | {"input": rows, "use_input_stats": True}
    )
    return nodes.transpose(nodes.reshape(y, channels.shape), 0, 1)


def _as_product(node: Node) -> Node | None:
    """An einsum of two operands as a matrix product, in which attention or a linear layer may be found."""
    letters = re.fullmatch(r"(\w+),(\w+)->(\w+)", node.args["equation"].replace(" ", ""))
    if letters is None or any(len(set(each)) < len(each) for each in letters.groups()):
        return None
    (left, right, result), (a, b) = letters.groups(), node.args["tensors"]
    sizes = dict(zip(left, a.shape, strict=True))
    if any(sizes.setdefault(letter, size) != size for letter, size in zip(right, b.shape, strict=True)):
        return None
    batch = [each for each in result if each in left and each in right]
    rows, columns = ([each for each in result if each not in other] for other in (right, left))
    summed = [each for each in left if each not in result]
    if not summed or set(summed) != set(right) - set(result):
        return None

    def arranged(x: Node, own: str, groups: list[list[str]]) -> Node:
        ordered = nodes.permute(x, [own.index(each) for group in groups for each in group])
        return nodes.reshape(ordered, [product(sizes[each] for each in group) for group in groups])

    outer = [[each] for each in batch]
    a, b = arranged(a, left, [*outer, rows, summed]), arranged(b, right, [*outer, summed, columns])
    y = nodes.like(node, "aten.matmul.default", (*a.shape[:-1], b.shape[-1]), self=a, other=b)
    order = [*batch, *rows, *columns]
    return nodes.permute(
        nodes.reshape(y, [sizes[each] for each in order]), [order.index(each) for each in result]
    )


def normalised(node: Node) -> Node:
    name, args = node.name, node.args
    x: Node = args.get("self")  # type: ignore[assignment]
    if not node.is_aten:
        return node
    if name in _IDENTITIES or (name == "detach" and not x.is_learned):
        return x
    if name in _CASTS:
        return _converted(x, node.dtype)
    if name in RESHAPES and "dtype" not in args:
        return nodes.reshape(x, node.shape)
    if name in _EXPANSIONS:
        return nodes.expand(x, node.shape)
    if name in PERMUTATIONS:
        return nodes.permute(x, permutation(node))
    if name in ("slice", "narrow") and node.shape == x.shape:
        return x
    if name == "narrow":
        start = args["start"]
        is_negative = isinstance(start, int) and start < 0
        return nodes.narrow(
            x, args["dim"], x.shape[args["dim"]] + start if is_negative else start, args["length"]
        )
    if name == "copy" or isinstance(_fill_value(node), Node):
        source = args["src" if name == "copy" else "value"]
        while len(source.shape) > len(node.shape):
            source = nodes.reshape(source, source.shape[1:])
        return nodes.expand(_converted(source, node.dtype), node.shape)
    if (value := _fill_value(node)) is not None:
        return nodes.full(node.shape, value, node.dtype, node.origin)
    if name in ("dropout", "feature_dropout"):
        x = args.get("input", x)  # In place, it has another name.
        return (
            nodes.like(node, node.op, input=x, p=args["p"], train=True)
            if args["p"] > 0 and args["train"]
            else x
        )
    if name == "batch_norm" and args["running_mean"] is None and not args["input"].has_samples:
        return _standardised(node)
    if name == "baddbmm":
        product = nodes.like(node, "aten.matmul.default", self=args["batch1"], other=args["batch2"])
        product = nodes.binary("mul", product, args["alpha"])
        return nodes.binary("add", product, nodes.binary("mul", x, args["beta"])) if args["beta"] else product
    if name == "einsum":
        return _as_product(node) or node
    if name in _ARITHMETIC_SYNONYMS:
        node.op = node.op.replace(name, _ARITHMETIC_SYNONYMS[name])
    if name in _SYNONYMS:
        renamed = {"other" if key == "mat2" else key: value for key, value in args.items()}
        return nodes.like(node, f"aten.{_SYNONYMS[name]}.default", **renamed)
    if "device" in args:
        args |= {"device": nodes.CPU, "dtype": node.dtype}
    return node


def result_at(results: Node, index: int, shapes: list[Shape], dtype: torch.dtype) -> Node:
    """One of an operator's several results, which have those shapes."""
    args, shape = results.args, shapes[index]
    if results.name in SPLITS:
        x = args["self"]
        dim = args["dim"] % len(x.shape)
        if results.name == "unbind":
            return nodes.like(x, "aten.select.int", shape, self=x, dim=dim, index=index)
        return nodes.narrow(x, dim, sum(each[dim] for each in shapes[:index]), shape[dim])
    if results.name == "broadcast_tensors":
        return nodes.expand(args["tensors"][index], shape)
    if results.name == "meshgrid":
        dim = 1 - index if args.get("indexing") == "xy" and index < 2 <= len(shape) else index
        line = nodes.reshape(args["tensors"][index], nodes.with_size((1,) * len(shape), dim, shape[dim]))
        return nodes.expand(line, shape)
    return Node("braid.item", {"input": results, "index": index}, shape, dtype, results.origin)
