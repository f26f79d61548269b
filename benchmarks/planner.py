"""Holds the planner to real runs of the plans that it chooses among.

For each job, the planner first runs freely a few times, each with a fresh profile. Then the candidates run:
its picks, its best plan for each set of degrees and each ZeRO stage, and its pick with other micro-batch
sizes. They take turns within one process for their times, so that the machine's moods hit all alike, and
each has a process of its own for its peak memory. Exits 1 if any goal is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

import runs

Plan = dict[str, Any]
MEBIBYTE = 2**20
STEPS_IN_TURN = 3


@dataclass
class Case:
    shape: str  # Family, layers, hidden, vocabulary, sequence and batch.
    ranks: int = 2
    limit: int = 0  # MiB
    link: str = ""

    def settings(self) -> dict[str, object]:
        family, layers, hidden, vocab, sequence, batch = self.shape.split()
        model = {"family": family, "layers": layers, "hidden": hidden, "heads": int(hidden) // 32}
        model |= {"vocab": vocab, "sequence": sequence}
        settings: dict[str, object] = {f"model.{key}": value for key, value in model.items()}
        settings |= {"train.batch": batch, "train.precision": "fp32"}
        return settings | ({"parallel.memory_limit": self.limit * MEBIBYTE} if self.limit else {})


CASES = {
    "many samples": Case("gpt2 4 128 512 64 64"),
    "one sample": Case("llama 4 384 1024 256 1"),
    "wide": Case("gpt2 3 640 1024 32 4"),
    "large vocabulary": Case("llama 2 192 24000 64 6"),
    "three ranks": Case("gpt2 6 192 1024 64 9", ranks=3),
    "limited, long": Case("gpt2 8 128 512 1024 2", limit=255),
    "limited, heavy": Case("llama 6 448 2048 32 8", limit=370),
    "slow link": Case("gpt2 6 256 1024 64 12", link="400mbit"),
    "faster link": Case("llama 4 96 256 256 16", link="1gbit"),
}


@dataclass
class Candidate:
    plan: Plan
    predicted_seconds: list[float] = field(default_factory=list)
    predicted_bytes: int = 0
    seconds: float = 0
    peak_bytes: int = 0

    def time_error(self) -> float:
        return median(self.predicted_seconds) / self.seconds - 1

    def memory_error(self) -> float:
        return self.predicted_bytes / self.peak_bytes - 1


def pins(plan: Plan) -> dict[str, object]:
    return {f"parallel.{key}": json.dumps(value) for key, value in plan.items()}


def advice(case: Case, profile: Path, more: dict[str, object], count: int = 1) -> list[runs.Event]:
    """The best plans by a run's profile. There are none if nothing fits."""
    command = [str(runs.BRAID), "plan", str(runs.job_file("tiny")), "--profile", str(profile), "--json"]
    command += ["--top", str(count), *runs.assignments(case.settings() | more)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, 3):
        sys.exit(result.stderr)
    return [] if result.returncode == 3 else list(json.loads(result.stdout)["plans"])


