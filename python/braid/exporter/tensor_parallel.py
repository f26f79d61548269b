"""Derives tensor parallelism.

A region starts at the output features of some linear layers or convolutions, and ends at the input features
of others. If the split passes through every operator in between, the first layers become column-parallel and
the last row-parallel. All else stays replicated, which is always correct.
"""

import math
import os
from dataclasses import dataclass, field

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node, Parameter, Split, ancestors
from braid.exporter.split_rules import (
    Axis,
    NotDivisibleError,
    describe,
    divisible_heads,
    is_hidden_state,
    is_shared_head,
    spans,
    split_axis,
)

# A split of fewer would limit the whole model's tensor degree, and gain nothing.
_FEWEST_FEATURES = 8


def is_layer(node: Node) -> bool:
    return node.op in ("braid.linear", "braid.convolution")


def feature_split(index: int, name: str, count: int, unit: str) -> Split:
    """Where there are many, ranks take them eight at a time, as a GPU's products prefer."""
    return Split(index, name, count, unit, 8 if count >= 512 else 1)


def _feature_dim(layer: Node) -> int:
    return len(layer.shape) - 1 if layer.name == "linear" else 1


@dataclass
class _Region:
    graph: Graph
    columns: list[Node] = field(default_factory=list)
    between: list[Node] = field(default_factory=list)
    rows: list[Node] = field(default_factory=list)

    def grow_from(self, start: Node) -> None:
        """Takes in all that reads the features, and the other layers whose features those read too."""
        seen, pending = {start}, [start]
        while pending:
            node = pending.pop()
            (self.columns if is_layer(node) else self.between).append(node)
            users = self.graph.users[node]
            self.rows += [user for user in users if is_layer(user) and user not in self.rows]
            if not users or any(not user.shape for user in users):
                raise NotDivisibleError("its output does not pass through another layer before the loss")
            neighbours = [user for user in users if not is_layer(user)]
            if not is_layer(node):
                neighbours += [x for x in node.inputs if _has_features(x, node)]
            pending += [each for each in neighbours if each not in seen]
            seen.update(neighbours)
            self._check_order(node)
        self.between.sort(key=self.graph.order.__getitem__)

    def _check_order(self, node: Node) -> None:
        order = self.graph.order.__getitem__
        is_late = self.rows and max(map(order, self.columns)) >= min(map(order, self.rows))
        if is_late or node.name == "embedding":
            raise NotDivisibleError("its output joins the residual stream")

    def counts(self) -> list[int]:
        """The numbers of units to try, the largest first."""
        features = math.gcd(*(layer.shape[_feature_dim(layer)] for layer in self.columns))
        sizes = {size for node in self.between for size in node.shape if isinstance(size, int)}
        sizes |= {divisible_heads(node) for node in self.between if node.name == "attend"}
        return sorted(
            {features, *(size for size in sizes if size > 1 and features % size == 0)}, reverse=True
        )

    def split_axes(self, count: int) -> dict[Node, Axis]:
        axes = {layer: Axis(_feature_dim(layer)) for layer in self.columns}
        for node in self.between:
            if any(x in axes for x in node.inputs):
                axes[node] = split_axis(node, axes, count)
        for layer in self.rows:
            if axes.get(layer.args["input"]) != Axis(_feature_dim(layer)):
                raise NotDivisibleError(f"{describe(layer)} does not take those features as its inputs")
        for node in (*self.columns, *self.rows, *(each for each in self.between if each in axes)):
            if any(each.split for each in node.parameters):
                raise NotDivisibleError(f"the layer before it, {node.origin.module}, is split already")
            is_by_head = node.op == "braid.norm" and axes[node].dim < len(node.shape) - 1
            if not is_by_head and not all(map(self.graph.is_used_once, node.parameters)):
                raise NotDivisibleError(f"the weight of {describe(node)} is used elsewhere too")
        return axes

    def named_split(self, index: int, count: int) -> Split:
        if count == 1:
            raise NotDivisibleError(
                "it is joined with a layer whose features have no common divisor with its own"
            )
        names = [layer.origin.module.split(".") for layer in (*self.columns, *self.rows)]
        name = ".".join(os.path.commonprefix(names)) or self.columns[0].origin.module
        if any(count < layer.shape[_feature_dim(layer)] for layer in self.columns) and len(self.between) > 0:
            is_grouped = any(node.args.get("heads", count) > count for node in self.between)
            return Split(index, name, count, "key/value head" if is_grouped else "head")
        if count < _FEWEST_FEATURES:
            raise NotDivisibleError(f"it has only {count} features")
        if self.columns[0].name == "convolution":
            return Split(index, name, count, "channel")
        return feature_split(index, name, count, "feature")


