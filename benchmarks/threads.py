"""The speed of one rank's threads, against the same cores as one-thread ranks and as separate runs.

It needs nothing but Braid. The layouts take turns in each round, and ratios are of one round's runs.
"""

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import runs


@dataclass
class Layouts:
    """Each method gives steps a second on some cores."""

    options: argparse.Namespace
    folder: Path

    def rate(self, ranks: int, places: list[list[int]]) -> float:
        """Of one run on each list of cores, all at the same time."""
        options = self.options
        settings = dict(options.set) | {
            "train.device": "cpu",
            "train.steps": runs.SETTLING_STEPS + options.steps,
        }
        everywhere = os.sched_getaffinity(0)
        started = {}
        for index, cores in enumerate(places):
            os.sched_setaffinity(0, cores)
            folder = self.folder / str(index)
            started[folder] = runs.start(options.workload, ranks, folder, settings, options.braid)
        os.sched_setaffinity(0, everywhere)
        if any([process.wait() for process in started.values()]):
            raise SystemExit(f"braid launch -n {ranks} has failed on the cores {places}")
        return sum(1 / runs.timed_seconds(runs.read_events(folder), options.steps) for folder in started)

    def threads(self, cores: list[int]) -> float:
        rate = self.rate(1, [cores])
        used = json.loads((self.folder / "0/profile.json").read_text())["devices"][0]["threads"]
        if used != len(cores):
            raise SystemExit(
                f"a rank on {len(cores)} cores took {used} threads; under a CPU quota, lower --cores"
            )
        return rate

    def ranks(self, cores: list[int]) -> float:
        return self.rate(len(cores), [cores])

    def separate(self, cores: list[int]) -> float:
        return self.rate(1, [[core] for core in cores])


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--braid", type=Path, default=runs.BRAID)
    parser.add_argument("--workload", default="small", help="a job in benchmarks/jobs")
    parser.add_argument(
        "--cores",
        type=int,
        nargs="+",
        choices=range(1, len(cores) + 1),
        metavar="N",
        help="default: each power of two from 2",
    )
    parser.add_argument("--rounds", type=runs.count, default=5)
    parser.add_argument("--steps", type=runs.count, default=3, help="timed steps in each run")
    parser.add_argument(
        "--set",
        type=runs.key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change the job",
    )
    parser.add_argument("--json", type=Path, help="also write the steps a second here")
    options = parser.parse_args()
    if not options.braid.is_file():
        parser.error(f"there is no program {options.braid}")
    os.environ.pop("OMP_NUM_THREADS", None)  # It would override each rank's choice.

    print(
        "| Cores | Steps/s on threads | Threads over ranks | Ranks over separate runs |\n"
        + "| --- " * 4
        + "|"
    )
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        layouts = Layouts(options, Path(folder))
        for count in options.cores or [2**power for power in range(1, len(cores).bit_length())] or [1]:
            some = cores[:count]
            rounds = [
                (layouts.threads(some), layouts.ranks(some), layouts.separate(some))
                for _ in range(options.rounds)
            ]
            figures[count] = [
                dict(zip(("threads", "ranks", "separate"), rates, strict=True)) for rates in rounds
            ]
            print(
                f"| {count} | {statistics.median(threads for threads, _, _ in rounds):.2f}"
                f" | {runs.median_and_range([threads / ranks for threads, ranks, _ in rounds], '.0%')}"
                f" | {runs.median_and_range([ranks / separate for _, ranks, separate in rounds], '.0%')} |",
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps(figures) + "\n")


if __name__ == "__main__":
    main()
