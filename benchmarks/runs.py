"""Runs the built braid on one of the benchmark jobs, and reads its metrics."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BRAID = HERE.parent / "build" / "bin" / "braid"
TWO_HOSTS = HERE.parent / "tests" / "launch" / "two-host-mpirun"

# The job files turn checkpoints off, as the peers save none.
SAVING = {"checkpoint.enabled": "true"}

# Braid profiles three steps, and the next is the first of the plan that it then chooses.
SETTLING_STEPS = 4

Event = dict[str, Any]


def job_file(workload: str) -> Path:
    return HERE / "jobs" / f"{workload}.toml"


def read_job(workload: str) -> dict[str, Any]:
    return tomllib.loads(job_file(workload).read_text())


def count(text: str) -> int:
    """This and the next are types for argparse, which names them when it refuses a value."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}, but must be at least 1")
    return int(text)


def key_and_value(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def assignments(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def read_events(folder: Path) -> list[Event]:
    """Leaves out a last line that is still being written."""
    metrics = folder / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line) for line in lines]


def start(
    workload: str,
    ranks: int,
    folder: Path,
    settings: Mapping[str, object],
    braid: Path = BRAID,
    link: str = "",
    network: Path = TWO_HOSTS,
) -> subprocess.Popen[bytes]:
    """Starts to train with `folder` as the output folder, and with no cached profile.

    Given a `link` rate, such as "500mbit", the ranks are on the nodes that the `network` script makes.
    """
    (folder / "metrics.jsonl").unlink(missing_ok=True)
    launcher = [str(network), str(braid)] if link else [str(braid), "launch", "-n", str(ranks)]
    command = [*launcher, "train", str(job_file(workload)), *assignments({**settings, "output.dir": folder})]
    environment = {"BRAID_PROFILE_CACHE": "off", "CABLE_RATE": link, "HOST_SLOTS": str(ranks // 2)}
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, **environment})


def train(
    workload: str,
    ranks: int,
    folder: Path,
    settings: Mapping[str, object],
    braid: Path = BRAID,
    link: str = "",
    network: Path = TWO_HOSTS,
) -> list[Event]:
    """Trains to the end, and returns the events of this run alone."""
    process = start(workload, ranks, folder, settings, braid, link, network)
    if process.wait() != 0:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return read_events(folder)


def of_kind(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def later_decisions(events: list[Event]) -> tuple[int, int]:
    """How many have followed the first choice and its trials, and how many of those have changed the plan."""
    decisions = of_kind(events, "plan")[1:]
    if len(decisions) > 1 and "trial" in decisions[1]["reason"]:
        del decisions[0]
    return len(decisions) - 1, sum(a["plan"] != b["plan"] for a, b in itertools.pairwise(decisions))


def timed_seconds(events: list[Event], steps: int) -> float:
    """The median of a run's last steps."""
    return float(statistics.median(step["seconds"] for step in of_kind(events, "step")[-steps:]))


def median_and_range(values: list[float], form: str) -> str:
    return f"**{statistics.median(values):{form}}** ({min(values):{form}}\N{EN DASH}{max(values):{form}})"


def has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def describe(plan: Mapping[str, Any]) -> str:
    parts = [
        f"{key} {plan[key]}"
        for key in ("data", "context", "tensor", "pipeline", "expert")
        if plan.get(key, 1) > 1
    ]
    if plan["data"] * plan.get("context", 1) > 1:
        parts.append(f"ZeRO-{plan['zero']}")
    if plan["pipeline"] > 1:
        parts += [f"blocks {plan['stage_blocks']}", plan["schedule"]]
    parts.append(f"micro-batch {plan['micro_batch']}")
    extras = ["stage_tensor", "recompute", "replica_batches", "ranks", "virtual_stages", "zero_group"]
    parts += [f"{key} {plan[key]}" for key in extras if plan.get(key)]
    parts += [key for key in ("sequence_parallel", "selective_recompute") if plan.get(key)]
    return ", ".join(parts)
