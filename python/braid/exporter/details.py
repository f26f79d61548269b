"""What the exporter cannot learn from a module."""

from collections.abc import Sequence
from dataclasses import dataclass

#: For each task whose module returns logits: the fields that `forward` takes, and the field of the targets.
TASKS = {
    "causal_lm": (("tokens",), "targets"),
    "masked_lm": (("tokens", "length"), "targets"),
    "sequence_classification": (("tokens", "length"), "labels"),
    "image_classification": (("images",), "labels"),
}


@dataclass(frozen=True)
class Details:
    #: For messages. By default it is the module's class.
    name: str | None = None
    #: A wrapper's attribute, such as "model.", which is left out of all names.
    prefix: str = ""
    #: The most that `model.sequence` may be. Attention masks are examined at this length.
    max_positions: int | None = None
    pad_token: int | None = None
    #: The names of the classes.
    labels: Sequence[str] = ()
