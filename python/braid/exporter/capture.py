"""Traces a module with torch.export, for any number of samples and, in the text tasks, any length."""

import contextlib
import functools
import importlib.resources
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from braid.exporter import nodes, sizes
from braid.exporter.convert import SOURCE_LINE, convert
from braid.exporter.errors import (
    ExportError,
    Origin,
    changed_state,
    data_dependence,
    is_users,
    unkeyed_randomness,
)
from braid.exporter.graph import Graph, Node, Parameter, leaves
from braid.exporter.sizes import POSITIONS, SAMPLES, Shape
from braid.exporter.source import Source

DEFAULT_MAX_POSITIONS = 8192
# The passes replace each of these with one of Braid's layers.
_LOWERED = {"batch_norm", "dropout", "feature_dropout"}
_KEYED = {"dropout", "feature_dropout", "scaled_dot_product_attention"}


@dataclass
class Capture:
    graph: Graph
    #: One sample's shape in each field, and whether it has real numbers.
    fields: dict[str, tuple[Shape, bool]] = field(default_factory=dict)
    #: The tensors that `braid.constant` reads and the `state_dict` lacks.
    constants: dict[str, Tensor] = field(default_factory=dict)
    #: The lengths of text that the graph holds for.
    positions: range | None = None


@functools.cache
def allowed_operators() -> frozenset[str]:
    return frozenset((importlib.resources.files("braid") / "operators.txt").read_text().split())


