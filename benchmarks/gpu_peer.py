"""PyTorch's side of the GPU benchmark: GPT-2 or Llama under autocast, with fused AdamW and clipping.

Each layer is compiled, and so is the head together with the loss. The head is tied to the embedding.
"""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_baseline import Layer, Shape, mean_loss
from torch import Tensor, nn
from torch.nn import functional

Table = Mapping[str, Any]


class LlamaLayer(nn.Module):
    def __init__(self, model: Table) -> None:
        super().__init__()
        width = model["hidden"]
        self.head_size = width // model["heads"]
        self.head_counts = [model["heads"], model["kv_heads"], model["kv_heads"]]
        self.attention_norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, sum(self.head_counts) * self.head_size, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.widen = nn.Linear(width, 2 * model["mlp"], bias=False)
        self.narrow = nn.Linear(model["mlp"], width, bias=False)
        frequencies = 10000 ** -torch.arange(0, 1, 2 / self.head_size)[: self.head_size // 2]
        angles = torch.arange(model["sequence"]).outer(frequencies)
        self.cosines, self.sines = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        halves = [first * self.cosines - second * self.sines, second * self.cosines + first * self.sines]
        return torch.cat(halves, -1).to(heads.dtype)

    def forward(self, stream: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(stream)).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        query, key, value = heads.split(self.head_counts, 1)
        attended = functional.scaled_dot_product_attention(
            self.rotated(query), self.rotated(key), value, is_causal=True, enable_gqa=True
        )
        stream = stream + self.mix(attended.transpose(1, 2).flatten(2))
        gate, up = self.widen(self.mlp_norm(stream)).chunk(2, -1)
        return torch.add(stream, self.narrow(functional.silu(gate) * up))


class Head(nn.Module):
    def __init__(self, norm: nn.Module, table: nn.Embedding) -> None:
        super().__init__()
        self.norm, self.table = norm, table

    def forward(self, stream: Tensor, targets: Tensor) -> Tensor:
        return mean_loss(functional.linear(self.norm(stream), self.table.weight), targets)


class Decoder(nn.Module):
    def __init__(self, model: Table) -> None:
        super().__init__()
        width, is_gpt2 = model["hidden"], model["family"] == "gpt2"
        shape = Shape(model["layers"], width, model["heads"], model["vocab"], model["sequence"], batch=1)
        self.tokens = nn.Embedding(model["vocab"], width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.zeros(model["sequence"], width)) if is_gpt2 else None
        self.layers = nn.Sequential(
            *(Layer(shape) if is_gpt2 else LlamaLayer(model) for _ in range(shape.layers))
        )
        self.head = Head(nn.LayerNorm(width) if is_gpt2 else nn.RMSNorm(width), self.tokens)
        for block in [*self.layers, self.head]:
            block.compile(dynamic=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Any:
        stream = self.tokens(tokens)
        return self.head(self.layers(stream if self.positions is None else stream + self.positions), targets)


class Trainer:
    """It estimates the largest micro-batch that fits, as each failed try would cost a compilation."""

    def __init__(self, model: Table, batch: int, device: torch.device, narrow: torch.dtype) -> None:
        self.sizes, self.batch, self.device, self.narrow = model, batch, device, narrow
        with device:
            self.model = Decoder(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        self.scaler = torch.GradScaler(device.type, enabled=narrow == torch.float16)
        layer_bytes = 20 * model["hidden"] + 6 * model.get("mlp", 4 * model["hidden"])
        sample_bytes = model["sequence"] * (model["layers"] * layer_bytes + 10 * model["vocab"])
        # A gradient, two moments and a narrow copy of each weight are still to come.
        state_bytes = 14 * sum(weight.numel() for weight in self.model.parameters())
        room = 0.8 * (torch.cuda.mem_get_info()[0] - state_bytes) if device.type == "cuda" else float("inf")
        sizes = [size for size in range(1, batch + 1) if batch % size == 0]
        self.micro_batch = max([1, *(size for size in sizes if size * sample_bytes <= room)])

    def step(self) -> None:
        for _ in range(self.batch // self.micro_batch):
            shape = (2, self.micro_batch, self.sizes["sequence"])
            ids = torch.randint(self.sizes["vocab"], shape, device=self.device)
            with torch.autocast(self.device.type, self.narrow):
                loss = self.model(ids[0], ids[1]) * (self.micro_batch / self.batch)
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
