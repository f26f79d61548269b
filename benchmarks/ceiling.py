"""This machine's limits, with all its cores at work. Run it with fp32 or bf16 to print them."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier

import runs
import torch

ROWS, INPUTS, OUTPUTS = 1024, 1024, 2048


@dataclass
class Ceilings:
    product: float  # Operations a second in PyTorch's best matrix product.
    instructions: float  # And in a loop of nothing but multiplications.
    bandwidth: float  # Bytes a second, to and from memory.


def product_rate(precision: str, together: Barrier) -> float:
    """One core's, by the faster of PyTorch's default library and oneDNN."""
    torch.set_num_threads(1)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    x, weight = torch.randn(ROWS, INPUTS, dtype=dtype), torch.randn(OUTPUTS, INPUTS, dtype=dtype)
    medians = []
    for operands in [(x, weight), (x.to_mkldnn(), weight.to_mkldnn())]:
        product = torch.ops.aten.mkldnn_linear if operands[0].is_mkldnn else torch.nn.functional.linear
        together.wait()
        seconds = []
        for _ in range(20):
            start = time.perf_counter()
            product(*operands)
            seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds))
    return 2 * ROWS * INPUTS * OUTPUTS / min(medians)


def measure_core(
    core: int, precision: str, together: Barrier, results: "multiprocessing.Queue[Ceilings]"
) -> None:
    os.sched_setaffinity(0, {core})
    product = product_rate(precision, together)
    together.wait()
    limits = json.loads(subprocess.check_output([runs.BRAID.with_name("core_limits"), precision]))
    results.put(Ceilings(product, **limits))


def measure(precision: str) -> Ceilings:
    """The caller must not have used PyTorch's threads, as it is forked."""
    if not runs.BRAID.with_name("core_limits").exists():
        raise SystemExit("core_limits has not been built; run scripts/build --tests")
    cores = os.sched_getaffinity(0)
    context = multiprocessing.get_context("fork")
    together = context.Barrier(len(cores), timeout=60)
    results: multiprocessing.Queue[Ceilings] = context.Queue()
    for core in cores:
        context.Process(target=measure_core, args=(core, precision, together, results), daemon=True).start()
    by_core = [results.get(timeout=120) for _ in cores]
    return Ceilings(
        product=sum(core.product for core in by_core),
        instructions=sum(core.instructions for core in by_core),
        bandwidth=sum(core.bandwidth for core in by_core),
    )


if __name__ == "__main__":
    print(measure(sys.argv[1]))
