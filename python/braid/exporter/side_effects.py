"""Refuses a `forward` that fails, or that has effects which a trace would not show."""

import pickle
import random
import sys
from collections.abc import Callable

import torch

from braid.exporter.errors import ExportError, Origin, changed_state, unkeyed_randomness
from braid.exporter.source import Source


def _generator_states() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def _numbers(source: Source) -> list[object]:
    """The submodules' plain attributes, such as a count of steps."""
    values = (value for each in source.module.modules() for value in vars(each).values())
    return [value for value in values if isinstance(value, int | float) and value == value]


def _line_that_changes(state: Callable[[], object], source: Source) -> Origin | None:
    before = state()
    source.run(source.batch)
    if (after := state()) == before:
        return None
    return source.first_line_where(lambda: state() != after, lambda: source.run(source.batch))


@torch.no_grad()
def check_forward(source: Source) -> None:
    try:
        source.run(source.batch)  # It may also fill caches.
    except Exception as error:
        count = len(next(iter(source.batch.values())))
        raise ExportError(
            f"forward fails on the sample: {type(error).__name__}: {error}",
            f"It is called with {', '.join(source.batch)}, each with {count} samples.",
            source.origin_of(error),
        ) from error
    if name := source.changed_parameter():
        raise changed_state(f"the parameter {name}", Origin(name.rpartition(".")[0]))
    if origin := _line_that_changes(_generator_states, source):
        raise unkeyed_randomness("Python's or NumPy's generator", origin)
    if origin := _line_that_changes(lambda: _numbers(source), source):
        raise changed_state("an attribute of the module", origin)
