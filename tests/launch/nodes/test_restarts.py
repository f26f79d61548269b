"""What follows when a rank fails on a node that lives on."""

import os
import signal
import subprocess

from cluster import ELASTIC, signal_all, wait_until
from conftest import BRAID, long_test


def test_restarts_are_bounded_and_the_first_cause_is_given(cluster):
    first, second = cluster.start([1, 1], ["--max-restarts", "2"])
    for _ in range(3):
        cluster.await_saved(world=2)
        signal_all(second.workers(), signal.SIGKILL)
        wait_until(lambda: "Its log is" in first.output, "the cause")
    second.await_end(1)
    output = first.await_end(1)
    assert output.count(f"rank 1 on {cluster.address(1)} was killed by signal 9 (Killed); if you") == 3
    assert "Restart 1 of 2 follows." in output
    assert "Restart 2 of 2 follows in 1s." in output
    assert "the 2 restarts that --max-restarts allows" in output
    assert "signal 9" in (second.folder / "out/logs/rank-1.log").read_text()
    cluster.assert_nothing_is_left()


def test_lost_nodes_do_not_count_against_the_bound(cluster):
    cluster.start([1, 1, 1], [*ELASTIC, "--max-restarts", "0"])
    for world in (3, 2):
        cluster.await_saved(world)
        cluster.kill(3 - world)
    cluster.await_event("step", world=1)
    cluster.stop()


def test_a_node_that_keeps_failing_is_set_aside(cluster, own_crashes):
    first, second = cluster.start([1, 1])
    for failures in (1, 2, 3):
        cluster.await_saved(world=2)
        signal_all(second.workers(), signal.SIGSEGV)
        first.await_words("was killed by signal 11", failures)
    first.await_words(f"node {cluster.address(1)} has failed 3 times, so it is set aside")
    cluster.await_event("step", world=1)
    cluster.stop()


def test_a_node_that_loses_its_gpu_gives_way_to_a_spare(cluster):
    """One trains at a time, as the simulated NCCL joins only threads."""
    cluster.list_hosts([1, 1])
    cluster.flags = ["--min-nodes", "1", "--max-nodes", "1"]
    cluster.settings |= dict(
        train__device="cuda", checkpoint__storage="shared", checkpoint__dir=cluster.job.folder / "saves"
    )
    first, _ = (cluster.start_node(index, program=f"{BRAID}_simulated") for index in (0, 1))
    cluster.await_saved(world=1)
    (first.folder / "gpus-are-lost").touch()
    signal_all(first.workers(), signal.SIGKILL)
    first.await_words(f"node {cluster.address(0)} has failed 3 times, so it is set aside")
    assert "there is no GPU to use" in first.output
    cluster.await_event("checkpoint")
    cluster.stop()


def test_bad_input_is_never_retried(cluster):
    for node in cluster.start([1, 1], model__vocab=64):
        assert "Restart" not in node.await_end(2)
    assert "token" in cluster.nodes[0].output


def test_a_frozen_rank_is_found_though_its_agent_lives(cluster):
    first, second = cluster.start([1, 1], [*ELASTIC, "--heartbeat-timeout", "2s"])
    cluster.await_saved(world=2)
    signal_all(second.workers(), signal.SIGSTOP)
    first.await_words(f"rank 1 on {cluster.address(1)} has been frozen")
    cluster.await_event("step", world=2)
    cluster.stop()


def test_a_rank_that_is_alive_but_stuck_is_named_and_not_those_that_wait_for_it(cluster):
    """Nobody reads the pipe that rank 0 takes for its metrics."""
    (cluster.disk(0) / "out").mkdir()
    os.mkfifo(cluster.disk(0) / "out/metrics.jsonl")
    _, second = cluster.start([1, 1], ["--stuck-timeout", "2s", "--max-restarts", "0"])
    assert f"rank 0 on {cluster.address(0)} is stuck" in second.await_end(1)
    cluster.assert_nothing_is_left()


@long_test
def test_long_steps_on_an_overloaded_core_cause_no_restart(cluster, monkeypatch):
    """Each step takes several times the limits, and six other processes want the one core too."""
    pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    monkeypatch.setattr(cluster.network, "enter", lambda index: pinned)
    hogs = [subprocess.Popen([*pinned, "sh", "-c", "while :; do :; done"]) for _ in range(6)]
    try:
        # Both nodes are required: an elastic job starts without one that is later than the stuck limit.
        flags = ["--min-nodes", "2", "--max-nodes", "8", "--heartbeat-timeout", "1s", "--stuck-timeout", "1s"]
        for node in cluster.start([1, 1], flags, train__steps=2, train__batch=2048, checkpoint__every=1):
            assert "lost node" not in node.await_end()
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert len(cluster.of_kind("generation")) == 1
    cluster.assert_no_step_was_lost()
