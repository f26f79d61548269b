"""Scores the offline planner on published GPU runs of other frameworks.

For each set, `braid calibrate` fits a random sample of the rows and is scored on all the others. That is
repeated with other samples. Megatron's few rows are each scored by a fit on all the others. Exits 1 if a
set's mean error is over its goal.
"""

import argparse
import csv
import random
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import runs

Row = dict[str, str]


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(path: Path, rows: list[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def nodes(device: str, devices: int, network: str, link: str = "") -> str:
    text = f'[[nodes]]\ndevice = "{device}"\ndevices = {devices}\nnetwork = "{network}"\n'
    return text + (f'link = "{link}"\n' if link else "")


def mpt_rows(folder: Path) -> list[Row]:
    """The seven fp8 rows are priced as bf16, and count in the error."""
    return [
        row
        | {
            "dp": row["num_gpus"],
            "tp": "1",
            "pp": "1",
            "zero": "3" if row["sharding"] == "FULL_SHARD" else "2",
            "precision": "bf16",
            "iter_time_s": row["iter_time_s_derived"],
        }
        for row in read(folder / "mpt_fsdp_runs.csv")
    ]


def sailor_rows(folder: Path) -> list[Row]:
    """Each tensor group has a node to itself. The RTX runs name their nodes by stage and then by replica."""
    return [
        row
        | {
            "gpu": row["gpu_by_stage_and_replica"],
            "gpus_per_node": row["tp"],
            "layers": row["transformer_layers"],
            "vocab": "50257",
            "stage_blocks": row["profile_layers_per_stage"],
            "zero": row["zero_stage"],
        }
        for row in read(folder / "sailor_runs.csv")
        if not row["exclude_reason"]
    ]


@dataclass
class Set:
    rows: Callable[[Path], list[Row]]
    cluster: str
    fitted_rows: int  # -1 leaves out each row in turn.
    goal: float


# Links are as the sets' sources give them. Those of Sailor's RTX nodes are from its link fits.
A100S = nodes("A100-80", 8, "800Gbit/s")
SETS = {
    "vtrain-single": Set(lambda folder: read(folder / "vtrain_single_node_runs.csv"), A100S, 30, 8),
    "vtrain-multi": Set(lambda folder: read(folder / "vtrain_multi_node_runs.csv"), A100S, 30, 7),
    "megatron": Set(
        lambda folder: read(folder / "megatron_a100_runs.csv"), nodes("A100-80", 8, "1600Gbit/s"), -1, 5
    ),
    "mpt": Set(
        mpt_rows,
        nodes("A100-40", 8, "1600Gbit/s")
        + nodes("A100-80", 8, "1600Gbit/s")
        + nodes("H100", 8, "3200Gbit/s"),
        30,
        6,
    ),
    "sailor": Set(
        sailor_rows,
        nodes("GH200", 4, "800Gbit/s")
        + nodes("RTX-3090", 8, "1Gbit/s")
        + nodes("RTX-2080", 8, "25Gbit/s")
        + nodes("Titan-RTX", 8, "25Gbit/s"),
        24,
        8,
    ),
}


def score(chosen: Set, rows: list[Row], seed: int, folder: Path) -> tuple[float, float]:
    """The mean errors on the rows that were not fitted, in percent: with the fit, and without."""
    turn = seed % len(rows)
    rows = (
        rows[turn:] + rows[:turn] if chosen.fitted_rows < 0 else random.Random(seed).sample(rows, len(rows))
    )
    write(folder / "fit.csv", rows[: chosen.fitted_rows])
    write(folder / "check.csv", rows[chosen.fitted_rows :])
    (folder / "cluster.toml").write_text(chosen.cluster)
    arguments = ["fit.csv", "--cluster", "cluster.toml", "--output", "fitted.toml", "--check", "check.csv"]
    output = subprocess.check_output([runs.BRAID, "calibrate", *arguments], cwd=folder, text=True)
    fitted, unfitted = re.findall(r"([\d.]+)% on average", output.split("Checked on")[1])
    return float(fitted), float(unfitted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="the folder with vtrain_single_node_runs.csv and the others"
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument(
        "--samples", type=int, default=10, help="how many samples of rows to fit, for each set"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first sample")
    arguments = parser.parse_args()

    passed = True
    for name in arguments.sets:
        chosen = SETS[name]
        rows = chosen.rows(arguments.folder)
        with tempfile.TemporaryDirectory() as folder:
            seeds = range(
                arguments.seed, arguments.seed + (len(rows) if chosen.fitted_rows < 0 else arguments.samples)
            )
            fitted, unfitted = zip(*(score(chosen, rows, seed, Path(folder)) for seed in seeds), strict=True)
        mean = statistics.mean(fitted)
        print(
            f"{name:<14} fitted on {chosen.fitted_rows % len(rows)} of {len(rows)}: {mean:.1f}%"
            f" ({min(fitted)} to {max(fitted)}), goal {chosen.goal}%;"
            f" unfitted {statistics.mean(unfitted):.1f}%",
            flush=True,
        )
        passed &= mean <= chosen.goal
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
