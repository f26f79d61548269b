"""Refusals, and the places in a user's code that they point to."""

import contextlib
import linecache
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType

import torch

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<",
    contextlib.__file__,
)


def is_users(file: str) -> bool:
    """Whether a source file is neither PyTorch's nor the exporter's."""
    return not file.startswith(_LIBRARIES)


@dataclass(frozen=True)
class Origin:
    """A submodule's name, which is empty for the module itself, and a line of source."""

    module: str = ""
    file: str = ""
    line: int = 0

    @staticmethod
    def of_frames(frames: Iterable[tuple[FrameType, int]], names: Mapping[int, str]) -> "Origin":
        """The innermost of some frames that is the user's. `names` has each submodule's name by its id."""
        module, file, line, is_inside = "", "", 0, False
        for frame, number in frames:
            module = names.get(id(frame.f_locals.get("self")), module)
            is_inside = is_inside or id(frame.f_locals.get("self")) in names
            if is_inside and is_users(frame.f_code.co_filename):
                file, line = frame.f_code.co_filename, number
        return Origin(module, file, line)

    def __str__(self) -> str:
        place = f"the submodule {self.module}" if self.module else "the module's own forward"
        if not self.file:
            return place
        return f"{place}, at {self.file}:{self.line}\n    {linecache.getline(self.file, self.line).strip()}"


class ExportError(ValueError):
    """The module cannot be exported. The message gives the cause, the place and a way forward."""

    def __init__(self, cause: str, advice: str, origin: Origin | None = None) -> None:
        place = f"\n  in {origin}" if origin else ""
        super().__init__(f"{cause}{place}\n  {advice}")
        self.origin = origin


def data_dependence(origin: Origin) -> ExportError:
    return ExportError(
        "the control flow or a shape depends on the values in a tensor, but the graph must be the same for "
        "all data",
        "Compute both branches and choose with torch.where, or multiply by a mask instead of selecting "
        "with it.",
        origin,
    )


def unkeyed_randomness(source: str, origin: Origin) -> ExportError:
    return ExportError(
        f"{source} draws random numbers that are not keyed by the sample, so the result would depend on the "
        "plan",
        "Use dropout, which Braid keys (dropout of ones gives a random mask), or draw the numbers in the "
        "dataset and pass them to forward.",
        origin,
    )


def changed_state(subject: str, origin: Origin) -> ExportError:
    return ExportError(
        f"forward changes {subject}, but only the optimizer and BatchNorm may change a model's state",
        "Keep the value in a local tensor, as in F.conv2d(x, self.weight * self.mask), or compute it in "
        "the dataset.",
        origin,
    )


def mixed_samples(origin: Origin) -> ExportError:
    return ExportError(
        "a sample's loss depends on the other samples in its batch, so the result would depend on the plan",
        'Return one loss for each sample, as reduction="none" does, and reduce only over the other '
        "dimensions. Braid takes the mean. Only BatchNorm may mix samples.",
        origin,
    )
