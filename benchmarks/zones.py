"""Four hosts in two zones, listed in mixed order: the planner's pick against placements made by hand.

Exits 1 unless the job finds the zones, and its pick is within 10% of the best of those.
"""

import json
import sys
import tempfile
from pathlib import Path

import runs
from plan_runs import Job, Plan, distinct, pins

MODEL = {"layers": 8, "hidden": 192, "heads": 6, "vocab": 512, "sequence": 64}
SETTINGS = {f"model.{key}": value for key, value in MODEL.items()} | {
    "train.batch": 16,
    "train.precision": "fp32",
}
JOB = Job("tiny", 4, SETTINGS, link="200mbit", network=runs.HERE / "two-zones")

BY_ZONE = {"ranks": "0,2,1,3"}
BY_HAND: list[Plan] = [
    *(
        {"data": data, "tensor": tensor, "pipeline": pipeline, "micro_batch": size, **BY_ZONE}
        for data, tensor, pipeline in ((2, 1, 2), (1, 2, 2), (1, 1, 4))
        for size in (1, 2, 4)
    ),
    {"data": 4, "zero": 1, "zero_group": 2, **BY_ZONE},
    {"data": 2, "tensor": 1, "pipeline": 2, "placement": "tensor-data-pipeline", "ranks": "0-3"},
]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pick = JOB.run_freely(folder).pick()
        profile = folder / "profile.json"
        zones = [node["zone"] for node in json.loads(profile.read_text())["nodes"]]
        plans = distinct([pick] + [JOB.advice(profile, pins(plan))[0]["plan"] for plan in BY_HAND])
        times = JOB.time_in_turns(plans, 3, folder / "pinned")
    print(f"the hosts' zones: {zones}")
    for seconds, plan in sorted(zip(times, plans, strict=True), key=lambda pair: pair[0]):
        print(f"  {'*' if plan == pick else ' '} {seconds * 1e3:6.0f} ms  {runs.describe(plan)}")
    regret = times[0] / min(times) - 1
    print(f"the pick is {regret:.1%} off the best (goal 10%)")
    sys.exit(0 if zones == [0, 1, 0, 1] and regret <= 0.1 else 1)


if __name__ == "__main__":
    main()
