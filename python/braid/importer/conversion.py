"""Renames and converts the tensors of a model's files as `from_pretrained` does, but only on demand."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from braid.importer.errors import refusing
from braid.importer.tensor_files import LazyTensor


@dataclass
class Conversion:
    """One use of a converter, such as the stacking of one layer's experts."""

    model: Any
    converter: Any
    first_target: str
    sources: list[tuple[str, str, LazyTensor]]
    """Each with its name, and the converter's pattern that it matches."""

    def run(self, value_of: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern, tensor in self.sources:
            converter.add_tensor(self.first_target, name, pattern, functools.partial(value_of, tensor))
        with refusing(f"cannot compute {self.first_target} from the tensors in the model's files"):
            results = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def read(self, target: str) -> Tensor:
        return self.run(lambda tensor: tensor.read())[target].contiguous()

    def targets(self) -> dict[str, LazyTensor]:
        metas = self.run(lambda tensor: tensor.meta)
        return {name: LazyTensor(meta, functools.partial(self.read, name)) for name, meta in metas.items()}


def convert(stored: dict[str, LazyTensor], model: Any) -> dict[str, LazyTensor]:
    """The stored tensors under the names of the model's `state_dict`. Those that it lacks keep their own."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    converter_of = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    wanted = model.state_dict()

    tensors: dict[str, LazyTensor] = {}
    sources: dict[str, list[tuple[str, str, LazyTensor]]] = defaultdict(list)
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
        if target not in wanted:
            tensors[name] = stored[name]
        elif pattern is None:
            tensors[target] = stored[name]
        else:
            sources[target].append((name, pattern, stored[name]))
    for target, group in sources.items():
        tensors |= Conversion(model, converter_of[group[0][1]], target, group).targets()
    return tensors
