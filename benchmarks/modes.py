"""Braid's speed against PyTorch's DDP, eager and compiled, on each family of models, in turn."""

import argparse
import statistics

from speed import Bench

# Each with the micro-batch that PyTorch also tries.
WORKLOADS = {"llama": 2, "bert": 2, "t5": 2, "wideresnet": 64, "odd": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")

    print("| Workload | Braid's plan | Of the ceiling | PyTorch's best | Braid's speed over it | Range |")
    print("| --- " * 6 + "|")
    for workload in options.workloads or WORKLOADS:
        bench = Bench(argparse.Namespace(**vars(options), workload=workload))
        small = f"ddp --micro-batch {WORKLOADS[workload]}"
        best = bench.fastest(["ddp", small, f"{small} --compile"])
        ratios, shares = [], []
        for _ in range(options.rounds):
            rate, _, plan = bench.braid({})
            shares.append(rate / bench.ceiling())
            ratios.append(rate / bench.peer(best, options.steps)[0])
        print(
            f"| {workload} | {plan} | {statistics.median(shares):.0%} | {best}"
            f" | **{statistics.median(ratios):.2f}** | {min(ratios):.2f} to {max(ratios):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
