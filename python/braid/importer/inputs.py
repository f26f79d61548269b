"""The sizes of a model's inputs, and a sample of them for the exporter."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from braid.importer.errors import BadInput, refusing
from braid.importer.options import DEFAULT_SEQUENCE, MAX_IMAGE_SIZE

SAMPLE_POSITIONS = 16
DEFAULT_IMAGE_SIZE = 224


def sequence_limit(model: Any) -> int | None:
    """The most tokens that the model takes with fixed position encodings, if it has a limit."""
    config = model.config.get_text_config()
    limits = [getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len")]
    for name, module in model.named_modules():
        # In such a table, positions are counted from the row after the padding's.
        if "position" in name and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            limits.append(module.num_embeddings - module.padding_idx - 1)
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=None)


def longest_sequence(model: Any, wanted: int | None) -> int:
    limit = sequence_limit(model)
    if wanted and limit and wanted > limit:
        raise BadInput(f"--sequence is {wanted}, but the model has {limit} positions; choose at most that")
    return wanted or min(limit or DEFAULT_SEQUENCE, DEFAULT_SEQUENCE)


def text_sample(config: Any, task: str, positions: int) -> dict[str, Tensor]:
    vocab = config.get_text_config().vocab_size
    tokens = torch.randint(vocab, (2, positions), generator=torch.Generator().manual_seed(0))
    if task == "causal_lm":
        return {"tokens": tokens}
    return {"tokens": tokens, "length": torch.tensor([positions, positions // 2])}


def image_shape(config: Any, folder: Path, wanted: int | None) -> tuple[int, int, int]:
    """Channels, height and width. The size is the one that the model's preprocessor gives, if it has one."""
    config = getattr(config, "vision_config", config)
    size = wanted or preprocessed_size(folder) or getattr(config, "image_size", DEFAULT_IMAGE_SIZE)
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, int) and 0 < side <= MAX_IMAGE_SIZE for side in sides):
        raise BadInput(
            f"the model's image size is {size!r}, but must be from 1 to {MAX_IMAGE_SIZE}; give --image-size"
        )
    return getattr(config, "num_channels", 3), sides[0], sides[1]


def preprocessed_size(folder: Path) -> Any:
    file = folder / "preprocessor_config.json"
    if not file.is_file():
        return None
    with refusing(f"{file} is not a JSON object"):
        values = {**json.loads(file.read_bytes())}
    crop = values.get("crop_size") if values.get("do_center_crop", True) else None
    size = crop or values.get("size")
    if not isinstance(size, dict):
        return size
    return (size["height"], size.get("width")) if "height" in size else size.get("shortest_edge")


def resize_preprocessor(folder: Path, side: int) -> None:
    """It then gives images of that side, and crops the same share of them."""
    old = preprocessed_size(folder)
    old = old[0] if isinstance(old, tuple) else old
    if not isinstance(old, int) or old < 1:
        return

    def scaled(size: Any) -> Any:
        if isinstance(size, dict):
            return {key: scaled(size.get("height", each)) for key, each in size.items()}
        return round(size * side / old) if isinstance(size, int) else size

    file = folder / "preprocessor_config.json"
    values = json.loads(file.read_bytes())
    values |= {key: scaled(values[key]) for key in ("size", "crop_size") if key in values}
    file.write_text(json.dumps(values, indent=2))


def image_sample(shape: tuple[int, int, int]) -> dict[str, Tensor]:
    return {"images": torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))}
