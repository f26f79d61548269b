"""Exports two small modules, with a job file for each, into the folder that its argument names.

Between them they have LibTorch's own operators, constants, BatchNorm, attention and dropout.
"""

import sys
from pathlib import Path

import braid
import torch
from torch import nn
from torch.nn import functional

JOB = """\
[model]
from = "{name}"
{keys}
[data]
format = "synthetic"
samples = 8
[train]
batch = 8
steps = 4
[optimizer]
type = "sgd"
lr = 0.05
"""


class Decoder(nn.Module):
    gains: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(64, 32), nn.Embedding(16, 32)
        self.norm, self.dropout = nn.LayerNorm(32), nn.Dropout(0.1)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.head = nn.Linear(32, 64)
        self.register_buffer("gains", torch.rand(32))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1)))
        q, k, v = (part.unflatten(2, (4, 8)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(y.transpose(1, 2).flatten(2)))
        logits: torch.Tensor = self.head(torch.tanh(x * self.gains) / 2)
        return logits


def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 2),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )


def main() -> None:
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    braid.export(Decoder(), {"tokens": torch.randint(64, (2, 9))}, folder / "decoder", task="causal_lm")
    images = {"images": torch.randn(2, 3, 8, 8)}
    braid.export(classifier(), images, folder / "classifier", task="image_classification")
    for name, keys in {"decoder": "sequence = 8", "classifier": "norm_group = 4"}.items():
        (folder / f"{name}.toml").write_text(JOB.format(name=name, keys=keys))


if __name__ == "__main__":
    main()
