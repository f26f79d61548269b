"""Checks that a graph computes what its module does, and that no plan can change the result."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from braid.exporter.blocks import Block
from braid.exporter.errors import ExportError, Origin, mixed_samples, unkeyed_randomness
from braid.exporter.graph import Graph, Node, Split
from braid.exporter.probe import Probe, agree
from braid.exporter.reference import Reference
from braid.exporter.samples import sample_axis
from braid.exporter.sizes import SAMPLES
from braid.exporter.source import Batch, Source

_EXACT = 1e-9


def reference_on(
    batch: Batch, tensor: Callable[[str], Tensor], dtype: torch.dtype = torch.float64
) -> Reference:
    first = next(iter(batch.values()))
    return Reference(
        tensor, {"samples": len(first), "positions": first.shape[1] if first.dim() > 1 else 0}, batch, dtype
    )


def _generator_states() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def check_forward(source: Source) -> None:
    """The module must run on the sample, and draw nothing from Python's or NumPy's generator."""
    before = _generator_states()
    try:
        with torch.no_grad(), without_training(source):
            source.run(source.batch)
    except Exception as error:
        raise ExportError(
            f"forward fails on the sample: {type(error).__name__}: {error}",
            f"It is called with {', '.join(source.batch)}, each with "
            f"{len(next(iter(source.batch.values())))} samples.",
            source.origin_of(error),
        ) from error
    with torch.no_grad():
        source.run(source.batch)
        if (after := _generator_states()) != before:
            origin = source.first_line_where(
                lambda: _generator_states() != after, lambda: source.run(source.batch)
            )
            raise unkeyed_randomness("Python's or NumPy's generator", origin)


def check_result(graph: Graph, task: str) -> None:
    """Its shape must suit the task."""
    result = graph.outputs["result"]
    if not result.is_learned or not result.dtype.is_floating_point:
        raise ExportError("what forward returns depends on no parameter", "Return the loss.", result.origin)
    if not result.has_samples:
        raise mixed_samples(_first_without_samples(graph).origin)
    rank = 1 if task == "custom" else 3 if task.endswith("_lm") else 2
    if len(result.shape) != rank or result.shape[0] != SAMPLES:
        wanted = {
            1: "each sample's loss, as [samples]",
            2: "[samples, classes]",
            3: "[samples, positions, vocab]",
        }
        raise ExportError(
            f"forward returns {list(result.shape)}, but for the task {task} it must return {wanted[rank]}",
            "Average the loss over each sample's other dimensions or, for a module that returns logits, "
            "name its task.",
            result.origin,
        )


def _first_without_samples(graph: Graph) -> Node:
    return next((node for node in graph.nodes if node.fields and not node.has_samples), graph.nodes[-1])


def _last_sample(value: Tensor, node: Node, reference: Reference) -> Tensor | None:
    axis = sample_axis(node)
    if axis is None:
        return None
    stride = reference.size(axis[1])
    return torch.unflatten(value, axis[0], (-1, reference.symbols["samples"], stride)).select(axis[0] + 1, -1)


def _first_mixing(graph: Graph, together: Reference, alone: Reference) -> Node:
    """The first value in which the batch's last sample differs from that sample alone."""
    values: dict[Reference, dict[Node, Any]] = {together: {}, alone: {}}
    for node in graph.nodes:
        for reference, known in values.items():
            known[node] = reference.value(node, known)
        if not isinstance(values[alone][node], Tensor) or not (node.fields or node.uses_sizes):
            continue
        first, second = (
            _last_sample(known[node], node, reference) if node.has_samples else known[node]
            for reference, known in values.items()
        )
        is_same = first is not None and second is not None and agree(first.double(), second.double(), _EXACT)
        if not is_same:
            return node
    return graph.nodes[-1]


def check_independence(graph: Graph, source: Source, probe: Probe) -> None:
    """A sample's result must be the same in a batch as alone."""
    result = graph.outputs["result"]
    together = reference_on(source.batch, probe.tensor)
    alone = reference_on({name: value[-1:] for name, value in source.batch.items()}, probe.tensor)
    expected = together.value(result)[-1:]
    if not expected.isfinite().all():
        raise ExportError(
            "the result on the sample is not finite", "Pass a sample of real data.", result.origin
        )
    try:
        is_same = agree(alone.value(result), expected, _EXACT)
    except (RuntimeError, IndexError):
        is_same = False
    if not is_same:
        raise mixed_samples(_first_mixing(graph, together, alone).origin)
    if any(node.is_learned and node.fields and not node.has_samples for node in graph.nodes):
        raise mixed_samples(_first_without_samples(graph).origin)


