"""The parts that measure. A figure that misses its target is reported, and fails nothing."""

import importlib.util
import json
import os
import statistics
import sys

from gpu_check.runner import ROOT, NotRun, Runner, Settings, assignments, of_kind, set_flags

JOBS = ROOT / "benchmarks/jobs"
# For thread scaling. Its job has a sample for each of the most.
FEWEST_CORES, MOST_CORES = 4, 16


def against_pytorch(runner: Runner, workload: str, rounds: int, steps: int) -> str:
    figures = runner.scratch / f"{workload}.json"
    printed = runner.run(
        sys.executable,
        ROOT / "benchmarks/gpu.py",
        *["--braid", runner.programs / "braid", "--workload", workload, "--json", figures],
        *["--rounds", rounds, "--steps", steps, *set_flags(runner.overrides)],
    )
    runner.figures[workload] = json.loads(figures.read_text())
    return next(line for line in printed.splitlines() if line.startswith("Braid runs at"))


def benchmark(runner: Runner) -> str:
    return against_pytorch(runner, "gpt2-gpu", rounds=3, steps=10)


def llama(runner: Runner) -> str:
    return against_pytorch(runner, "llama-gpu", rounds=1, steps=4)


def lora(runner: Runner) -> str:
    if importlib.util.find_spec("peft") is None:
        raise NotRun("it needs PEFT and transformers beside PyTorch")
    return against_pytorch(runner, "lora-gpu", rounds=1, steps=4)


def experts(runner: Runner) -> str:
    if importlib.util.find_spec("transformers") is None:
        raise NotRun("it needs transformers beside PyTorch")
    return against_pytorch(runner, "experts-gpu", rounds=1, steps=3)


def long(runner: Runner) -> str:
    return against_pytorch(runner, "long-gpu", rounds=1, steps=3)


def threads(runner: Runner) -> str:
    """It needs no GPU, but a machine that has one has many cores too."""
    cores = len(os.sched_getaffinity(0))
    if cores < FEWEST_CORES:
        raise NotRun(f"it needs {FEWEST_CORES} cores, and there are {cores}")
    figures = runner.scratch / "threads.json"
    runner.run(
        sys.executable,
        ROOT / "benchmarks/threads.py",
        *["--braid", runner.programs / "braid", "--cores", *sorted({FEWEST_CORES, min(MOST_CORES, cores)})],
        *["--rounds", 1, "--steps", 2, "--json", figures, *set_flags(runner.overrides)],
    )
    runner.figures["threads"] = by_cores = json.loads(figures.read_text())
    return "; ".join(
        f"on {count} cores, threads have {rates['threads'] / rates['ranks']:.0%} of the speed of ranks, "
        f"and {rates['threads'] / rates['separate']:.0%} of that of separate runs"
        for count, (rates,) in by_cores.items()
    )


def profile(runner: Runner) -> str:
    program = runner.program("kernel_times")
    headlines = []
    with (runner.output / "kernel-times.txt").open("w") as tables:
        for workload, micro_batch in (("gpt2-gpu", 32), ("llama-gpu", 4)):
            settings = {"parallel.micro_batch": micro_batch, "parallel.recompute": 0, "train.batch": 32}
            words = assignments({**settings, **runner.overrides})
            printed = runner.run(program, JOBS / f"{workload}.toml", *words)
            print(f"{workload}\n{printed}", file=tables, flush=True)
            headline = next(line for line in printed.splitlines() if line.startswith("A step takes"))
            headlines.append(f"{workload}: {headline}")
    return "; ".join(headlines) + "; see kernel-times.txt"


def compare_prediction(runner: Runner, workload: str, name: str, settings: Settings) -> str:
    events = runner.train(JOBS / f"{workload}.toml", name, {"train.device": "cuda", **settings})
    plan, steps = of_kind(events, "plan")[-1], of_kind(events, "step")
    real = {
        "seconds": statistics.median(step["seconds"] for step in steps if step["step"] > plan["step"] + 1),
        "peak_bytes": steps[-1]["peak_bytes"],
    }
    runner.figures[name] = {"plan": plan["plan"], **real} | {
        f"predicted_{key}": plan[f"predicted_{key}"] for key in real
    }
    time, memory = (plan[f"predicted_{key}"] / value - 1 for key, value in real.items())
    return f"{name}: time {time:+.0%}, memory {memory:+.0%}"


def prediction(runner: Runner) -> str:
    """A run of three steps is never profiled, so its time is by estimate, and its peak is its one plan's."""
    short = {"train.steps": 3, "train.batch": 16}
    cases: list[tuple[str, str, Settings]] = [
        ("gpt2-gpu", "gpt2-profiled", {"train.steps": 10}),
        ("gpt2-gpu", "gpt2-recomputing", {**short, "parallel.micro_batch": 16, "parallel.recompute": 1}),
        ("llama-gpu", "llama-estimated", {**short, "parallel.micro_batch": 4}),
    ]
    return "predicted over real, " + "; ".join(compare_prediction(runner, *case) for case in cases)
