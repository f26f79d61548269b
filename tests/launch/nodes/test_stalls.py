"""A transfer between GPUs that stalls, with no error, ends the job under every launcher."""

import re

import pytest
from cluster import braid_processes, require, wait_until
from conftest import BRAID, LAUNCHERS, Job, long_case
from schedulers import begin

SIMULATED = f"{BRAID}_simulated"
PLAN = dict(parallel="{data=2, tensor=1, pipeline=1, zero=1, micro_batch=4, recompute=0}")
STALLED = r"NCCL could not finish an? [a-z-]+ among ranks 0 and 1 within 4s\. .*NCCL_P2P_DISABLE=1"


@pytest.fixture
def start(request, cluster, switch, gpu_network, monkeypatch):
    """Starts an endless job on two simulated GPUs, under the launcher that is the parameter."""
    monkeypatch.setenv("BRAID_NCCL_TIMEOUT", "4s")
    words = {
        "launch": lambda: [SIMULATED, "launch", "-n", "2"],
        "mpirun": lambda: [*LAUNCHERS["mpirun"](2)[:-1], SIMULATED],
        "torchrun": lambda: [
            *require("torchrun"),
            "--no-python",
            "--nproc-per-node=2",
            "--standalone",
            SIMULATED,
        ],
        "srun": lambda: ["srun", "-N1", "-n2", "env", "CUDA_VISIBLE_DEVICES=0,1", SIMULATED],
    }[request.param]()
    if request.param == "srun":
        request.getfixturevalue("slurm")
    train = Job.words("train", cluster.job.file, dict(train__steps=10**9, optimizer__lr=1e-5, **PLAN))
    return lambda: begin(cluster, [*words, *train])


def assert_ends_with(launcher, pattern):
    assert launcher.process.wait(timeout=120) != 0
    assert re.search(pattern, launcher.output), launcher.output
    wait_until(lambda: not braid_processes(launcher.folder), "the ranks to end")


@pytest.mark.parametrize(
    "start", ["launch", "mpirun", long_case("torchrun"), long_case("srun")], indirect=True
)
def test_a_stall_in_mid_run_ends_the_job_and_names_the_ranks(start, job, gpu_network):
    launcher = start()
    launcher.await_words("step 1/")
    (gpu_network / "stall-1").touch()
    assert_ends_with(launcher, STALLED)
    job.assert_equals_unbroken(optimizer__lr=1e-5)


@pytest.mark.parametrize("start", ["launch"], indirect=True)
def test_links_that_never_work_are_found_before_training(start, job, gpu_network):
    (gpu_network / "stall-1").touch()
    launcher = start()
    assert_ends_with(launcher, STALLED)
    assert "Training" not in launcher.output


@pytest.mark.parametrize("start", ["mpirun"], indirect=True)
def test_a_stall_that_blocks_the_watchdogs_own_calls_ends_the_job(start, gpu_network):
    launcher = start()
    launcher.await_words("step 1/")
    for fault in ("stall-1", "driver-locked"):
        (gpu_network / fault).touch()
    assert_ends_with(launcher, STALLED)


@pytest.mark.parametrize("start", ["mpirun"], indirect=True)
def test_a_rank_that_never_connects_ends_the_job(start, gpu_network):
    (gpu_network / "absent-1").touch()
    assert_ends_with(start(), "NCCL could not connect the GPUs among ranks 0 and 1 within 4s")
