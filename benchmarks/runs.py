"""Runs the built braid on one of the benchmark jobs, and reads its metrics."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BRAID = HERE.parent / "build" / "bin" / "braid"

Event = dict[str, Any]


def job_file(workload: str) -> Path:
    return HERE / "jobs" / f"{workload}.toml"


def train(
    workload: str, ranks: int, folder: Path, settings: Mapping[str, object], braid: Path = BRAID
) -> list[Event]:
    """Trains with `folder` as the output folder, and returns the events of this run alone."""
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    command = [str(braid), "launch", "-n", str(ranks), "train", str(job_file(workload))]
    for key, value in {**settings, "output.dir": folder}.items():
        command += ["--set", f"{key}={value}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def of_kind(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def describe(plan: Mapping[str, Any]) -> str:
    text = "data {data}, tensor {tensor}, pipeline {pipeline}, ZeRO-{zero}, micro-batch {micro_batch}"
    return text.format(**plan) + (f", recompute {plan['recompute']}" if plan["recompute"] else "")
