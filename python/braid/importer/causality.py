"""transformers lists some models as causal whose tokens see later ones, and whose loss would mean nothing."""

from typing import Any

import torch
from torch import Tensor

from braid.importer.errors import BadInput, refusing

POSITIONS = 4


def require_causal(model: Any) -> None:
    """Unless its attention says that it is causal, the model is run on two texts that differ at the end."""
    if any(getattr(module, "is_causal", False) is True for module in model.modules()):
        return
    generator = torch.Generator().manual_seed(0)
    body = model.base_model
    weights = {name: noise(weight.shape, generator) for name, weight in body.named_parameters()}
    vocab = model.config.get_text_config().vocab_size
    tokens = (torch.arange(POSITIONS) + vocab // 2).repeat(2, 1)
    tokens[1, -1] += 1
    with refusing(f"transformers cannot run this {type(model).__name__} on tokens alone"), torch.no_grad():
        first, second = torch.func.functional_call(body, weights, kwargs={"input_ids": tokens})[0][:, :-1]
    if (first - second).norm() > 1e-4 * first.norm():
        switch = next((key for key in ("is_decoder", "causal") if not getattr(model.config, key, True)), None)
        advice = f"add --set {switch}=true, or " if switch else ""
        raise BadInput(
            f"each token of this {type(model).__name__} sees the next one, which causal_lm has it predict; "
            f"{advice}choose another --task"
        )


def noise(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Random weights whose rows overlap in memory, so that even a large model's take almost none."""
    values = torch.randn(sum(shape) + 1, generator=generator)
    if len(shape) > 1:
        values /= shape[-1] ** 0.5
    return values.as_strided(shape, [1] * len(shape))
