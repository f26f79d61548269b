"""Finds the samples in a value, which a module may have moved or merged with another dimension."""

from collections.abc import Callable

from braid.exporter import nodes
from braid.exporter.graph import Node
from braid.exporter.sizes import SAMPLES, Size, depends_on, product, quotient


def sample_axis(node: Node) -> tuple[int, Size] | None:
    """The dimension that has the samples, and how far apart they are in it. None if that is unknown."""
    dims = [dim for dim, size in enumerate(node.shape) if depends_on(size, SAMPLES)]
    if len(dims) != 1:
        return None
    size = node.shape[dims[0]]
    merged = quotient(size, SAMPLES)
    if merged is None or depends_on(merged, SAMPLES):
        return None
    if merged == 1:
        return dims[0], 1
    # Most operators keep a merged dimension as it is.
    while earlier := [each for each in node.inputs if size in each.shape]:
        node = max(earlier, key=lambda each: each.is_learned)
    stride = _stride_after_merge(node, node.shape.index(size))
    return None if stride is None or quotient(merged, stride) is None else (dims[0], stride)


def _stride_after_merge(node: Node, dim: int) -> Size | None:
    axes = {sample_axis(each) for each in node.inputs}
    axis = axes.pop() if len(axes) == 1 else None
    if axis is None:
        return None
    source = node.inputs[0]
    if node.name == "reshape":
        return quotient(axis[1] * product(source.shape[axis[0] + 1 :]), product(node.shape[dim + 1 :]))
    if node.name == "repeat_interleave" and node.args["dim"] is not None:
        return axis[1] * quotient(node.shape[dim], source.shape[dim])
    return axis[1] if node.name in ("cat", "repeat") else None


def samples_first(x: Node) -> tuple[Node, Callable[[Node], Node]] | None:
    """A view of `x` whose first dimension counts the samples, and a function that undoes that.

    The function also takes a value whose last dimension has another size, unless that had the samples.
    """
    axis = sample_axis(x)
    if axis is None:
        return None
    dim, stride = axis
    outer = quotient(x.shape[dim], SAMPLES * stride)
    before, after = [outer] * (outer != 1), [stride] * (stride != 1)
    apart = nodes.reshape(x, (*x.shape[:dim], *before, SAMPLES, *after, *x.shape[dim + 1 :]))
    first = dim + len(before)
    dims = [first, *(each for each in range(len(apart.shape)) if each != first)]

    def restore(y: Node) -> Node:
        y = nodes.permute(y, nodes.inverse(dims))
        return nodes.reshape(y, x.shape if dim == len(x.shape) - 1 else (*x.shape[:-1], y.shape[-1]))

    return nodes.permute(apart, dims), restore
