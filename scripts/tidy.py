"""Runs clang-tidy on the given sources, in the batches that the build compiles them in.

A batch that has passed before with the same content is skipped. Its content includes the project headers
that it reaches, the checks, and its compiler flags. The passes are kept inside the environment, so a new
compiler or library forgets them.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSES = Path(os.environ["CONDA_PREFIX"]) / "tidy-passes"
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass
class Unit:
    """A file that the compiler is given: one source, or a batch that includes several."""

    file: Path
    build: Path
    command: str

    def sources(self) -> list[Path]:
        is_batch = self.file.is_relative_to(self.build)
        return [Path(name) for name in INCLUDE.findall(self.file.read_text())] if is_batch else [self.file]

    def reached_files(self) -> list[Path]:
        files = self.sources()
        for file in files:
            for name in INCLUDE.findall(file.read_text()):
                places = [folder / name for folder in (ROOT, ROOT / "tests")]
                files += [place for place in places if place.exists() and place not in files]
        return files

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.command.replace(str(ROOT), "").encode())
        for file in [ROOT / ".clang-tidy", ROOT / "tests/.clang-tidy", *self.reached_files()]:
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def passes(self) -> bool:
        record = PASSES / self.fingerprint()
        if record.exists():
            return True
        is_test = self.sources()[0].is_relative_to(ROOT / "tests")
        checks = f"--config-file={ROOT / ('tests/.clang-tidy' if is_test else '.clang-tidy')}"
        result = subprocess.run(
            ["clang-tidy", "--quiet", checks, "-p", self.build, self.file], capture_output=True, text=True
        )
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        record.touch()
        return True


def units_for(sources: set[Path]) -> list[Unit]:
    """The CPU build has nearly all, as it compiles the GPU sources for the simulated GPU."""
    units, left = [], set(sources)
    for build in (ROOT / "build", ROOT / "build-cuda"):
        for entry in json.loads((build / "compile_commands.json").read_text()):
            unit = Unit(Path(entry["file"]), build, entry["command"])
            if left.intersection(unit.sources()):
                units.append(unit)
                left.difference_update(unit.sources())
    if left:
        sys.exit(f"clang-tidy: no build compiles {min(left)}")
    return sorted(units, key=lambda unit: -len(unit.sources()))


def main() -> None:
    PASSES.mkdir(exist_ok=True)
    sources = {ROOT / name for name in sys.argv[1:] if name.endswith((".cpp", ".cu"))}
    units = units_for(sources)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(Unit.passes, units)).count(False)
    print(f"clang-tidy: {len(units) - failures} of {len(units)} units are clean, with {len(sources)} sources")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
