"""Converts what torch.export gives into a `Graph`, with no subgraphs and no in-place operators."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from braid.exporter import nodes
from braid.exporter.errors import ExportError, Origin, changed_state, data_dependence
from braid.exporter.graph import Graph, Node, ancestors, mapped
from braid.exporter.normal_form import PERMUTATIONS, RESHAPES, SPLITS, normalised, permutation, result_at
from braid.exporter.sizes import Shape, Size, simplified

_UNUSED_ARGUMENTS = {"layout", "pin_memory", "memory_format"}
#: The key of a node's file and line, among the metadata that torch.export keeps for its user.
SOURCE_LINE = "braid"


def _named_arguments(op: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    named = {each.name: each.default_value for each in schema if each.has_default_value()}
    named |= dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return {name: value for name, value in named.items() if name not in _UNUSED_ARGUMENTS}


def _is_in_place(op: object) -> bool:
    return (
        isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable and op._schema.arguments[0].is_write
    )


def _functional(op: Any) -> str:
    """The name of an operator, or of the one that computes what it does in place."""
    namespace, name, variant = str(op).split(".")
    if name.startswith("__i") and op._schema.is_mutable:
        name = "__" + name[3:]
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    if name == "pow" and op._schema.is_mutable:
        variant = f"Tensor_{variant}"
    return f"{namespace}.{name}.{variant}"


def _scattered(base: Node, view: Node, value: Node) -> Node | None:
    """`base` with `value` in the place of its view. None for a view that cannot be written to."""
    if view is base:
        return value
    if view.name in ("slice", "select") and view.args["self"] is base:
        where = {name: each for name, each in view.args.items() if name != "self"}
        return nodes.like(base, f"aten.{view.name}_scatter.default", self=base, src=value, **where)
    return None


class _Converter:
    def __init__(
        self, symbols: Mapping[Any, Size], module_name: Callable[[str], str], inputs: list[Node]
    ) -> None:
        self.symbols = symbols
        self.module_name = module_name
        self.made = dict.fromkeys(inputs)  # In order.
        self.state: set[fx.Node] = set()  # The placeholders of parameters, buffers and constants.
        self.values: dict[fx.Node, Any] = {}
        # Each tensor that shares another's memory has that one as its base.
        self.bases: dict[fx.Node, fx.Node] = {}
        self.views: dict[fx.Node, list[fx.Node]] = defaultdict(list)

    def origin(self, source: fx.Node) -> Origin:
        stack = list(source.meta.get("nn_module_stack", {}).values())
        line = source.meta.get("custom", {}).get(SOURCE_LINE, ())
        return Origin(self.module_name(stack[-1][0]) if stack else "", *line)

    def size(self, value: Any) -> Size:
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        return simplified(value.node.expr.xreplace(self.symbols))

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(self.size(size) for size in tensor.shape)

    def run(self, graph: fx.Graph, inputs: list[Any]) -> list[Any]:
        """`inputs` has a value for each placeholder, or the outer graph's node."""
        placeholders = [source for source in graph.nodes if source.op == "placeholder"]
        for source, value in zip(placeholders, inputs, strict=True):
            if isinstance(value, fx.Node):
                self.add_view(source, value)
            elif not value.fields:
                self.state.add(source)
            self.values[source] = self.argument(value)
        for source in graph.nodes:
            if source.op == "call_function":
                self.values[source] = self.call(source)
        return list(self.argument(graph.output_node().args[0]))

    def argument(self, value: Any) -> Any:
        return mapped(value, lambda item: self.values[item] if isinstance(item, fx.Node) else item)

    def call(self, source: fx.Node) -> Any:
        op: Any = source.target
        example = source.meta.get("val")
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self.inline(source)
        if not isinstance(example, torch.Tensor | list | tuple):
            return self.number(source)
        if op is not operator.getitem and not isinstance(op, torch._ops.OpOverload):
            raise ExportError(
                f"the module uses a function transform such as torch.vmap ({op.__name__}), which Braid does "
                "not support",
                "Write that part with broadcasting.",
                self.origin(source),
            )
        if _is_in_place(op):
            return self.mutate(source)
        if isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable:
            raise changed_state("a tensor through `out=`", self.origin(source))
        base = self.base_of(source)
        if base is not None:
            self.add_view(source, base)
        return self.compute(source)

    def number(self, source: fx.Node) -> Any:
        """A size. One that comes from a tensor's values is refused only if the loss needs it."""
        size = self.size(source.meta.get("val"))
        if set(getattr(size, "free_symbols", ())) <= set(self.symbols.values()):
            return size
        earlier = [
            each for each in self.argument(source.all_input_nodes) if getattr(each, "name", "") == "scalar"
        ]
        return earlier[0] if earlier else Node("braid.scalar", {}, (), torch.int64, self.origin(source))

    def compute(self, source: fx.Node) -> Any:
        if source.target is operator.getitem:
            return self.result_of(source)
        op, example = source.target, source.meta["val"]
        kwargs = {name: self.argument(value) for name, value in source.kwargs.items()}
        args = _named_arguments(op, self.argument(source.args), kwargs)
        first = example if isinstance(example, torch.Tensor) else example[0]
        origin = self.origin(source)
        return self.keep(
            normalised(Node(_functional(op), args, self.shape(first), first.dtype, origin)), origin
        )

    def keep(self, node: Node, origin: Origin) -> Node:
        for new in ancestors([node], self.made.__contains__):
            new.origin = origin
            self.made[new] = None
        return node

    def result_of(self, source: fx.Node) -> Any:
        producer: Any = source.args[0]
        results, index = self.values[producer], source.args[1]
        assert isinstance(index, int)
        if isinstance(results, list):
            return results[index]
        # Its input may have been written to since.
        if results.name in SPLITS:
            results.args["self"] = self.values[producer.args[0]]
        examples = producer.meta["val"]
        node = result_at(results, index, [self.shape(each) for each in examples], examples[index].dtype)
        return self.keep(node, results.origin)

    def inline(self, source: fx.Node) -> list[Any]:
        name, args = source.target.__name__, list(source.args)  # type: ignore[union-attr]
        if name in ("cond", "while_loop"):
            raise data_dependence(self.origin(source))
        if name not in ("wrap_with_set_grad_enabled", "wrap_with_autocast") or (
            name == "wrap_with_autocast" and args[2]
        ):
            raise ExportError(
                f"the module uses {name.removeprefix('wrap_with_')}, which Braid does not support",
                "Write it with ordinary tensor operators. For mixed precision, set the job's "
                "train.precision.",
                self.origin(source),
            )
        body: Any
        body, *inputs = args[1 if name == "wrap_with_set_grad_enabled" else 4 :]
        results = self.run(getattr(source.graph.owning_module, body.target).graph, inputs)
        if name == "wrap_with_autocast" or args[0]:
            return results
        return [nodes.unary("detach", x) if isinstance(x, Node) and x.is_learned else x for x in results]

    def base_of(self, source: fx.Node) -> fx.Node | None:
        base: Any = source.args[0] if source.args else None
        if source.target is operator.getitem:
            base = base.args[0]
        examples: list[Any] = [getattr(each, "meta", {}).get("val") for each in (source, base)]
        if not all(isinstance(each, torch.Tensor) for each in examples):
            return None
        return base if len({each.untyped_storage()._cdata for each in examples}) == 1 else None

    def add_view(self, view: fx.Node, base: fx.Node) -> None:
        self.bases[view] = base
        self.views[base].append(view)

    def mutate(self, source: fx.Node) -> Any:
        """Gives the operator's first argument its new value, and with it all that shares its memory."""
        target: Any = source.args[0]
        old, value = self.values[target], self.compute(source)
        self.add_view(source, target)
        if value is old:
            return old
        if value.name == "detach":
            self.values[target] = value
            return value
        while target in self.bases:
            value = self.written_back(target, value, source)
            target = self.bases[target]
        if target in self.state:
            if target.name.endswith("num_batches_tracked"):
                return old
            raise changed_state("a buffer or a parameter", self.origin(source))
        self.assign(target, self.keep(value, self.origin(source)))
        return self.values[source]

    def written_back(self, view: fx.Node, value: Node, source: fx.Node) -> Node:
        """The view's base, once the view has that value."""
        base = self.values[self.bases[view]]
        name = str(view.target).split(".")[1] if isinstance(view.target, torch._ops.OpOverload) else ""
        if name in RESHAPES:
            return nodes.reshape(value, base.shape)
        if name in PERMUTATIONS:
            args = _named_arguments(view.target, self.argument(view.args), {})
            return nodes.permute(
                value, nodes.inverse(permutation(nodes.like(value, str(view.target), **args)))
            )
        whole = _scattered(base, self.values[view], value)
        if whole is None:
            raise ExportError(
                f"forward writes in place to the result of {name}, which Braid cannot follow",
                "Clone the tensor first, or use the operator that returns a new one.",
                self.origin(source),
            )
        return whole

    def assign(self, target: fx.Node, value: Node) -> None:
        pending = [(target, value)]
        while pending:
            base, value = pending.pop()
            self.values[base] = value
            for view in self.views[base]:
                is_same = view.op == "placeholder" or _is_in_place(view.target)
                pending.append((view, value if is_same else self.compute(view)))


def convert(
    program: fx.Graph, inputs: list[Node], symbols: Mapping[Any, Size], module_name: Callable[[str], str]
) -> Graph:
    """`inputs` has a node for each placeholder, and `symbols` maps PyTorch's symbols to the exporter's."""
    converter = _Converter(symbols, module_name, inputs)
    (result,) = converter.run(program, inputs)
    return Graph(converter.made, {"result": result})
