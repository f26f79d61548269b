"""Compares the exported blocks with their module, on the sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from braid.exporter.blocks import Block
from braid.exporter.details import TASKS
from braid.exporter.errors import ExportError, Origin
from braid.exporter.graph import Graph, Split
from braid.exporter.probe import Probe, agree
from braid.exporter.reference import Reference, reference_on
from braid.exporter.source import Batch, Source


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
def _without_training(source: Source) -> Iterator[None]:
    modes = {each: each.training for each in source.module.modules()}
    try:
        # Not through eval(), which a module may override to change its weights.
        for each in modes:
            each.training = False
        with _WithoutDropout():
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _summed_loss(result: Tensor, targets: Tensor | None) -> Tensor:
    if targets is None:
        return result.sum()
    return functional.cross_entropy(result.flatten(0, -2), targets.flatten(), reduction="sum")


def expected_loss(graph: Graph, source: Source, probe: Probe) -> tuple[Batch, Tensor]:
    """The sample, with targets if the task has them, and the module's loss on it."""
    batch = dict(source.batch)
    if source.is_streamed:
        result = reference_on(batch, probe.tensor, source.dtype).value(graph.outputs["result"])
    else:
        with torch.enable_grad(), _without_training(source):
            result = source.run(batch)
    targets = None
    if source.task in TASKS:
        targets = torch.randint(
            result.shape[-1], result.shape[:-1], generator=torch.Generator().manual_seed(0)
        )
        batch[TASKS[source.task][1]] = targets
    with torch.enable_grad():
        return batch, _summed_loss(result, targets)


def _loss_of_blocks(blocks: list[Block], splits: list[Split], reference: Reference) -> Tensor:
    reference.symbols = {**reference.symbols, **{("units", split.index): split.count for split in splits}}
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
    with torch.set_grad_enabled(not source.is_streamed):
        loss = _loss_of_blocks(blocks, splits, reference_on(batch, probe.tensor, source.dtype))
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


def needs_fp32(
    blocks: list[Block], splits: list[Split], source: Source, batch: Batch, expected: Tensor, probe: Probe
) -> bool:
    """Whether rounding to bf16 changes the loss by a tenth, or a cross-entropy by a tenth for each target."""
    reference = reference_on(batch, probe.tensor, torch.float32)
    reference.rounding = torch.bfloat16
    change = (_loss_of_blocks(blocks, splits, reference) - expected).abs()
    scale = batch[TASKS[source.task][1]].numel() if source.task in TASKS else expected.abs()
    return not change <= 0.1 * scale
