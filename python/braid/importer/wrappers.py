"""Modules that give a transformers model the signature that the exporter expects of each task."""

import torch
from torch import Tensor, nn

from braid.importer.rewrites import without_layer_drop, without_vmap

PREFIX = "model."


class Wrapper(nn.Module):
    """Its tensors have the model's own names, after `PREFIX`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def logits(self, **inputs: Tensor) -> Tensor:
        with without_layer_drop(), without_vmap():
            logits: Tensor = self.model(**inputs).logits
        return logits


def is_token(tokens: Tensor, length: Tensor) -> Tensor:
    """False for the padding that follows each sample's `length` tokens."""
    return torch.arange(tokens.size(1), device=tokens.device) < length[:, None]


def follows(tokens: Tensor, separator: int) -> Tensor:
    """True after each sample's first `separator`."""
    is_separator = (tokens == separator).long()
    return is_separator.cumsum(1) > is_separator


class CausalLM(Wrapper):
    """Padding follows the text, where no token can see it, so there is no mask."""

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(input_ids=tokens)


class MaskedLM(Wrapper):
    def forward(self, tokens: Tensor, length: Tensor) -> Tensor:
        return self.logits(input_ids=tokens, attention_mask=is_token(tokens, length).long())


class SequenceClassifier(Wrapper):
    """A decoder classifies the last token that is not its `pad_token`, so padding must be that token.

    With a `separator`, the model is told which tokens are of a pair's second text.
    """

    def __init__(self, model: nn.Module, pad_token: int | None, separator: int | None) -> None:
        super().__init__(model)
        self.pad_token = pad_token
        self.separator = separator

    def forward(self, tokens: Tensor, length: Tensor) -> Tensor:
        mask = is_token(tokens, length)
        inputs = {"input_ids": tokens, "attention_mask": mask.long()}
        if self.pad_token is not None:
            inputs["input_ids"] = tokens.masked_fill(~mask, self.pad_token)
        if self.separator is not None:
            inputs["token_type_ids"] = (follows(tokens, self.separator) & mask).long()
        return self.logits(**inputs)


class ImageClassifier(Wrapper):
    def forward(self, images: Tensor) -> Tensor:
        return self.logits(pixel_values=images)
