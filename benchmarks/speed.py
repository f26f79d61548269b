"""Braid's speed over PyTorch's best, side by side on this machine.

It first tries each of PyTorch's modes, eager and compiled. Then it runs the best two and Braid in turn, for
several rounds, and compares medians. Braid chooses its own plan.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import runs
import tomllib

MODES = [
    f"--mode {mode}{compiled}"
    for mode in [
        "single",
        "single --micro-batch 4",
        "ddp",
        "ddp --micro-batch 2",
        "fsdp",
        "tensor --micro-batch 4",
        "1f1b --micro-batch 2",
    ]
    for compiled in ["", " --compile"]
]


def pytorch_seconds(mode: str, options: argparse.Namespace, steps: int) -> float:
    command = [sys.executable, str(runs.HERE / "pytorch_baseline.py"), str(runs.job_file(options.workload))]
    command += f"{mode} --ranks {options.ranks} --precision {options.precision} --steps {steps}".split()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(json.loads(output.splitlines()[-1])["seconds"])


def braid_seconds(options: argparse.Namespace) -> tuple[float, str]:
    """The median step under the plan that Braid settles on, and that plan."""
    settings = {"train.precision": options.precision, "train.steps": 4 + options.steps}
    with tempfile.TemporaryDirectory() as folder:
        steps = runs.of_kind(runs.train(options.workload, options.ranks, Path(folder), settings), "step")
    seconds = statistics.median(step["seconds"] for step in steps[-options.steps :])
    return seconds, runs.describe(steps[-1]["plan"])


def main() -> None:
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["tiny", "small", "gpt2"], default="small")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--mode", action="append", help="try only these, as in --mode='--mode ddp --compile'")
    options = parser.parse_args()
    if options.precision == "bf16" and not has_bf16:
        parser.error("this processor has no bf16 instructions, so a bf16 comparison would mean nothing")
    job = tomllib.loads(runs.job_file(options.workload).read_text())
    tokens = job["train"]["batch"] * job["model"]["sequence"]

    tried = {}
    for mode in options.mode or MODES:
        tried[mode] = tokens / pytorch_seconds(mode, options, steps=3)
        print(f"{tried[mode]:8.0f} tokens/s  PyTorch {mode}", flush=True)
    finalists = sorted(tried, key=tried.__getitem__)[-2:]

    rates: dict[str, list[float]] = {name: [] for name in ["Braid", *finalists]}
    for _ in range(options.rounds):
        seconds, plan = braid_seconds(options)
        rates["Braid"].append(tokens / seconds)
        print(f"{tokens / seconds:8.0f} tokens/s  Braid, on {plan}", flush=True)
        for mode in finalists:
            rates[mode].append(tokens / pytorch_seconds(mode, options, options.steps))
            print(f"{rates[mode][-1]:8.0f} tokens/s  PyTorch {mode}", flush=True)

    print(f"\n{options.workload} in {options.precision}, median of {options.rounds} rounds:")
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        print(f"{medians[name]:8.0f} tokens/s  ({min(values):.0f} to {max(values):.0f})  {name}")
    print(f"Braid over PyTorch's best: {medians['Braid'] / max(medians[mode] for mode in finalists):.2f}x")


if __name__ == "__main__":
    main()
