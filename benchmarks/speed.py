"""Braid's speed and memory against PyTorch's DDP in its fastest mode, on each workload.

Each round times Braid, measures the ceilings and times the peer, one straight after the other. The table
gives the median and range of the rounds' own ratios. Run it with scripts/with-references.
"""

import argparse
import sys
from dataclasses import dataclass

import runs
from bench import Bench, ddp_modes
from speed_report import Row, table, write_section


@dataclass
class Workload:
    steps: int  # That are timed in each round.
    micro_batch: int = 0  # PyTorch also tries it.
    variants: tuple[str, ...] = ("",)  # And each of these flags.


WORKLOADS = {
    "tiny": Workload(steps=30, micro_batch=4),
    "small": Workload(steps=3, micro_batch=2),
    "gpt2": Workload(steps=2, micro_batch=1),
    "long": Workload(steps=2),
    "llama": Workload(steps=3, micro_batch=2),
    # transformers' third implementation, batched_mm, copies an expert's weights for each token.
    "experts": Workload(steps=3, variants=(" --experts eager", " --experts grouped_mm")),
    "bert": Workload(steps=3, micro_batch=2),
    "t5": Workload(steps=3, micro_batch=2),
    "wideresnet": Workload(steps=5, micro_batch=64),
    "odd": Workload(steps=3, micro_batch=2),
}


def measure(name: str, precision: str, options: argparse.Namespace) -> Row:
    workload = WORKLOADS[name]
    steps = options.steps or workload.steps
    bench = Bench(argparse.Namespace(workload=name, precision=precision, ranks=options.ranks, steps=steps))
    row = Row(f"{name}, {precision}")
    modes = [mode + flags for mode in ddp_modes(workload.micro_batch) for flags in workload.variants]
    with bench.fastest(options.mode or modes) as peer:
        for _ in range(options.rounds):
            row.add(bench.braid({}), bench.ceilings(), peer.time(steps))
            print(row.latest(), file=sys.stderr, flush=True)
    return row


def main() -> None:
    default_precision = "bf16" if runs.has_bf16() else "fp32"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD[:PRECISION]",
        help=f"default: {' '.join(WORKLOADS)}, in {default_precision}",
    )
    parser.add_argument("--ranks", type=runs.count, default=2)
    parser.add_argument("--rounds", type=runs.count, default=5)
    parser.add_argument("--steps", type=runs.count, help="timed steps in each round; default: by workload")
    parser.add_argument("--mode", action="append", help="try just these, as in --mode 'ddp --compile'")
    parser.add_argument(
        "--write", metavar="PROCESSOR", help="replace that table of docs/performance.md, such as zen5"
    )
    options = parser.parse_args()
    chosen = [
        (word.partition(":")[0], word.partition(":")[2] or default_precision)
        for word in options.workloads or WORKLOADS
    ]
    for name, precision in chosen:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name}; choose among {', '.join(WORKLOADS)}")
        if precision not in {"fp32", default_precision}:
            parser.error(f"the precision is {precision}, but must be fp32, or bf16 if the processor has it")

    rows = [measure(name, precision, options) for name, precision in chosen]
    print(table(rows))
    if options.write:
        write_section(runs.HERE.parent / "docs" / "performance.md", options.write, rows)


if __name__ == "__main__":
    main()
