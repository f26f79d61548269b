"""Recognises what a module adds to attention's scores: causal masks, sliding windows, padding and ALiBi."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from braid.exporter.graph import Node, ancestors
from braid.exporter.probe import Probe
from braid.exporter.reference import Reference
from braid.exporter.sizes import POSITIONS, Size, evaluate

#: Modules hide a key by adding -10,000 or less.
HIDDEN = -9000.0
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class Offset:
    """A term of the scores. A Boolean one hides the keys where it equals `hides`."""

    node: Node
    factor: float = 1
    hides: bool | None = None

    def scaled(self, factor: float) -> "Offset":
        return replace(self, factor=self.factor * factor)


@dataclass(frozen=True)
class Mask:
    """The arguments of `braid.attention` that stand for the offsets."""

    causal: bool = False
    window: int = 0
    length_field: str | None = None
    slopes: tuple[float, ...] = ()


@dataclass(frozen=True)
class Padding:
    """The field "length" counts the tokens before it."""

    #: Whether the result is the same without a mask for it.
    is_ignored: Callable[[], bool]


def _examined_length(offsets: tuple[Offset, ...], probe: Probe) -> int:
    """The longest that the graph allows, unless the offsets would then take too much memory."""
    assert probe.positions is not None
    needed = ancestors(offset.node for offset in offsets)
    length = probe.positions[-1]

    def size_of(node: Node) -> int:
        symbols = {"samples": 1, "positions": length}
        return math.prod(evaluate(size, symbols) for size in node.shape) * node.dtype.itemsize

    while length // 2 in probe.positions and any(size_of(node) > _MOST_BYTES for node in needed):
        length //= 2
    return length


def _summed(offsets: tuple[Offset, ...], reference: Reference, queries: Tensor, keys: int) -> Tensor:
    """[heads or 1, queries, keys] for one sample."""
    total = torch.zeros(1, len(queries), keys, dtype=torch.float64)
    for offset, value in zip(offsets, reference.run([each.node for each in offsets]), strict=True):
        value = torch.atleast_2d(value)
        value = value.reshape(-1, *value.shape[-2:])
        rows = value[:, queries] if value.shape[1] > 1 else value
        is_mask = offset.hides is not None
        total = total + (
            torch.where(rows == offset.hides, -math.inf, 0) if is_mask else rows.double() * offset.factor
        )
    return total


def _mask_at(
    offsets: tuple[Offset, ...], reference: Reference, keys: int, heads: int, length: int
) -> Mask | None:
    """`length` counts the keys before the padding."""
    queries = torch.cat([torch.arange(min(length, 40)), torch.linspace(0, length - 1, 24).long()]).unique()
    total = _summed(offsets, reference, queries, keys)
    total = total - total.amax(-1, keepdim=True)
    is_visible = (total > HIDDEN).any(0)
    ahead = torch.arange(keys) - queries[:, None]
    window = int(is_visible.sum(-1).max())
    # A causal mask already hides the padding from the real tokens.
    if torch.equal(is_visible, (ahead <= 0) & (-ahead < window)):
        mask = Mask(causal=True, window=0 if window == length else window)
    elif torch.equal(is_visible, (torch.arange(keys) < length).expand_as(is_visible)):
        mask = Mask(length_field="length" if length < keys else None)
    else:
        return None
    total = total.masked_fill(~is_visible, 0)
    if not total.any():
        return mask
    # ALiBi adds a line to each row, up to a constant that the softmax removes.
    first, last = is_visible.int().argmax(-1), keys - 1 - is_visible.flip(-1).int().argmax(-1)
    slopes = (total[:, -1, last[-1]] - total[:, -1, first[-1]]) / (last[-1] - first[-1])
    lines = slopes[:, None, None] * (torch.arange(keys) - first[:, None])
    lines = lines + total.gather(-1, first.expand(len(total), -1)[..., None])
    if not (total - lines.masked_fill(~is_visible, 0)).abs().max() <= 1e-6 * total.abs().max():
        return None
    return replace(mask, slopes=tuple(slopes.expand(heads).tolist()))


def mask_of(
    offsets: tuple[Offset, ...], keys: Size, heads: int, probe: Probe, padding: Padding | None
) -> Mask | None:
    """For as many queries as keys. None unless the offsets are one that Braid's attention has."""
    if not offsets:
        return Mask()
    fields = frozenset().union(*(offset.node.fields for offset in offsets))
    if any(offset.node.is_learned for offset in offsets) or not fields <= ({"length"} if padding else set()):
        return None
    positions = _examined_length(offsets, probe) if probe.positions and keys == POSITIONS else None
    reference = probe.reference(1, positions)
    count = evaluate(keys, reference.symbols)
    length = max(1, count - 1) if fields else count
    reference.dtype, reference.fields = torch.float32, {"length": torch.tensor([length])}
    mask = (
        _mask_at(offsets, reference, count, heads, length)
        if keys == POSITIONS or isinstance(keys, int)
        else None
    )
    # Braid's causal attention lets the padding see itself.
    if mask and mask.causal and padding and fields and not padding.is_ignored():
        return None
    if mask and probe.positions and positions:
        probe.positions = range(probe.positions[0], positions + 1)
    return mask
