"""The parts that check results. Each gives a line that says what it has found."""

import json
import re
import shutil
import sys
from pathlib import Path

from gpu_check.runner import ROOT, CheckFailed, Event, NotRun, Runner, of_kind, require, set_flags

DEMO = ROOT / "examples/demo/job.toml"
TEXT_JOB = ROOT / "benchmarks/jobs/text-gpu.toml"
STEPS = 20
ON_GPU = {"BRAID_TEST_DEVICE": "cuda"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# How far a loss may be from that of another run, over those steps.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2}
CPU_SIZED = {
    "model.layers": 2,
    "model.hidden": 64,
    "model.heads": 2,
    "model.sequence": 64,
    "optimizer.lr": 5e-3,
}


def losses_of(events: list[Event]) -> list[float]:
    return [event["loss"] for event in of_kind(events, "step")]


def distance(losses: list[float], expected: list[float], precision: str) -> float:
    require(len(losses) == STEPS, f"{len(losses)} steps ran, not {STEPS}")
    require(losses[-1] < losses[0], "the loss did not fall")
    worst = max(abs(loss / wanted - 1) for loss, wanted in zip(losses, expected, strict=True))
    require(worst <= TOLERANCES[precision], f"in {precision}, a loss is {worst:.1e} from the reference run's")
    return worst


def demo_losses(
    runner: Runner, name: str, device: str, precision: str, ranks: int = 1, steps: int = STEPS
) -> list[float]:
    # A skipped step, or fused attention's own dropout mask, would part the run from the CPU's.
    settings = {"train.loss_scale": 1024, "model.dropout": 0, "lr_schedule.decay_steps": 100}
    chosen = {"train.device": device, "train.precision": precision, "train.steps": steps}
    return losses_of(runner.train(DEMO, name, {**settings, **chosen}, ranks))


def distance_from_cpu(runner: Runner, losses: list[float], precision: str) -> str:
    runner.cpu_losses = runner.cpu_losses or demo_losses(runner, "reference", "cpu", "fp32")
    return f"{precision} {distance(losses, runner.cpu_losses, precision):.0e}"


def kernels(runner: Runner) -> str:
    return runner.suite(runner.programs / "kernel_tests", env=ON_GPU)


def check_tokenizers(runner: Runner) -> int:
    """Against the ids that Hugging Face's and SentencePiece's own libraries gave."""
    expected = json.loads((runner.data / "token-ids.json").read_text())
    for name, ids in expected.items():
        files = {"data.train": runner.data / "text.txt", "data.tokenizer": runner.data / name}
        flags = set_flags({**files, "data.shuffle": "false", "model.sequence": len(ids)})
        printed = runner.run(runner.programs / "braid", "prepare", TEXT_JOB, *flags, "--show", 1)
        (sample,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        require(sample["tokens"] == ids, f"the tokenizer {name} gives other ids than its own library")
    return len(expected)


def text(runner: Runner) -> str:
    tokenizers = check_tokenizers(runner)
    precision = "fp32" if runner.gpus == 0 else "bf16" if runner.has_bf16 else "fp16"
    settings = {
        "data.train": runner.data / "text.txt",
        "data.tokenizer": runner.data / "gpt2/tokenizer.json",
        "train.device": "cuda" if runner.gpus else "cpu",
        "train.precision": precision,
        **({} if runner.gpus else CPU_SIZED),
    }
    unbroken = losses_of(runner.train(TEXT_JOB, "unbroken", {**settings, "train.steps": STEPS}))
    runner.train(TEXT_JOB, "text", {**settings, "train.steps": STEPS // 2})
    events = runner.train(TEXT_JOB, "text", {**settings, "train.steps": STEPS})
    require([event["step"] for event in of_kind(events, "resume")] == [STEPS // 2], "it did not resume")
    worst = distance(losses_of(events), unbroken, precision)
    for name in ("unbroken", "text"):
        shutil.rmtree(runner.scratch / name)
    return (
        f"on {'a GPU' if runner.gpus else 'the CPU'} with GPT-2's tokenizer, the loss fell from "
        f"{unbroken[0]:.2f} to {unbroken[-1]:.2f}, and a resumed run is within {worst:.0e} of that; "
        f"{tokenizers} tokenizers give the right ids"
    )


def equality(runner: Runner) -> str:
    return "as threads on one GPU, " + runner.suite(runner.program("rank_tests"), env=ON_GPU)


def nccl(runner: Runner) -> str:
    ranks = min(runner.gpus, 8)
    # The suite makes hundreds of communicators, and these make each quicker to set up.
    modest = {"NCCL_NVLS_ENABLE": "0", "NCCL_MAX_NCHANNELS": "2"}
    return f"on {ranks} GPUs, " + runner.suite(
        runner.program("rank_tests"), "launch", ranks, env=ON_GPU | modest
    )


def train(runner: Runner) -> str:
    distances = []
    for precision in ["fp32", "fp16", *(["bf16"] if runner.has_bf16 else [])]:
        for ranks in sorted({1, min(runner.gpus, 4)}):
            losses = demo_losses(runner, f"{precision}-on-{ranks}", "cuda", precision, ranks)
            distances.append(f"{distance_from_cpu(runner, losses, precision)} on {ranks}")
    return "losses differ from the CPU's by " + ", ".join(distances)


def axes(runner: Runner) -> str:
    """A mixture of experts on long sequences. Two GPUs divide both the experts and the sequences."""
    ranks = min(runner.gpus, 2)
    job = {"model.family": "mixtral", "model.layers": 1, "model.sequence": 1024, "model.dropout": 0}
    job |= {"train.batch": 2, "train.steps": STEPS, "train.loss_scale": 1024, "data.validation": 0}
    on_cpu = {"train.device": "cpu", "train.precision": "fp32"}
    expected = losses_of(runner.train(DEMO, "axes-reference", job | on_cpu))
    job |= {"train.device": "cuda", "parallel.context": ranks, "parallel.expert": ranks}
    distances = []
    for precision in ["fp32", "bf16" if runner.has_bf16 else "fp16"]:
        events = runner.train(DEMO, f"axes-{precision}", job | {"train.precision": precision}, ranks)
        distances.append(f"{precision} {distance(losses_of(events), expected, precision):.0e}")
    return f"with context and expert degrees of {ranks}, losses differ from the CPU's by " + ", ".join(
        distances
    )


def resume(runner: Runner) -> str:
    demo_losses(runner, "resumed", "cpu", "fp32", ranks=2, steps=STEPS // 4)
    demo_losses(runner, "resumed", "cuda", "auto", steps=3 * STEPS // 4)
    losses = demo_losses(runner, "resumed", "cpu", "auto")
    return "from CPUs to a GPU and back, losses differ by " + distance_from_cpu(runner, losses, "fp32")


def imported(runner: Runner) -> str:
    paths = {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'scripts'}"}
    runner.run(sys.executable, "-m", "gpu_check.imported_jobs", runner.scratch, env=NO_GPU | paths)
    worst = 0.0
    for name in ("decoder", "classifier"):
        job = runner.scratch / f"{name}.toml"
        settings = {"train.precision": "fp32", "train.steps": STEPS}
        on_cpu, on_gpu = (
            losses_of(runner.train(job, f"{name}-on-{device}", {**settings, "train.device": device}))
            for device in ("cpu", "cuda")
        )
        worst = max(worst, distance(on_gpu, on_cpu, "fp32"))
        flags = set_flags({"train.device": "cuda"})
        runner.run(runner.programs / "braid", "verify", job, "-n", 2, "--trials", 1, *flags)
    return f"two exported modules pass braid verify, and their losses differ from the CPU's by {worst:.0e}"


def sanitizer(runner: Runner) -> str:
    tool = shutil.which("compute-sanitizer") or shutil.which(Path("/usr/local/cuda/bin/compute-sanitizer"))
    if tool is None:
        raise NotRun("compute-sanitizer is not installed")
    # The second case of each test is in bf16, and the third in fp16.
    tests = f"--gtest_filter=*TunedKernels.*/{1 if runner.has_bf16 else 2}:-*Attend*:*Attention*"
    # Without LibTorch's cache each tensor is an allocation of its own, so an overrun shows.
    env = ON_GPU | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # The products are cuBLAS's, and under racecheck they fault even in plain PyTorch.
    for kind, left_out in (("memcheck", ""), ("racecheck", ":*Multiply*")):
        options = ["--tool", kind, "--kernel-name", "kns=braid", "--report-api-errors", "no"]
        try:
            runner.suite(
                tool,
                *options,
                "--error-exitcode",
                1,
                runner.programs / "kernel_tests",
                tests + left_out,
                env=env,
            )
        except CheckFailed:
            if re.search(r"^=+ .*Device not supported", runner.log.read_text(errors="replace"), re.MULTILINE):
                raise NotRun("compute-sanitizer does not support this device") from None
            raise
    return "memcheck and racecheck found nothing in Braid's kernels"


def cpu(runner: Runner) -> str:
    tuned = runner.suite(runner.programs / "kernel_tests", env=NO_GPU)
    resumes = "--gtest_filter=LossScale.*:Equality.AResumeAt*"
    ranks = runner.suite(runner.program("rank_tests"), "launch", 4, resumes, env=NO_GPU)
    distance_from_cpu(runner, demo_losses(runner, "two-cpu-ranks", "cpu", "fp32", ranks=2), "fp32")
    refused = runner.training(DEMO, "refused", {"train.device": "cuda"})
    require(
        "no GPU to use" in runner.run(*refused, status=2, env=NO_GPU), "the refusal of cuda gives no cause"
    )
    return f"it trains on CPUs, and refuses cuda without a GPU; kernels: {tuned}; resumes: {ranks}"
