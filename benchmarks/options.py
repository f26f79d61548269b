"""Each schedule and way to save memory, in a case that it suits, against the same plan without it."""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import runs


@dataclass
class Case:
    ranks: int
    settings: dict[str, object]
    options: dict[str, dict[str, object]]


def pinned(**keys: object) -> dict[str, object]:
    plan = {"data": 1, "tensor": 1, "pipeline": 1, "zero": 0, "micro_batch": 1, "recompute": 0.0} | keys
    return {f"parallel.{key}": value for key, value in plan.items()}


# With few micro-batches a pipeline is often idle, and with a small vocabulary its stages are level.
LEVEL = {"model.vocab": 256, "model.layers": 8}
CASES = {
    "Pipeline 2, two micro-batches": Case(
        2,
        {**LEVEL, "train.batch": 2, **pinned(pipeline=2)},
        {"interleaved": {"virtual_stages": 4}, "zero-bubble": {"schedule": "zero-bubble"}},
    ),
    "Tensor 2, one micro-batch of eight": Case(
        2,
        {**LEVEL, "train.batch": 8, **pinned(tensor=2, micro_batch=8)},
        {
            "sequence parallel": {"sequence_parallel": "true"},
            "selective recompute": {"selective_recompute": "true"},
        },
    ),
}


def measure(case: Case, keys: dict[str, object], steps: int) -> tuple[float, int]:
    settings = case.settings | {f"parallel.{key}": value for key, value in keys.items()}
    with tempfile.TemporaryDirectory() as folder:
        events = runs.train("small", case.ranks, Path(folder), settings | {"train.steps": 1 + steps})
    timed = runs.of_kind(events, "step")[1:]
    return statistics.median(step["seconds"] for step in timed), timed[-1]["peak_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each run")
    arguments = parser.parse_args()

    print("| Plan | Option | Time, of the plain plan's | Range | Peak, MiB | Plain |\n" + "| --- " * 6 + "|")
    for title, case in CASES.items():
        ratios: dict[str, list[float]] = {name: [] for name in case.options}
        peaks = {}
        for _ in range(arguments.rounds):
            plain, plain_peak = measure(case, {}, arguments.steps)
            for name, keys in case.options.items():
                seconds, peaks[name] = measure(case, keys, arguments.steps)
                ratios[name].append(seconds / plain)
        for name, values in ratios.items():
            print(
                f"| {title} | {name} | {statistics.median(values):.2f}"
                f" | {min(values):.2f} to {max(values):.2f}"
                f" | {peaks[name] / 2**20:.0f} | {plain_peak / 2**20:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
