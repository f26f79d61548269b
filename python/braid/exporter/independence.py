"""Checks that each sample has a result of its own, so that no division of the batch can change it."""

from typing import Any

import torch
from torch import Tensor

from braid.exporter.errors import ExportError, mixed_samples
from braid.exporter.graph import Graph, Node
from braid.exporter.probe import Probe, agree
from braid.exporter.reference import Reference, reference_on
from braid.exporter.samples import sample_axis
from braid.exporter.sizes import POSITIONS, SAMPLES
from braid.exporter.source import Source

_EXACT = 1e-9
_PACKED_LENGTH = 64


def check_result(graph: Graph, task: str) -> None:
    """Its shape must suit the task."""
    result = graph.outputs["result"]
    if not result.is_learned or not result.dtype.is_floating_point:
        raise ExportError("what forward returns depends on no parameter", "Return the loss.", result.origin)
    if not result.has_samples:
        raise mixed_samples(_first_without_samples(graph).origin)
    if result.shape.count(SAMPLES) > 1:
        raise ExportError(
            f"forward returns {list(result.shape)}, which pairs each sample with every other",
            "Tensors of the shapes [samples, 1] and [samples] have probably been broadcast. Squeeze the "
            "first.",
            next(node for node in graph.nodes if node.shape.count(SAMPLES) > 1).origin,
        )
    if task == "custom" and result.shape == (SAMPLES, 1):
        return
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
    """Each sample's result must be the same in a batch as alone."""
    result = graph.outputs["result"]
    expected = reference_on(source.batch, probe.tensor).value(result)
    if not expected.isfinite().all():
        raise ExportError(
            "the result on the sample is not finite", "Pass a sample of real data.", result.origin
        )
    # A pass over streamed weights takes minutes.
    for back in range(1 if source.is_streamed else len(expected)):
        batch = {name: value.roll(back, 0) for name, value in source.batch.items()}
        alone = reference_on({name: value[-1:] for name, value in batch.items()}, probe.tensor)
        try:
            is_same = agree(alone.value(result), expected.roll(back, 0)[-1:], _EXACT)
        except (RuntimeError, IndexError):
            is_same = False
        if not is_same:
            raise mixed_samples(_first_mixing(graph, reference_on(batch, probe.tensor), alone).origin)
    # A maximum over the batch, say, is the same for some samples.
    if any(node.fields and not node.has_samples for node in graph.nodes):
        raise mixed_samples(_first_without_samples(graph).origin)


def ignores_padding(graph: Graph, source: Source, probe: Probe) -> bool:
    """Whether the result on padded text is the same if the module is not told where the padding starts."""
    tokens = source.batch["tokens"].clone()
    count, length = tokens.shape
    tokens[:, length // 2 :] = source.details.pad_token or 0
    told, untold = (
        reference_on({"tokens": tokens, "length": torch.full([count], each)}, probe.tensor)
        for each in (length // 2, length)
    )
    result = graph.outputs["result"]
    return length > 1 and agree(told.value(result), untold.value(result), _EXACT)


def can_pack(graph: Graph, source: Source, probe: Probe) -> bool:
    """Whether samples that lie end to end in one row get the logits that they get apart."""
    result, lengths = graph.outputs["result"], probe.positions
    if not source.task.endswith("_lm") or not lengths or lengths[0] > 1 or result.uses_sizes:
        return False
    if "length" in {node.args["name"] for node in graph.nodes if node.name == "field"}:
        return False
    # A packed row has a mask for each token, so none can have one for each sample.
    masks = [node.shape for node in graph.nodes if node.op == "braid.dropout"]
    if any(len(shape) != 3 or shape[:2] != (SAMPLES, POSITIONS) for shape in masks):
        return False
    tokens = source.batch["tokens"][:, :_PACKED_LENGTH]
    count, length = tokens.shape
    apart = reference_on({"tokens": tokens, "length": torch.full([count], length)}, probe.tensor)
    packed = reference_on({"tokens": tokens.reshape(1, -1)}, probe.tensor)
    packed.token_positions = torch.arange(length).repeat(count)
    expected = apart.value(result)
    try:
        return length > 1 and agree(packed.value(result).view(expected.shape), expected, _EXACT)
    except (RuntimeError, IndexError):
        return False
