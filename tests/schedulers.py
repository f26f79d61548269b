"""A real Slurm, whose nodes are network namespaces of this machine."""

import os

import pytest
from cluster import SERVER, Launcher, require, wait_until
from conftest import run

SLURM = """\
ClusterName=test
SlurmctldHost=n{server}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
GresTypes=gpu
NodeName=n[0-1] CPUs=2 Gres=gpu:volta:3,gpu:kepler:1
PartitionName=all Nodes=ALL Default=YES
"""


def begin(cluster, command, index=SERVER):
    log = cluster.job.folder / f"{len(cluster.launchers)}.log"
    words = [*cluster.network.enter(index), *command]
    cluster.launchers.append(Launcher(words, cluster.job.folder, log, dict(UCX_TLS="tcp,self")))
    return cluster.launchers[-1]


def await_idle_nodes(cluster):
    states = [*cluster.network.enter(SERVER), "sinfo", "--noheader", "--Node", "--format=%t"]
    wait_until(lambda: run(states).stdout.split() == ["idle", "idle"], "Slurm's nodes")


def start_slurm(cluster, monkeypatch):
    controller, daemon, _ = require("slurmctld", "slurmd", "srun")
    if os.getuid() != 0:
        pytest.skip("Slurm's daemons need root")
    folder = cluster.job.folder / "slurm"
    folder.mkdir()
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder, server=SERVER))
    # Naming a plug-in, which nothing here uses, keeps the daemons from looking for the machine's cgroups.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # Slurm counts only GPUs that have a file.
    for index in range(4):
        (folder / f"gpu{index}").touch()
    gres = f"Name=gpu Type=volta File={folder}/gpu[0-2]\nName=gpu Type=kepler File={folder}/gpu3\n"
    (folder / "gres.conf").write_text(gres)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    cluster.serve([controller, "-D"]).await_words("Running as primary controller")
    for index in (0, 1):
        (folder / f"n{index}").mkdir()
        # Its steps leave the process group, but not the namespace.
        # The shell is there to reap orphans, without which a batch job never ends.
        alone = ["unshare", "--pid", "--kill-child", "--mount-proc"]
        # OpenMP names a file in /dev/shm by process id, and the nodes' ids are the same.
        script = 'mount -t tmpfs tmpfs /dev/shm && "$0" -D; exit'
        cluster.serve([*alone, "bash", "-c", script, daemon], index)
    await_idle_nodes(cluster)
