"""Slurm as people use it: shells, exported variables, arbitrary distributions, typed GPUs and components."""

import shlex

from conftest import BRAID


def train(job, output):
    return [BRAID, "train", str(job.file), "--set", f"output.dir={output}", "--set", "train.steps=1"]


def world_of(job, output):
    return job.events("step", output)[0]["world"]


def test_a_command_in_an_interactive_shell_is_one_process(cluster, slurm):
    job = cluster.job
    lines = f"{shlex.join(train(job, 'shell'))}; srun --overlap -n2 {shlex.join(train(job, 'step'))}"
    # Only the first task has the terminal. The other tasks' shells get no input, and end.
    shell = shlex.join(["srun", "-N2", "-n4", "--pty", "bash", "-c", f"[ -t 0 ] || exit 0; {lines}; exit"])
    slurm("script", "--quiet", "--return", "--command", shell, "/dev/null").await_end()
    assert (world_of(job, "shell"), world_of(job, "step")) == (1, 2)


def test_an_exported_rank_yields_to_slurms(cluster, slurm):
    exports = "export RANK=0 WORLD_SIZE=3 MASTER_ADDR=n0 MASTER_PORT=29500"
    script = f"{exports}; srun {shlex.join(train(cluster.job, 'out'))}"
    slurm("salloc", "-N2", "-n3", "bash", "-c", script).await_end()
    assert world_of(cluster.job, "out") == 3


def test_an_arbitrary_distribution_trains_and_a_missing_rank_is_named(cluster, slurm):
    job = cluster.job
    arbitrary = ["srun", "-m", "arbitrary", "-w", "n1,n0,n1", "-n3"]
    slurm(*arbitrary, *train(job, "out")).await_end()
    assert world_of(job, "out") == 3
    script = f"[ $SLURM_PROCID = 2 ] && exec sleep 600; exec {shlex.join(train(job, 'stuck'))}"
    slurm("srun", "-N2", "-n3", "bash", "-c", script).await_words("waiting for rank 2 of 3")


def test_a_typed_list_of_gpus_counts_all_of_them(cluster, slurm):
    command = [BRAID, "launch", *train(cluster.job, "out")[1:]]
    slurm("salloc", "-w", "n0", "--gpus-per-node=volta:3,kepler:1", *command).await_end()
    assert world_of(cluster.job, "out") == 4


def test_a_heterogeneous_job_uses_all_its_components(cluster, slurm):
    job = cluster.job
    components = ["-N1", "-n1", "-w", "n1", ":", "-N1", "-n2", "-w", "n0"]
    slurm("salloc", *components, BRAID, "launch", *train(job, "console")[1:]).await_end()
    slurm("srun", *components, *train(job, "ranks")).await_end()
    assert (world_of(job, "console"), world_of(job, "ranks")) == (3, 3)
