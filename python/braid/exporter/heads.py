"""Finds where attention's q, k and v come from, and how they are scaled, rotated and repeated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from braid.exporter import nodes
from braid.exporter.graph import Node, ancestors
from braid.exporter.probe import Probe, agree, random_tensor
from braid.exporter.reference import Reference, rotated
from braid.exporter.sizes import POSITIONS, SAMPLES, product

_MOVES = {
    "reshape",
    "permute",
    "expand",
    "slice",
    "select",
    "cat",
    "stack",
    "repeat",
    "repeat_interleave",
    "neg",
}


@dataclass(frozen=True)
class Heads:
    """One of q, k and v."""

    rows: Node  #: [samples, positions, count * head size]
    count: int
    scale: float = 1
    frequencies: tuple[float, ...] = ()
    rotary_factor: float = 1
    #: The module turns neighbouring features together, and `rows` has them in two halves instead.
    is_reordered: bool = False


def as_they_are(heads: Node) -> Heads:
    """From [samples, heads, positions, head size]."""
    samples, count, positions, size = heads.shape
    return Heads(nodes.reshape(nodes.transpose(heads, 1, 2), (samples, positions, count * size)), count)


def _is_linear(node: Node) -> bool:
    """In its learned inputs."""
    learned = [each for each in node.inputs if each.is_learned]
    if not node.is_aten or any(each.fields or each.uses_sizes for each in node.inputs if not each.is_learned):
        return False
    if node.name in ("mul", "div", "index", "index_select"):
        return len(learned) == 1 and (node.name == "mul" or learned[0] is node.args["self"])
    if node.name in ("add", "sub"):
        return len(learned) == 2
    return node.name in _MOVES and len(learned) == len(node.inputs)


def _source_of(heads: Node) -> Node | None:
    """The one value of which they are a linear function, such as a projection's output."""
    between = ancestors([heads], lambda node: not node.is_learned or not _is_linear(node))
    sources = {each for node in between for each in node.inputs if each.is_learned} - set(between)
    return next(iter(sources)) if len(sources) == 1 else None


def _selection(rows: Node, features: Tensor) -> Node | None:
    """Those of each row's features, if they are the same range of each of some equal groups."""
    width, start = rows.shape[-1], int(features[0])
    breaks = (features.diff() != 1).nonzero()
    if len(breaks) == 0:
        return nodes.narrow(rows, -1, start, len(features))
    run = int(breaks[0]) + 1
    groups = len(features) // run
    if width % groups != 0 or not torch.equal(
        torch.arange(width).view(groups, -1)[:, start : start + run].flatten(), features
    ):
        return None
    grouped = nodes.reshape(rows, (*rows.shape[:2], groups, width // groups))
    return nodes.reshape(nodes.narrow(grouped, -1, start, run), (*rows.shape[:2], len(features)))


def _in_halves(rows: Node, count: int, pairs: int) -> Node:
    """Each head's first features of the pairs, then their second ones, then the rest."""
    size = rows.shape[-1] // count
    heads = nodes.reshape(rows, (*rows.shape[:2], count, size))
    paired = nodes.reshape(nodes.narrow(heads, -1, 0, 2 * pairs), (*heads.shape[:3], pairs, 2))
    halves = nodes.reshape(nodes.transpose(paired, 3, 4), (*heads.shape[:3], 2 * pairs))
    if 2 * pairs < size:
        halves = nodes.cat([halves, nodes.narrow(heads, -1, 2 * pairs, size - 2 * pairs)], -1)
    return nodes.reshape(halves, rows.shape)


def _rotation(of_ones: Tensor, pairs: int) -> tuple[tuple[float, ...], float, float]:
    """The frequencies, their factor and the scale, from [positions, head size] for an input of ones."""
    if pairs == 0:
        return (), 1, float(of_ones[0, 0])
    first, second = of_ones[1, :pairs], of_ones[1, pairs : 2 * pairs]
    frequencies = torch.atan2(second - first, second + first)
    scale = float(of_ones[0, -1])
    # Processors differ in the last digits, and a module that is exported again must give the same graph.
    return tuple(float(f"{each:.13g}") for each in frequencies), float(of_ones[0, 0]) / scale, scale


def _reference_for(heads: Node, probe: Probe) -> Reference:
    """A few positions from the whole range stand for all of them."""
    if heads.shape[2] != POSITIONS or probe.positions is None:
        return probe.reference()
    last = probe.positions[-1] - 1
    spread = torch.tensor([0, 1, 2, last // 7, last // 2, last]).clamp_max(last)
    reference = probe.reference(positions=len(spread))
    reference.token_positions = spread
    return reference


def _described(
    heads: Node, rows: Node, run: Callable[[Tensor], Tensor], reference: Reference
) -> Heads | None:
    shape = reference.sizes_of(rows)
    of_ones = run(torch.ones(shape, dtype=torch.float64))
    # Nothing is rotated at the first position, so each feature's number shows where it goes.
    numbers = run(torch.arange(shape[-1], dtype=torch.float64).expand(shape))[0, :, 0] / of_ones[0, :, 0]
    if not numbers.isfinite().all() or numbers.min() < 0 or numbers.max() > shape[-1] - 0.5:
        return None
    features = numbers.round().long()
    distinct = features.unique_consecutive(dim=0)
    selection = _selection(rows, distinct.flatten())
    if selection is None or len(features) % len(distinct) != 0:
        return None
    turning = (of_ones[0, 0] != of_ones[0, 0, 0]).any(0).nonzero()
    pairs, size = (int(turning[-1]) + 1) // 2 if len(turning) else 0, features.shape[-1]
    x = random_tensor(shape)
    found, repeats = run(x), len(features) // len(distinct)
    for is_reordered in (False, True):
        neighbours = [*range(0, 2 * pairs, 2), *range(1, 2 * pairs, 2), *range(2 * pairs, size)]
        order = neighbours if is_reordered else list(range(size))
        frequencies, factor, scale = _rotation(of_ones[0, 0][:, order], pairs)
        expected = scale * x[..., distinct[:, order]].transpose(1, 2).repeat_interleave(repeats, 1)
        if agree(found[..., order], rotated(expected, reference.positions(shape[1]), frequencies, factor)):
            rows = _in_halves(selection, len(distinct), pairs) if is_reordered else selection
            return Heads(rows, len(distinct), scale, frequencies, factor, is_reordered)
    return None


def heads_of(heads: Node, probe: Probe) -> Heads | None:
    """From [samples, heads, positions, head size].

    None if they are made in a way that Braid's attention lacks.
    """
    source, length = _source_of(heads), heads.shape[2]
    if source is None or source.shape[0] != SAMPLES or length not in source.shape[1:3]:
        return None
    reference = _reference_for(heads, probe)
    for dim in (dim for dim, size in enumerate(source.shape[:3]) if size == length):
        ordered = nodes.transpose(source, 1, dim)
        rows = nodes.reshape(ordered, (SAMPLES, length, product(ordered.shape[2:])))
        if not isinstance(rows.shape[-1], int):
            continue

        def run(x: Tensor, dim: int = dim, ordered: Node = ordered) -> Tensor:
            return reference.value(heads, {source: x.reshape(reference.sizes_of(ordered)).transpose(1, dim)})

        if found := _described(heads, rows, run, reference):
            return found
    return None
