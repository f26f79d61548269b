"""What a node's disk holds, or lacks, costs the job nothing that it does not report."""

import json
import shutil
import signal

import pytest
from cluster import ELASTIC, ENDLESS, wait_until
from conftest import ROOT, assert_intact


def test_joiners_with_newer_and_older_checkpoints_of_other_runs_change_nothing_and_lose_nothing(cluster):
    newer = cluster.train_another_run(5, optimizer__lr=0.01, train__steps=500)
    # The job will save the very steps that this run has.
    cluster.train_another_run(6, train__steps=1)
    older = cluster.train_another_run(
        6, "train --restart", model__layers=1, train__steps=3, checkpoint__every=1
    )
    first, _ = cluster.start([1, 1], checkpoint__every=2, checkpoint__keep_every=2)
    cluster.await_saved(world=2)
    # This one has continued from the job's own checkpoint, with another rate.
    for index in (0, 1):
        step = "out/checkpoints/step-00000002"
        shutil.copytree(cluster.disk(index) / step, cluster.disk(4) / step, dirs_exist_ok=True)
    verb = f"train --run {cluster.of_kind('step')[0]['run']}"
    branch = cluster.train_another_run(4, verb, optimizer__lr=0.01, train__steps=5, checkpoint__every=1)
    for index in (4, 5, 6):
        cluster.start_guest(index)
    cluster.await_saved(world=5)
    cluster.stop()
    assert "set aside" not in first.output
    assert_intact(newer | older | branch)
    assert len({step["run"] for step in cluster.of_kind("step")}) == 1
    cluster.assert_no_step_was_lost()
    cluster.assert_equals_unbroken()


def test_a_joiner_whose_disk_is_full_stores_nothing_until_it_has_room(cluster):
    disk = cluster.shrink_disk(5)
    disk.fill()
    first, _ = cluster.start([1, 1], [*ELASTIC, "--max-restarts", "0"])
    cluster.await_saved(world=2)
    cluster.start_guest(5)
    cluster.await_saved(world=3)
    assert first.output.count(f"node {cluster.address(5)} cannot store checkpoints") == 1
    cluster.kill(1)
    cluster.await_saved(world=2)
    disk.free()
    wait_until(lambda: list(disk.outside.glob("step-*/shard-*")), "a shard on that disk")
    cluster.stop()
    assert not cluster.of_kind("checkpoint_failed")
    cluster.assert_equals_unbroken()


def test_a_leaver_that_cannot_move_its_shards_exits_1_and_says_that_its_disk_is_needed(cluster):
    disk = cluster.shrink_disk(0)
    first, second = cluster.start([1, 1], checkpoint__replicas=1)
    cluster.await_saved(world=2)
    disk.make_read_only()
    second.signal(signal.SIGTERM)
    assert "its disk is still needed" in second.await_end(1)
    first.await_words("its disk is still needed")


def test_with_no_settings_a_lost_node_costs_only_recent_steps_and_they_are_reported(cluster):
    cluster.settings = ENDLESS | dict(data__train="corpus*.txt", model__hidden=90)
    _, second = cluster.start([1, 1])
    saved = cluster.await_event("checkpoint")["step"]
    # The run keeps its list of files.
    for index in (0, 1):
        (cluster.disk(index) / "corpus-new.txt").write_text("A file that came later. " * 99)
    cluster.await_event("step")
    cluster.await_event("step")
    cluster.kill(0)
    resume = cluster.await_first("resume", world=1)
    cluster.await_event("step", world=1)
    cluster.stop()
    last = max(step["step"] for step in cluster.of_kind("step") if step["world"] == 2)
    assert resume["step"] >= saved
    # Rank 0 may have died before it had passed its last step on.
    assert resume["lost_steps"] in (last - resume["step"], last - resume["step"] - 1)
    assert resume["lost_steps"] > 0
    assert "lost, and will be trained again" in second.output
    cluster.assert_equals_unbroken()


def test_a_node_lost_during_the_final_evaluation_costs_no_step(cluster):
    for index in (0, 1):
        (cluster.disk(index) / "long.txt").write_bytes(cluster.job.corpus.read_bytes() * 3000)
    cluster.start([1, 1], train__steps=5, checkpoint__every=0, data__validation="long.txt")
    cluster.await_first("checkpoint", step=5)
    assert not cluster.of_kind("eval")
    cluster.kill(1)
    assert cluster.await_first("resume", step=5)["lost_steps"] == 0


def test_node_local_checkpoints_of_format_1_resume_elastically(cluster):
    """Every later release must pass this. Never make that folder again."""
    stored = ROOT / "tests/checkpoints/format-1"
    cluster.job.file.write_text((stored / "job.toml").read_text())
    for index, node in enumerate("bc"):
        shutil.copytree(stored / "node-local" / node, cluster.disk(index) / "out/checkpoints")
    cluster.settings = dict(checkpoint__storage="node-local")
    for node in cluster.start([1, 2]):
        node.await_end()
    losses = [event["loss"] for kind in ("step", "eval") for event in cluster.of_kind(kind)]
    assert losses == pytest.approx(json.loads((stored / "losses.json").read_text())[3:], rel=1e-9)
