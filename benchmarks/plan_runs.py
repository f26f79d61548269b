"""Runs a job with its plan left to the planner, and times pinned plans against each other."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Any

import runs

Plan = dict[str, Any]

# The length that a free run is told, which sets what its trials may cost. It is stopped once it has settled.
PLANNED_STEPS = 5000
DISTURBED_STEPS = 10
# A run has settled once at least this many steps and seconds have followed its last decision.
QUIET_STEPS, QUIET_SECONDS = 20, 2.5
STEPS_IN_TURN = 4


def pins(plan: Plan) -> dict[str, object]:
    return {f"parallel.{key}": json.dumps(value) for key, value in plan.items()}


def has_settled(events: list[runs.Event], after_step: int) -> bool:
    decisions = [event for event in events if event["event"] in ("plan", "plan_trial")]
    if len(decisions) < 2 or decisions[-1]["event"] != "plan":
        return False
    since = [
        step for step in runs.of_kind(events, "step") if step["step"] > max(after_step, decisions[-1]["step"])
    ]
    return len(since) >= QUIET_STEPS and sum(step["seconds"] for step in since) >= QUIET_SECONDS


def descendants(launcher: int) -> list[Path]:
    """Their folders in /proc."""
    found = []
    for children in Path(f"/proc/{launcher}/task").glob("*/children"):
        for child in children.read_text().split():
            found += [Path("/proc") / child, *descendants(int(child))]
    return found


def peak_from_now(launcher: int, seconds: float) -> int:
    """The most bytes that any of a process's descendants holds in the next seconds."""
    processes = descendants(launcher)
    for process in processes:
        (process / "clear_refs").write_text("5")
    time.sleep(seconds)
    lines = [line for process in processes for line in (process / "status").read_text().splitlines()]
    return 1024 * max(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


@dataclass
class FreeRun:
    events: list[runs.Event]
    settled_peak_bytes: int

    def decision(self) -> runs.Event:
        return runs.of_kind(self.events, "plan")[-1]

    def pick(self) -> Plan:
        return dict(self.decision()["plan"])

    def peak_bytes(self) -> int:
        """Over the whole run, profiles and trials included."""
        return int(runs.of_kind(self.events, "step")[-1]["peak_bytes"])

    def settled_seconds(self) -> list[float]:
        """The steps after the decision's first, each scaled to the run's usual number of tokens."""
        steps = runs.of_kind(self.events, "step")
        return per_usual_step(steps)[self.decision()["step"] + 1 :]


def per_usual_step(steps: list[runs.Event]) -> list[float]:
    tokens = mean(step.get("input_tokens", 1) for step in steps)
    return [step["seconds"] * tokens / step.get("input_tokens", 1) for step in steps]


@dataclass
class Job:
    workload: str
    ranks: int
    settings: Mapping[str, object] = field(default_factory=dict)
    link: str = ""
    network: Path = runs.TWO_HOSTS

    def start(self, folder: Path, more: Mapping[str, object]) -> subprocess.Popen[bytes]:
        settings = {**self.settings, **more}
        return runs.start(self.workload, self.ranks, folder, settings, link=self.link, network=self.network)

    def train(self, folder: Path, more: Mapping[str, object]) -> list[runs.Event]:
        settings = {**self.settings, **more}
        return runs.train(self.workload, self.ranks, folder, settings, link=self.link, network=self.network)

    def run_freely(self, folder: Path, is_disturbed: bool = False) -> FreeRun:
        """If it is disturbed, a busy process competes with its first steps."""
        rival = subprocess.Popen(["sh", "-c", "while :; do :; done" if is_disturbed else ":"])
        process = self.start(folder, {"train.steps": PLANNED_STEPS})
        try:
            while not has_settled(events := runs.read_events(folder), DISTURBED_STEPS):
                if process.poll() is not None:
                    sys.exit(f"{self.workload} has ended before it settled")
                is_early = len(runs.of_kind(events, "step")) < DISTURBED_STEPS
                if not is_early:
                    rival.kill()
                time.sleep(0.05 if is_early else 1)
            seconds = 3 * runs.timed_seconds(events, QUIET_STEPS)
            return FreeRun(events, peak_from_now(process.pid, max(1, seconds)))
        finally:
            for each in (rival, process):
                each.kill()
                each.wait()

    def advice(self, profile: Path, more: Mapping[str, object], count: int = 1) -> list[runs.Event]:
        """The best plans by a run's profile. There are none if nothing fits."""
        command = [
            str(runs.BRAID),
            "plan",
            str(runs.job_file(self.workload)),
            "--profile",
            str(profile),
            "--json",
        ]
        command += ["--top", str(count), *runs.assignments({**self.settings, **more})]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode not in (0, 3):
            sys.exit(result.stderr)
        return [] if result.returncode == 3 else list(json.loads(result.stdout)["plans"])

    def time_in_turns(self, plans: list[Plan], rounds: int, folder: Path) -> list[float]:
        """Each plan's step time. They take turns in one process, so that drift affects all alike.

        A turn counts relative to its round, and its first step does not count.
        """
        orders = [list(range(len(plans)))[:: 1 if index % 2 == 0 else -1] for index in range(rounds)]
        turns = [plans[index] for order in orders for index in order]
        tables = [
            ", ".join(f"{key}={json.dumps(value)}" for key, value in (plan | {"after_step": after}).items())
            for plan, after in zip(turns, range(0, len(turns) * STEPS_IN_TURN, STEPS_IN_TURN), strict=True)
        ]
        settings = pins(turns[0]) | {"train.steps": len(turns) * STEPS_IN_TURN}
        settings["switch"] = "[" + ", ".join(f"{{{table}}}" for table in tables[1:]) + "]"
        # A switch between two plans that each fit a limit may pass it.
        settings["parallel.memory_limit"] = 2**40
        steps = runs.of_kind(self.train(folder, settings), "step")
        seconds = per_usual_step(steps)
        medians = iter(
            median(seconds[first + 1 : first + STEPS_IN_TURN])
            for first in range(0, len(steps), STEPS_IN_TURN)
        )
        by_round = [{index: next(medians) for index in order} for order in orders]
        levels = [geometric_mean(times.values()) for times in by_round]
        return [
            median(levels)
            * median(times[index] / level for times, level in zip(by_round, levels, strict=True))
            for index in range(len(plans))
        ]


def distinct(plans: list[Plan]) -> list[Plan]:
    return [plan for index, plan in enumerate(plans) if plan not in plans[:index]]
