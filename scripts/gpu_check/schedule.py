"""Runs the parts in order within one deadline, and reports each as it ends."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from gpu_check import correctness, speed
from gpu_check.runner import CheckFailed, NotRun, Runner

OUT_OF_TIME = "no time was left"
# How many times its share of the time that is left a part may take, so that a hang spares the others.
LEEWAY = 2.5


@dataclass(frozen=True)
class Part:
    run: Callable[[Runner], str]
    gpus: int
    share: int  # About its seconds on an H100.

    @property
    def name(self) -> str:
        return self.run.__name__


# The most informative come first.
PARTS = [
    Part(correctness.kernels, gpus=1, share=45),
    Part(correctness.text, gpus=0, share=35),
    Part(speed.benchmark, gpus=1, share=90),
    Part(speed.profile, gpus=1, share=35),
    Part(correctness.equality, gpus=1, share=70),
    Part(correctness.axes, gpus=1, share=20),
    Part(speed.experts, gpus=1, share=70),
    Part(speed.long, gpus=1, share=70),
    Part(speed.llama, gpus=1, share=100),
    Part(speed.lora, gpus=1, share=80),
    Part(speed.prediction, gpus=1, share=35),
    Part(correctness.nccl, gpus=2, share=120),
    Part(correctness.train, gpus=1, share=25),
    Part(correctness.resume, gpus=1, share=15),
    Part(correctness.imported, gpus=1, share=40),
    Part(correctness.sanitizer, gpus=1, share=50),
    Part(correctness.cpu, gpus=0, share=40),
    Part(speed.threads, gpus=0, share=50),
]


@dataclass
class Verdict:
    part: str
    status: str
    detail: str
    seconds: int = 0


def attempt(part: Part, runner: Runner) -> tuple[str, str]:
    if runner.gpus < part.gpus:
        return (
            "not run",
            f"it needs {'a GPU' if part.gpus == 1 else 'two GPUs'}, and PyTorch sees {runner.gpus}",
        )
    if runner.deadline <= time.monotonic():
        return "not run", OUT_OF_TIME
    try:
        return "passed", part.run(runner)
    except NotRun as cause:
        return "not run", str(cause)
    except CheckFailed as cause:
        return "failed", str(cause)
    except Exception as cause:  # Whatever goes wrong in one part, the others still run.
        return "failed", repr(cause)


def write_report(runner: Runner, verdicts: list[Verdict]) -> None:
    report = {"gpus": runner.gpus, "parts": [asdict(each) for each in verdicts], "figures": runner.figures}
    (runner.output / "report.json").write_text(json.dumps(report, indent=1) + "\n")


def run_parts(parts: list[Part], runner: Runner, end: float, clean_up: Callable[[], None]) -> list[Verdict]:
    """`end` is on the monotonic clock. The report is complete after each part, in case this is killed."""
    verdicts = [Verdict(part.name, "not run", "the check was stopped") for part in parts]
    write_report(runner, verdicts)
    for index, part in enumerate(parts):
        start = time.monotonic()
        shares = part.share + sum(later.share for later in parts[index + 1 :] if later.gpus <= runner.gpus)
        runner.deadline = start + (end - start) * min(1, LEEWAY * part.share / shares)
        with runner.log.open("a") as log:
            print(f"\n===== {part.name}", file=log)
            logged = log.tell()
        status, detail = attempt(part, runner)
        clean_up()
        verdicts[index] = Verdict(part.name, status, detail, round(time.monotonic() - start))
        write_report(runner, verdicts)
        if status == "failed":
            lines = runner.log.read_bytes()[logged:].decode(errors="replace").splitlines()
            print(*(f"    {line[:200]}" for line in lines[-15:]), sep="\n")
        print(f"{part.name:10} {status:8} {verdicts[index].seconds:4} s  {detail}", flush=True)
    return verdicts
