"""The exporter's passes, in order."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from braid.exporter import comparison, gradients, independence, linear, simplify
from braid.exporter.activations import lower_activations
from braid.exporter.attention import lower_attention
from braid.exporter.blocks import cut_into_blocks
from braid.exporter.capture import Capture, capture
from braid.exporter.details import TASKS, Details
from braid.exporter.document import FORMAT_VERSION, ParameterTable, block_entry, module_of
from braid.exporter.folder import check_destination, local_folder, write_folder
from braid.exporter.fusion import fuse_within_block, stack_projections
from braid.exporter.graph import Graph, Split
from braid.exporter.layers import lower_embeddings, lower_layers, name_sites
from braid.exporter.loss import add_loss
from braid.exporter.masks import Padding
from braid.exporter.norms import lower_norms
from braid.exporter.precision import choose_types
from braid.exporter.probe import Probe
from braid.exporter.reference import reference_on
from braid.exporter.report import Report
from braid.exporter.side_effects import check_forward
from braid.exporter.source import Source, Weights
from braid.exporter.tensor_parallel import derive_tensor_parallelism


def _lower(graph: Graph, probe: Probe, source: Source) -> None:
    """Replaces the other plain operators with Braid's layers."""
    simplify.find_positions(graph, probe)
    simplify.merge_equal_constants(graph)
    simplify.merge_views(graph, probe)
    lower_norms(graph, probe)
    lower_activations(graph, probe)
    has_lengths = source.is_text and "length" in source.batch
    is_ignored = functools.cache(lambda: independence.ignores_padding(graph, source, probe))
    lower_attention(graph, probe, Padding(is_ignored) if has_lengths else None)
    lower_layers(graph)
    simplify.merge_views(graph, probe)
    simplify.keep_samples_first(graph)
    linear.slice_outputs_first(graph, probe)
    linear.separate_fused_layers(graph)
    name_sites(graph)


def _blank_values(graph: Graph, source: Source, probe: Probe) -> dict[str, int]:
    """What the engine fills each integer field with to profile a block. A length of zero, say, may not run.

    The sample's own numbers come last, as the graph of one module should be the same for any sample.
    """
    first = {name: value[:1] for name, value in source.batch.items()}
    integers = {name: value.long() for name, value in first.items() if not value.is_floating_point()}
    for number in (1, 0) if integers else ():
        filled = {name: torch.full_like(value, number) for name, value in integers.items()}
        with contextlib.suppress(RuntimeError, IndexError):
            reference_on(first | filled, probe.tensor, source.dtype).value(graph.outputs["result"])
            return dict.fromkeys(integers, number)
    return {name: int(value.max()) for name, value in integers.items()}


def _describe_task(source: Source, captured: Capture, probe: Probe) -> dict[str, Any]:
    details, task, result = source.details, source.task, captured.graph.outputs["result"]
    fields = dict(captured.fields)
    entries: dict[str, Any] = {"name": details.name or type(source.module).__name__, "task": task}
    if task in TASKS:
        fields[TASKS[task][1]] = result.shape[1:-1], False
        entries["vocab" if task.endswith("_lm") else "classes"] = result.shape[-1]
    if task == "sequence_classification":
        tables = [
            node for node in captured.graph.nodes if node.name == "embedding" and "tokens" in node.fields
        ]
        entries["vocab"] = max((node.args["weight"].shape[0] for node in tables), default=1 << 31)
    if details.pad_token is not None:
        entries["pad_token"] = details.pad_token
    if details.labels:
        entries["labels"] = list(details.labels)
    entries["fields"] = [
        {"name": name, "shape": ["positions"] if source.is_text and shape else list(shape), "real": is_real}
        for name, (shape, is_real) in fields.items()
    ]
    blanks = _blank_values(captured.graph, source, probe) if task == "custom" else {}
    for entry in entries["fields"]:
        if entry["name"] in blanks:
            entry["blank"] = blanks[entry["name"]]
    return entries


def _document(source: Source, captured: Capture, probe: Probe) -> dict[str, Any]:
    graph = captured.graph
    independence.check_result(graph, source.task)
    document = {"format": "braid-graph", "version": FORMAT_VERSION, **_describe_task(source, captured, probe)}
    # These come first, as they let the reference work without a wide copy of a whole weight.
    linear.separate_sliced_weights(graph)
    linear.lower_linear_layers(graph)
    lower_embeddings(graph)
    batch, expected = comparison.expected_loss(graph, source, probe)

    _lower(graph, probe, source)
    independence.check_independence(graph, source, probe)
    packs = independence.can_pack(graph, source, probe)
    gradients.freeze_unreached_parameters(graph)
    gradients.keep_statistics_moving(graph)
    splits: list[Split] = []
    add_loss(graph, source.task, probe, splits)
    replicated = derive_tensor_parallelism(graph, splits)
    stack_projections(graph)
    blocks = cut_into_blocks(graph, source, packs)
    for block in blocks:
        fuse_within_block(block.graph, probe)
        choose_types(block.graph)
    comparison.check_blocks(blocks, splits, source, batch, expected, probe)

    table = ParameterTable(blocks)
    if probe.positions:
        document["positions"] = [probe.positions[0], probe.positions[-1]]
    first_names = {name: source.tensor_names[id(value)] for name, value in source.state.items()}
    return document | {
        "packs": packs,
        "needs_fp32": comparison.needs_fp32(blocks, splits, source, batch, expected, probe),
        "splits": [
            {key: value for key, value in asdict(split).items() if key != "index"} for split in splits
        ],
        "parameters": [table.entry(parameter) for parameter in table.names],
        "aliases": {name: first for name, first in first_names.items() if name != first},
        "blocks": [block_entry(block, table) for block in blocks],
        "replicated": [
            {"name": module_of(parameter), "elements": math.prod(parameter.shape), "reason": reason}
            for parameter, reason in replicated.items()
        ],
    }


def export(
    module: nn.Module,
    sample: Mapping[str, Tensor],
    folder: str | os.PathLike[str],
    *,
    task: str = "custom",
    details: Details | None = None,
    weights: Weights | None = None,
) -> Report:
    """Writes `module` into `folder`, for a job's `model.from`. The module is left as it was.

    `sample` has tensors whose first dimension counts samples, and `module(**sample)` returns each one's loss.
    With another `task`, the module takes the sample's tensors in order and returns logits, and Braid adds the
    loss.

    If `weights` is given, it reads each parameter by its name in the `state_dict`, and the module's own need
    no values.

    Raises `ExportError` for a module whose result could depend on the parallel plan, or that Braid cannot
    run.
    """
    path = local_folder(folder)
    check_destination(path)
    source = Source(module, sample, task, details or Details(), weights)
    with source.working_copy():
        if not source.is_streamed:
            check_forward(source)
            source.vary_uniform_parameters()
        captured = capture(source)

        def tensor(name: str) -> Tensor:
            return captured.constants[name] if name in captured.constants else source.tensor(name)

        with torch.no_grad():
            document = _document(source, captured, Probe(tensor, captured.positions))

    trained = list(dict.fromkeys(each["tensor"] for each in document["parameters"]))
    nodes = (node for block in document["blocks"] for node in block["nodes"])
    read = [node["args"]["name"] for node in nodes if node["op"] == "braid.constant"]
    stored = {*trained, *document["aliases"]}
    unchanged = [name for name in source.state if name not in stored]
    write_folder(path, document, trained, list(dict.fromkeys([*read, *unchanged])), tensor)
    return Report(path, document)
