"""Checks Braid on this machine's GPUs, and writes report.json, check.log and kernel-times.txt.

A part that needs more GPUs than there are is reported as not run. The exit status is 1 if any part has
failed, or was left without time.
"""

import argparse
import math
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import processes
from gpu_check.runner import ROOT, Runner
from gpu_check.schedule import OUT_OF_TIME, PARTS, run_parts

CLOSING_SECONDS = 2


def find_gpus(seconds: float) -> list[int]:
    """Their major compute capabilities. Asked in another process, so that this one holds no GPU."""
    question = (
        "from torch import cuda\n"
        "for index in range(cuda.device_count()): print(cuda.get_device_capability(index)[0])"
    )
    try:
        answer = subprocess.run(
            [sys.executable, "-c", question], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        sys.exit("check: the time ran out while PyTorch was listing the GPUs")
    if answer.returncode != 0:
        sys.exit(f"check: PyTorch in {sys.executable} cannot list the GPUs:\n{answer.stderr}")
    return [int(word) for word in answer.stdout.split()]


def read_options() -> argparse.Namespace:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="check", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}; by default, all"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("runs/gpu-check"), metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=30,
        metavar="N",
        help="for all the parts together; default: %(default)s",
    )
    parser.add_argument("--programs", type=Path, default=ROOT / "bin", help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, default=ROOT / "data", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; choose among {', '.join(names)}")
    if not 0 < options.minutes < math.inf:
        parser.error(f"--minutes is {options.minutes:g}, but must be a number above 0")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        # However early this run stops, an earlier one's results must not pass for its own.
        for name in ("report.json", "kernel-times.txt"):
            (options.output / name).unlink(missing_ok=True)
        (options.output / "check.log").write_text("")
    except OSError as error:
        parser.error(f"cannot write to the output folder: {error}")
    return options


def main() -> None:
    options = read_options()
    end = time.monotonic() + 60 * options.minutes - CLOSING_SECONDS
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    processes.adopt_orphans()
    majors = find_gpus(60 * options.minutes)
    parts = [part for part in PARTS if not options.parts or part.name in options.parts]
    with tempfile.TemporaryDirectory() as scratch:
        folders = (options.programs, options.data, options.output, Path(scratch))
        programs, data, output, temporary = (folder.resolve() for folder in folders)
        runner = Runner(programs, data, output, temporary, len(majors), has_bf16=min(majors, default=0) >= 8)
        try:
            verdicts = run_parts(parts, runner, end, processes.end_descendants)
        finally:
            processes.end_descendants()

    statuses = [verdict.status for verdict in verdicts]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "not run"))
    print(f"{counts}. The reports are in {output}" + ("" if majors else "\nNothing ran on a GPU."))
    sys.exit(1 if "failed" in statuses or any(verdict.detail == OUT_OF_TIME for verdict in verdicts) else 0)


if __name__ == "__main__":
    main()
