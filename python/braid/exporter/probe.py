"""Runs parts of a graph on inputs of its own.

Modules write one formula in many ways, so the passes recognise a part by what it computes, not by its
operators.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from braid.exporter.graph import Node
from braid.exporter.reference import Reference


@dataclass
class Probe:
    tensor: Callable[[str], Tensor]
    #: The lengths of text that the graph holds for. A pass lowers the limit to the length that it has
    #: examined.
    positions: range | None

    def reference(self, samples: int = 2, positions: int | None = None) -> Reference:
        if positions is None:
            positions = min(max(5, self.positions[0]), self.positions[-1]) if self.positions else 0
        return Reference(self.tensor, {"samples": samples, "positions": positions})

    def value(self, node: Node, given: Mapping[Node, Tensor]) -> Tensor:
        return self.reference().value(node, given)

    def numbered(self, node: Node) -> Tensor:
        """A value for the node whose elements count up, to see where views put them."""
        shape = self.reference().sizes_of(node)
        return torch.arange(math.prod(shape), dtype=torch.int32).view(shape)

    def number(self, value: object) -> float | None:
        """The value of a number, or of a constant tensor with one element."""
        if isinstance(value, Node) and is_constant_number(value):
            return float(self.value(value, {}))
        return float(value) if isinstance(value, int | float) else None


def is_constant_number(node: Node) -> bool:
    return node.is_static and all(size == 1 for size in node.shape) and not node.uses_sizes


def random_tensor(shape: list[int]) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def agree(first: Tensor, second: Tensor, tolerance: float = 1e-6) -> bool:
    """To within the digits that a module gives its constants."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=tolerance, atol=tolerance)
