"""Runs clang-tidy on the given sources, skipping each that has passed before with the same content.

A source's content includes the project headers that it reaches, the checks, and its compiler flags. The
passes are kept inside the environment, so a new compiler or library forgets them.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSES = Path(os.environ["CONDA_PREFIX"]) / "tidy-passes"
# Each source's build folder and command. The CPU build has nearly all, as it compiles the GPU sources for the
# simulated GPU.
COMMANDS: dict[Path, tuple[Path, str]] = {
    Path(entry["file"]): (build, entry["command"])
    for build in (ROOT / "build-cuda", ROOT / "build")
    for entry in json.loads((build / "compile_commands.json").read_text())
}


def reached_from(source: Path) -> list[Path]:
    files = [source]
    for file in files:
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            places = [folder / name for folder in (ROOT, ROOT / "tests")]
            files += [place for place in places if place.exists() and place not in files]
    return files


def fingerprint(source: Path) -> str:
    digest = hashlib.sha256(COMMANDS[source][1].replace(str(ROOT), "").encode())
    for file in [ROOT / ".clang-tidy", ROOT / "tests/.clang-tidy", *reached_from(source)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def passes(source: Path) -> bool:
    record = PASSES / fingerprint(source)
    if record.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", COMMANDS[source][0], source], capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> None:
    PASSES.mkdir(exist_ok=True)
    sources = [ROOT / name for name in sys.argv[1:] if name.endswith((".cpp", ".cu"))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, sources)).count(False)
    print(f"clang-tidy: {len(sources) - failures} of {len(sources)} sources are clean")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
