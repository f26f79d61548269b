"""The parts of the GPU check on a simulated GPU, and how it keeps to its deadline."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cluster import wait_until
from conftest import BRAID, ROOT, long_case, put_stand_ins, references, run
from gpu_check import correctness, schedule, speed
from gpu_check.runner import Runner, set_flags

BUILT = Path(BRAID).parent
TINY = {"model.layers": 1, "model.hidden": 16, "model.heads": 2, "model.vocab": 256, "model.sequence": 8}
# It leaves a process in a session of its own, and hangs.
HANGS = 'setsid sleep 1000 & echo $! $$ >"$0.part"; mv "$0.part" "$0.processes"; exec sleep 1000'


@pytest.fixture
def runner(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, built in dict(
        braid="braid_simulated", kernel_tests="kernel_tests", kernel_times="kernel_times"
    ).items():
        (programs / name).symlink_to(BUILT / built)
    return Runner(programs, tmp_path, tmp_path, tmp_path, gpus=1, has_bf16=True, overrides=TINY)


def statuses_of(runner, *functions):
    parts = [part for function in functions for part in schedule.PARTS if part.run is function]
    verdicts = schedule.run_parts(parts, runner, time.monotonic() + 3600, lambda: None)
    report = json.loads((runner.output / "report.json").read_text())
    assert [part["status"] for part in report["parts"]] == [verdict.status for verdict in verdicts]
    return [verdict.status for verdict in verdicts]


def test_it_trains_and_resumes_on_a_simulated_gpu(runner):
    runner.overrides = TINY | {"optimizer.lr": 0.02}
    parts = (correctness.train, correctness.resume, correctness.axes, correctness.nccl)
    assert statuses_of(runner, *parts) == ["passed", "passed", "passed", "not run"]
    assert "Resuming after step 5" in runner.log.read_text()


def test_it_trains_and_verifies_exported_modules_on_a_simulated_gpu(runner):
    runner.overrides = {}
    assert statuses_of(runner, correctness.imported) == ["passed"]
    assert runner.log.read_text().count("on 1 rank with 1 simulated GPU") == 2


def test_it_compares_predictions_and_times_kernels(runner):
    runner.overrides = TINY | {"model.mlp": 16, "model.kv_heads": 2, "train.batch": 16}
    assert statuses_of(runner, speed.prediction, speed.profile) == ["passed", "passed"]
    figures = json.loads((runner.output / "report.json").read_text())["figures"]
    assert figures["gpt2-recomputing"]["plan"]["recompute"] == 1
    assert (runner.output / "kernel-times.txt").read_text().count("aten::index_select") == 2


def test_it_compares_threads_with_ranks_and_with_separate_runs(runner, monkeypatch):
    cores = min(2, len(os.sched_getaffinity(0)))
    monkeypatch.setattr(speed, "FEWEST_CORES", cores)
    monkeypatch.setattr(speed, "MOST_CORES", cores)
    assert statuses_of(runner, speed.threads) == ["passed"]
    (rates,) = runner.figures["threads"][str(cores)]
    assert rates.keys() == {"threads", "ranks", "separate"}


def test_it_goes_on_past_a_part_that_is_wrong_or_finds_no_gpu(runner):
    runner.cpu_losses = [5.0] * correctness.STEPS
    # The first was built without CUDA, and the second is missing.
    parts = (correctness.kernels, correctness.equality, correctness.train)
    assert statuses_of(runner, *parts) == ["failed"] * 3


@pytest.mark.parametrize(
    ("tool", "status"),
    [
        ("echo '[  PASSED  ] 3 tests.'", "passed"),
        ("echo '[  PASSED  ] 3 tests.'; echo '========= ERROR SUMMARY: 1 error'; exit 1", "failed"),
        ("echo '========= Error: Device not supported'; exit 1", "not run"),
    ],
)
def test_the_sanitizers_verdict_is_the_parts(runner, monkeypatch, tool, status):
    put_stand_ins(runner.programs, {"compute-sanitizer": tool})
    monkeypatch.setenv("PATH", str(runner.programs))
    assert statuses_of(runner, correctness.sanitizer) == [status]


@pytest.mark.parametrize(
    "workload", ["gpt2-gpu", long_case("llama-gpu"), long_case("long-gpu"), "lora-gpu", "experts-gpu"]
)
def test_the_benchmark_runs_both_sides(tmp_path, workload):
    flags = set_flags(TINY | {"model.mlp": 64, "model.kv_heads": 2, "train.batch": 2})
    flags += ["--device", "cpu", "--rounds", "1", "--steps", "1", "--json", tmp_path / "figures.json"]
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--braid", BRAID, "--workload", workload, *flags]
    environment = {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": str(references())}
    assert "Braid runs at" in run(command, env=environment).stdout
    assert json.loads((tmp_path / "figures.json").read_text())["shares"].keys() == {"Braid", "PyTorch"}


@pytest.fixture
def hanging_check(tmp_path, monkeypatch):
    """The command, on a machine whose PyTorch sees a GPU, and whose kernel tests hang."""
    put_stand_ins(tmp_path, {"kernel_tests": HANGS, "rank_tests": "echo '[  PASSED  ] 3 tests.'"})
    cuda = "class cuda:\n    device_count = lambda: 1\n    get_device_capability = lambda index: (9, 0)\n"
    (tmp_path / "torch.py").write_text(cuda)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'scripts'}:{tmp_path}")
    return [sys.executable, "-m", "gpu_check", "--programs", tmp_path, "--output", tmp_path / "out"]


def assert_nothing_is_left(folder):
    processes = (folder / "kernel_tests.processes").read_text().split()
    assert [Path("/proc", process).exists() for process in processes] == [False, False]


def test_a_part_that_hangs_is_stopped_in_time_for_the_next(hanging_check, tmp_path):
    printed = run(
        [*hanging_check, "--minutes", "0.2", "kernels", "equality", "llama", "cpu"], status=1
    ).stdout
    assert "kernel_tests was still running when its time ran out" in printed
    assert "3 tests passed" in printed
    assert_nothing_is_left(tmp_path)


def test_a_signal_ends_every_process_and_leaves_a_report(hanging_check, tmp_path):
    with subprocess.Popen([*hanging_check, "kernels"]) as check:
        wait_until((tmp_path / "kernel_tests.processes").exists, "the part to start")
        check.terminate()
    assert check.returncode == 128 + signal.SIGTERM
    assert_nothing_is_left(tmp_path)
    assert json.loads((tmp_path / "out/report.json").read_text())["parts"][0]["status"] == "not run"


def test_a_run_that_stops_early_leaves_no_earlier_report(tmp_path):
    (tmp_path / "report.json").write_text('{"parts": [{"status": "passed"}]}')
    command = [sys.executable, "-m", "gpu_check", "--output", tmp_path, "--minutes", "0.0001"]
    assert "the time ran out" in run(command, status=1, env={"PYTHONPATH": str(ROOT / "scripts")}).stderr
    assert not (tmp_path / "report.json").exists()
