"""Each kind of parallelism in PyTorch and DeepSpeed, against Braid pinned to the same kind of plan.

The rounds are those of speed.py. Run it with scripts/with-references.
"""

import argparse

import runs
from bench import Bench, ddp_modes
from speed_report import Row, table


def both_ways(mode: str) -> list[str]:
    return [mode, f"{mode} --compile"]


def kinds(ranks: int) -> dict[str, tuple[list[str], dict[str, object]]]:
    """The peers' modes by kind, each with the keys of [parallel] that make Braid do the same."""
    return {
        "ddp": (ddp_modes(2), {"data": ranks, "zero": 0}),
        "fsdp": (both_ways("fsdp"), {"data": ranks, "zero": 3}),
        "tensor": (both_ways("tensor --micro-batch 4"), {"tensor": ranks}),
        "1f1b": (both_ways("1f1b --micro-batch 2"), {"pipeline": ranks, "schedule": "1f1b"}),
        **{
            f"zero{stage}": (
                [f"deepspeed --zero {stage}", f"deepspeed --zero {stage} --micro-batch 2"],
                {"data": ranks, "zero": stage},
            )
            for stage in (1, 2, 3)
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=kinds(2), default=list(kinds(2)))
    parser.add_argument("--workload", choices=["tiny", "small", "gpt2"], default="small")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="bf16" if runs.has_bf16() else "fp32"
    )
    parser.add_argument("--ranks", type=runs.count, default=2)
    parser.add_argument("--rounds", type=runs.count, default=5)
    parser.add_argument("--steps", type=runs.count, default=3, help="timed steps in each round")
    options = parser.parse_args()
    if options.precision == "bf16" and not runs.has_bf16():
        parser.error("this processor has no bf16 instructions, so a bf16 comparison would mean nothing")

    bench = Bench(options)
    rows = [Row(kind) for kind in options.kinds]
    for row in rows:
        modes, pins = kinds(options.ranks)[row.name]
        with bench.fastest(modes) as peer:
            for _ in range(options.rounds):
                row.add(bench.braid(pins), bench.ceilings(), peer.time(options.steps))
    print(table(rows))


if __name__ == "__main__":
    main()