def can_pack(graph: Graph, source: Source, probe: Probe) -> bool:
    """Whether samples that lie end to end in one row get the logits that they get apart."""
    result, lengths = graph.outputs["result"], probe.positions
    if not source.task.endswith("_lm") or not lengths or lengths[0] > 1 or result.uses_sizes:
        return False
    if "length" in {node.args["name"] for node in graph.nodes if node.name == "field"}:
        return False
    tokens = source.batch["tokens"]
    count, length = tokens.shape
    apart = reference_on({"tokens": tokens, "length": torch.full([count], length)}, probe.tensor)
    packed = reference_on({"tokens": tokens.view(1, -1)}, probe.tensor)
    packed.token_positions = torch.arange(length).repeat(count)
    expected = apart.value(result)
    try:
        return length > 1 and agree(packed.value(result).view(expected.shape), expected, _EXACT)
    except (RuntimeError, IndexError):
        return False


class _WithoutDropout(TorchFunctionMode):
    """For a module that applies it in eval mode too."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__name__", "") in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
            return args[0] if args else kwargs["input"]
        if func is functional.scaled_dot_product_attention:
            args = [0.0 if index == 4 else each for index, each in enumerate(args)]
            kwargs.pop("dropout_p", None)
        return func(*args, **kwargs)


@contextmanager
def without_training(source: Source) -> Iterator[None]:
    modes = {each: each.training for each in source.module.modules()}
    source.module.eval()
    try:
        with _WithoutDropout():
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def summed_loss(result: Tensor, targets: Tensor | None) -> Tensor:
    if targets is None:
        return result.sum()
    return functional.cross_entropy(result.flatten(0, -2), targets.flatten(), reduction="sum")


def _loss_of_blocks(blocks: list[Block], reference: Reference) -> Tensor:
    values: dict[str, Tensor] = {}
    for block in blocks:
        given = {node: values[node.args["name"]] for node in block.inputs}
        outputs = block.graph.outputs
        values |= dict(zip(outputs, reference.run(list(outputs.values()), given), strict=True))
    return values["loss"]


def _gradients(loss: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if loss.requires_grad:
        loss.backward()
    found = {
        name: torch.zeros(()) if each.grad is None else each.grad.to_dense()
        for name, each in parameters.items()
    }
    for each in parameters.values():
        each.grad = None
    return found


def check_blocks(
    blocks: list[Block], splits: list[Split], source: Source, batch: Batch, expected: Tensor, probe: Probe
) -> None:
    """Their loss must be `expected` and, unless the weights are streamed, have the same gradients."""
    reference = reference_on(batch, probe.tensor, source.dtype)
    reference.symbols = {**reference.symbols, **{("units", split.index): split.count for split in splits}}
    with torch.set_grad_enabled(not source.is_streamed):
        loss = _loss_of_blocks(blocks, reference)
    if not agree(loss.detach().double(), expected.detach().double(), 1e-3):
        raise ExportError(
            f"the exported graph gives a loss of {loss:.6g} on the sample, but the module in eval mode "
            f"{expected:.6g}",
            "Make forward a function of its arguments and parameters alone, which differs between training "
            "and eval mode only through dropout and BatchNorm.",
        )
    if source.is_streamed:
        return
    parameters = {source.name(name): each for name, each in source.module.named_parameters()}
    wanted, found = _gradients(expected, parameters), _gradients(loss, parameters)
    floor = 1e-4 * max(float(each.norm()) for each in wanted.values())
    for name in reversed(parameters):
        if (found[name] - wanted[name]).norm() > 1e-2 * wanted[name].norm() + floor:
            raise ExportError(
                f"the exported graph gives {name} another gradient than the module does",
                "Braid differentiates forward's operators, and runs no hook or autograd.Function's "
                "backward. Write the gradient with detach, as in x + (x.round() - x).detach().",
                Origin(name.rpartition(".")[0]),
            )
