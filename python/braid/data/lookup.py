"""Finds the dataset that a job file names, and checks that it is map-style."""

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from braid.data.channel import Refusal
from braid.data.seeding import CONSTRUCTION_KEY, IMPORT_KEY, seed_generators


class MapDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def find_dataset(name: str, folder: str) -> MapDataset:
    """`name` is "module:attribute", for a dataset or for a function without arguments that returns one."""
    module_name, _, attribute = name.partition(":")
    seed_generators(IMPORT_KEY)
    found: Any = import_from(folder, module_name)
    for part in attribute.split("."):
        if not hasattr(found, part):
            place = getattr(found, "__file__", None) or module_name
            raise Refusal(f"is not there: {place} has no {part!r}; name a dataset, or a function that returns one")
        found = getattr(found, part)
    if callable(found) and not hasattr(type(found), "__getitem__"):
        seed_generators(CONSTRUCTION_KEY)
        found = found()
    return require_map_style(found)


def import_from(folder: str, name: str) -> ModuleType:
    """Looks in `folder`, then on Python's own path, and then in the working folder."""
    sys.path[:] = dict.fromkeys([folder, *sys.path, os.getcwd()])
    package = name.partition(".")[0]
    beside = importlib.machinery.PathFinder.find_spec(package, [folder])
    if beside is not None and beside.origin is not None and package in sys.modules:
        taken_by = getattr(sys.modules[package], "__file__", None) or "Python itself"
        if os.path.realpath(taken_by) != os.path.realpath(beside.origin):
            raise Refusal(f"is in {beside.origin}, but {taken_by} already has the name {package}; rename yours")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Refusal(
            f"is not there: {folder} has no module {error.name}, and neither has {sys.executable}. "
            "Put it beside the job file, on every node"
        ) from None


def require_map_style(found: Any) -> MapDataset:
    kind = type(found).__name__
    if isinstance(found, DataLoader):
        raise Refusal("is a DataLoader, but Braid does the batching and shuffling; give its `dataset`")
    if isinstance(found, Mapping | str):
        raise Refusal(f"is a {kind}, but it must be one dataset, whose samples are numbered from 0")
    if isinstance(found, IterableDataset) or not all(hasattr(found, each) for each in ("__len__", "__getitem__")):
        raise Refusal(
            f"is of the type {kind}, which is not map-style. Any rank must be able to load any sample, so give "
            "it __len__ and __getitem__, or make a list of an iterable dataset's samples"
        )
    dataset: MapDataset = found
    return dataset
