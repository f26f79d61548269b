"""Reads single tensors from a model's files. None stays in memory, nor mapped, once its user drops it."""

import functools
import json
import mmap
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from braid.importer.errors import BadInput, refusing

SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class LazyTensor:
    meta: Tensor
    """Its shape and type, without data."""
    read: Callable[[], Tensor]


def open_tensors(files: Sequence[Path]) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        with file.open("rb") as stream:
            if stream.read(64).startswith(b"version https://git-lfs"):
                raise BadInput(f"{file} is a Git LFS pointer, and not the file itself; run `git lfs pull`")
        tensors |= open_safetensors(file) if file.suffix == ".safetensors" else open_pickle(file)
    return tensors


def open_safetensors(file: Path) -> dict[str, LazyTensor]:
    """The library checks the header.

    It does not read the tensors, as it would map the whole file writable, which Linux refuses for a file
    that is larger than the machine's memory.
    """
    with (
        refusing(f"{file} is damaged; download it again"),
        safe_open(file, "numpy"),  # type: ignore[no-untyped-call]
        file.open("rb") as stream,
    ):
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in SAFETENSORS_TYPES:
            raise quantized(name, entry["dtype"])
        meta = torch.empty(entry["shape"], dtype=SAFETENSORS_TYPES[entry["dtype"]], device="meta")
        offset = start + entry["data_offsets"][0]
        tensors[name] = LazyTensor(meta, functools.partial(map_tensor, file, offset, meta))
    return tensors


def quantized(name: str, dtype: object) -> BadInput:
    return BadInput(f"the tensor {name} has the type {dtype}; import a model that is not quantized")


def map_tensor(file: Path, offset: int, meta: Tensor) -> Tensor:
    """Only the tensor's own pages are mapped, and only for as long as it lives."""
    if meta.numel() == 0:
        return torch.empty_like(meta, device="cpu")
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    with file.open("rb") as stream:
        pages = mmap.mmap(
            stream.fileno(), skipped + meta.nbytes, access=mmap.ACCESS_COPY, offset=offset - skipped
        )
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
    is_aligned = offset % meta.element_size() == 0
    return (data if is_aligned else data.clone()).view(meta.dtype).view(meta.shape)


def open_pickle(file: Path) -> dict[str, LazyTensor]:
    """PyTorch's restricted unpickler runs no code. Files from before PyTorch 1.6 cannot be read in parts."""
    can_map = zipfile.is_zipfile(file)

    def load() -> Any:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)

    try:
        content = load()
    except Exception as error:
        raise BadInput(
            f"{file} is damaged, or holds more than tensors, and so cannot be read without running its "
            "code; use a copy of the model in safetensors"
        ) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise BadInput(f"{file} is not a state_dict; save the model with save_pretrained")

    def read(name: str) -> Tensor:
        tensor: Tensor = (load() if can_map else content)[name]
        return tensor.detach().contiguous()

    return {
        name: LazyTensor(value.to("meta"), functools.partial(read, name)) for name, value in content.items()
    }
