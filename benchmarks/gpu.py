"""Braid against compiled PyTorch, PEFT or transformers on one GPU, and each as a share of the card's peak.

The two run in turn for several rounds, and medians are compared. Braid chooses its own micro-batch, and
PyTorch takes the largest that fits. Arithmetic counts the matrix products, and half of attention's, as the
other half is masked. Frozen weights take no gradient, and the adapters' own products are left out.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import arithmetic
import gpu_peer
import runs
import torch

# NVIDIA's figures for dense 16-bit products with fp32 sums, in TFLOP/s. The first name that matches counts.
PEAKS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "A40": 150,
    "L40S": 362,
    "V100-PCIE": 112,
    "V100": 125,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
AIMED_RATIO = 1.15
AIMED_SHARES = {"gpt2-gpu": 0.45, "llama-gpu": 0.55}
COMPILED = "compiled PyTorch"
BRAID_UNTIMED_STEPS = 6


def read_job(options: argparse.Namespace) -> dict[str, Any]:
    job = tomllib.loads(runs.job_file(options.workload).read_text())
    for assignment in options.set:
        for table, values in tomllib.loads(assignment).items():
            job.setdefault(table, {}).update(values)
    return job


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measured_ceiling(device: torch.device, narrow: torch.dtype) -> float:
    """The FLOP/s of one large product."""
    size = 8192 if device.type == "cuda" else 256
    matrix = torch.randn(size, size, device=device, dtype=narrow)
    return 2 * size**3 / median_seconds(lambda: matrix @ matrix, 21)


class Peer(Protocol):
    micro_batch: int

    def step(self) -> None: ...


def peer_name(job: dict[str, Any]) -> str:
    if "lora" in job:
        return "PEFT"
    return "transformers" if "experts" in job["model"] else COMPILED


def peer_trainer(job: dict[str, Any], device: torch.device, narrow: torch.dtype) -> Peer:
    if peer_name(job) == COMPILED:
        return gpu_peer.Trainer(job["model"], job["train"]["batch"], device, narrow)
    import transformers_peer  # The other workloads do not need transformers.

    return transformers_peer.Trainer(job, device, narrow)


def pytorch_step(
    job: dict[str, Any], steps: int, device: torch.device, narrow: torch.dtype
) -> tuple[float, int]:
    """Its median seconds, and its micro-batch. The memory is then given back, for Braid's next run."""
    trainer = peer_trainer(job, device, narrow)
    median_seconds(trainer.step, 2)
    result = median_seconds(trainer.step, steps), trainer.micro_batch
    del trainer
    gc.collect()
    torch.cuda.empty_cache()
    return result


def braid_step(options: argparse.Namespace, precision: str) -> runs.Event:
    """The last step's event, with the median of the timed steps' seconds."""
    settings = dict(assignment.split("=", 1) for assignment in options.set) | {
        "train.device": options.device,
        "train.precision": precision,
        "train.steps": BRAID_UNTIMED_STEPS + options.steps,
    }
    with tempfile.TemporaryDirectory() as folder:
        steps = runs.of_kind(runs.train(options.workload, 1, Path(folder), settings, options.braid), "step")
    return steps[-1] | {"seconds": statistics.median(step["seconds"] for step in steps[-options.steps :])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--braid", type=Path, default=runs.HERE.parent / "build-cuda/bin/braid")
    parser.add_argument("--workload", default="gpt2-gpu", help="a job in benchmarks/jobs")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the job")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    device = torch.device(options.device)
    card = torch.cuda.get_device_name() if on_gpu else "CPU"
    has_bf16 = not on_gpu or torch.cuda.get_device_capability()[0] >= 8
    precision, narrow = ("bf16", torch.bfloat16) if has_bf16 else ("fp16", torch.float16)

    job = read_job(options)
    model = job["model"]
    tokens = job["train"]["batch"] * model["sequence"]
    ceiling = measured_ceiling(device, narrow)
    peak = next((1e12 * tera for name, tera in PEAKS.items() if name in card), None)
    rates: dict[str, list[float]] = {"Braid": [], "PyTorch": []}
    for _ in range(options.rounds):
        step = braid_step(options, precision)
        rates["Braid"].append(tokens / step["seconds"])
        print(f"{rates['Braid'][-1]:10,.0f} tokens/s  Braid, on {runs.describe(step['plan'])}", flush=True)
        seconds, micro_batch = pytorch_step(job, options.steps, device, narrow)
        rates["PyTorch"].append(tokens / seconds)
        print(f"{rates['PyTorch'][-1]:10,.0f} tokens/s  PyTorch, micro-batch {micro_batch}", flush=True)

    medians = {name: statistics.median(values) for name, values in rates.items()}
    token_flops = arithmetic.sample_flops(model, is_frozen="lora" in job) / model["sequence"]
    shares = {name: rate * token_flops / (peak or ceiling) for name, rate in medians.items()}
    basis = "the card's peak" if peak else "one large product's rate"
    ratio = medians["Braid"] / medians["PyTorch"]
    print(f"\n{options.workload} in {precision} on {card} (one large product: {ceiling / 1e12:.0f} TFLOP/s):")
    for name, values in rates.items():
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"{medians[name]:10,.0f} tokens/s  ({spread})  {shares[name]:.0%} of {basis}  {name}")
    verdict = f"Braid runs at {ratio:.2f}x {peer_name(job)} and {shares['Braid']:.0%} of {basis} on {card}"
    if options.workload in AIMED_SHARES:
        verdict += f"; the targets on an H100 are {AIMED_RATIO}x and {AIMED_SHARES[options.workload]:.0%}"
    print(verdict)
    if options.json:
        figures = {"card": card, "precision": precision, "peak": peak, "ceiling": ceiling}
        options.json.write_text(json.dumps(figures | {"tokens_per_second": rates, "shares": shares}) + "\n")


if __name__ == "__main__":
    main()
