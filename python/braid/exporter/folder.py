"""Writes an exported model's files."""

import json
import math
import os
import re
import struct
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from braid.exporter.errors import ExportError

GRAPH_FILE = "graph.json"
WEIGHTS_FILE = "model.safetensors"
CONSTANTS_FILE = "constants.safetensors"

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def local_folder(name: str | os.PathLike[str]) -> Path:
    """`Path` would make a relative path of a URL."""
    if url := re.match(r"(?i)[a-z][\w+.-]+:/+|s3:|s3//", os.fspath(name)):
        raise ValueError(
            f"the folder starts with {url[0]!r}, but it must be local; checkpoints reach a bucket through "
            "the setting checkpoint.shared_dir"
        )
    return Path(name)


def check_destination(folder: Path) -> None:
    """Other files may be there, but no weights that an export did not write."""
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is not a folder", "Choose another name.")
    if (folder / WEIGHTS_FILE).exists() and not (folder / GRAPH_FILE).exists():
        raise ExportError(f"{folder} holds another model's {WEIGHTS_FILE}", "Choose another folder.")


def _write_tensors(path: Path, names: Sequence[str], tensor: Callable[[str], Tensor]) -> None:
    """One at a time, which the safetensors library cannot do.

    The header comes last, into the space left for it.
    """
    space = math.ceil(sum(len(json.dumps(name)) + 256 for name in ["", *names]) / 8) * 8
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    with path.open("wb") as file:
        start = file.seek(8 + space)
        for name in names:
            value = tensor(name).detach().cpu().contiguous()
            if value.dtype not in _TYPE_NAMES:
                raise ExportError(
                    f"{name} has the type {value.dtype}, which Braid does not read", "Convert it."
                )
            offset = file.tell() - start
            file.write(value.reshape(-1).view(torch.uint8).numpy())
            header[name] = {
                "dtype": _TYPE_NAMES[value.dtype],
                "shape": value.shape,
                "data_offsets": [offset, file.tell() - start],
            }
            del value
        file.seek(0)
        file.write(struct.pack("<Q", space) + json.dumps(header).encode().ljust(space))


def write_folder(
    folder: Path,
    document: Mapping[str, Any],
    weights: Sequence[str],
    constants: Sequence[str],
    tensor: Callable[[str], Tensor],
) -> None:
    """An earlier export there is replaced only once all three files are complete."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        partial = Path(name)
        (partial / GRAPH_FILE).write_text(json.dumps(document, separators=(",", ":"), allow_nan=False))
        _write_tensors(partial / WEIGHTS_FILE, weights, tensor)
        _write_tensors(partial / CONSTANTS_FILE, constants, tensor)
        for file in (GRAPH_FILE, CONSTANTS_FILE, WEIGHTS_FILE):
            os.replace(partial / file, folder / file)
