"""A user's module and sample, as the exporter runs them."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from braid.exporter.details import TASKS, Details
from braid.exporter.errors import ExportError, Origin, is_users

Batch: TypeAlias = dict[str, Tensor]
#: Gives a tensor of the `state_dict` by its name.
Weights: TypeAlias = Callable[[str], Tensor]

#: With fewer than two, torch.export would fix the batch's size.
BATCH_SIZE = 3


def _checked_sample(sample: Mapping[str, Tensor], task: str) -> Batch:
    advice = 'Pass a dict of tensors whose first dimension counts samples, such as {"x": x[:2], "y": y[:2]}.'
    if task != "custom" and task not in TASKS:
        raise ExportError(f"there is no task {task!r}", f"Use one of custom, {', '.join(TASKS)}.")
    if not isinstance(sample, Mapping) or not sample:
        raise ExportError(f"the sample is {type(sample).__name__} {sample!r:.60}", advice)
    for name, value in sample.items():
        if not isinstance(value, Tensor) or value.dim() == 0 or value.numel() == 0 or value.is_complex():
            raise ExportError(f"the sample's {name!r} is {value!r:.60}", advice)
    if len({len(value) for value in sample.values()}) > 1:
        shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in sample.items())
        raise ExportError(f"the sample's tensors differ in their first dimension: {shapes}", advice)
    names = TASKS[task][0] if task in TASKS else tuple(sample)
    if len(names) != len(sample):
        raise ExportError(
            f"the sample has {', '.join(sample)}, but for {task} forward takes {' and '.join(names)}",
            "Leave the targets out: Braid adds them, and the loss.",
        )
    return {name: value.detach().cpu() for name, value in zip(names, sample.values(), strict=True)}


def _variation(sample: Tensor, number: int) -> Tensor:
    """Another sample with values in the same range."""
    if sample.dim() > 0:
        sample = sample.roll(number, -1)
    return sample * (1 - 0.2 * number) if sample.is_floating_point() else sample


class Source:
    def __init__(
        self,
        module: nn.Module,
        sample: Mapping[str, Tensor],
        task: str,
        details: Details,
        weights: Weights | None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise ExportError(f"the model is a {type(module).__name__}", "Pass a torch.nn.Module.")
        self.module = module
        self.task = task
        self.is_text = task in TASKS and "tokens" in TASKS[task][0]
        self.details = details
        #: The module's own parameters have no values then.
        self.is_streamed = weights is not None
        self._weights = weights
        self._originals: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self.module_names = {id(each): self.name(name) for name, each in module.named_modules()}
        self.state = {
            self.name(name): value
            for name, value in module.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }
        for name, value in self.state.items():
            if nn.parameter.is_lazy(value) or value.is_meta:
                raise ExportError(
                    f"{name} has no values yet", "Initialise the module, or run it once, first."
                )
        #: Each tensor's first name, by its id. Tied tensors have several.
        self.tensor_names = {id(value): name for name, value in reversed(self.state.items())}
        is_double = any(each.dtype == torch.float64 for each in module.parameters())
        self.dtype = torch.float64 if is_double else torch.float32
        self.batch = {name: self._filled(value) for name, value in _checked_sample(sample, task).items()}
        if task == "custom":
            # A dataset's tuples are matched with the fields in order.
            order = [name for name in inspect.signature(module.forward).parameters if name in self.batch]
            self.batch = {name: self.batch[name] for name in (*order, *self.batch)}

    def _filled(self, field: Tensor) -> Tensor:
        rows = list(field[:BATCH_SIZE])
        rows += [_variation(field[0], number) for number in range(len(rows), BATCH_SIZE)]
        return torch.stack(rows).to(self.dtype if field.is_floating_point() else field.dtype)

    def name(self, full_name: str) -> str:
        prefix = self.details.prefix
        return "" if f"{full_name}." == prefix else full_name.removeprefix(prefix)

    def tensor(self, name: str) -> Tensor:
        """The value of a tensor of the `state_dict`."""
        if self._weights is not None and isinstance(self.state[name], nn.Parameter):
            return self._weights(name)
        return self.state[name]

    def arguments(self, batch: Batch) -> tuple[tuple[Tensor, ...], Batch]:
        """Those of `forward`: positional, and by name."""
        return ((), batch) if self.task == "custom" else (tuple(batch.values()), {})

    def run(self, batch: Batch) -> Any:
        args, kwargs = self.arguments({name: value.clone() for name, value in batch.items()})
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def working_copy(self) -> Iterator[None]:
        """Within this, the module trains on copies of its tensors, on the CPU in fp32 or fp64.

        Afterwards it is as it was, whatever `forward` has done.
        """
        tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, table.copy())
            for each in self.module.modules()
            for table in (vars(each), each._parameters, each._buffers)
        ]
        parameters = [] if self.is_streamed else list(self.module.parameters())
        self._originals = [(each, each.data, each.grad) for each in (*parameters, *self.module.buffers())]
        try:
            for tensor, value, _ in self._originals:
                tensor.grad = None
                tensor.data = value.to(
                    "cpu", self.dtype if value.is_floating_point() else value.dtype, copy=True
                )
            self._start_training()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                yield
        finally:
            for tensor, value, gradient in self._originals:
                tensor.grad = None
                tensor.data = value
                tensor.grad = gradient
            for table, entries in tables:
                table.clear()
                table.update(entries)

    def _start_training(self) -> None:
        """A module that is training may keep some parts in eval mode on purpose."""
        if self.module.training:
            return
        self.module.train()
        if name := self.changed_parameter():
            raise ExportError(f"train() changes the parameter {name}", "Call it before the export.")

    def changed_parameter(self) -> str | None:
        """The name of one whose copy no longer has its values."""
        for tensor, value, _ in self._originals:
            is_named = isinstance(tensor, nn.Parameter) and id(tensor) in self.tensor_names
            if is_named and not torch.equal(tensor.nan_to_num(), value.to(tensor).nan_to_num()):
                return self.tensor_names[id(tensor)]
        return None

    def vary_uniform_parameters(self) -> None:
        """In the working copy. A layer of zeros would hide from the checks what comes before it."""
        generator = torch.Generator().manual_seed(0)
        for each in self.module.parameters():
            if each.is_floating_point() and each.numel() > 0 and each.min() == each.max():
                each.data += 0.1 * torch.rand(each.shape, generator=generator)

    def origin_of(self, error: BaseException) -> Origin:
        return Origin.of_frames(traceback.walk_tb(error.__traceback__), self.module_names)

    def first_line_where(self, has_happened: Callable[[], bool], action: Callable[[], object]) -> Origin:
        """Runs `action`, and finds the line of the module's code during which something first happens."""
        found = Origin()
        is_final = False

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            nonlocal found, is_final
            if not is_users(frame.f_code.co_filename) or (is_final := is_final or has_happened()):
                return None
            if event == "line" and id(frame.f_locals.get("self")) in self.module_names:
                found = Origin.of_frames([(frame, frame.f_lineno)], self.module_names)
            return on_line

        earlier = sys.gettrace()
        sys.settrace(on_line)
        try:
            with contextlib.suppress(Exception):
                action()
        finally:
            sys.settrace(earlier)
        return found
