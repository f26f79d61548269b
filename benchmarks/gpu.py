"""Braid against compiled PyTorch on one GPU, and each as a share of the card's peak.

The two run in turn for several rounds, and medians are compared. Braid chooses its own micro-batch, and
PyTorch takes the largest that fits. Arithmetic counts the matrix products, and half of attention's, as the
other half is masked.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import runs
import torch
from pytorch_baseline import Input, Layer, Shape, mean_loss
from torch import Tensor, nn

# NVIDIA's figures for dense 16-bit products with fp32 sums, in TFLOP/s. The first name that matches counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "V100-PCIE": 112,
    "V100": 125,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
AIMED_SHARE = 0.45
BRAID_UNTIMED_STEPS = 6


def flops_per_token(shape: Shape) -> int:
    layer = 12 * shape.hidden**2 + shape.hidden * shape.sequence
    return 6 * (shape.layers * layer + shape.hidden * shape.vocab)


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


class PyTorchTrainer:
    def __init__(self, shape: Shape, device: torch.device, narrow: torch.dtype) -> None:
        self.shape, self.device, self.narrow = shape, device, narrow
        layers = [Layer(shape) for _ in range(shape.layers)]
        head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        self.model = nn.Sequential(Input(shape), *layers, nn.LayerNorm(shape.hidden), head).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        self.scaler = torch.GradScaler(device.type, enabled=narrow == torch.float16)
        self.compiled_loss = torch.compile(self.loss, dynamic=False)
        # An estimate, as each failed try would cost a compilation.
        sample_bytes = shape.sequence * (40 * shape.layers * shape.hidden + 10 * shape.vocab)
        room = 0.7 * torch.cuda.mem_get_info()[0] if device.type == "cuda" else float("inf")
        sizes = [size for size in range(1, shape.batch + 1) if shape.batch % size == 0]
        self.micro_batch = max([1, *(size for size in sizes if size * sample_bytes <= room)])

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.narrow):
            return mean_loss(self.model(tokens), targets) * (self.micro_batch / self.shape.batch)

    def step(self) -> None:
        for _ in range(self.shape.batch // self.micro_batch):
            ids = torch.randint(
                self.shape.vocab, (2, self.micro_batch, self.shape.sequence), device=self.device
            )
            self.scaler.scale(self.compiled_loss(ids[0], ids[1])).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def seconds(self, steps: int) -> float:
        median_seconds(self.step, 2)
        seconds = median_seconds(self.step, steps)
        torch.cuda.empty_cache()
        return seconds


def braid_step(options: argparse.Namespace, precision: str) -> runs.Event:
    """The last step's event, with the median of the timed steps' seconds."""
    settings = {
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
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    device = torch.device(options.device)
    card = torch.cuda.get_device_name() if on_gpu else "CPU"
    has_bf16 = not on_gpu or torch.cuda.get_device_capability()[0] >= 8
    precision, narrow = ("bf16", torch.bfloat16) if has_bf16 else ("fp16", torch.float16)

    shape = Shape.of_job(runs.job_file(options.workload))
    tokens = shape.batch * shape.sequence
    ceiling = measured_ceiling(device, narrow)
    peak = next((1e12 * tera for name, tera in PEAKS.items() if name in card), None)
    pytorch = PyTorchTrainer(shape, device, narrow)
    rates: dict[str, list[float]] = {"Braid": [], "PyTorch": []}
    for _ in range(options.rounds):
        step = braid_step(options, precision)
        rates["Braid"].append(tokens / step["seconds"])
        print(f"{rates['Braid'][-1]:10,.0f} tokens/s  Braid, on {runs.describe(step['plan'])}", flush=True)
        rates["PyTorch"].append(tokens / pytorch.seconds(options.steps))
        print(
            f"{rates['PyTorch'][-1]:10,.0f} tokens/s  PyTorch, micro-batch {pytorch.micro_batch}", flush=True
        )

    if not on_gpu:
        print("Both ran, but these figures say nothing of a GPU.")
        return
    medians = {name: statistics.median(values) for name, values in rates.items()}
    shares = {name: rate * flops_per_token(shape) / (peak or ceiling) for name, rate in medians.items()}
    basis = "the card's peak" if peak else "one large product's rate"
    ratio = medians["Braid"] / medians["PyTorch"]
    print(f"\n{options.workload} in {precision} on {card} (one large product: {ceiling / 1e12:.0f} TFLOP/s):")
    for name, values in rates.items():
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"{medians[name]:10,.0f} tokens/s  ({spread})  {shares[name]:.0%} of {basis}  {name}")
    share_verdict = "unknown" if not peak else "met" if shares["Braid"] >= AIMED_SHARE else "missed"
    print(
        f"Braid runs at {ratio:.2f}x compiled PyTorch (aim {'met' if ratio > 1 else 'missed'}) "
        f"and {shares['Braid']:.0%} of {basis} (aim {share_verdict})"
    )
    if options.json:
        figures = {"card": card, "precision": precision, "peak": peak, "ceiling": ceiling}
        options.json.write_text(json.dumps(figures | {"tokens_per_second": rates, "shares": shares}) + "\n")


if __name__ == "__main__":
    main()
