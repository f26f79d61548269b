"""Replaces the idioms of transformers that cannot be exported with others that compute the same."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations.moe import ExpertsInterface

from braid.importer.errors import BadInput

DENSE_EXPERTS = "braid_dense"
# Each chooses another way to compute the same, which a graph of plain operators cannot hold.
SWITCHES = ("gradient_checkpointing", "use_associative_scan")


def make_exportable(model: Any) -> None:
    """Changes the model in place. Its `state_dict` stays the same."""
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("DropPath") and hasattr(module, "drop_prob"):
            model.set_submodule(name, StochasticDepth(module.drop_prob or 0.0))
        for switch in SWITCHES:
            if getattr(module, switch, False):
                setattr(module, switch, False)
        if hasattr(module, "rope_type"):
            module.rope_type = with_fixed_frequencies(module.rope_type)
        if has_experts(module):
            module.config._experts_implementation = DENSE_EXPERTS
        if hasattr(module, "config"):
            module.config.use_cache = False
            module.config.return_dict = True


class StochasticDepth(nn.Module):
    """Drops whole samples of a residual branch, by a dropout, which the engine keys."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        if self.rate == 0:
            return branch
        ones = branch.new_ones(branch.size(0), *[1] * (branch.dim() - 1))
        return branch * nn.functional.dropout(ones, self.rate, self.training)


def with_fixed_frequencies(rope_type: Any) -> Any:
    """These kinds keep their first frequencies up to `sequence_limit`, but test the length at each call."""
    if isinstance(rope_type, dict):
        return {layers: with_fixed_frequencies(kind) for layers, kind in rope_type.items()}
    return "default" if rope_type in ("dynamic", "longrope") else rope_type


def has_experts(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` made it."""
    return all(hasattr(module, name) for name in ("config", "has_gate", "has_bias", "is_transposed"))


def dense_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Runs every expert on every token, with a weight of zero where the router did not choose it.

    No shape then depends on the data. transformers' own `batched_mm` achieves that by copying an expert's
    matrices for each token, which takes too much memory for any real model.
    """

    def project(inputs: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        outputs: Tensor = inputs @ (weight if experts.is_transposed else weight.mT)
        return outputs + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else outputs

    if experts.has_gate:
        activations = experts._apply_gate(project(hidden_states[None], "gate_up_proj"))
    else:
        activations = experts.act_fn(project(hidden_states[None], "up_proj"))
    outputs = project(activations, "down_proj")  # [experts, tokens, features]
    is_chosen = top_k_index == torch.arange(outputs.size(0), device=outputs.device)[:, None, None]
    weights = (top_k_weights * is_chosen).sum(-1, keepdim=True)
    return (outputs * weights).sum(0).to(hidden_states.dtype)


ExpertsInterface.register(DENSE_EXPERTS, dense_experts)


class LayerDropDraw:
    """Stands for `torch.rand([])` in the test `torch.rand([]) < layerdrop`."""

    def __lt__(self, rate: float) -> bool:
        if rate > 0:
            raise BadInput(
                f"the model skips whole layers at random, at a rate of {rate}, which a fixed graph "
                "cannot do; set the config's layer drop to 0, as in --set layerdrop=0"
            )
        return False


@contextlib.contextmanager
def without_layer_drop() -> Iterator[None]:
    """Models draw the number even at a rate of 0, and export would take that for a data-dependent branch."""
    rand = torch.rand

    def draw(*arguments: Any, **options: Any) -> Any:
        return LayerDropDraw() if arguments == ([],) else rand(*arguments, **options)

    with mock.patch.object(torch, "rand", draw):
        yield


@contextlib.contextmanager
def without_vmap() -> Iterator[None]:
    """transformers builds a model's own kinds of mask with torch.vmap, but can also do it by broadcasting."""
    sdpa_mask = masking_utils.sdpa_mask

    def broadcast_mask(*arguments: Any, **options: Any) -> Any:
        options["use_vmap"] = False
        return sdpa_mask(*arguments, **options)

    with (
        mock.patch.object(masking_utils, "sdpa_mask", broadcast_mask),
        mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, sdpa=broadcast_mask),
    ):
        yield
