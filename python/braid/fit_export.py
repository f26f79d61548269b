"""Exports a module for `braid.fit`, with a sample from its dataset."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from braid.data.channel import Refusal
from braid.data.lookup import MapDataset
from braid.data.samples import ModelInputs, read_sample, values_of
from braid.data.values import as_numbers, require_numbers, take
from braid.exporter.details import TASKS, Details
from braid.exporter.export import export
from braid.exporter.report import Report

Result = TypeVar("Result")
NO_LIMIT = 1 << 31
NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class ByPosition(nn.Module):
    """Lets a module whose arguments have no names be called with named fields."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def forward(self, **fields: Tensor) -> Any:
        return self.module(*fields.values())


def export_for(
    module: nn.Module, datasets: Sequence[MapDataset], folder: Path, task: str, sequence: int | None
) -> Report:
    """The first dataset gives the sample. Text may be `sequence` long, or else as long as any sample is."""
    if task == "custom":
        return export_custom(module, datasets[0], folder)
    if task not in TASKS:
        raise ValueError(f"there is no task {task!r}; use one of custom, {', '.join(TASKS)}")
    model = ModelInputs(task, sequence=sequence or NO_LIMIT)
    field = TASKS[task][0][0]

    def input_of(dataset: MapDataset, index: int) -> Tensor:
        return torch.tensor(read(dataset, index, lambda sample: read_sample(sample, model)[0][field]))

    if field == "images":
        return export(module, {field: input_of(datasets[0], 0)[None]}, folder, task=task)
    counts = [min(len(each), 16) if sequence else len(each) for each in datasets]
    rows = (
        input_of(each, index) for each, count in zip(datasets, counts, strict=True) for index in range(count)
    )
    longest = max(rows, key=len)
    sample = {"tokens": longest[None], "length": torch.tensor([len(longest)])}
    details = Details(max_positions=sequence or len(longest))
    return export(module, {name: sample[name] for name in TASKS[task][0]}, folder, task=task, details=details)


def read(dataset: MapDataset, index: int, convert: Callable[[Any], Result]) -> Result:
    try:
        return convert(dataset[index])
    except Refusal as refusal:
        raise ValueError(f"sample {index} {refusal}") from None


def export_custom(module: nn.Module, dataset: MapDataset, folder: Path) -> Report:
    first = dataset[0]
    parameters = inspect.signature(module.forward).parameters
    details = Details()
    if isinstance(first, Mapping):
        names = keys_for(first, parameters)
    else:
        names = positional_names(len(values_of(first)), module)
        if not all(name in parameters and parameters[name].kind in NAMED_KINDS for name in names):
            module, details = ByPosition(module), Details(name=type(module).__name__, prefix="module.")
    rows = [
        read(dataset, index, lambda sample: tensors_of(sample, names))
        for index in range(min(3, len(dataset)))
    ]
    for index, row in enumerate(rows):
        for name in names:
            if row[name].shape != rows[0][name].shape:
                raise ValueError(
                    f'"{name}" has the shape {list(rows[0][name].shape)} in sample 0 and '
                    f"{list(row[name].shape)} in sample {index}, but all must have one shape; pad or resize "
                    "them, or for text set `task`"
                )
    return export(
        module, {name: torch.stack([row[name] for row in rows]) for name in names}, folder, details=details
    )


def keys_for(sample: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    """Those that `forward` takes. The engine lists the others as unused."""
    named = [name for name, each in parameters.items() if each.kind in NAMED_KINDS]
    required = [name for name in named if parameters[name].default is inspect.Parameter.empty]
    if missing := [name for name in required if name not in sample]:
        raise ValueError(
            f"forward takes {', '.join(missing)}, but sample 0 has the keys {', '.join(map(str, sample))}; "
            "name them after its arguments, or set `task` if it returns logits"
        )
    takes_any = any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters.values())
    return [
        key for key, value in sample.items() if key in named or (takes_any and as_numbers(value) is not None)
    ]


def positional_names(count: int, module: nn.Module) -> list[str]:
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*range(count))
    except TypeError:
        raise ValueError(
            f"a sample has {count} value{'s' * (count != 1)}, but the module has forward{signature}. It must "
            'take them all and return each sample\'s loss, as F.cross_entropy(logits, y, reduction="none") '
            'does. If it maps images to logits, pass task="image_classification"'
        ) from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        names += [f"{name}{place}" for place in value] if isinstance(value, tuple) else [name]
    return names


def tensors_of(sample: Any, names: Iterable[str]) -> dict[str, Tensor]:
    """In their own types, as `forward` may rely on a mask's being Boolean."""
    named = dict(sample) if isinstance(sample, Mapping) else dict(zip(names, values_of(sample), strict=False))
    tensors = {}
    for name in names:
        _, value = take(named, name)
        require_numbers(name, value)
        tensors[name] = value if isinstance(value, Tensor) else torch.tensor(np.array(value))
    return tensors
