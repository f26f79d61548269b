"""Runs a graph in PyTorch, on one rank and in eval mode.

The passes probe with it, and the checks compare with it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from braid.exporter import nodes, sizes
from braid.exporter.graph import Node, Parameter, ancestors, mapped
from braid.exporter.nodes import WIDE_TYPES

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: ACTIVATIONS["gelu_new"](x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}
_WITHOUT_DROPOUT = {"train": False, "dropout_p": 0.0}
# Elements of a weight. A wide copy of a whole output layer may not fit in memory.
_WIDENED_AT_ONCE = 1 << 19


def rotated(x: Tensor, positions: Tensor, frequencies: Sequence[float], factor: float) -> Tensor:
    """Rotary position embedding of [..., positions, features]."""
    pairs = len(frequencies)
    angles = torch.outer(positions.double(), torch.tensor(frequencies, dtype=torch.float64))
    cos, sin = (factor * angles.cos()).to(x.dtype), (factor * angles.sin()).to(x.dtype)
    first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., 2 * pairs :]], -1)


def normalised(x: Tensor, centered: bool, epsilon: float) -> Tensor:
    if centered:
        x = x - x.mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


@dataclass(eq=False)
class Reference:
    """Each of Braid's operators is the method of its name."""

    #: Gives the parameters' tensors and the constants by name.
    tensor: Callable[[str], Tensor]
    #: The value of each symbol, as `sizes.evaluate` takes them.
    symbols: Mapping[Any, int]
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    dtype: torch.dtype = torch.float64
    #: Each token's position, if they do not just count up. A sequence starts at each 0.
    token_positions: Tensor | None = None
    #: If set, values of the model's type are rounded to this one, as a run in mixed precision does.
    rounding: torch.dtype | None = None

    def size(self, size: sizes.Size) -> int:
        return sizes.evaluate(size, self.symbols)

    def sizes_of(self, node: Node) -> list[int]:
        return [self.size(size) for size in node.shape]

    def run(self, outputs: Sequence[Node], given: Mapping[Node, Any] | None = None) -> list[Any]:
        values = dict(given or {})
        order = ancestors(outputs, values.__contains__)
        uses = Counter([*outputs, *(each for node in order for each in node.inputs)])
        for node in order:
            values[node] = self._compute(node, values)
            is_of_layer = not node.is_aten and node.name not in ("field", "constant") and node.shape
            if self.rounding and (is_of_layer or node.args.get("dtype") == "model"):
                values[node] = mapped(values[node], self._rounded)
            for each in node.inputs:
                uses[each] -= 1
                if uses[each] == 0:
                    del values[each]
        return [values[node] for node in outputs]

    def value(self, node: Node, given: Mapping[Node, Any] | None = None) -> Tensor:
        result: Tensor = self.run([node], given)[0]
        return result

    def _compute(self, node: Node, values: Mapping[Node, Any]) -> Any:
        def argument(item: Any) -> Any:
            if isinstance(item, Node):
                return values[item]
            return self.size(item) if sizes.is_symbolic(item) else item

        args = {name: mapped(value, argument) for name, value in node.args.items()}
        if not node.is_aten:
            return getattr(self, node.name)(**args)
        if args.get("dtype") in (*WIDE_TYPES, "model", "wide", "float64"):
            args["dtype"] = self.dtype
        elif isinstance(args.get("dtype"), str):
            args["dtype"] = getattr(torch, args["dtype"])
        if node.name.endswith(("dropout", "attention")):
            args |= {name: value for name, value in _WITHOUT_DROPOUT.items() if name in args}
        if node.name == "batch_norm":
            args["training"] = args["running_mean"] is None
        result = nodes.overload(node.op)(**args)
        return result.to(self.dtype) if isinstance(result, Tensor) and result.dtype in WIDE_TYPES else result

    def _stored(self, parameter: Parameter) -> Tensor:
        return parameter.value_in(self.tensor(parameter.tensor))

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self.rounding).to(x.dtype) if self.rounding and x.is_floating_point() else x

    def _optional(self, parameter: Parameter | None) -> Tensor | None:
        return None if parameter is None else self.weight(parameter)

    def _wide(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def field(self, name: str) -> Tensor:
        return (
            self._wide(self.fields[name])
            if self.fields[name].is_floating_point()
            else self.fields[name].long()
        )

    def constant(self, name: str) -> Tensor:
        return self._wide(self.tensor(name))

    def weight(self, parameter: Parameter) -> Tensor:
        return self._wide(self._rounded(self._stored(parameter)))

    def positions(self, count: int | None = None) -> Tensor:
        if self.token_positions is not None:
            return self.token_positions
        return torch.arange(count or self.symbols["positions"])

    def item(self, input: Sequence[Tensor], index: int) -> Tensor:
        return input[index]

    def linear(self, input: Tensor, weights: list[Parameter], biases: list[Parameter]) -> Tensor:
        if torch.is_grad_enabled():
            y = torch.cat([functional.linear(input, self.weight(each)) for each in weights], -1)
        else:
            y = input.new_empty(*input.shape[:-1], sum(each.shape[0] for each in weights))
            step = max(1, _WIDENED_AT_ONCE // input.shape[-1])
            parts = [rows for each in weights for rows in self._stored(each).split(step)]
            for rows, columns in zip(parts, y.split([len(rows) for rows in parts], -1), strict=True):
                columns.copy_(functional.linear(input, self._wide(self._rounded(rows))))
        return y + torch.cat([self.weight(each) for each in biases]) if biases else y

    def embedding(self, input: Tensor, weight: Parameter, padding_index: int) -> Tensor:
        return self._wide(
            functional.embedding(input, self._stored(weight), None if padding_index < 0 else padding_index)
        )

    def norm(
        self,
        input: Tensor,
        weight: Parameter,
        bias: Parameter | None,
        centered: bool,
        epsilon: float,
        weight_offset: float,
        divided_rows: bool,
    ) -> Tensor:
        y = normalised(input, centered, epsilon) * (self.weight(weight) + weight_offset)
        return y if bias is None else y + self.weight(bias)

    def add_norm(
        self, input: Tensor, residual: Tensor | None, rate: float, site: str, **norm: Any
    ) -> list[Tensor]:
        total = self.dropout(input, residual)
        return [self.norm(total, **norm), total]

    def activation(self, input: Tensor, kind: str) -> Tensor:
        return ACTIVATIONS[kind](input)

    def dropout(self, input: Tensor, residual: Tensor | None, **_: Any) -> Tensor:
        return input if residual is None else input + residual

    def shared_dropout(self, input: Tensor, **_: Any) -> Tensor:
        return input

    def add(self, input: Tensor, other: Tensor) -> Tensor:
        return input + other

    def scale(self, input: Tensor, factor: float) -> Tensor:
        return input * factor

    def attention(
        self, input: Tensor, memory: Tensor | None, heads: int, kv_heads: int, head_size: int, **options: Any
    ) -> Tensor:
        widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]
        q, k, v = input.split(widths, -1) if memory is None else (input, *memory.chunk(2, -1))
        return self.attend(q, k, v, heads, kv_heads, head_size, **options)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, kv_heads: int, head_size: int, **options: Any
    ) -> Tensor:
        """`attention` before fusion.py has put q, k and v side by side."""
        q, k, v = (x.unflatten(-1, (-1, head_size)).transpose(1, 2) for x in (q, k, v))
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        if options["frequencies"]:
            positions = self.positions(q.shape[2])
            q, k = (rotated(x, positions, options["frequencies"], options["rotary_factor"]) for x in (q, k))
        scores = q @ k.mT * options["scale"]
        if cap := options["soft_cap"]:
            scores = cap * (scores / cap).tanh()
        keys = torch.arange(k.shape[2])
        ahead = keys - torch.arange(q.shape[2])[:, None]
        if options["slopes"]:
            scores = scores + torch.tensor(options["slopes"], dtype=self.dtype)[:, None, None] * ahead
        if options["causal"]:
            scores = scores.masked_fill((ahead > 0) | (-ahead >= (options["window"] or math.inf)), -math.inf)
        if self.token_positions is not None:
            sequence = (self.token_positions == 0).cumsum(0)
            scores = scores.masked_fill(sequence != sequence[:, None], -math.inf)
        elif options["length_field"]:
            scores = scores.masked_fill(
                keys >= self.fields[options["length_field"]].view(-1, 1, 1, 1), -math.inf
            )
        return torch.matmul(scores.softmax(-1), v).transpose(1, 2).flatten(2)

    def convolution(self, input: Tensor, weight: Parameter, stride: int) -> Tensor:
        return functional.conv2d(input, self.weight(weight), None, stride, weight.shape[-1] // 2)

    def max_pool(self, input: Tensor, size: int, stride: int, padding: int) -> Tensor:
        return functional.max_pool2d(input, size, stride, padding)

    def batch_norm(
        self,
        input: Tensor,
        weight: Parameter | None,
        bias: Parameter | None,
        mean: Parameter,
        variance: Parameter,
        epsilon: float,
        relu: bool,
    ) -> Tensor:
        statistics = self.weight(mean), self.weight(variance)
        y = functional.batch_norm(
            input, *statistics, self._optional(weight), self._optional(bias), eps=epsilon
        )
        return y.relu() if relu else y

    def predict_tokens(
        self, input: Tensor, weight: Parameter, bias: Parameter | None, soft_cap: float
    ) -> Tensor:
        logits = self.linear(input, [weight], [bias] if bias else [])
        return self.classify(
            soft_cap * (logits / soft_cap).tanh() if soft_cap else logits, self.fields["targets"]
        )[0]

    def classify(self, input: Tensor, targets: Tensor) -> list[Tensor]:
        loss = functional.cross_entropy(input.flatten(0, -2), targets.flatten(), reduction="sum")
        return [loss, (input.argmax(-1) == targets).sum()]

    def all_reduce_gradient(self, input: Tensor) -> Tensor:
        return input

    def shard(self, input: Tensor, **_: Any) -> Tensor:
        return input


def reference_on(
    batch: Mapping[str, Tensor], tensor: Callable[[str], Tensor], dtype: torch.dtype = torch.float64
) -> Reference:
    first = next(iter(batch.values()))
    return Reference(
        tensor, {"samples": len(first), "positions": first.shape[1] if first.dim() > 1 else 0}, batch, dtype
    )
