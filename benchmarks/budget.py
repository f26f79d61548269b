"""Where each workload's step spends its cycles, beside what the hardware allows. It needs Linux's perf.

It samples all the ranks once their plan has settled, and sorts the samples by function. In brackets is the
least that a part could take, as a share of the same step: products and attention by the processor's
instruction rate, and the optimizer by the memory's bandwidth, which a model that fits the caches can beat.
Convolutions count as products.
"""

import argparse
import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import ceiling
import runs
from arithmetic import attention_flops, sample_flops

# The first whose pattern is in a function's name has it. The kernel's time is mostly yielding and sleeping.
PARTS = {
    "Packing": r"cpu::pack<",
    "Products": r"packed_product|onvol|filter_gradient|dnnl::|gemm",
    "Attention": r"Attention",
    "Optimizer": r"update_with|add_squares",
    "Transfers": r"add_as<|memmove|process_vm|rep_movs",
    "Waiting": r"^\[k\]|kmp_|GOMP|uc[pts]_|sched_yield|TransferQueue|vdso|clock_gettime",
    "Elementwise": r"kernels::|at::native::|memset",
    "Other": r"",
}
# AdamW reads a gradient twice, reads and writes a weight and two moments, and writes a narrow copy.
UPDATE_BYTES = {"fp32": 32, "bf16": 34}


def settings_of(options: argparse.Namespace) -> dict[str, object]:
    return dict(options.set) | {
        "train.precision": options.precision,
        "train.steps": 10**6,
    }


def profile(
    workload: str, options: argparse.Namespace, folder: Path
) -> tuple[Counter[str], list[runs.Event]]:
    """Each part's samples, and the run's events. A rank that sleeps gives no samples."""

    def wait_for(steps: int) -> None:
        while len(runs.of_kind(runs.read_events(folder), "step")) < steps:
            if training.poll() is not None:
                raise SystemExit(f"{workload} has stopped with status {training.returncode}")
            time.sleep(0.1)

    samples = folder / "samples"
    with ExitStack() as running:
        training = running.enter_context(runs.start(workload, options.ranks, folder, settings_of(options)))
        running.callback(training.terminate)
        wait_for(runs.SETTLING_STEPS)
        ranks = subprocess.check_output(
            ["pgrep", "--delimiter=,", "--full", f"output.dir={folder}"], text=True
        )
        record = ["perf", "record", "--quiet", "--freq=1000", f"--output={samples}", f"--pid={ranks.strip()}"]
        running.callback(running.enter_context(subprocess.Popen(record)).send_signal, signal.SIGINT)
        time.sleep(options.seconds)
        # It ends with a step, as it began.
        wait_for(len(runs.of_kind(runs.read_events(folder), "step")) + 1)
    flags = ["--stdio", "--quiet", "--sort=symbol", "--fields=sample,symbol", f"--input={samples}"]
    report = subprocess.check_output(["perf", "report", *flags], text=True)
    counts: Counter[str] = Counter()
    for count, function in re.findall(r"^ *(\d+) +(.*)$", report, re.MULTILINE):
        counts[next(part for part, pattern in PARTS.items() if re.search(pattern, function))] += int(count)
    return counts, runs.read_events(folder)


def updated_weights(workload: str, options: argparse.Namespace, folder: Path) -> float:
    """On all the ranks. Each has two moments of four bytes."""
    flags = [*runs.assignments(settings_of(options)), "--profile", str(folder / "profile.json"), "--json"]
    planned = json.loads(subprocess.check_output([runs.BRAID, "plan", runs.job_file(workload), *flags]))
    return float(options.ranks * planned["plans"][0]["bytes"]["optimizer"] / 8)


def budget(workload: str, options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as folder:
        counts, events = profile(workload, options, Path(folder))
        weights = updated_weights(workload, options, Path(folder))
    limits = ceiling.measure(options.precision)
    seconds = runs.timed_seconds(events, len(runs.of_kind(events, "step")) - runs.SETTLING_STEPS)
    job = runs.read_job(workload)
    least = {"Optimizer": weights * UPDATE_BYTES[options.precision] / limits.bandwidth}
    if "family" in job["model"] and not options.set:
        attention = job["train"]["batch"] * attention_flops(job["model"])
        least["Attention"] = attention / limits.instructions
        least["Products"] = (
            job["train"]["batch"] * sample_flops(job["model"]) - attention
        ) / limits.instructions
    cells = [
        f"{counts[part] / counts.total():.1%}"
        + (f" ({least[part] / seconds:.1%})" if least.get(part) else "")
        for part in PARTS
    ]
    return f"| {workload} | {seconds:.3f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD", help="a job in benchmarks/jobs")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="bf16" if runs.has_bf16() else "fp32"
    )
    parser.add_argument("--ranks", type=runs.count, default=2)
    parser.add_argument("--seconds", type=runs.count, default=5, help="of sampling, at least")
    parser.add_argument(
        "--set",
        type=runs.key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change the job",
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # The job never ends by itself.
    if shutil.which("perf") is None:
        parser.error("perf is not installed")
    if missing := [name for name in options.workloads if not runs.job_file(name).exists()]:
        parser.error(f"there is no job {runs.job_file(missing[0])}")
    print(f"| Workload | Seconds a step | {' | '.join(PARTS)} |\n" + "| --- " * (len(PARTS) + 2) + "|")
    for workload in options.workloads:
        print(budget(workload, options), flush=True)


if __name__ == "__main__":
    main()
