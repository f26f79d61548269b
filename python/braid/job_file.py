"""Writes a job file from Python's values."""

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key, whether they were given so or as nested tables."""
    flat = {}
    for key, value in settings.items():
        flat.update(
            flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def toml_value(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return toml_value(os.path.abspath(value))
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{toml_value(key)} = {toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, Sequence):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    raise TypeError(
        f"a job's value must be a number, a string, a path, a list or a dict, but one is {value!r}"
    )


def job_text(settings: Mapping[str, Any]) -> str:
    """From dotted keys. Those whose value is None are left out."""
    keys = {".".join(map(toml_value, key.split("."))): value for key, value in settings.items()}
    return "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items() if value is not None)
