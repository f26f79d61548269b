"""How a split of one dimension among tensor ranks passes through each operator.

A split dimension is `count` equal units. A rule holds only if each unit of the result needs just the same unit of
the inputs.
"""

from collections.abc import Mapping

from braid.exporter import nodes
from braid.exporter.graph import Node
from braid.exporter.sizes import product

# These work along `dim`, and treat the other dimensions alike.
_ALONG_A_DIMENSION = {"slice", "select", "cat", "stack", "softmax", "log_softmax", "cumsum", "index_select"}
_ALONG_A_DIMENSION |= {"sum", "mean", "amax", "amin", "var", "std", "logsumexp", "linalg_vector_norm", "flip"}
_ALONG_A_DIMENSION |= {"slice_scatter", "select_scatter"}
_BY_CHANNEL = ("batch_norm", "max_pool", "avg_pool", "adaptive_avg_pool", "upsample_")
_BY_MATRIX = {"matmul", "scaled_dot_product_attention", "tril", "triu"}


class NotDivisibleError(Exception):
    """The message says why, after "because"."""


def describe(node: Node) -> str:
    name = "attention" if node.name == "attend" else node.name
    return f"{name} in {node.origin.module}" if node.origin.module else name


def broadcasts(node: Node) -> bool:
    """Whether its inputs' dimensions line up with the result's from the end."""
    return nodes.is_pointwise(node) or node.name in ("expand", "attend", "norm", "layer_norm", "rms_norm", *_BY_MATRIX)


def _after_reshape(node: Node, x: Node, dim: int, count: int) -> int | None:
    outer = product(x.shape[:dim])
    for index, size in enumerate(node.shape):
        if product(node.shape[:index]) == outer and isinstance(size, int) and size % count == 0:
            return index
    return None


def _past_dimensions(node: Node, x: Node, dim: int) -> int | None:
    if node.name == "stack":
        return dim + (node.args["dim"] % len(node.shape) <= dim)
    along = node.args.get("dim", node.args.get("dims"))
    rank = len(node.shape) if node.name == "select_scatter" else len(x.shape)
    used = [each % rank for each in ([along] if isinstance(along, int) else along or range(rank))]
    if len(x.shape) < len(node.shape):
        return dim + (used[0] <= dim)
    if dim in used:
        return None
    return dim if len(node.shape) == len(x.shape) else dim - sum(each < dim for each in used)


def _through(node: Node, x: Node, dim: int, count: int) -> int | None:
    """The result's split dimension, given that of its input `x`."""
    name, rank = node.name, len(node.shape)
    aligned = dim + rank - len(x.shape)
    if name == "reshape":
        return _after_reshape(node, x, dim, count)
    if name == "permute":
        return int(node.args["dims"].index(dim))
    if name == "attend":
        return dim if dim == 2 and node.args["kv_heads"] % count == 0 else None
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


def split_dimension(node: Node, dims: Mapping[Node, int], count: int) -> int:
    """That of the result, given those of the inputs that are split."""
    found = {_through(node, x, dims[x], count) for x in node.inputs if x in dims}
    dim = found.pop()
    if dim is None or found:
        if node.name == "attend" and node.args["kv_heads"] == 1:
            raise NotDivisibleError("its attention has one key/value head")
        raise NotDivisibleError(f"{describe(node)} needs all of its features")
    for x in (x for x in node.inputs if x not in dims):
        is_needed_in_parts = not broadcasts(node) or spans(x, node, dim)
        if (is_needed_in_parts and x.is_activation) or (not broadcasts(node) and node.name != "index_select"):
            raise NotDivisibleError(f"{describe(node)} joins it with a value that is not split")
    return dim


def spans(x: Node, node: Node, dim: int) -> bool:
    """Whether an input of an operator that broadcasts has all of the result's dimension, not just one entry."""
    aligned = dim + len(x.shape) - len(node.shape)
    return broadcasts(node) and aligned >= 0 and x.shape[aligned] != 1
