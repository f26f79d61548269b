"""What the user may choose about an import. This file is quick to load, as it needs no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from braid.importer.errors import BadInput

TASKS = ("causal_lm", "masked_lm", "sequence_classification", "image_classification")
DEFAULT_SEQUENCE = 8192
MAX_SEQUENCE = 16384
MAX_CLASSES = 1_000_000
MAX_IMAGE_SIZE = 4096


@dataclass(frozen=True)
class Options:
    task: str | None = None
    classes: int | None = None
    labels: Sequence[str] = ()
    sequence: int | None = None
    image_size: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Values for the model's config."""
    seed: int = 0
    """Of a new head's weights."""

    @property
    def names_classes(self) -> bool:
        return self.classes is not None or bool(self.labels)

    def __post_init__(self) -> None:
        check_range("--classes", self.classes, 2, MAX_CLASSES)
        check_range("--sequence", self.sequence, 2, MAX_SEQUENCE)
        check_range("--image-size", self.image_size, 1, MAX_IMAGE_SIZE)
        check_range("--seed", self.seed, 0, 2**63 - 1)
        if self.labels:
            self._check_labels()

    def _check_labels(self) -> None:
        count = len(self.labels)
        if count < 2 or len(set(self.labels)) < count or not all(self.labels):
            raise BadInput(
                f"--labels is {','.join(self.labels)!r}, but must be two or more different names, "
                "with commas between them"
            )
        if self.classes not in (None, count):
            raise BadInput(f"--classes is {self.classes}, but --labels has {count} names; give only --labels")


def check_range(option: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise BadInput(f"{option} is {value}, but must be from {least} to {most}")
