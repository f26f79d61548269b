"""The files that go beside the graph: the config, the tokenizer, and so on."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from braid.importer.source import COMPANION_FILES


def files_in(folder: Path, patterns: Sequence[str]) -> set[Path]:
    return {
        file.relative_to(folder) for pattern in patterns for file in folder.glob(pattern) if file.is_file()
    }


def copy_companions(source: Path, folder: Path) -> None:
    for file in files_in(source, COMPANION_FILES):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / file, folder / file)