def _has_features(x: Node, node: Node) -> bool:
    """Whether an input may come from a column-parallel layer.

    A gate with one number for each token does not.
    """
    if not is_hidden_state(x) or is_shared_head(x, node):
        return False
    return not nodes.is_pointwise(node) or x.shape[-1] != 1 or node.shape[-1] == 1


def _entering(x: Node, node: Node) -> Node:
    """A replicated input of a node in a region. Each rank has only a term of its gradient."""
    assert node.divided is not None
    split, dim = node.divided
    if x.dtype.is_floating_point and (is_hidden_state(x) or any(each.parameters for each in ancestors([x]))):
        x = nodes.like(x, "braid.all_reduce_gradient", input=x)
    if spans(x, node, dim):
        aligned = dim + len(x.shape) - len(node.shape)
        x = nodes.like(x, "braid.shard", input=x, split=split, dim=aligned)
        x.divided = split, aligned
    return x


def _divide_parameters(node: Node, split: Split, axis: int) -> None:
    for parameter in node.parameters:
        if axis < len(parameter.shape):
            parameter.split, parameter.axis = split, axis


def _localise(node: Node) -> None:
    """Makes a node of a region work on one rank's part."""
    if node.divided is None or is_layer(node):
        return
    split, dim = node.divided
    node.args = node.map_inputs(lambda x: x if x.divided else _entering(x, node))
    if node.op == "braid.norm" and dim < len(node.shape) - 1:
        node.args["divided_rows"] = True
    else:
        _divide_parameters(node, split, 0)


def _divide(region: _Region, splits: list[Split]) -> None:
    counts = region.counts()
    for count in counts:
        try:
            axes = region.split_axes(count)
            break
        except NotDivisibleError:
            if count == counts[-1]:
                raise
    split = region.named_split(len(splits), count)
    splits.append(split)
    for node, (dim, _) in axes.items():
        node.divide(split, dim)
    for axis, layers in enumerate((region.columns, region.rows)):
        for layer in layers:
            _divide_parameters(layer, split, axis)


def _plain_weights(node: Node) -> list[Parameter]:
    """The matrices and filters that an operator takes, or takes views of."""
    views = ancestors(node.inputs, lambda each: each.is_activation)
    return [parameter for each in views for parameter in each.parameters if len(parameter.shape) > 1]


def derive_tensor_parallelism(graph: Graph, splits: list[Split]) -> dict[Parameter, str]:
    """Adds to `splits`, and says why the other layers' weights stay replicated."""
    reasons: dict[Parameter, str] = {}
    for layer in filter(is_layer, graph.nodes):
        if layer.parameters[0].split:
            continue
        region = _Region(graph)
        try:
            region.grow_from(layer)
            _divide(region, splits)
        except NotDivisibleError as error:
            for each in (layer, *(region.rows if len(region.rows) == 1 else ())):
                reasons.setdefault(each.parameters[0], str(error))
    graph.rewrite(_localise)
    for node in graph.nodes:
        for parameter in _plain_weights(node) if nodes.is_product(node) else ():
            reasons[parameter] = f"Braid has no parallel form of this {node.name}"
    return {parameter: reason for parameter, reason in reasons.items() if parameter.split is None}
