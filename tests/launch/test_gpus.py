"""The program and its scripts, on a simulated GPU and on none."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gpu_check
import pytest
from conftest import BRAID, ROOT

PROGRAMS = Path(BRAID).parent


@pytest.mark.parametrize("via", ["alone", "launch", "mpirun"])
def test_cuda_without_a_gpu_is_refused_with_the_cause(job, via):
    errors = job.run(via=via, ranks=2, status=2, train__device="cuda").stderr
    assert errors.count("braid: ") == 1
    assert 'train.device is "cuda", but there is no GPU to use: this braid was built without CUDA' in errors


def test_a_visible_gpu_is_used_and_gives_the_cpus_result(job):
    job.run(output__dir="on-cpu")
    printed = job.run(via="simulated", env={"CUDA_VISIBLE_DEVICES": "5"}).stdout
    assert "on 1 rank with 1 simulated GPU each" in printed
    assert job.losses() == pytest.approx(job.losses("on-cpu"), rel=1e-9)


def test_with_no_gpu_visible_auto_takes_the_cpu_and_cuda_is_refused(job):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "thread" in job.run(via="simulated", ranks=2, env=hidden).stdout
    errors = job.run(via="simulated", status=2, env=hidden, train__device="cuda").stderr
    assert 'CUDA_VISIBLE_DEVICES is ""' in errors


def test_two_ranks_on_one_gpu_are_refused(job):
    errors = job.run(via="simulated", ranks=3, status=2, env={"CUDA_VISIBLE_DEVICES": "4,2"}).stderr
    assert errors.count("braid: ") == 1
    assert "ranks 0 and 2 would share GPU-f4000000-0000-0000-0000-000000000000" in errors


def test_verify_shares_one_gpu_among_its_threads(job):
    assert "Verified" in job.run("verify -n 2 --trials 1", via="simulated").stdout


@pytest.fixture
def bench(job, tmp_path):
    return gpu_check.Bench(PROGRAMS, tmp_path, tmp_path, 1, True, braid_name="braid_simulated", job=job.file)


def verdict_of(part, bench):
    status = gpu_check.report(part, bench, build_failed=False)
    assert json.loads((bench.output / f"{part.__name__}.json").read_text())["status"] == status
    return status


def test_gpu_check_trains_and_resumes_on_a_simulated_gpu(bench, job):
    job.file.write_text(job.file.read_text() + "\n[checkpoint]\n")
    assert verdict_of(gpu_check.train, bench) == "passed"
    assert verdict_of(gpu_check.resume, bench) == "passed"
    assert "Resuming after step 5" in bench.log.read_text()
    assert verdict_of(gpu_check.nccl, bench) == "not run"


def test_gpu_check_fails_a_part_that_is_wrong_or_finds_no_gpu(bench):
    assert verdict_of(gpu_check.kernels, bench) == "failed", "these tests were built without CUDA"
    bench.cpu_losses = [5.0] * gpu_check.STEPS
    assert verdict_of(gpu_check.train, bench) == "failed"


@pytest.mark.parametrize(
    ("gpus", "visible", "expected"),
    [
        (0, None, "build 2"),
        (1, None, "build-cuda 1"),
        (4, None, "build-cuda 2"),
        (4, "3", "build-cuda 1"),
        (4, "-1", "build 2"),
        (4, "", "build 2"),
    ],
)
def test_the_demo_picks_its_build_by_the_gpus_that_it_may_use(tmp_path, gpus, visible, expected):
    stand_ins = {"scripts/build": "true", "nvidia-smi": f"seq -f 'GPU %g: a card' {gpus}"}
    stand_ins |= {f"{folder}/bin/braid": f"echo {folder} $3" for folder in ("build", "build-cuda")}
    for name, command in stand_ins.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    demo = shutil.copy(ROOT / "scripts/demo", tmp_path / "scripts")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | (
        {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    )
    assert (
        subprocess.run([demo], env=env, capture_output=True, text=True, check=True).stdout.strip() == expected
    )
