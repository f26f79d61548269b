"""Real processes under each launcher: how they start, and how they stop when one fails."""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess

import pytest
from conftest import BRAID, count_errors, long_case


@contextlib.contextmanager
def running(job, via, ranks=3):
    """An endless job, once it has made its first step."""
    command = job.command(via=via, ranks=ranks, train__steps=10**9, parallel__data=ranks, parallel__zero=3)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("step 1/") for line in launcher.stdout)
            yield launcher
        finally:
            launcher.kill()
            job.kill_ranks()


def watch(job):
    """For each rank, a descriptor that becomes readable when it ends. This Python lacks os.pidfd_open."""
    pidfd_open = 434
    return [ctypes.CDLL(None).syscall(pidfd_open, process, 0) for process in job.ranks().values()]


def assert_all_end(handles):
    assert len(handles) == 3
    for handle in handles:
        assert select.select([handle], [], [], 30)[0]
        os.close(handle)


@pytest.mark.parametrize(
    ("via", "victim"), [("launch", 0), ("mpirun", 2), long_case("launch", 2), long_case("mpirun", 0)]
)
def test_when_a_rank_is_killed_all_stop_and_it_is_named(job, via, victim):
    with running(job, via) as launcher:
        handles = watch(job)
        os.kill(job.ranks()[victim], signal.SIGKILL)
        errors = launcher.communicate(timeout=30)[1]
        assert_all_end(handles)
    assert launcher.returncode != 0
    assert f"rank {victim} " in errors
    assert "signal 9" in errors
    assert count_errors(errors) == (1 if via == "launch" else 0), errors


@pytest.mark.parametrize("via", ["launch", "mpirun"])
def test_an_error_that_strikes_ranks_in_mid_step_is_printed_once(job, via):
    job.corpus.write_bytes(b"a" * 5000)
    job.file.write_text(job.file.read_text().replace("vocab = 256", "vocab = 128"))
    with running(job, via) as launcher:
        handles = watch(job)
        with job.corpus.open("r+b") as mapped_by_the_ranks:
            mapped_by_the_ranks.write(b"\xff" * 5000)
        errors = launcher.communicate(timeout=30)[1]
        assert_all_end(handles)
    assert launcher.returncode == 2
    assert count_errors(errors) == 1, errors
    assert "corpus.txt has changed since the run began" in errors


def test_no_rank_outlives_its_launcher(job):
    with running(job, "launch") as launcher:
        handles = watch(job)
        launcher.kill()
        assert_all_end(handles)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (dict(PMI_RANK="0", PMI_SIZE="4"), "another MPI"),
        (dict(OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="4"), "another MPI"),
        (dict(PMIX_RANK="3"), "another MPI"),
        (dict(RANK="0", WORLD_SIZE="4"), "torchrun"),
        (dict(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="4"), "srun"),
    ],
)
def test_ranks_that_cannot_meet_never_train_copies(job, variables, cause):
    local = dict(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self", OMPI_MCA_osc="^ucx", OMPI_MCA_coll="^ucc")
    errors = job.run(env=variables | local, status=2).stderr
    assert cause in errors
    assert "4 ranks" in errors
    assert not (job.folder / "out").exists()


def test_an_sbatch_script_without_srun_is_one_rank(job):
    job.run(env=dict(SLURM_PROCID="0", SLURM_NTASKS="4"))
    assert job.events("step")[0]["world"] == 1


def test_variables_left_for_pytorch_do_not_hide_mpirun(job):
    job.run(via="mpirun", ranks=2, env=dict(RANK="0", WORLD_SIZE="1"))
    assert [event["world"] for event in job.events("step")] == 8 * [2]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_cores_that_a_binding_leaves_idle_are_pointed_out(job):
    core = str(min(os.sched_getaffinity(0)))
    bound = subprocess.run(
        ["taskset", "-c", core, *job.command()], capture_output=True, text=True, check=True
    )
    assert "--bind-to none" in bound.stdout
    assert "--bind-to none" not in job.run(via="launch", ranks=2).stdout


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("pins", [True, False])
def test_ranks_divide_the_cores_unless_told_not_to(job, monkeypatch, pins):
    monkeypatch.setenv("BRAID_PIN", "on" if pins else "off")
    with running(job, "launch", ranks=2):
        first, second = (os.sched_getaffinity(process) for process in job.ranks().values())
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) if pins else first == second


def test_the_program_runs_with_nothing_activated(job):
    subprocess.run([BRAID, "launch", "-n", "2", "train", job.file], env={}, check=True, timeout=600)
    assert len(job.events("step")) == 8


@pytest.mark.parametrize(("verb", "via"), [("verify -n 3", "alone"), long_case("verify", "launch")])
def test_verify_passes_and_leaves_nothing_behind(job, verb, via):
    output = job.run(verb, via=via, ranks=3).stdout
    assert output.count("ok: ") == 7
    assert "Verified" in output
    assert not list((job.folder / "out").glob("*"))


def test_plans_agree_under_mpirun_across_two_hosts(job):
    allowed = (
        subprocess.run(["unshare", "--user", "--map-root-user", "--net", "true"], check=False).returncode == 0
    )
    if not (allowed and shutil.which("ip")) and not os.environ.get("CI"):
        pytest.skip("needs user namespaces and iproute2")
    assert "Verified" in job.run("verify", via="two hosts").stdout
    assert "4 ranks across 2 nodes" in job.run(via="two hosts").stdout
    job.run(output__dir="alone")
    assert job.losses() == pytest.approx(job.losses("alone"), rel=1e-9)
