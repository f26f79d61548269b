"""A job that needs stages of unequal tensor degrees, against every choice of equal ones.

Three ranks train on one long sample at a time, so replicas cannot help. The model has two key/value heads,
so at most two ranks can share a layer, and under the memory limit two alone cannot hold it. Exits 1 unless
the pick has unequal degrees, and every plan with equal ones takes 10% longer or does not fit.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import runs
from plan_runs import Job, pins

RANKS = 3
LIMIT = 420 * 2**20
MODEL = {
    "family": "llama",
    "layers": 12,
    "hidden": 512,
    "heads": 8,
    "kv_heads": 2,
    "vocab": 1024,
    "sequence": 256,
}
SETTINGS = {f"model.{key}": value for key, value in MODEL.items()}
JOB = Job(
    "tiny", RANKS, SETTINGS | {"train.batch": 1, "train.precision": "fp32", "parallel.memory_limit": LIMIT}
)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run = JOB.run_freely(folder)
        plans = [run.pick()]
        for data, tensor, pipeline in itertools.product((1, 2, 3), (1, 2), (1, 2, 3)):
            if (ranks := data * tensor * pipeline) <= RANKS:
                degrees = {"data": data, "tensor": tensor, "pipeline": pipeline, "ranks": f"0-{ranks - 1}"}
                found = JOB.advice(folder / "profile.json", pins(degrees))
                plans += [entry["plan"] for entry in found]
                if not found:
                    print(f"  does not fit: data {data}, tensor {tensor}, pipeline {pipeline}")
        times = JOB.time_in_turns(plans, 5, folder / "pinned")
    for seconds, plan in zip(times, plans, strict=True):
        print(f"  {seconds * 1e3:6.0f} ms  {runs.describe(plan)}")
    peak = run.peak_bytes()
    gain = min(times[1:], default=float("inf")) / times[0] - 1
    print(
        f"the best plan with equal degrees takes {gain:.0%} longer;"
        f" the run used {peak / LIMIT:.0%} of the limit"
    )
    sys.exit(0 if "stage_tensor" in plans[0] and gain >= 0.1 and peak <= LIMIT else 1)


if __name__ == "__main__":
    main()
