"""Slows one of two ranks to half speed in mid-run, and then checks that a steady run keeps its plan.

Each rank is bound to a core. Later a busy loop shares the second rank's, and later still it ends. At best, a
step on one and a half cores takes 4/3 of its usual time. Exits 1 if under half of that gain is recovered, or
if the steady run changes plan after its trials.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import runs
from plan_runs import has_settled

SETTINGS = {"train.batch": 48, "train.precision": "fp32", "train.steps": 100000}


def wait_for(folder: Path, is_done: Callable[[list[runs.Event]], bool], seconds: float) -> list[runs.Event]:
    deadline = time.monotonic() + seconds
    while not is_done(events := runs.read_events(folder)) and time.monotonic() < deadline:
        time.sleep(0.5)
    return events


def steps_pass(folder: Path, count: int) -> list[runs.Event]:
    """The next N steps."""
    first = len(runs.of_kind(runs.read_events(folder), "step"))
    events = wait_for(folder, lambda events: len(runs.of_kind(events, "step")) >= first + count, 120)
    return runs.of_kind(events, "step")[first + 1 :]


def slow_one_rank(folder: Path) -> float:
    """Returns the part of the possible gain that was recovered."""
    launcher = runs.start("tiny", 2, folder, SETTINGS)
    started = [launcher]
    try:
        wait_for(folder, lambda events: has_settled(events, 0), 120)
        workers = subprocess.check_output(["pgrep", "-P", str(launcher.pid)]).split()
        cores = sorted(os.sched_getaffinity(0))[:2]
        for worker, core in zip(workers, cores, strict=True):
            for thread in Path(f"/proc/{int(worker)}/task").iterdir():
                subprocess.run(["taskset", "-pc", str(core), thread.name], capture_output=True)
        healthy = steps_pass(folder, 25)
        started.append(subprocess.Popen(["taskset", "-c", str(cores[1]), "sh", "-c", "while :; do :; done"]))
        slowed = steps_pass(folder, 45)
        started[-1].kill()
        events = wait_for(
            folder, lambda events: "recovered" in runs.of_kind(events, "plan")[-1]["reason"], 90
        )
    finally:
        for process in started:
            process.terminate()
            process.wait()

    for event in runs.of_kind(events, "plan"):
        print(f"  after step {event['step']}: {runs.describe(event['plan'])} ({event['reason']})")
    usual = median(step["seconds"] for step in healthy)
    before = median(step["seconds"] for step in slowed if step["plan"] == healthy[-1]["plan"])
    after = median(step["seconds"] for step in slowed[-20:])
    print(f"a step took {usual:.3f} s, then {before:.3f} s, and after the switch {after:.3f} s")
    return float((before - after) / (before - usual * 4 / 3))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recovered = slow_one_rank(Path(folder))
        print(f"recovered {recovered:.0%} of the possible gain (goal 50%)", flush=True)
        events = runs.train("tiny", 2, Path(folder), {"train.precision": "fp32", "train.steps": 1000})
    checks, changes = runs.later_decisions(events)
    print(f"1,000 steady steps: {checks} further checks, and {changes} changes of plan (goal 0)")
    sys.exit(0 if recovered >= 0.5 and changes == 0 else 1)


if __name__ == "__main__":
    main()
