"""Nodes come and go, and training carries on."""

import signal

import pytest
from cluster import ELASTIC, signal_all
from conftest import long_case

LEFT = 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("cluster", "victim"),
    [("embedded", 0), long_case("embedded", 1), long_case("embedded", 2), long_case("etcd", 0)],
    indirect=["cluster"],
)
def test_any_node_can_die_with_its_disk_and_an_empty_one_can_join(cluster, victim):
    cluster.start([1, 1, 1], parallel__zero=3, parallel__tensor=1, parallel__pipeline=1)
    cluster.await_saved(world=3)
    cluster.kill(victim)
    cluster.await_saved(world=2)
    cluster.start_node(victim)
    cluster.await_saved(world=3)
    cluster.stop()
    assert {(step["plan"]["zero"], step["samples"]) for step in cluster.of_kind("step")} == {(3, 7)}
    first, loss, join = cluster.of_kind("generation")
    assert f"lost node {cluster.address(victim)}" in loss["reason"]
    assert join["nodes"] == first["nodes"]
    cluster.assert_equals_unbroken()


@pytest.mark.parametrize("cluster", ["embedded", long_case("etcd")], indirect=True)
def test_a_frozen_node_is_left_behind_and_comes_back_when_it_thaws(cluster):
    first, second, _ = cluster.start([1, 1, 1])
    cluster.await_saved(world=3)
    first.signal_machine(signal.SIGSTOP)
    cluster.await_saved(world=2)
    assert f"lost node {cluster.address(0)}, as nothing has come from it" in second.output
    first.signal_machine(signal.SIGCONT)
    cluster.await_saved(world=3)
    cluster.stop()
    cluster.assert_equals_unbroken()


def test_nodes_in_no_hostfile_join_and_no_step_is_lost_though_the_job_file_is_edited(cluster):
    cluster.start([2, 1])
    cluster.await_event("step", world=3)
    (cluster.disk(0) / "job.toml").write_text("The next experiment, half written")
    cluster.start_guest(6, host=1)
    cluster.await_event("step", world=4)
    cluster.start_guest(5, host=6)
    cluster.await_event("step", world=5)
    cluster.stop()
    cluster.assert_no_step_was_lost()
    cluster.assert_equals_unbroken()


def test_a_spare_that_cannot_work_is_refused_and_the_job_goes_on(cluster):
    (cluster.disk(2) / "out").write_text("a file, where a folder is needed")
    _, _, spare = cluster.start([1, 1, 1], ["--min-nodes", "1", "--max-nodes", "2", "--max-restarts", "0"])
    cluster.await_saved(world=2)
    cluster.kill(1)
    cluster.await_event("step", world=1)
    assert "out/checkpoints" in spare.await_end(2)
    del cluster.nodes[2]
    cluster.stop()


def test_a_job_trains_on_while_its_etcd_is_down(cluster):
    etcd = cluster.use_etcd()
    flags = ["--min-nodes", "2", "--max-nodes", "3", "--address"]
    for index in (0, 1):
        cluster.start_node(index, [*flags, cluster.address(index)])
    cluster.await_saved(world=2)
    etcd.signal(signal.SIGKILL)
    late = cluster.start_node(2, [*flags, cluster.address(2), "--wait-timeout", "4s"])
    assert "cannot use etcd" in late.await_end(1)
    cluster.await_event("step", world=2)
    del cluster.nodes[2]
    cluster.stop()
    assert len(cluster.of_kind("generation")) == 1


def test_nodes_that_leave_together_hand_over_and_no_step_is_lost(cluster):
    first, second, last = cluster.start([1, 1, 1], checkpoint__replicas=1, checkpoint__every="1h")
    cluster.await_event("step", world=3)
    first.signal(signal.SIGTERM)
    signal_all(second.workers(), signal.SIGTERM)
    for index in (0, 1):
        cluster.nodes.pop(index).await_end(LEFT)
        cluster.wipe(index)
    cluster.await_event("step", world=1)
    cluster.stop()
    assert "moving the checkpoints off" in last.output
    cluster.assert_no_step_was_lost()
    cluster.assert_equals_unbroken()


def test_when_all_nodes_leave_the_same_command_goes_on(cluster):
    for _ in range(2):
        nodes = cluster.start([1, 1], checkpoint__every="1h")
        cluster.await_event("step", world=2)
        for node in nodes:
            node.signal(signal.SIGTERM)
        for node in nodes:
            node.await_end(LEFT)
    cluster.assert_no_step_was_lost()


def test_a_spare_takes_a_lost_nodes_place(cluster):
    first, _, spare = cluster.start([1, 1, 1], ["--min-nodes", "1", "--max-nodes", "2"])
    cluster.await_saved(world=2)
    assert f"spare: {cluster.address(2)}" in first.output
    assert not spare.workers()
    cluster.kill(1)
    cluster.await_first("resume", world=2)
    assert spare.workers()
    cluster.stop()


def test_the_job_ends_with_status_0_on_every_node_and_spare(cluster):
    for node in cluster.start([1, 2, 1], ["--min-nodes", "1", "--max-nodes", "2"], train__steps=8):
        node.await_end()
    cluster.assert_nothing_is_left()
    assert [step["world"] for step in cluster.of_kind("step")] == 8 * [3]
    logs = sorted(path.name for path in cluster.job.folder.glob("node-*/out/logs/*"))
    assert logs == ["rank-0.log", "rank-1.log", "rank-2.log"]


def test_below_the_minimum_the_job_says_so_and_waits(cluster):
    first, _ = cluster.start([1, 1], ["--min-nodes", "2", "--max-nodes", "3"])
    cluster.await_saved(world=2)
    cluster.kill(1)
    first.await_words("the job needs 2 nodes, but has 1")
    cluster.start_node(1)
    cluster.await_event("step", world=2)
    cluster.stop()
    assert {step["world"] for step in cluster.of_kind("step")} == {2}


def test_the_wait_has_a_limit(cluster):
    cluster.list_hosts([1, 1])
    cluster.flags = ["--wait-timeout", "1s"]
    output = cluster.start_node(0).await_end(1)
    assert "gave up after waiting" in output
    assert f"not heard from {cluster.address(1)}" in output


def test_survivors_that_lack_the_state_wait_for_the_node_that_has_it(cluster):
    first, second = cluster.start([1, 1], checkpoint__replicas=1)
    cluster.await_saved(world=2)
    second.signal_machine(signal.SIGKILL)
    first.await_words("waiting for up to")
    cluster.start_node(1)
    cluster.await_first("resume", world=2)
    cluster.await_event("step")
    cluster.stop()
    cluster.assert_equals_unbroken()


def test_on_a_shared_disk_the_survivors_take_over_the_folder(cluster):
    cluster.start([1, 1], checkpoint__storage="shared", output__dir=cluster.job.folder / "out")
    cluster.await_saved(world=2)
    cluster.nodes[0].signal_machine(signal.SIGSTOP)
    cluster.await_saved(world=1)
    cluster.nodes[0].signal_machine(signal.SIGCONT)
    cluster.await_saved(world=2)
    cluster.stop()
    cluster.assert_equals_unbroken()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(checkpoint__enabled=False), ["checkpoint.enabled is false"]),
        (dict(checkpoint__every=5, parallel__tensor=3), ["parallel.tensor", "--min-nodes"]),
    ],
)
def test_a_job_that_cannot_be_elastic_is_refused_at_launch(cluster, settings, words):
    cluster.settings = settings
    for node in cluster.start([1, 1, 1], ELASTIC):
        output = node.await_end(2)
        assert all(word in output for word in words)
        assert not (node.folder / "out").exists()
