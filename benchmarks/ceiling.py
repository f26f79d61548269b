"""Prints this machine's best rate of matrix products, in operations a second, with all its cores at work."""

import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.synchronize import Barrier

import torch

ROWS, INPUTS, OUTPUTS = 1024, 1024, 2048


def measure(precision: str, together: Barrier, rates: "multiprocessing.Queue[float]") -> None:
    """One core's rate, by the faster of PyTorch's default library and oneDNN."""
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
    rates.put(2 * ROWS * INPUTS * OUTPUTS / min(medians))


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    together = multiprocessing.Barrier(cores)
    rates: multiprocessing.Queue[float] = multiprocessing.Queue()
    workers = [
        multiprocessing.Process(target=measure, args=(sys.argv[1], together, rates)) for _ in range(cores)
    ]
    for worker in workers:
        worker.start()
    print(sum(rates.get(timeout=600) for _ in workers))


if __name__ == "__main__":
    main()
