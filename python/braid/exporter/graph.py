"""The graph that the exporter's passes rewrite. Its operators are those of docs/graph-format.md."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from braid.exporter.errors import Origin
from braid.exporter.sizes import SAMPLES, Shape, Size, Units, depends_on, is_symbolic, quotient


@dataclass(eq=False)
class Split:
    """`count` units that tensor ranks divide, in multiples of `alignment`."""

    index: int
    name: str
    count: int
    unit: str
    alignment: int = 1

    def local(self, size: Size) -> Size:
        """A tensor rank's part of a dimension of that size."""
        return quotient(size, self.count) * Units(str(self.index), integer=True, positive=True)


@dataclass(eq=False)
class Parameter:
    """A tensor of the `state_dict`, or some consecutive rows of one."""

    tensor: str
    shape: tuple[int, ...]
    role: str = "trained"
    #: The tensor is the transpose, so the rows are its columns.
    transposed: bool = False
    #: None for the whole tensor.
    first_row: int | None = None
    momentum: float | None = None
    split: Split | None = None
    axis: int = 0

    def part(self, start: int, end: int) -> "Parameter":
        return replace(self, shape=(end - start, *self.shape[1:]), first_row=(self.first_row or 0) + start)

    def value_in(self, tensor: torch.Tensor) -> torch.Tensor:
        stack = tensor.t() if self.transposed else tensor
        if self.first_row is None:
            return stack.reshape(self.shape)
        return stack.narrow(0, self.first_row, self.shape[0])


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested lists."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same nested lists, with `function` applied to each item."""
    if isinstance(value, list | tuple):
        return [mapped(item, function) for item in value]
    return function(value)


@dataclass(eq=False, repr=False)
class Node:
    """An operator, its arguments by name, and its result.

    Of several results, `shape` and `dtype` are the first's.
    """

    op: str
    args: dict[str, Any]
    #: With all of any dimension that tensor ranks divide.
    shape: Shape
    dtype: torch.dtype
    origin: Origin
    #: The split and the dimension, if each tensor rank has only a part.
    divided: tuple[Split, int] | None = None
    #: The fields that it depends on.
    fields: frozenset[str] = field(init=False)
    #: It depends on a parameter or on dropout, so it cannot be computed again from the data.
    is_learned: bool = field(init=False)
    #: Its elements, and not only its shape, may depend on the micro-batch's sizes.
    uses_sizes: bool = field(init=False)

    def __post_init__(self) -> None:
        self.update()

    def update(self) -> None:
        """Derives what it depends on from its arguments."""
        own = [self.args["name"]] if self.op == "braid.field" else []
        self.fields = frozenset(own).union(*(node.fields for node in self.inputs))
        self.is_learned = (
            any(node.is_learned for node in self.inputs)
            or bool(self.parameters)
            or self.name in ("input", "dropout", "feature_dropout")
        )
        numbers = [value for name, value in self.args.items() if name not in ("shape", "size")]
        self.uses_sizes = any(map(is_symbolic, leaves(numbers))) or any(
            each.uses_sizes for each in self.inputs
        )

    @property
    def name(self) -> str:
        """The operator without its namespace and overload: "add" for both aten.add.Tensor and braid.add."""
        return self.op.split(".")[1]

    @property
    def is_aten(self) -> bool:
        return self.op.startswith("aten.")

    @property
    def inputs(self) -> list["Node"]:
        return [item for item in leaves(list(self.args.values())) if isinstance(item, Node)]

    @property
    def parameters(self) -> list[Parameter]:
        return [item for item in leaves(list(self.args.values())) if isinstance(item, Parameter)]

    @property
    def is_static(self) -> bool:
        """It depends on the micro-batch's sizes at most, as a causal mask or a rotary table does."""
        return not self.is_learned and not self.fields

    @property
    def has_samples(self) -> bool:
        return any(depends_on(size, SAMPLES) for size in self.shape)

    @property
    def is_activation(self) -> bool:
        return self.is_learned and self.has_samples

    @property
    def is_random_mask(self) -> bool:
        """It is dropout of a constant, as in Dropout2d and stochastic depth."""
        return self.op == "braid.dropout" and self.args["input"].is_static

    @property
    def local_shape(self) -> Shape:
        if self.divided is None:
            return self.shape
        split, dim = self.divided
        return (*self.shape[:dim], split.local(self.shape[dim]), *self.shape[dim + 1 :])

    def divide(self, split: Split, dim: int) -> None:
        """From now on it computes only a tensor rank's part."""
        self.divided = split, dim
        for name in ("shape", "size") if self.is_aten else ():
            if name in self.args:
                self.args[name] = list(self.local_shape)
        if "split" in self.args:
            self.args["split"] = split

    def map_inputs(self, function: Callable[["Node"], "Node"]) -> dict[str, Any]:
        """Its arguments, with `function` applied to the nodes among them."""
        return {
            name: mapped(value, lambda item: function(item) if isinstance(item, Node) else item)
            for name, value in self.args.items()
        }

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


def ancestors(outputs: Iterable[Node], is_known: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """`outputs` and all that they need, each after its inputs.

    It stops at known nodes, and leaves them out.
    """
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order[node] = None
        elif node not in order and not is_known(node):
            stack.append((node, True))
            stack.extend((each, False) for each in reversed(node.inputs))
    return list(order)


class Graph:
    """Nodes in the order in which the module ran them. It holds only those that the outputs need."""

    def __init__(self, nodes: Iterable[Node], outputs: dict[str, Node]) -> None:
        self.outputs = outputs
        self._arrange(nodes)

    def _arrange(self, nodes: Iterable[Node]) -> None:
        needed = set(ancestors(self.outputs.values()))
        self.order: dict[Node, int] = {}
        for last in [*nodes, *self.outputs.values()]:
            for node in ancestors([last] if last in needed else [], self.order.__contains__):
                self.order[node] = len(self.order)
        self.users: dict[Node | Parameter, list[Node]] = defaultdict(list)
        for node in self.order:
            used: list[Node | Parameter] = [*node.inputs, *node.parameters]
            for each in dict.fromkeys(used):
                self.users[each].append(node)

    @property
    def nodes(self) -> list[Node]:
        return list(self.order)

    def is_used_once(self, value: Node | Parameter) -> bool:
        """False for a node that the current rewrite has made, as its users are not known yet."""
        return len(self.users[value]) == 1 and value not in self.outputs.values()

    def rewrite(self, replacement: Callable[[Node], Node | None]) -> None:
        """Visits each node in order, with its inputs already replaced. `users` is updated only at the end."""
        replaced: dict[Node, Node] = {}
        for node in self.nodes:
            node.args = node.map_inputs(lambda each: replaced.get(each, each))
            node.update()
            replaced[node] = replacement(node) or node
        self.outputs = {name: replaced[node] for name, node in self.outputs.items()}
        self._arrange(replaced.values())

    def refresh(self) -> None:
        """For after nodes have been changed in place."""
        self._arrange(self.nodes)
