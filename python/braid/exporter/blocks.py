"""Cuts a graph into blocks, the units of pipeline stages, activation checkpointing and ZeRO's gathers."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from braid.exporter import nodes
from braid.exporter.graph import Graph, Node, ancestors
from braid.exporter.samples import sample_axis, samples_first
from braid.exporter.sizes import POSITIONS, SAMPLES, depends_on
from braid.exporter.source import Source

# Outside the repeated submodules, a block ends once it has this share of the parameters.
_SHARE_OF_A_BLOCK = 1 / 16


@dataclass
class Block:
    name: str
    #: The values that earlier blocks gave, as nodes of `braid.input`.
    inputs: list[Node]
    graph: Graph


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _repeated_children(module: nn.Module) -> list[nn.Module]:
    composite = [child for child in module.children() if any(map(_size, child.children()))]
    classes = Counter(map(type, composite))
    return [child for child in composite if classes[type(child)] > 1]


def _is_mostly_a_list(module: nn.Module) -> bool:
    lists = [each for each in module.modules() if isinstance(each, nn.Sequential | nn.ModuleList)]
    return any(2 * sum(map(_size, _repeated_children(each))) > _size(module) for each in lists)


def _layer_finder(graph: Graph, source: Source) -> Callable[[Node], str | None]:
    """A layer is the outermost submodule with a sibling of its class, unless it is only a list of layers."""
    with_residuals = {node.origin.module for node in graph.nodes if node.name == "add" and node.is_activation}

    def layers_in(module: nn.Module) -> Iterator[str]:
        repeated = _repeated_children(module)
        for child in module.children():
            name = source.module_names[id(child)]
            if child in repeated and (name in with_residuals or not _is_mostly_a_list(child)):
                yield name
            else:
                yield from layers_in(child)

    names = set(layers_in(source.module))

    def layer_of(node: Node) -> str | None:
        parts = node.origin.module.split(".")
        return next((name for name in itertools.accumulate(parts, "{}.{}".format) if name in names), None)

    return layer_of


def _can_cross(value: Node, packs: bool) -> bool:
    """Whether a pipeline could send it.

    A term of each sample's loss must not be rounded to the model's type.
    """
    if value.divided or all(size == 1 for size in value.shape[1:]):
        return False
    if not value.dtype.is_floating_point or sample_axis(value) is None:
        return False
    is_by_token = value.shape[:2] == (SAMPLES, POSITIONS)
    return not packs or (is_by_token and not any(depends_on(size, POSITIONS) for size in value.shape[2:]))


def _runs(graph: Graph, source: Source, packs: bool) -> list[tuple[str, list[Node]]]:
    """Each block's name and activations. It computes all else that it needs itself, such as masks."""
    steps = [node for node in graph.nodes if node.is_activation or (node.is_learned and node.fields)]
    layer_of = _layer_finder(graph, source)
    is_step = set(steps).__contains__
    waiting: dict[Node, set[Node]] = {}  # The live values, with the users that have not run.
    runs: list[tuple[str, list[Node]]] = [("embedding", [])]
    layer, elements = None, 0
    enough = _SHARE_OF_A_BLOCK * _size(source.module)
    for node in steps:
        own = layer_of(node)
        weights = [
            parameter
            for each in (node, *node.inputs)
            if each is node or not is_step(each)
            for parameter in each.parameters
        ]
        wants_cut = own != layer and (own is not None or bool(weights))
        layer = own if wants_cut else layer
        wants_cut |= layer is None and bool(weights) and nodes.is_product(node) and elements >= enough
        is_open = any(user.name == "item" for users in waiting.values() for user in users)
        if wants_cut and not is_open and all(_can_cross(value, packs) for value in waiting):
            runs.append((layer or node.origin.module or "block", []))
            elements = 0
        runs[-1][1].append(node)
        elements += sum(math.prod(each.shape) for each in weights)
        waiting[node] = set(graph.users[node])
        for x in filter(waiting.__contains__, [*node.inputs, node]):
            waiting[x].discard(node)
            if not waiting[x]:
                del waiting[x]
    if layer is None:
        runs[-1] = "head", runs[-1][1]
    return [run for run in runs if run[1]]


def _unique(name: str, uses: Counter[str]) -> str:
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}#{uses[name]}"


def _block(name: str, run: list[Node], received: dict[Node, str], given: dict[str, Node]) -> Block:
    """It has copies of the nodes, as several blocks may need one."""
    own = set(run)
    needed = ancestors([*run, *given.values()], lambda node: node in received and node not in own)
    copies: dict[Node, Node] = {}
    inputs = []
    for x in dict.fromkeys(x for node in needed for x in node.inputs if x in received and x not in own):
        rows, restore = samples_first(x) or (x, None)
        inputs.append(nodes.like(x, "braid.input", rows.shape, name=received[x]))
        copies[x] = restore(inputs[-1]) if restore else inputs[-1]
    for node in needed:
        args = node.map_inputs(copies.__getitem__)
        copies[node] = Node(node.op, args, node.shape, node.dtype, node.origin, node.divided)
    outputs = {key: (samples_first(copies[x]) or (copies[x],))[0] for key, x in given.items()}
    return Block(name, inputs, Graph(copies.values(), outputs))


def cut_into_blocks(graph: Graph, source: Source, packs: bool) -> list[Block]:
    runs = _runs(graph, source, packs)
    block_of = {node: index for index, (_, run) in enumerate(runs) for node in run}
    last_use = {
        node: max((block_of.get(user, len(runs) - 1) for user in graph.users[node]), default=0)
        for node in block_of
    }
    blocks: list[Block] = []
    names: Counter[str] = Counter()
    live: dict[Node, str] = {}
    for index, (name, run) in enumerate(runs):
        # A new value takes the name of one that is no longer needed, which frees that one.
        kept = {node: key for node, key in live.items() if last_use[node] > index}
        keys = (
            key
            for key in (f"value{n}" if n else "hidden" for n in itertools.count())
            if key not in kept.values()
        )
        given = {next(keys): node for node in run if last_use[node] > index}
        blocks.append(
            _block(_unique(name, names), run, live, given if index + 1 < len(runs) else graph.outputs)
        )
        live = kept | {node: key for key, node in given.items()}
    return blocks
