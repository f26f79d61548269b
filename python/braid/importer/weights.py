"""Builds a model whose parameters take no memory, and reads their values one at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor

from braid.importer.conversion import convert
from braid.importer.errors import BadInput, refusing
from braid.importer.tensor_files import LazyTensor, quantized

WEIGHT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class StreamedModel:
    """`model` has real buffers and a real new head. Its other parameters are placeholders for `read`."""

    def __init__(
        self, skeleton: Any, config: Any, stored: dict[str, LazyTensor], *, may_add_head: bool, seed: int
    ) -> None:
        model_class = type(skeleton)
        wanted = skeleton.state_dict(keep_vars=True)
        tensors = convert(stored, skeleton)
        head = head_names(skeleton) if may_add_head else set()
        self.unused = sorted(tensors.keys() - wanted.keys())
        """The stored tensors that the model has no place for."""
        self._tensors = fitting_tensors(tensors, wanted, head)
        groups = tied_groups(wanted)
        absent = [name for group in groups if not self._tensors.keys() & group for name in group]
        self.new = [name for name in absent if name in head]
        """The tensors of a new head."""
        require_computable([name for name in absent if name not in head], skeleton)

        transformers.logging.disable_progress_bar()  # It would claim to be loading weights.
        with refusing(f"transformers cannot build this {model_class.__name__}"), torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.model = model_class.from_pretrained(
                None,
                config=config,
                state_dict=self._placeholders(groups, wanted),
                dtype=torch.float32,
                attn_implementation=exact_attention(skeleton),
            )
        self._state = self.model.state_dict(keep_vars=True)
        for group in tied_groups(self._state):
            if present := [name for name in group if name in self._tensors]:
                self._tensors |= dict.fromkeys(group, self._tensors[present[0]])

    def read(self, name: str) -> Tensor:
        """A tensor of the model's `state_dict`, in the type that the files have."""
        tensor: Tensor = self._tensors[name].read() if name in self._tensors else self._state[name].detach()
        return tensor

    def _placeholders(self, groups: list[list[str]], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
        """transformers does not tie tensors whose stored values differ, so their placeholders differ too."""
        values = {}
        for group in groups:
            present = [name for name in group if name in self._tensors]
            for index, name in enumerate(present):
                if not isinstance(wanted[name], torch.nn.Parameter):
                    values[name] = self._tensors[name].read()
                    continue
                differs = index > 0 and not self._are_equal(name, present[0])
                values[name] = torch.tensor(float(differs)).expand(wanted[name].shape)
        return values

    def _are_equal(self, first: str, second: str) -> bool:
        return torch.equal(self._tensors[first].read(), self._tensors[second].read())


def build_skeleton(model_class: Any, config: Any) -> Any:
    """A model that has only names and shapes."""
    with (
        refusing(f"transformers cannot build a {model_class.__name__} from this config"),
        torch.device("meta"),
    ):
        return model_class(copy.deepcopy(config))


def tied_groups(state: dict[str, Tensor]) -> list[list[str]]:
    """Each tensor's names."""
    groups = defaultdict(list)
    for name, tensor in state.items():
        groups[id(tensor)].append(name)
    return list(groups.values())


def head_names(skeleton: Any) -> set[str]:
    """What is outside the base model, and what the stored class leaves out of it, such as a pooler."""
    prefix = f"{skeleton.base_model_prefix}."
    base = set(skeleton.base_model.state_dict())
    stored_class = getattr(transformers, (skeleton.config.architectures or [""])[0], None)
    if getattr(stored_class, "config_class", None) is type(skeleton.config):
        base &= set(build_skeleton(stored_class, skeleton.config).base_model.state_dict())
    return set(skeleton.state_dict()) - {prefix + name for name in base}


def fitting_tensors(
    tensors: dict[str, LazyTensor], wanted: dict[str, Tensor], head: Collection[str]
) -> dict[str, LazyTensor]:
    """Those that the model has, without the parts of a head for another number of classes."""
    fitting = {}
    for name in filter(tensors.__contains__, wanted):
        stored = tensors[name].meta
        if wanted[name].requires_grad and stored.dtype not in WEIGHT_TYPES:
            raise quantized(name, stored.dtype)
        if stored.shape == wanted[name].shape:
            fitting[name] = tensors[name]
        elif name not in head:
            raise BadInput(
                f"the tensor {name} has the shape {list(stored.shape)}, but the config gives it "
                f"{list(wanted[name].shape)}; use the config that was saved with these weights"
            )
    return fitting


def require_computable(absent: list[str], skeleton: Any) -> None:
    """Files may lack only what transformers computes: masks, counters, and what the class lists."""
    patterns = skeleton._keys_to_ignore_on_load_missing or ()
    state = skeleton.state_dict()
    missing = [
        name
        for name in absent
        if state[name].is_floating_point() and not any(re.search(pattern, name) for pattern in patterns)
    ]
    if missing:
        raise BadInput(
            f"the model's files lack {some_of(missing)}, which a {type(skeleton).__name__} needs; "
            "use complete files, or the --task that they were saved for"
        )


def some_of(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"


def exact_attention(skeleton: Any) -> str | None:
    """None is transformers' default, which is sdpa where a model has it. That ignores a cap on the scores."""
    has_soft_cap = any(
        re.search("att.*soft_?cap", key) and value
        for key, value in skeleton.config.get_text_config().to_dict().items()
    )
    return "eager" if has_soft_cap else None
