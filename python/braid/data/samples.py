"""Finds the model's fields in a sample, by name or by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from braid.data import text
from braid.data.channel import Refusal
from braid.data.values import Array, as_numbers, require_class, require_numbers, take

Fields = dict[str, Array]

# For each task, what the values of a tuple may be.
TUPLES: dict[str, list[tuple[str, ...]]] = {
    "image_classification": [("images", "labels")],
    "causal_lm": [("tokens",), ("tokens", "targets")],
    "masked_lm": [("tokens", "targets"), ("tokens", "length", "targets")],
    "seq2seq_lm": [("tokens", "targets")],
    "sequence_classification": [("tokens", "labels"), ("tokens", "length", "labels")],
}


@dataclass(frozen=True)
class ModelInputs:
    task: str
    fields: Sequence[str] = ()
    """For the task "custom", in `forward`'s order. A model that is written in C++ lists none."""
    sequence: int = 0
    target_sequence: int = 0


def read_sample(sample: Any, model: ModelInputs) -> tuple[Fields, list[str]]:
    """The fields, with text unpadded, and the sample's keys that are not used. The engine checks shapes."""
    named = dict(sample) if isinstance(sample, Mapping) else name_values(sample, model)
    if model.task == "custom":
        names = model.fields or [str(key) for key, value in named.items() if as_numbers(value) is not None]
        fields = {name: require_numbers(*take(named, name)) for name in names}
    elif model.task == "image_classification":
        fields = {
            "images": require_numbers(*take(named, "images", "pixel_values", "image")),
            "labels": require_class(*take(named, "labels", "label")),
        }
    else:
        fields = text.read_text(named, model.task, model.sequence, model.target_sequence)
    return fields, [str(key) for key in named]


def values_of(sample: Any) -> Sequence[Any]:
    """A tuple's or a list's. Anything else, even a list of plain integers, is one value."""
    is_row = isinstance(sample, list) and all(isinstance(each, int) for each in sample)
    return sample if isinstance(sample, tuple | list) and not is_row else [sample]


def name_values(sample: Any, model: ModelInputs) -> dict[str, Any]:
    if model.task == "custom" and not model.fields:
        raise Refusal(f"is a {type(sample).__name__}, but this model needs a dict with its fields' names")
    values = values_of(sample)
    forms = TUPLES.get(model.task, [tuple(model.fields)])
    for names in forms:
        if len(names) == len(values):
            return dict(zip(names, values, strict=True))
    wanted = " or ".join(f"({', '.join(names)})" for names in forms)
    found = f"has {len(values)} values" if len(values) != 1 else f"is one {type(values[0]).__name__}"
    raise Refusal(f"{found}, but the model reads {wanted}; return such a tuple, or a dict with those keys")
