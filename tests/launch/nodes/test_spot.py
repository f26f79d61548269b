"""Elastic jobs with node-local checkpoints, and a bucket behind them."""

import signal

import pytest
from cluster import wait_until
from conftest import BRAID, run
from viewers import shown_report


def test_a_job_that_loses_every_node_and_disk_finishes_on_new_ones_with_a_complete_report(cluster, bucket):
    steps = 150
    # The job cannot end while an upload is held.
    has_arrived, may_go = bucket.proxy.hold(lambda request: request.commits() and bucket.kept())
    saving = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__shared_every=1)
    nodes = cluster.start([1, 1, 1], train__steps=steps, **saving)
    assert has_arrived.wait(120)
    for node in nodes:
        node.signal_machine(signal.SIGSTOP)
    for index in range(3):
        cluster.kill(index)
    bucket.proxy.fault = lambda request: None
    (saved,) = bucket.kept()
    assert saved < steps

    cluster.list_hosts([0, 0, 0, 1, 1])
    flags = ["--hostfile", cluster.hostfile, "--no-ssh", *cluster.flags, "--node-rank"]
    for node in [cluster.start_node(3 + rank, [*flags, str(rank)]) for rank in range(2)]:
        node.await_end()
    may_go.set()
    assert [(event["step"], event["world"]) for event in cluster.of_kind("resume")] == [(saved, 2)]
    assert cluster.of_kind("step")[-1]["step"] == bucket.kept()[-1] == steps
    cluster.assert_equals_unbroken()
    assert bucket.uploads() == []
    run([BRAID, "checkpoint", "verify", bucket.url("run")])

    shown = shown_report(cluster.disk(3) / "out")["text"]
    assert f"{steps} steps in" in shown
    assert "now world 2 " in shown


@pytest.mark.parametrize("during", ["regrouping", "a shortage"])
def test_nodes_that_are_preempted_one_after_the_other_upload_the_last_step(
    cluster, bucket, monkeypatch, during
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    bucket.proxy.fail_shard_requests(12 if during == "regrouping" else 0)
    flags = ["--min-nodes", "2" if during == "a shortage" else "1", "--max-nodes", "2"]
    saving = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__shared_every=10**6)
    first, second = cluster.start([1, 1], flags, checkpoint__grace="1h", **saving)
    cluster.await_saved(world=2)
    first.signal(signal.SIGTERM)
    if during == "a shortage":
        first.await_end(143)
        assert bucket.kept() == [cluster.of_kind("checkpoint")[-1]["step"]]
    else:
        second.await_words("so the job saves and regroups")
    second.signal(signal.SIGTERM)
    first.await_end(143)
    second.await_end(143)
    last = cluster.of_kind("step")[-1]["step"]
    assert bucket.kept()[-1] == last
    assert set(bucket.logged_steps("step")) == set(range(1, last + 1))


def test_a_node_leaves_during_an_outage_without_waiting_if_another_stays(cluster, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    saving = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__grace="1h")
    first, _ = cluster.start([1, 1], ["--min-nodes", "2", "--max-nodes", "2"], **saving)
    cluster.await_saved(world=2)
    bucket.proxy.fault = lambda request: "reset"
    first.signal(signal.SIGTERM)
    assert "is not saved in s3://" in first.await_end(143)


def test_the_last_upload_includes_a_best_step_that_the_bucket_lacks(cluster, bucket):
    """At this learning rate, the loss only gets worse."""
    _, may_go = bucket.proxy.hold(lambda request: "shard-" in request.key)
    saving = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__shared_every=10**6)
    flags = ["--min-nodes", "2", "--max-nodes", "2"]
    first, second = cluster.start([1, 1], flags, train__eval_every=1, optimizer__lr=0.3, **saving)
    cluster.await_first("eval", step=2)
    first.signal(signal.SIGTERM)
    second.await_words("moving the checkpoints off")
    may_go.set()
    first.await_end(143)
    best = min(cluster.of_kind("eval"), key=lambda event: event["loss"])["step"]
    assert bucket.kept() == [best, cluster.of_kind("step")[-1]["step"]]
    assert sorted(bucket.logged_steps("upload")) == bucket.kept()


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_a_last_node_that_lacks_a_shard_fails_unless_the_bucket_has_that_step(cluster, bucket, is_uploaded):
    saving = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__replicas=1, checkpoint__every=0)
    saving |= dict(checkpoint__shared_every=1)
    if not is_uploaded:
        bucket.proxy.fault = lambda request: "deny" if "shard-" in request.key else None
    first, _ = cluster.start([1, 1], ["--min-nodes", "2", "--max-nodes", "3"], **saving)
    cluster.await_event("step", world=2)
    # The only save is the one for this change of nodes.
    cluster.start_guest(2)
    cluster.await_first("upload" if is_uploaded else "checkpoint_failed")
    cluster.await_event("step", world=3)
    for index in (1, 2):
        cluster.nodes[index].signal_machine(signal.SIGSTOP)
    for index in (1, 2):
        cluster.kill(index)
    first.await_words("the job needs 2 nodes")
    first.signal(signal.SIGTERM)
    printed = first.await_end(143 if is_uploaded else 1)
    for words in ("cannot be uploaded from these nodes", "its disk is still needed"):
        assert (words in printed) != is_uploaded
    assert len(bucket.kept()) == is_uploaded


def test_a_node_is_replaced_while_the_bucket_is_down(cluster, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    cluster.start([1, 1], checkpoint__shared_dir=bucket.url("run"), checkpoint__shared_every=1)
    cluster.await_first("upload")
    bucket.proxy.fault = lambda request: "reset"
    cluster.kill(0)
    cluster.await_saved(world=1)
    cluster.start_node(0)
    last = cluster.await_event("step", world=2)["step"]
    bucket.proxy.fault = lambda request: None
    wait_until(lambda: max(bucket.kept()) > last, "an upload")
    cluster.stop()
    assert max(bucket.kept()) == cluster.of_kind("stop")[-1]["step"]
    cluster.assert_equals_unbroken()
