"""Writes OUT in one step, and replaces nothing but an earlier import."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from braid.importer.errors import BadInput
from braid.importer.source import COMPANION_FILES

OWN_FILES = ("graph.json", "model.safetensors", "constants.safetensors", "config.json", *COMPANION_FILES)


def check_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / "graph.json").is_file():
        raise BadInput(f"{folder} exists, and is not an imported model; name a new folder")
    own = {file for pattern in OWN_FILES for file in folder.glob(pattern)}
    for file in folder.rglob("*"):
        if file not in own and not any(file == other.parent for other in own):
            raise BadInput(f"{folder} holds {file.name}, which an import would delete; name a new folder")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives a path for a new folder, which takes the place of `folder` unless the block raises."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as temporary:
        new, old = Path(temporary, "new"), Path(temporary, "old")
        yield new
        check_replaceable(folder)
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
