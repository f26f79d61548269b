"""How a split of one dimension among tensor ranks passes through each operator.

A split dimension is `count` equal units, or several runs of them. A rule holds only if each unit of the
result needs just the same unit of the inputs.
"""

from collections.abc import Mapping
from typing import NamedTuple

from braid.exporter import nodes
from braid.exporter.graph import Node
from braid.exporter.sizes import Size, product, quotient

# These work along `dim`, and treat the other dimensions alike.
_ALONG_A_DIMENSION = {"slice", "select", "cat", "stack", "softmax", "log_softmax", "cumsum", "index_select"}
_ALONG_A_DIMENSION |= {"sum", "mean", "amax", "amin", "var", "std", "logsumexp", "linalg_vector_norm", "flip"}
_ALONG_A_DIMENSION |= {"slice_scatter", "select_scatter"}
_BY_CHANNEL = ("batch_norm", "max_pool", "avg_pool", "adaptive_avg_pool", "upsample_")
_BY_MATRIX = {"matmul", "scaled_dot_product_attention", "tril", "triu"}


class NotDivisibleError(Exception):
    """The message says why, after "because"."""


class Axis(NamedTuple):
    dim: int
    #: How often the units repeat along it, as heads do once they are merged with the samples.
    runs: Size = 1


def describe(node: Node) -> str:
    name = "attention" if node.name == "attend" else node.name
    return f"{name} in {node.origin.module}" if node.origin.module else name


def divisible_heads(attention: Node) -> int:
    """Its key/value heads or, if it has only one, which every rank then holds, its query heads."""
    return int(attention.args["heads" if attention.args["kv_heads"] == 1 else "kv_heads"])


def is_shared_head(x: Node, node: Node) -> bool:
    return node.name == "attend" and node.args["kv_heads"] == 1 and x is not node.args["q"]


def is_hidden_state(x: Node) -> bool:
    """Unlike a mask or a bias, it depends on both the parameters and the data."""
    return x.is_learned and bool(x.fields)


def broadcasts(node: Node) -> bool:
    """Whether its inputs' dimensions line up with the result's from the end."""
    return nodes.is_pointwise(node) or node.name in (
        "expand",
        "attend",
        "norm",
        "layer_norm",
        "rms_norm",
        *_BY_MATRIX,
    )


def _after_reshape(node: Node, x: Node, axis: Axis, count: int) -> Axis | None:
    outer = product(x.shape[: axis.dim]) * axis.runs
    for dim, size in enumerate(node.shape):
        runs = quotient(outer, product(node.shape[:dim]))
        if runs is not None and quotient(size, runs * count) is not None:
            return Axis(dim, runs)
    return None


def _past_dimensions(node: Node, x: Node, dim: int) -> int | None:
    if node.name == "stack":
        return dim + int(node.args["dim"] % len(node.shape) <= dim)
    along = node.args.get("dim", node.args.get("dims"))
    rank = len(node.shape) if node.name == "select_scatter" else len(x.shape)
    used = [each % rank for each in ([along] if isinstance(along, int) else along or range(rank))]
    if len(x.shape) < len(node.shape):
        return dim + (used[0] <= dim)
    if dim in used:
        return None
    return dim if len(node.shape) == len(x.shape) else dim - len([each for each in used if each < dim])


def _through(node: Node, x: Node, dim: int, count: int) -> int | None:
    """The result's split dimension, given that of its input `x`."""
    name, rank = node.name, len(node.shape)
    aligned: int = dim + rank - len(x.shape)
    if name == "permute":
        return int(node.args["dims"].index(dim))
    if name == "attend":
        return dim if dim == 2 and divisible_heads(node) % count == 0 else None
    if name == "dropout":
        return dim if dim == (2 if rank == 3 else 1) else None
    if name in ("layer_norm", "rms_norm"):
        return dim if x is node.args["input"] and dim < rank - len(node.args["normalized_shape"]) else None
    if name in _BY_MATRIX:
        return aligned if aligned < rank - 2 and len(x.shape) > 2 else None
    if broadcasts(node):
        return aligned
    if name == "repeat_interleave":
        return dim if isinstance(node.args["repeats"], int) and node.args["dim"] is not None else None
    if name in _ALONG_A_DIMENSION:
        return _past_dimensions(node, x, dim)
    return dim if name.startswith(_BY_CHANNEL) and dim == 1 and rank == 4 else None


def _axis_after(node: Node, x: Node, axis: Axis, count: int) -> Axis | None:
    if is_shared_head(x, node):
        raise NotDivisibleError("every rank needs the one key/value head")
    if node.name == "reshape":
        return _after_reshape(node, x, axis, count)
    dim = _through(node, x, axis.dim, count)
    # Braid's layers take one run.
    return None if dim is None or (axis.runs != 1 and not node.is_aten) else Axis(dim, axis.runs)


def split_axis(node: Node, axes: Mapping[Node, Axis], count: int) -> Axis:
    """That of the result, given those of the inputs that are split."""
    found = {_axis_after(node, x, axes[x], count) for x in node.inputs if x in axes}
    axis = found.pop()
    if axis is None or found:
        raise NotDivisibleError(f"{describe(node)} needs all of its features")
    if not all(_can_enter(x, node, axis) for x in node.inputs if x not in axes):
        raise NotDivisibleError(f"{describe(node)} joins it with a value that is not split")
    return axis


def _can_enter(x: Node, node: Node, axis: Axis) -> bool:
    """Whether an input may be replicated.

    A rank can take its part of a mask or a bias, but not of an activation.
    """
    if not broadcasts(node) and node.name != "cat":
        return node.name == "index_select"
    return not spans(x, node, axis.dim) or (axis.runs == 1 and not is_hidden_state(x))


def spans(x: Node, node: Node, dim: int) -> bool:
    """Whether an input of an operator that broadcasts has all of the result's dimension, not one entry."""
    aligned = dim + len(x.shape) - len(node.shape)
    is_aligned = (broadcasts(node) or node.name == "cat") and aligned >= 0
    return is_aligned and x.shape[aligned] != 1 and not is_shared_head(x, node)
