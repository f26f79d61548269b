"""Under a real Slurm, whose nodes are network namespaces of this machine, and under torchrun."""

import os
import signal
from pathlib import Path

import pytest
from cluster import SERVER, braid_processes, require, signal_all, wait_until
from conftest import BRAID, ROOT, run
from schedulers import await_idle_nodes, begin


def test_slurm_starts_ranks_agents_or_a_console(cluster, slurm):
    job = cluster.job
    job.run(output__dir="alone")
    ways = {
        "ranks": ["srun", "-N2", "-n3", BRAID],
        "agents": ["srun", "-N2", "--ntasks-per-node=1", BRAID, "launch", "-n", "2"],
        "console": ["salloc", "-N2", "-n3", BRAID, "launch"],
    }
    for name, words in ways.items():
        output = slurm(*words, "train", job.file, "--set", f"output.dir={name}").await_end()
        assert output.count(f"{4 if name == 'agents' else 3} ranks across 2 nodes") == 1
        assert job.losses(name) == pytest.approx(job.losses("alone"), rel=1e-9)
    assert "--ntasks-per-node=1" in slurm("srun", "-N2", "-n4", BRAID, "launch", "train", job.file).await_end(
        2
    )

    step = slurm("srun", "-N1", "-n2", BRAID, "train", job.file, "--set", "train.steps=1000000000")
    cluster.await_event("step", world=2)
    signal_all([max(braid_processes(job.folder))], signal.SIGKILL)
    step.await_words("has gone, so the others stop")
    cluster.assert_nothing_is_left()


def test_the_sbatch_examples_test_the_network_and_train_through_a_requeue(cluster, slurm, monkeypatch):
    job, examples = cluster.job, ROOT / "examples/deploy"
    monkeypatch.setenv("PATH", f"{Path(BRAID).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("LARGEST", "1M")

    def submit(*words):
        return slurm("sbatch", "--parsable", *words).await_end().strip()

    def await_state(number, state):
        show = [*cluster.network.enter(SERVER), "squeue", "-h", "--states=all", "-o%T", "-j", number]
        wait_until(lambda: run(show).stdout.strip() == state, f"the job to be {state}")

    await_state(submit("--output=net.log", examples / "netbench.sbatch"), "COMPLETED")
    output = (job.folder / "net.log").read_text()
    for words in ("a sum over 2 ranks on CPUs is right", "# Out of bounds values : 0 OK", "latency (us)"):
        assert words in output

    text = job.file.read_text() + "[checkpoint]\nevery = 1000000\n[optimizer]\nlr = 1e-5\n"
    job.file.write_text(text.replace("steps = 8", "steps = 1000000000"))
    await_idle_nodes(cluster)
    number = submit("--output=train.log", examples / "train.sbatch", job.file)
    wait_until(lambda: cluster.of_kind("step"), "a step")
    # A node that is preempted exits with a higher status than the one that asks for the requeue.
    signal_all(
        [max(id for id, name in braid_processes(job.folder).items() if name == "braid")], signal.SIGTERM
    )
    wait_until(lambda: cluster.of_kind("step")[-1]["world"] == 1, "a step on the other node")
    # As at the time limit, which Slurm looks at only twice a minute.
    slurm("scancel", "--signal=USR1", number).await_end()
    await_state(number, "PENDING")
    handed_over, saved = job.steps("checkpoint")
    job.file.write_text(text.replace("steps = 8", f"steps = {saved + 3}"))
    # Slurm would wait two minutes, and refuses a start in the very second of the last end.
    slurm("scontrol", "update", f"JobId={number}", "StartTime=now+5seconds").await_end()
    await_state(number, "COMPLETED")
    assert job.steps("resume") == [handed_over, saved]
    assert [(step["step"], step["world"]) for step in job.events("step")] == [
        (n + 1, 1 if handed_over <= n < saved else 2) for n in range(saved + 3)
    ]


def test_torchrun_starts_ranks(cluster, switch):
    job = cluster.job
    torchrun = [*require("torchrun"), "--no-python", "--nproc-per-node=2"]
    train = [BRAID, "train", job.file]
    across = ["--nnodes=2", "--master-addr=n0"]
    for node in [
        begin(cluster, [*torchrun, *across, f"--node-rank={index}", *train], index) for index in (0, 1)
    ]:
        node.await_end()
    begin(cluster, [*torchrun, "--standalone", *train, "--set", "output.dir=local"]).await_end()
    job.run(output__dir="alone")
    for output, world in (("out", 4), ("local", 2)):
        assert [step["world"] for step in job.events("step", output)] == 8 * [world]
        assert job.losses(output) == pytest.approx(job.losses("alone"), rel=1e-9)
