"""Finding a slow link, and keeping the history while nodes come and go."""

import json
import signal

import pytest
from cluster import TOKEN, Launcher, require, signal_all
from conftest import BRAID, ROOT, netbench_rows, run
from viewers import shown_report, tensorboard_scalars


def test_netbench_never_reports_more_than_a_link_can_carry():
    """How close it comes is a matter of time, so benchmarks/netbench.py measures that."""
    flags = ["-b", "4M", "-e", "4M", "-n", "2", "-w", "0"]
    command = [ROOT / "tests/launch/two-host-mpirun", BRAID, "netbench", "all_reduce", *flags]
    (row,) = netbench_rows(run(command, env=dict(CABLE_RATE="80mbit", HOST_SLOTS="1")).stdout)
    assert 0 < row["busbw"] <= 80e6 / 8 / 1e9


def test_netbench_names_the_one_slow_link_among_three_hosts(cluster, switch):
    (tc,) = require("tc")
    for index in range(3):
        rules = ["qdisc add dev cable root handle 1: htb default 1"]
        rules += [
            f"class add dev cable parent 1: classid 1:{number} htb rate {rate} burst 32kb"
            for number, rate in [(1, "40mbit"), (2, "8mbit")]
        ]
        if index != 1:
            far = switch.address(2 - index)
            rules += [f"filter add dev cable parent 1: protocol ip u32 match ip dst {far} flowid 1:2"]
        for rule in rules:
            run([*switch.enter(index), tc, *rule.split()])
    cluster.list_hosts([1, 1, 1])
    for index in range(3):
        command = [
            *switch.enter(index),
            BRAID,
            "launch",
            "--hostfile",
            cluster.hostfile,
            "--no-ssh",
            "--node-rank",
            str(index),
        ]
        command += ["netbench", "--pairs", "-e", "1M", "-n", "1"]
        log = cluster.job.folder / f"{index}.log"
        cluster.launchers.append(
            Launcher(command, cluster.job.folder, log, dict(BRAID_JOB_TOKEN=TOKEN, UCX_TLS="tcp,self"))
        )
    first, *_ = [launcher.await_end() for launcher in cluster.launchers]
    assert first.count("# Slow") == 1
    assert f"# Slow link: between {switch.address(0)} and {switch.address(2)}, at" in first


def test_the_history_outlives_every_node_that_wrote_it(cluster):
    cluster.start([1, 1])
    cluster.await_saved(world=2)
    cluster.kill(0)
    cluster.await_saved(world=1)
    cluster.start_node(0)
    cluster.await_saved(world=2)
    cluster.kill(1)
    cluster.await_saved(world=1)
    cluster.stop()

    losses = {event["step"]: event["loss"] for event in cluster.of_kind("step")}
    folder = cluster.disk(0) / "out"
    assert json.loads((folder / "history.jsonl").read_text().partition("\n")[0])["event"] == "generation"
    assert tensorboard_scalars(folder)["train/loss"] == [
        [step, pytest.approx(losses[step], rel=1e-6)] for step in range(1, len(losses) + 1)
    ]
    shown = shown_report(folder)
    assert f"{len(losses):,} steps in" in shown["text"]
    changes = shown["text"].partition("Changes of nodes, and restarts")[2]
    assert [changes.count(f"now world {world} ") for world in (1, 2)] == [2, 1]
    assert {"save", "membership", "switch"} == {style for style, _ in shown["figures"]["Loss"]["marks"]}


def test_a_hang_names_the_ranks_of_every_node(cluster):
    first, second = cluster.start([2, 1], ["--max-restarts", "0"])
    cluster.await_saved(world=3)
    signal_all(second.workers(), signal.SIGSTOP)
    output = first.await_end(1)
    assert "The others wait for rank 2:" in output
    for rank, node in enumerate([0, 0, 1]):
        assert f"    rank {rank} on {cluster.address(node)}: " in output
