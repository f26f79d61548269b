"""Shows that sharding is real: the largest of four ranks' peak memory, over one rank's.

Each plan starts, trains, saves, and then resumes, trains and saves again. The peak is the kernel's
high-water mark of the resident set. Last, the planner is given limits that plain data parallelism exceeds.
Exits 1 if a sharded plan reaches half of one rank's peak, or a limit is broken.
"""

import argparse
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import runs

MEBIBYTE = 2**20
SHARDED: dict[str, dict[str, object]] = {
    "ZeRO-3": {"parallel.data": 4, "parallel.zero": 3},
    "tensor 4": {"parallel.tensor": 4},
    "pipeline 4": {"parallel.pipeline": 4},
}


def run_and_resume(ranks: int, settings: Mapping[str, object], first_steps: int) -> list[runs.Event]:
    """Saves after every step, so that all saves but the last come before a step's report of the peak."""
    events = []
    with tempfile.TemporaryDirectory() as folder:
        for steps in (first_steps, first_steps + 2):
            saving = {"train.steps": steps, **runs.SAVING, "checkpoint.every": 1, "checkpoint.keep": 1}
            events += runs.train("100m", ranks, Path(folder), {**settings, **saving})
    return events


def peak_of(events: list[runs.Event]) -> int:
    return max(int(step["peak_bytes"]) for step in runs.of_kind(events, "step"))


def pinned_peak(name: str, ranks: int, settings: Mapping[str, object], one_rank: int | None) -> int:
    pins = {"parallel.micro_batch": 1, "parallel.recompute": 0, "checkpoint.background": "false"}
    events = run_and_resume(ranks, {**settings, **pins}, 2)
    peak = peak_of(events)
    predicted = runs.of_kind(events, "plan")[0]["predicted_peak_bytes"]
    print(f"{name:<18}{peak / MEBIBYTE:6.0f} MiB  {peak / (one_rank or peak):.2f} of one rank", end="")
    print(f"  (predicted {predicted / MEBIBYTE:.0f} MiB)", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    precision = {"train.precision": parser.parse_args().precision}

    one_rank = pinned_peak("one rank", 1, precision, None)
    peaks = [pinned_peak(name, 4, precision | pins, one_rank) for name, pins in SHARDED.items()]
    passed = max(peaks) < one_rank / 2

    plain = pinned_peak("plain data 4", 4, precision | {"parallel.data": 4, "parallel.zero": 0}, one_rank)
    for limit in (int(0.4 * plain), int(0.7 * plain)):
        events = run_and_resume(4, {**precision, "parallel.memory_limit": limit}, 6)
        plans = " -> ".join(runs.describe(event["plan"]) for event in runs.of_kind(events, "plan")[:2])
        print(
            f"limit {limit / MEBIBYTE:4.0f} MiB    {peak_of(events) / MEBIBYTE:6.0f} MiB  {plans}", flush=True
        )
        passed &= peak_of(events) <= limit

    # The planner may well stay where it starts, so the largest moves of state are also made on purpose.
    limit = int(0.55 * plain)
    history = "[{after_step=1, data=4, zero=3}, {after_step=2, pipeline=4}, {after_step=3, tensor=4}]"
    settings = {"parallel.tensor": 4, "parallel.memory_limit": limit, "switch": history, "train.steps": 4}
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_of(runs.train("100m", 4, Path(folder), precision | settings))
    plans = "tensor 4 -> ZeRO-3 -> pipeline 4 -> tensor 4"
    print(f"limit {limit / MEBIBYTE:4.0f} MiB    {peak / MEBIBYTE:6.0f} MiB  {plans}")
    passed &= peak <= limit
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
