"""Checks Braid on this machine's GPUs, and writes a report and a log for each part.

A part that needs more GPUs than there are is reported as not run. The exit status is 1 if any part failed.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PART_SECONDS = 580
STEPS = 20
ON_GPU = {"BRAID_TEST_DEVICE": "cuda"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "UCX_TLS": "sm,self"}
# How far a loss may be from the CPU's in fp32, over those steps.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2}


class CheckFailed(Exception):
    pass


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)


@dataclass
class Bench:
    """What the parts run on, and the log and deadline of the one that is running."""

    programs: Path
    output: Path
    scratch: Path
    gpus: int
    has_bf16: bool
    offline: bool = False
    braid_name: str = "braid"
    job: Path = ROOT / "examples/demo/job.toml"
    log: Path = Path(os.devnull)
    deadline: float | None = None
    cpu_losses: list[float] | None = None

    def run(self, *words: object, status: int = 0, env: Mapping[str, str] | None = None) -> str:
        command = [str(word) for word in words]
        with self.log.open("a+") as log:
            assignments = [f"{name}={value}" for name, value in (env or {}).items()]
            print("$", *assignments, shlex.join(command), file=log, flush=True)
            start = log.tell()
            variables = {**os.environ, **ON_THIS_MACHINE, **(env or {})}
            process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
            try:
                process.wait(self.deadline and self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise CheckFailed(f"it was stopped after {PART_SECONDS} s") from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(start)
            printed = log.read()
        require(
            process.returncode == status, f"{Path(command[0]).name} exited with status {process.returncode}"
        )
        return printed

    def suite(self, program: str, *arguments: object, env: Mapping[str, str]) -> str:
        printed = self.run(self.programs / program, *arguments, env=env)
        counts = dict(re.findall(r"\[ +(PASSED|SKIPPED) +\] (\d+) test", printed))
        require(counts.get("PASSED", "0") != "0", f"{program} ran no test")
        skipped = f", and {counts['SKIPPED']} were not run" if "SKIPPED" in counts else ""
        return f"{counts['PASSED']} tests passed{skipped}"

    def command(self, folder: Path, ranks: int, settings: Mapping[str, object]) -> list[object]:
        words: list[object] = [self.programs / self.braid_name, "launch", "-n", ranks, "train", self.job]
        common = {"lr_schedule.decay_steps": 100, "output.dir": folder, "checkpoint.dir": folder / "saved"}
        for key, value in {**common, **settings}.items():
            words += ["--set", f"{key}={json.dumps(str(value)) if isinstance(value, Path) else value}"]
        return words

    def losses(
        self, name: str, device: str, precision: str, ranks: int = 1, steps: int = STEPS
    ) -> list[float]:
        """Trains in a folder of that name, and gives the loss of every step that has run there."""
        folder = self.scratch / name
        settings = {"train.device": device, "train.precision": precision, "train.steps": steps}
        # A skipped step, or fused attention's own dropout mask, would part the run from the CPU's.
        settings |= {"train.loss_scale": 1024, "model.dropout": 0}
        self.run(*self.command(folder, ranks, settings))
        events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [event["loss"] for event in events if event["event"] == "step"]

    def distance_from_cpu(self, losses: list[float], precision: str) -> str:
        expected = self.cpu_losses = self.cpu_losses or self.losses("reference", "cpu", "fp32")
        require(len(losses) == STEPS, f"{len(losses)} steps ran, not {STEPS}")
        require(losses[-1] < losses[0], "the loss did not fall")
        distance = max(abs(loss / wanted - 1) for loss, wanted in zip(losses, expected, strict=True))
        require(distance <= TOLERANCES[precision], f"in {precision}, a loss is {distance:.1e} from the CPU's")
        return f"{precision} {distance:.0e}"


def build(bench: Bench) -> str:
    bench.deadline = None  # The first one also downloads.
    bench.run(ROOT / "scripts/build", "--cuda", "--tests", *(["--offline"] if bench.offline else []))
    return f"{bench.programs / bench.braid_name}"


def cpu(bench: Bench) -> str:
    kernels = bench.suite("kernel_tests", env=NO_GPU)
    ranks = bench.suite(
        "rank_tests", "launch", 4, "--gtest_filter=LossScale.*:Equality.AResumeAt*", env=NO_GPU
    )
    bench.distance_from_cpu(bench.losses("two-cpu-ranks", "cpu", "fp32", ranks=2), "fp32")
    refused = bench.command(bench.scratch / "refused", 1, {"train.device": "cuda"})
    require(
        "no GPU to use" in bench.run(*refused, status=2, env=NO_GPU), "the refusal of cuda gives no cause"
    )
    return f"it trains on CPUs, and refuses cuda without a GPU; kernels: {kernels}; resumes: {ranks}"


def kernels(bench: Bench) -> str:
    return bench.suite("kernel_tests", env=ON_GPU)


def equality(bench: Bench) -> str:
    return "as threads on one GPU, " + bench.suite("rank_tests", env=ON_GPU)


def nccl(bench: Bench) -> str:
    ranks = min(bench.gpus, 8)
    # The suite makes over a hundred communicators, and these make each quicker to set up.
    modest = {"NCCL_NVLS_ENABLE": "0", "NCCL_MAX_NCHANNELS": "2"}
    return f"on {ranks} GPUs, " + bench.suite("rank_tests", "launch", ranks, env=ON_GPU | modest)


def train(bench: Bench) -> str:
    distances = []
    for precision in ["fp32", "fp16", *(["bf16"] if bench.has_bf16 else [])]:
        for ranks in sorted({1, min(bench.gpus, 4)}):
            losses = bench.losses(f"{precision}-on-{ranks}", "cuda", precision, ranks)
            distances.append(f"{bench.distance_from_cpu(losses, precision)} on {ranks}")
    return "losses differ from the CPU's by " + ", ".join(distances)


def resume(bench: Bench) -> str:
    bench.losses("resumed", "cpu", "fp32", ranks=2, steps=STEPS // 4)
    bench.losses("resumed", "cuda", "auto", steps=3 * STEPS // 4)
    losses = bench.losses("resumed", "cpu", "auto")
    return "from CPUs to a GPU and back, losses differ by " + bench.distance_from_cpu(losses, "fp32")


def benchmark(bench: Bench) -> str:
    options = ["--braid", bench.programs / bench.braid_name, "--json", bench.output / "figures.json"]
    printed = bench.run(sys.executable, ROOT / "benchmarks/gpu.py", *options)
    return next(line for line in printed.splitlines() if line.startswith("Braid runs at"))


Part = Callable[[Bench], str]
GPUS_NEEDED: dict[Part, int] = {
    build: 0,
    cpu: 0,
    kernels: 1,
    equality: 1,
    nccl: 2,
    train: 1,
    resume: 1,
    benchmark: 1,
}


def attempt(part: Part, bench: Bench) -> tuple[str, str]:
    if bench.gpus < GPUS_NEEDED[part]:
        return (
            "not run",
            f"it needs {'a GPU' if GPUS_NEEDED[part] == 1 else 'two GPUs'}, and PyTorch sees {bench.gpus}",
        )
    try:
        return "passed", part(bench)
    except (CheckFailed, OSError) as cause:
        return "failed", f"{cause}; see {bench.log}"


def report(part: Part, bench: Bench, build_failed: bool) -> str:
    """Runs a part, and gives its status."""
    name = part.__name__
    # Should this be killed, an earlier run's verdict must not stand.
    (bench.output / f"{name}.json").unlink(missing_ok=True)
    bench.log = bench.output / f"{name}.log"
    bench.log.write_text("")
    start = time.monotonic()
    bench.deadline = start + PART_SECONDS
    status, detail = ("not run", "the build failed") if build_failed else attempt(part, bench)
    seconds = round(time.monotonic() - start)
    verdict = {"part": name, "status": status, "detail": detail, "seconds": seconds, "gpus": bench.gpus}
    (bench.output / f"{name}.json").write_text(json.dumps(verdict) + "\n")
    if status == "failed":
        print(*bench.log.read_text().splitlines()[-25:], sep="\n")
    print(f"{name:10} {status:8} {seconds:4} s  {detail}", flush=True)
    return status


def find_gpus() -> list[int]:
    """Their major compute capabilities. Asked in another process, so that this one holds no GPU."""
    question = (
        "from torch import cuda\n"
        "for index in range(cuda.device_count()): print(cuda.get_device_capability(index)[0])"
    )
    answer = subprocess.run([sys.executable, "-c", question], capture_output=True, text=True)
    if answer.returncode != 0:
        sys.exit(f"gpu-check: PyTorch in {sys.executable} cannot list the GPUs:\n{answer.stderr}")
    return [int(word) for word in answer.stdout.split()]


def main() -> None:
    names = [part.__name__ for part in GPUS_NEEDED]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}; by default, all"
    )
    parser.add_argument("--offline", action="store_true", help="build as scripts/build --cuda --offline does")
    parser.add_argument("--output", type=Path, default=ROOT / "runs/gpu-check", metavar="DIR")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; choose among {', '.join(names)}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the output folder: {error}")

    majors = find_gpus()
    programs = ROOT / ("build-offline" if options.offline else "build-cuda") / "bin"
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            programs,
            options.output.resolve(),
            Path(scratch),
            len(majors),
            min(majors, default=0) >= 8,
            options.offline,
        )
        # Whatever the parts, they run on a binary that is up to date.
        statuses = [report(build, bench, build_failed=False)]
        for part in GPUS_NEEDED:
            if part is not build and part.__name__ in (options.parts or names):
                statuses.append(report(part, bench, build_failed=statuses[0] == "failed"))

    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "not run"))
    print(f"{counts}. The reports are in {bench.output}" + ("" if majors else "\nNothing ran on a GPU."))
    sys.exit(1 if "failed" in statuses else 0)


if __name__ == "__main__":
    main()
