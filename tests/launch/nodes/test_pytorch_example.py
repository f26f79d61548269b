"""examples/cifar100_elastic with its PyTorch network and dataset, and its DeepSpeed config as it is."""

import runpy
import shutil

import pytest
from cluster import TOKEN, Launcher, python_processes, wait_until
from conftest import BRAID, ROOT, Job, run

EXAMPLE = ROOT / "examples/cifar100_elastic"
SETTINGS = dict(train__precision="fp64", train__eval_samples=64, data__workers=1, output__dir="out")


def training_words(folder, **settings):
    words = Job.words("train", folder / "pytorch.toml", SETTINGS | settings)
    return [*words, "--deepspeed_config", folder / "ds_config.json"]


def start_node(cluster, index, example):
    disk = shutil.copytree(example, cluster.disk(index), symlinks=True, dirs_exist_ok=True)
    command = [BRAID, "launch", "--elastic_training", "--min_elastic_nodes=1", "--max_elastic_nodes=2"]
    command += [
        f"--hostfile={cluster.hostfile}",
        f"--master_port={cluster.port}",
        "--no_ssh",
        f"--node_rank={index}",
    ]
    command += training_words(disk, train__steps=10**9, checkpoint__every=1)
    variables = dict(BRAID_JOB_TOKEN=TOKEN, UCX_TLS="tcp,self", OMP_NUM_THREADS="1")
    cluster.nodes[index] = Launcher(command, disk, cluster.job.folder / f"node-{index}.log", variables)
    cluster.launchers.append(cluster.nodes[index])


def test_the_job_loses_its_first_node_and_has_an_unbroken_runs_losses(cluster, shared_data):
    ignored = shutil.ignore_patterns("runs", "exported", "cifar-100-binary")
    example = shutil.copytree(EXAMPLE, cluster.job.folder / "example", ignore=ignored)
    (example / "cifar-100-binary").symlink_to(shared_data / "cifar-100-sample")
    script = runpy.run_path(str(example / "my_model.py"))
    script["export"](script["ResNet"](width=2), example / "exported")

    cluster.list_hosts([1, 1])
    for index in (0, 1):
        start_node(cluster, index, example)
    cluster.await_first("step", world=2)
    # The warm-up leaves the weights as they are for two steps.
    wait_until(lambda: any(event["step"] >= 3 for event in cluster.of_kind("checkpoint")), "trained weights")
    assert python_processes(cluster.disk(0))
    cluster.kill(0)
    cluster.await_event("step", world=1)
    cluster.stop()
    wait_until(lambda: not python_processes(cluster.job.folder), "the data workers to end")

    steps = cluster.of_kind("step")
    assert cluster.of_kind("resume")[-1]["step"] >= 3
    last = max(event["step"] for event in steps)
    run([BRAID, *training_words(example, train__steps=last)], env=dict(OMP_NUM_THREADS="1"))
    expected = {event["step"]: event["loss"] for event in cluster.job.events("step", "example/out")}
    assert {event["step"] for event in steps} == expected.keys()
    for event in steps:
        assert (event["samples"], event["loss"]) == (768, pytest.approx(expected[event["step"]], rel=1e-9))
