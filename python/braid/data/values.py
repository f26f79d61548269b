"""Converts a sample's values to the three types that the engine reads."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from braid.data.channel import Refusal

Array = npt.NDArray[Any]


def as_numbers(value: Any) -> Array | None:
    """An array of int64, float32 or float64, unless the value is not numbers in a regular shape."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    if array.dtype.kind in "biu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "f":
        return array.astype(np.float32 if array.itemsize <= 4 else np.float64, copy=False)
    return None


def require_numbers(name: str, value: Any) -> Array:
    array = as_numbers(value)
    if array is None:
        raise Refusal(
            f'has a value of the type {type(value).__name__} for "{name}", but that must be a tensor, an array, '
            "a number or a list of numbers"
        )
    return array


def require_integers(name: str, value: Any, dimensions: int) -> Array:
    array = require_numbers(name, value)
    if array.ndim != dimensions or (array.dtype != np.int64 and array.size > 0):
        kind = "integers" if array.dtype == np.int64 else "real numbers"
        wanted = "one integer" if dimensions == 0 else "one row of integers, with no batch dimension"
        raise Refusal(f'has {kind} of shape {list(array.shape)} for "{name}", but that must be {wanted}')
    return array.astype(np.int64, copy=False)


def require_class(name: str, value: Any) -> Array:
    label = require_integers(name, value, dimensions=0)
    if label < 0:
        raise Refusal(f'has {label} for "{name}", but classes count from 0; leave out samples without a label')
    return label


def take(sample: dict[str, Any], *names: str) -> tuple[str, Any]:
    """Removes the first of these keys that the sample has, and gives it with its value."""
    for name in names:
        if name in sample:
            return name, sample.pop(name)
    wanted = " or ".join(f'"{name}"' for name in names)
    others = f"its other keys are {', '.join(map(str, sample))}" if sample else "it has no other keys"
    raise Refusal(f"has no {wanted}, which the model reads; {others}")
