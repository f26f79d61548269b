"""What an export tells its user."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def _pattern(name: str) -> str:
    """It stands for the same submodule in every layer."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name) or "the module"


@dataclass(frozen=True, repr=False)
class Report:
    folder: Path
    #: The content of graph.json.
    graph: Mapping[str, Any]

    @property
    def positions(self) -> tuple[int, int] | None:
        """The least and the most that `model.sequence` may be."""
        return tuple(self.graph["positions"]) if "positions" in self.graph else None

    @property
    def split_share(self) -> float:
        """Of the weights of the layers, without the vocabulary: the part that tensor ranks divide."""
        layers = {index for index, split in enumerate(self.graph["splits"]) if split["name"] != "vocabulary"}
        matrices = [each for each in self.graph["parameters"] if len(each["shape"]) > 1]
        divided = sum(math.prod(each["shape"]) for each in matrices if each.get("split") in layers)
        return float(divided / max(1, divided + sum(each["elements"] for each in self.graph["replicated"])))

    def __str__(self) -> str:
        graph = self.graph
        count = sum(math.prod(each["shape"]) for each in graph["parameters"] if each["role"] != "statistic")
        lines = [
            f"Exported {graph['name']} to {self.folder}: {count:,} parameters in {len(graph['blocks'])} "
            "blocks."
        ]
        if self.positions:
            packing = (
                "are packed" if graph["packs"] else "are padded, as tokens meet outside Braid's attention"
            )
            lines.append(f"Samples have up to {self.positions[1]:,} tokens, and {packing}.")
        if graph["needs_fp32"]:
            lines.append("Its loss changes markedly in bf16, so it trains in fp32 by default.")
        lines.append(f"Tensor parallelism splits {self.split_share:.0%} of the layers' weights.")
        splits = dict.fromkeys((_pattern(each["name"]), each["unit"]) for each in graph["splits"])
        lines += [f"  {name} is split by {unit}" for name, unit in splits]
        replicated = dict.fromkeys(
            (_pattern(each["name"]), _pattern(each["reason"])) for each in graph["replicated"]
        )
        lines += [f"  {name} is replicated, because {reason}" for name, reason in replicated]
        return "\n".join(lines)

    __repr__ = __str__
