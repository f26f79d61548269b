"""Context parallelism against data parallelism, on two ranks at sequence 16,384. Exits 1 if a goal is missed.

A rank's activations are its peak memory, less that of the same plan at a sequence of 16. The two plans take
turns. Last, the planner gets a memory limit that no plan without context parallelism can keep.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import runs

MOST_ACTIVATIONS, LEAST_THROUGHPUT = 0.6, 0.85
PINNED = {"parallel.zero": 1, "parallel.micro_batch": 1, "parallel.recompute": 0}
PLANS = {"data": PINNED | {"parallel.data": 2}, "context": PINNED | {"parallel.context": 2}}
MEBIBYTE = 1 << 20


def steps_of(settings: Mapping[str, object]) -> list[runs.Event]:
    with tempfile.TemporaryDirectory() as folder:
        return runs.of_kind(runs.train("context", 2, Path(folder), settings), "step")


def least_bytes_without_context(precision: str) -> int:
    """From the message that refuses a limit which is far too low."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"parallel.context": 1, "parallel.memory_limit": "1MiB", "train.precision": precision}
        command = [str(runs.BRAID), "launch", "-n", "2", "train", str(runs.job_file("context"))]
        command += runs.assignments(settings | {"output.dir": folder})
        refusal = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    needed = re.search(r"lowest-memory plan needs ([\d.]+) MiB", refusal)
    if needed is None:
        raise SystemExit(refusal)
    return int(float(needed[1]) * MEBIBYTE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=runs.count, default=3)
    parser.add_argument("--precision", default="bf16" if runs.has_bf16() else "fp32")
    options = parser.parse_args()
    common = {"train.precision": options.precision, "train.steps": 3}

    seconds: dict[str, list[float]] = {name: [] for name in PLANS}
    activations = {}
    for _ in range(options.rounds):
        for name, plan in PLANS.items():
            steps = steps_of(common | plan)
            seconds[name].append(statistics.median(step["seconds"] for step in steps[1:]))
            without = steps_of(common | plan | {"model.sequence": 16})[-1]["peak_bytes"]
            activations[name] = steps[-1]["peak_bytes"] - without
    for name in PLANS:
        step = statistics.median(seconds[name])
        print(f"{name} 2: {step:.2f} s a step, {activations[name] / MEBIBYTE:.0f} MiB")
    memory = activations["context"] / activations["data"]
    speeds = [data / context for data, context in zip(seconds["data"], seconds["context"], strict=True)]
    speed = runs.median_and_range(speeds, ".0%")
    print(f"Context 2 has {memory:.0%} of the activations, and {speed} of the speed")

    limit = least_bytes_without_context(options.precision) // MEBIBYTE - 16
    last = steps_of(common | {"train.steps": 5, "parallel.memory_limit": f"{limit}MiB"})[-1]
    peak = last["peak_bytes"] / MEBIBYTE
    print(f"Under {limit} MiB: {runs.describe(last['plan'])}, with a peak of {peak:.0f} MiB")
    is_chosen = last["plan"].get("context") == 2 and last["peak_bytes"] <= limit * MEBIBYTE
    sys.exit(
        0 if memory <= MOST_ACTIVATIONS and statistics.median(speeds) >= LEAST_THROUGHPUT and is_chosen else 1
    )


if __name__ == "__main__":
    main()