def list_plans(case: Case, profile: Path, picks: list[Plan]) -> list[Plan]:
    plans = picks + [entry["plan"] for entry in advice(case, profile, {}, count=100)]
    kept = {key: picks[0][key] for key in ("data", "tensor", "pipeline", "zero")}
    for size in (1, picks[0]["micro_batch"] // 2, picks[0]["micro_batch"] * 2):
        if 1 <= size <= -(-int(case.shape.split()[-1]) // kept["data"]):
            plans += [entry["plan"] for entry in advice(case, profile, pins(kept | {"micro_batch": size}))]
    return [plan for index, plan in enumerate(plans) if plan not in plans[:index]]


def time_in_turns(case: Case, candidates: list[Candidate], rounds: int, folder: Path) -> None:
    turns = candidates * rounds
    tables = [
        ", ".join(
            f"{key}={json.dumps(value)}"
            for key, value in (turn.plan | {"after_step": index * STEPS_IN_TURN}).items()
        )
        for index, turn in enumerate(turns)
    ]
    # Without the limit, which a switch between two plans that each fit it may pass.
    settings = {key: value for key, value in case.settings().items() if key != "parallel.memory_limit"}
    settings |= pins(turns[0].plan) | {"train.steps": len(turns) * STEPS_IN_TURN}
    settings["switch"] = "[" + ", ".join(f"{{{table}}}" for table in tables[1:]) + "]"
    steps = runs.of_kind(runs.train("tiny", case.ranks, folder, settings, link=case.link), "step")
    for candidate in candidates:
        own = [step for step in steps if step["plan"] == candidate.plan and step["step"] % STEPS_IN_TURN != 1]
        candidate.seconds = median(step["seconds"] for step in own)


@dataclass
class Outcome:
    candidates: list[Candidate]
    pick: Plan
    regret: float
    planning: float  # The longest, as a part of what is allowed.
    keeps_limit: bool


def measure(case: Case, free_runs: int, rounds: int, folder: Path) -> Outcome:
    picks, planning, peaks = [], [], []
    for index in range(free_runs):
        events = runs.train(
            "tiny", case.ranks, folder / str(index), case.settings() | {"train.steps": 12}, link=case.link
        )
        decisions, steps = runs.of_kind(events, "plan"), runs.of_kind(events, "step")
        picks.append(decisions[1]["plan"])
        allowed = max(3, 10 * median(step["seconds"] for step in steps[1:3]))
        planning.append(sum(decision["planning_seconds"] for decision in decisions[:2]) / allowed)
        peaks.append(steps[-1]["peak_bytes"])

    profiles = [folder / str(index) / "profile.json" for index in range(free_runs)]
    candidates = [Candidate(plan) for plan in list_plans(case, profiles[0], picks)]
    for candidate in candidates:
        pinned = pins(candidate.plan)
        priced = [advice(case, profile, pinned | {"parallel.memory_limit": 2**40})[0] for profile in profiles]
        candidate.predicted_seconds = [entry["step_seconds"] for entry in priced]
        # Before its first step a job keeps a larger reserve, so it may refuse a plan at the limit.
        room = {"parallel.memory_limit": (case.limit + 24) * MEBIBYTE} if case.limit else {}
        events = runs.train(
            "tiny", case.ranks, folder, case.settings() | pinned | room | {"train.steps": 3}, link=case.link
        )
        candidate.predicted_bytes = runs.of_kind(events, "plan")[0]["predicted_peak_bytes"]
        candidate.peak_bytes = runs.of_kind(events, "step")[-1]["peak_bytes"]
    time_in_turns(case, candidates, rounds, folder)

    best = min(candidate.seconds for candidate in candidates)
    regrets = [next(c.seconds for c in candidates if c.plan == pick) / best - 1 for pick in picks]
    keeps_limit = not case.limit or max(peaks) <= case.limit * MEBIBYTE
    return Outcome(candidates, max(picks, key=picks.count), mean(regrets), max(planning), keeps_limit)


def show(name: str, outcome: Outcome) -> None:
    print(
        f"{name}: the pick is {outcome.regret:.1%} off the best;"
        f" planning took {outcome.planning:.0%} of its allowance"
    )
    for each in sorted(outcome.candidates, key=lambda candidate: candidate.seconds):
        print(
            f"  {'*' if each.plan == outcome.pick else ' '}",
            f"{each.seconds * 1e3:6.0f} ms {each.time_error():+6.1%}",
            f"{each.peak_bytes / MEBIBYTE:5.0f} MiB {each.memory_error():+6.1%} ",
            runs.describe(each.plan),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--free-runs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4, help="how many turns each candidate is timed for")
    arguments = parser.parse_args()

    outcomes = []
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(measure(CASES[name], arguments.free_runs, arguments.rounds, Path(folder)))
        show(name, outcomes[-1])

    candidates = [candidate for outcome in outcomes for candidate in outcome.candidates]
    figures = {
        "the pick, off the best": (mean(outcome.regret for outcome in outcomes), 0.05),
        "error in time": (mean(abs(candidate.time_error()) for candidate in candidates), 0.08),
        "error in peak memory": (mean(abs(candidate.memory_error()) for candidate in candidates), 0.05),
        "longest planning, of its allowance": (max(outcome.planning for outcome in outcomes), 1),
    }
    for name, (value, goal) in figures.items():
        print(f"{name}: {value:.1%} (goal {goal:.0%})")
    kinds = {
        tuple(outcome.pick[key] for key in ("data", "tensor", "pipeline", "zero")) for outcome in outcomes
    }
    within_limits = all(outcome.keeps_limit for outcome in outcomes)
    print(f"{len(candidates)} plans; {len(kinds)} kinds of pick; all limits kept: {within_limits}")
    sys.exit(0 if within_limits and all(value <= goal for value, goal in figures.values()) else 1)


if __name__ == "__main__":
    main()
