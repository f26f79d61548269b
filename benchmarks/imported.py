"""The speed of imported models, and how well the planner predicts them.

An imported Llama meets the built-in family under the plan that the family chooses. The others meet the
fastest of PyTorch's DDP modes, eager or compiled, which is found first. The two sides alternate in each
round. Exits 1 if any goal is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any

import runs
from bench import Bench, ddp_modes

# The share of the family's speed, the speed over DDP's or else the share of the ceiling, and mean errors.
FAMILY_GOAL, DDP_GOAL, CEILING_GOAL = 0.9, 1.3, 0.8
TIME_GOAL, MEMORY_GOAL = 0.08, 0.05

LLAMA = runs.read_job("llama")["model"]


@dataclass
class Row:
    shape: Mapping[str, Any]  # For arithmetic.py.
    micro_batch: int = 0  # PyTorch also tries it.
    family_job: str = ""  # If set, the model meets this job instead of PyTorch.


ROWS = {
    "llama": Row(LLAMA, family_job="llama"),
    "pythia": Row({"family": "gpt2", "layers": 6, "hidden": 512, "vocab": 50304}, micro_batch=1),
    "vit": Row({"family": "vit", "layers": 12, "hidden": 768, "patch": 16, "side": 224}, micro_batch=4),
    "resnet": Row({"family": "resnet18", "side": 224}, micro_batch=16),
}


@dataclass
class Outcome:
    """Each list has an entry for each round."""

    peer: str
    plan: Mapping[str, Any] = field(default_factory=dict)
    ratios: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    time_errors: list[float] = field(default_factory=list)
    predicted_bytes: int = 0
    peak_bytes: int = 0

    def memory_error(self) -> float:
        return self.predicted_bytes / self.peak_bytes - 1


def import_model(name: str, folder: Path) -> None:
    """In a process of its own, so that this one holds no memory during the runs."""
    if not (folder / "graph.json").exists():
        command = [sys.executable, str(runs.HERE / "import_workload.py"), name, str(folder)]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(runs.HERE.parent / "python")})


def make_bench(name: str, options: argparse.Namespace) -> Bench:
    workload, folder = f"imported-{name}", options.models / name
    import_model(runs.read_job(workload)["model"]["from"], folder)
    bench = Bench(argparse.Namespace(**vars(options), workload=workload), {"model.from": folder})
    bench.model = {**ROWS[name].shape, **bench.model}
    return bench


def against_family(bench: Bench, job: str) -> tuple[str, Callable[[float], float]]:
    family = Bench(argparse.Namespace(**vars(bench.options) | {"workload": job}))
    plan = runs.of_kind(family.train({}), "step")[-1]["plan"]
    name = f"the built-in family, both under {runs.describe(plan)}"
    return name, lambda _: bench.braid(plan).rate / family.braid(plan).rate


def choose_peer(bench: Bench, row: Row, running: ExitStack) -> tuple[str, Callable[[float], float]]:
    """Its name, and a function from the imported model's latest rate to one round's ratio of speeds."""
    if row.family_job:
        return against_family(bench, row.family_job)
    peer = running.enter_context(bench.fastest(bench.options.mode or ddp_modes(row.micro_batch)))
    return peer.mode, lambda rate: rate / peer.time(bench.options.steps).rate


def measure(name: str, options: argparse.Namespace, running: ExitStack) -> Outcome:
    bench = make_bench(name, options)
    peer, speed_over_peer = choose_peer(bench, ROWS[name], running)
    outcome = Outcome(peer)
    for _ in range(options.rounds):
        ceiling = bench.ceilings()[0]
        events = bench.train({})
        seconds = runs.timed_seconds(events, options.steps)
        decision = runs.of_kind(events, "plan")[-1]
        outcome.plan = decision["plan"]
        outcome.time_errors.append(decision["predicted_seconds"] / seconds - 1)
        outcome.shares.append(bench.tokens / seconds / ceiling)
        outcome.ratios.append(speed_over_peer(bench.tokens / seconds))
        print(
            f"{name}: {seconds:.2f} s a step, predicted {decision['predicted_seconds']:.2f};"
            f" {outcome.shares[-1]:.0%} of the ceiling; {outcome.ratios[-1]:.2f} times {peer}",
            flush=True,
        )
    # A free run's peak includes its first plan and its profiling.
    events = bench.train(outcome.plan, steps=3)
    outcome.predicted_bytes = runs.of_kind(events, "plan")[0]["predicted_peak_bytes"]
    outcome.peak_bytes = runs.of_kind(events, "step")[-1]["peak_bytes"]
    return outcome


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def table(outcomes: Mapping[str, Outcome]) -> str:
    lines = [
        "| Model | Plan | Against | Speed over it | Of the ceiling | Error in time | Peak, MiB (error) |",
        "| --- " * 7 + "|",
    ]
    for name, each in outcomes.items():
        lines.append(
            f"| {name} | {runs.describe(each.plan)} | {each.peer} | **{spread(each.ratios, '.2f')}**"
            f" | {spread(each.shares, '.0%')} | {spread(each.time_errors, '+.1%')}"
            f" | {each.peak_bytes / 2**20:,.0f} ({each.memory_error():+.1%}) |"
        )
    return "\n".join(lines)


def is_fast_enough(row: Row, outcome: Outcome) -> bool:
    if row.family_job:
        return median(outcome.ratios) >= FAMILY_GOAL
    return median(outcome.ratios) >= DDP_GOAL or median(outcome.shares) >= CEILING_GOAL


def meets_goals(outcomes: Mapping[str, Outcome]) -> bool:
    slow = [name for name, each in outcomes.items() if not is_fast_enough(ROWS[name], each)]
    time_error = mean(abs(median(each.time_errors)) for each in outcomes.values())
    memory_error = mean(abs(each.memory_error()) for each in outcomes.values())
    print(f"below their goal for speed: {', '.join(slow) or 'none'}")
    print(f"error in time: {time_error:.1%} (goal {TIME_GOAL:.0%})")
    print(f"error in peak memory: {memory_error:.1%} (goal {MEMORY_GOAL:.0%})")
    return not slow and time_error <= TIME_GOAL and memory_error <= MEMORY_GOAL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="bf16" if runs.has_bf16() else "fp32"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--mode", action="append", help="try just these, as in --mode 'ddp --compile'")
    parser.add_argument("--models", type=Path, help="keep the imported models here, and reuse those that are")
    options = parser.parse_args()
    if options.precision == "bf16" and not runs.has_bf16():
        parser.error("this processor has no bf16 instructions, so a bf16 comparison would mean nothing")

    with tempfile.TemporaryDirectory() as folder:
        options.models = (options.models or Path(folder)).resolve()
        outcomes = {}
        for name in options.rows:
            with ExitStack() as running:
                outcomes[name] = measure(name, options, running)
    print(f"\n{options.precision}, {options.ranks} ranks, medians of {options.rounds} rounds:")
    print(table(outcomes) + "\n")
    sys.exit(0 if meets_goals(outcomes) else 1)


if __name__ == "__main__":
    main()
