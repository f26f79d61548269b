"""Holds the planner to real runs of the plans that it chooses among.

Each job runs freely until it has settled, once on a quiet machine and once with a competing process during
its first ten steps. Then pinned plans take turns: the two picks, the best plan of each family, and the pick
with other micro-batch sizes. Those near the fastest are timed again for longer. The quiet run's last
prediction is compared with the steps that follow it. Exits 1 if any goal is missed.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import runs
from plan_runs import Job, Plan, distinct, pins

MEBIBYTE = 2**20
# Plans that are predicted, and then measured, to take this many times as long as the best are dropped.
PLAUSIBLE, CLOSE = 1.35, 1.06
MOST_RIVALS = 3


def small_job(shape: str, ranks: int = 2, limit: int = 0, link: str = "", precision: str = "fp32") -> Job:
    """`shape` has the family, layers, hidden size, vocabulary, sequence and batch. The limit is in MiB."""
    family, layers, hidden, vocab, sequence, batch = shape.split()
    model = {"family": family, "layers": layers, "hidden": hidden, "heads": int(hidden) // 32}
    model |= {"vocab": vocab, "sequence": sequence}
    settings: dict[str, object] = {f"model.{key}": value for key, value in model.items()}
    settings |= {"train.batch": batch, "train.precision": precision}
    return Job("tiny", ranks, settings | ({"parallel.memory_limit": limit * MEBIBYTE} if limit else {}), link)


def all_jobs(chats: Path, imported: Path) -> dict[str, Job]:
    lora = {"data.train": chats.resolve(), "model.sequence": 128, "train.batch": 4, "lora.rank": 16}
    return {
        "many-samples": small_job("gpt2 4 128 512 64 64"),
        "one-sample": small_job("llama 4 384 1024 256 1"),
        "wide": small_job("gpt2 3 640 1024 32 4"),
        "large-vocabulary": small_job("llama 2 192 24000 64 6"),
        "three-ranks": small_job("gpt2 6 192 1024 64 9", ranks=3),
        "limited-long": small_job("gpt2 8 128 512 1024 2", limit=255),
        "limited-heavy": small_job("llama 6 448 2048 32 8", limit=370),
        "slow-link": small_job("gpt2 6 256 1024 64 12", link="400mbit"),
        "faster-link": small_job("llama 4 96 256 256 16", link="1gbit"),
        "images": Job("wideresnet", 2, {"train.batch": 64, "model.norm_group": 8}),
        "lora-chats": Job("chats", 2, lora),
        "imported": Job(
            "imported-llama", 2, {"model.from": imported, "model.sequence": 32, "train.batch": 8}
        ),
    }


def rivals_of(job: Job, profile: Path, pick: Plan) -> list[Plan]:
    entries = job.advice(profile, {}, count=100)
    kept = {key: pick[key] for key in ("data", "tensor", "pipeline", "zero", "stage_tensor") if key in pick}
    for size in (pick["micro_batch"] // 2, pick["micro_batch"] * 2):
        if size >= int(str(job.settings.get("model.norm_group", 1))) and (
            size <= -(-int(str(job.settings["train.batch"])) // pick["data"])
        ):
            entries += job.advice(profile, pins(kept | {"micro_batch": size}))
    return [
        entry["plan"] for entry in entries if entry["step_seconds"] < PLAUSIBLE * entries[0]["step_seconds"]
    ]


@dataclass
class Outcome:
    regret: float
    disturbed_regret: float
    time_error: float
    drift: float  # Between the halves of the settled steps, which no prediction could follow.
    memory_error: float
    keeps_limit: bool


def measure(name: str, job: Job, rounds: int, folder: Path) -> Outcome:
    quiet = job.run_freely(folder / "quiet")
    disturbed = job.run_freely(folder / "disturbed", is_disturbed=True)
    picks = [quiet.pick(), disturbed.pick()]

    plans = distinct(picks + rivals_of(job, folder / "quiet/profile.json", picks[0]))
    ranked = sorted(zip(job.time_in_turns(plans, 2, folder), plans, strict=True), key=lambda pair: pair[0])
    close = [plan for seconds, plan in ranked if seconds < CLOSE * ranked[0][0] and plan not in picks]
    finalists = distinct(picks + close[:MOST_RIVALS])
    times = job.time_in_turns(finalists, rounds if len(finalists) > 1 else 2, folder)

    settled = quiet.settled_seconds()
    half = len(settled) // 2
    peak = max(quiet.peak_bytes(), disturbed.peak_bytes())
    outcome = Outcome(
        regret=times[0] / min(times) - 1,
        disturbed_regret=times[finalists.index(picks[1])] / min(times) - 1,
        time_error=quiet.decision()["predicted_seconds"] / median(settled) - 1,
        drift=median(settled[:half]) / median(settled[half:]) - 1,
        memory_error=quiet.decision()["predicted_peak_bytes"] / quiet.settled_peak_bytes - 1,
        keeps_limit=peak <= int(str(job.settings.get("parallel.memory_limit", peak))),
    )
    print(
        f"{name}: the pick is {outcome.regret:.1%} off the best of {len(plans)} plans after"
        f" {len(runs.of_kind(quiet.events, 'plan_trial'))} trials,"
        f" and {outcome.disturbed_regret:.1%} if disturbed;"
        f" time {outcome.time_error:+.1%}, memory {outcome.memory_error:+.1%}"
    )
    for seconds, plan in zip(times, finalists, strict=True):
        marks = ("*" if plan == picks[0] else " ") + ("d" if plan == picks[1] else " ")
        print(f"  {marks} {seconds * 1e3:6.1f} ms  {runs.describe(plan)}", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="a JSONL file of chats")
    parser.add_argument("--jobs", nargs="+", choices=all_jobs(Path(), Path()), help="default: all")
    parser.add_argument("--rounds", type=runs.count, default=10, help="how many turns each finalist gets")
    options = parser.parse_args()

    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        imported = Path(scratch) / "imported"
        jobs = all_jobs(options.chats, imported)
        for name in options.jobs or jobs:
            if name == "imported":
                command = [sys.executable, str(runs.HERE / "import_workload.py"), "llama", str(imported)]
                subprocess.run(command, check=True, capture_output=True)
            outcomes.append(measure(name, jobs[name], options.rounds, Path(scratch) / name))

    figures = {
        "the pick, off the best": ([outcome.regret for outcome in outcomes], 0.02, 0.06),
        "the same, if disturbed": ([outcome.disturbed_regret for outcome in outcomes], 0.05, 0.05),
        "error in time": ([abs(outcome.time_error) for outcome in outcomes], 0.03, 1),
        "error in peak memory": ([abs(outcome.memory_error) for outcome in outcomes], 0.03, 1),
    }
    is_met = all(outcome.keeps_limit for outcome in outcomes)
    print(f"all limits kept: {is_met}")
    print(f"the machine's own drift: {mean(abs(outcome.drift) for outcome in outcomes):.1%} on average")
    for name, (values, mean_goal, worst_goal) in figures.items():
        print(f"{name}: {mean(values):.1%} on average (goal {mean_goal:.0%}), {max(values):.1%} at worst")
        is_met = is_met and mean(values) <= mean_goal and max(values) <= worst_goal
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