@contextlib.contextmanager
def _tracing(module: nn.Module) -> Iterator[None]:
    """Keeps the tracer's own reports off the terminal, and lets `len(x)` leave the batch's size open."""

    def symbolic_len(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    functions = [
        getattr(type(each).forward, "__code__", None) and type(each).forward for each in module.modules()
    ]
    scopes = {id(f.__globals__): f.__globals__ for f in functions if f and is_users(f.__code__.co_filename)}
    changed = [scope for scope in scopes.values() if scope.setdefault("len", symbolic_len) is symbolic_len]
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        for scope in changed:
            del scope["len"]


def _noting_lines() -> contextlib.AbstractContextManager[object]:
    """Gives each node its line in the user's code. PyTorch's own traces omit all functions but `forward`."""
    create_node = fx.Graph.create_node

    def with_line(*args: Any, **kwargs: Any) -> fx.Node:
        node = create_node(*args, **kwargs)
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        node.meta["custom"] = {SOURCE_LINE: next((each for each in frames if is_users(each[0])), ())}
        return node

    return mock.patch.object(fx.Graph, "create_node", with_line)


def _trace(source: Source) -> ExportedProgram:
    args, kwargs = source.arguments({name: value.clone() for name, value in source.batch.items()})
    dims = torch.export.ShapesCollection()
    for name, value in zip(source.batch, (*args, *kwargs.values()), strict=True):
        is_text = name == "tokens" and source.is_text
        dims[value] = {0: Dim.AUTO, 1: Dim.AUTO} if is_text else {0: Dim.AUTO}
    with _tracing(source.module), _noting_lines():
        return torch.export.export(source.module, args, kwargs, dynamic_shapes=dims, strict=False)


def _traced_or_refused(source: Source) -> ExportedProgram:
    try:
        return _trace(source)
    except GuardOnDataDependentSymNode as error:
        raise data_dependence(source.origin_of(error)) from None
    except Exception as error:
        if "found a fake tensor" in str(error).lower():
            raise changed_state("a tensor through `.data`", source.origin_of(error)) from error
        cause = (str(error).strip() or "no message").splitlines()[0]
        raise ExportError(
            f"torch.export cannot trace the module: {type(error).__name__}: {cause}",
            "Write that part with tensor operators alone, or move it into the dataset.",
            source.origin_of(error),
        ) from error


def _batch_size_dependence(source: Source) -> ExportError:
    """It traces again, to find the first line after which the trace holds only for some sizes of batch."""
    traced: list[Any] = []

    def is_restricted() -> bool:
        return not all(map(_allows_any_batch, traced))

    def note_sizes(_: nn.Module, args: Any, kwargs: Any) -> None:
        traced.extend(value.shape[0] for value in (*args, *kwargs.values()))

    with source.module.register_forward_pre_hook(note_sizes, with_kwargs=True):
        origin = source.first_line_where(is_restricted, lambda: _trace(source))
    return ExportError(
        "what forward does depends on the number of samples, which differs from one plan to another",
        "Work on the whole batch with tensor operators, and take its size from x.shape[0] or leave it as -1.",
        origin,
    )


def _guards(size: Any) -> list[Any]:
    """The conditions on that size alone under which the module took the path that was traced."""
    guards = (size.shape_env.replace(guard.expr) for guard in size.shape_env.guards)
    return [guard for guard in guards if guard.free_symbols == {size.expr}]


def _conjunction(guards: list[Any], symbol: Any) -> Callable[[int], bool]:
    return lambda value: all(guard.xreplace({symbol: sympy.Integer(value)}) for guard in guards)


def _allows_any_batch(size: Any) -> bool:
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return False
    return all(map(_conjunction(_guards(size.node), size.node.expr), [*range(2, 66), 1 << 12]))


class _Inputs:
    """Makes the nodes for a program's placeholders."""

    def __init__(self, source: Source, program: ExportedProgram) -> None:
        self.source = source
        self.tensors: dict[str, Any] = {
            **program.constants,
            **dict(source.module.named_parameters(remove_duplicate=False)),
            **dict(source.module.named_buffers(remove_duplicate=False)),
        }
        self.made: dict[str, Node] = {}
        self.constants: dict[str, Tensor] = {}

    def of_state(self, target: str) -> Node:
        tensor = self.tensors[target]
        name = self.source.tensor_names.get(id(tensor))
        if isinstance(tensor, nn.Parameter) and name is None:
            raise ExportError(
                f"the parameter {self.source.name(target)} is not in the module's state_dict",
                "Remove the hook that renames it, as the trained weights return under those names.",
            )
        name = name or self.constant_name(target, tensor)
        args: dict[str, Any] = {"name": name}
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.numel() > 0:
            role = "trained" if tensor.requires_grad else "frozen"
            args = {"parameter": Parameter(name, tuple(tensor.shape), role)}
        op = "braid.constant" if "name" in args else "braid.weight"
        dtype = self.source.dtype if tensor.is_floating_point() else tensor.dtype
        return self.made.setdefault(name, Node(op, args, tuple(tensor.shape), dtype, Origin()))

    def constant_name(self, target: str, tensor: Tensor) -> str:
        """Equal constants, such as the mask that each layer has, share one."""
        for name, known in self.constants.items():
            if known.dtype == tensor.dtype and torch.equal(known, tensor):
                return name
        name = f"braid/{self.source.name(target)}"
        self.constants[name] = tensor.detach().clone()
        return name


def _field(name: str, shape: Shape, dtype: torch.dtype) -> Node:
    node = Node(
        "braid.field", {"name": name}, shape, dtype if dtype.is_floating_point else torch.int64, Origin()
    )
    return node if node.dtype == dtype else nodes.cast(node, dtype)


def _check_sizes(node: Node) -> None:
    for size in filter(sizes.is_symbolic, leaves([node.shape, *node.args.values()])):
        if not size.free_symbols <= {SAMPLES, POSITIONS}:
            raise data_dependence(node.origin)
        try:
            sizes.encoded(size)
        except sizes.UnsupportedSizeError:
            raise ExportError(
                f"forward computes the number {size} from the sizes, but Braid computes only integers from "
                "them",
                "Compute it in a tensor, as from torch.full((), x.shape[1]).",
                node.origin,
            ) from None


def _check_randomness(node: Node) -> None:
    if node.name in ("lstm", "gru", "rnn_relu", "rnn_tanh"):
        if node.args["dropout"] > 0 and node.args["train"] and node.args["num_layers"] > 1:
            raise unkeyed_randomness(
                f"the dropout between the layers of one {node.name.upper()}", node.origin
            )
        node.args["dropout"] = 0.0
        return
    # It may have been in place, with an overload that has no functional form.
    packets = [getattr(torch.ops.aten, name, None) for name in (node.name, f"{node.name}_")]
    tags = [tag for packet in packets if packet for each in packet for tag in getattr(packet, each).tags]
    if torch.Tag.nondeterministic_seeded in tags and node.name not in _KEYED:
        raise unkeyed_randomness(f"torch.{node.name}", node.origin)


def _check_operator(node: Node) -> None:
    if node.op == "braid.scalar":
        raise data_dependence(node.origin)
    if node.op.startswith("braid."):
        return
    if node.is_aten:
        _check_randomness(node)
    _check_sizes(node)
    if not node.is_aten or node.name not in allowed_operators() | _LOWERED or node.dtype.is_complex:
        raise ExportError(
            f"the operator {node.op} is not among those that Braid runs"
            + (", as it gives complex numbers" if node.dtype.is_complex else ""),
            "Write it with those in braid/operators.txt or, if it needs no parameter, compute it in the "
            "dataset.",
            node.origin,
        )


def _lengths(size: Any, source: Source) -> range:
    """The run of lengths around the sample's for which the module takes the path that was traced."""
    length = source.batch["tokens"].shape[1]
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return range(length, length + 1)
    symbol = size.node.expr
    # Slicing a table leaves the condition that the length is not all of it, though the slice holds for that
    # too.
    guards = [
        each
        for each in _guards(size.node)
        if not (each.is_Relational and each.rel_op == "!=" and each.lhs == symbol)
    ]
    holds = _conjunction(guards, symbol)
    most = source.details.max_positions or DEFAULT_MAX_POSITIONS
    # The tracer assumes at least 2 of any size.
    first = next((each + 1 for each in range(length, 1, -1) if not holds(each)), 1)
    return range(first, next((each for each in range(length, most + 1) if not holds(each)), most + 1))


def capture(source: Source) -> Capture:
    """Refuses a module that has an operator, a shape or control flow that the format lacks."""
    program = _traced_or_refused(source)
    if len(program.graph_signature.output_specs) != 1 or not program.call_spec.out_spec.is_leaf():
        raise ExportError(
            "forward does not return one tensor",
            "Wrap the module in one that returns only each sample's loss, or for the other tasks the logits.",
        )
    specs = program.graph_signature.input_specs
    examples = [each.meta["val"] for each in program.graph.nodes if each.op == "placeholder"]
    shapes = [
        each.shape for spec, each in zip(specs, examples, strict=True) if spec.kind == InputKind.USER_INPUT
    ]
    if not all(_allows_any_batch(shape[0]) for shape in shapes):
        raise _batch_size_dependence(source)
    symbols = {shape[0].node.expr: SAMPLES for shape in shapes}
    fields = {name: (tuple(each.shape[1:]), each.is_floating_point()) for name, each in source.batch.items()}
    positions = _lengths(shapes[0][1], source) if source.is_text else None
    if positions and isinstance(shapes[0][1], torch.SymInt) and not shapes[0][1].node.expr.is_number:
        symbols[shapes[0][1].node.expr] = POSITIONS
        fields["tokens"] = (POSITIONS,), False

    data = (_field(name, (SAMPLES, *shape), source.batch[name].dtype) for name, (shape, _) in fields.items())
    state = _Inputs(source, program)
    inputs = [
        next(data) if spec.kind == InputKind.USER_INPUT else state.of_state(str(spec.target))
        for spec in specs
    ]
    graph = convert(program.graph, inputs, symbols, source.name)
    for node in graph.nodes:
        _check_operator(node)
    return Capture(graph, fields, state.constants, positions)
