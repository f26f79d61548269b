"""Nodes with private folders, which come and go."""

import json
import shutil

import pytest
from conftest import BRAID, on_nodes, run


def checkpoint_command(job, nodes, verb, *more, status=0):
    return run(on_nodes(nodes, lambda node: ["checkpoint", verb, str(job.folder / node), *more]), status)


def test_any_one_of_three_folders_may_be_lost_and_the_job_resume_on_two_nodes_or_four(job, tmp_path_factory):
    job.run(nodes="abc", train__steps=4, checkpoint__every=2)
    assert all((job.folder / node / "step-00000004/manifest.json").exists() for node in "abc")
    backup = tmp_path_factory.mktemp("backup")
    shutil.copytree(job.folder, backup, dirs_exist_ok=True)
    job.run(output__dir=backup / "unbroken", train__steps=6)
    expected = [event["loss"] for event in job.events("step", backup / "unbroken")]
    for lost, nodes in [("a", "cb"), ("b", "ac"), ("c", "ba"), ("a", "dcab"), ("b", "aedc"), ("c", "cdba")]:
        shutil.rmtree(job.folder)
        shutil.copytree(backup, job.folder)
        shutil.rmtree(job.folder / lost)
        job.run(nodes=nodes, train__steps=6)
        assert [(event["step"], event["world"]) for event in job.events("resume")] == [(4, len(nodes))]
        assert [event["loss"] for event in job.events("step")] == pytest.approx(expected, rel=1e-9)


def test_a_resume_restores_the_replicas_of_every_kept_step_and_two_lost_nodes_are_refused(job):
    job.run(nodes="abbc", train__steps=4, checkpoint__every=2)
    shutil.rmtree(job.folder / "b")
    errors = job.run(nodes="cde", status=2).stderr
    assert "none of the 3 nodes has step-00000004/shard-00000.safetensors" in errors
    assert "--restart" in errors
    assert "has its 2 replicas again" in job.run(nodes="acd", train__steps=4).stdout
    listed = json.loads(checkpoint_command(job, "acd", "list", "--json").stdout)["checkpoints"]
    assert [(each["step"], each["state"], each["copies"]) for each in listed] == [
        (2, "complete", 2),
        (4, "complete", 2),
    ]

    shutil.rmtree(job.folder / "a")
    job.run(nodes="dc")
    job.assert_equals_unbroken()


def test_a_damaged_shard_is_taken_from_its_replica_and_collect_gathers_the_rest(job):
    job.run(nodes="abc", train__steps=4)
    shard = job.folder / "b/step-00000004/shard-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-8] + b"damaged!")
    assert f"on b, {shard} is damaged" in checkpoint_command(job, "abc", "verify", status=1).stdout
    assert "launch this on all" in run([BRAID, "checkpoint", "verify", job.folder / "a"], status=1).stderr
    (job.folder / "c/step-00000004/keep").touch()
    checkpoint_command(job, "bca", "collect", str(job.folder / "whole"))
    assert (job.folder / "whole/step-00000004/keep").exists()
    assert (
        "exists already"
        in checkpoint_command(job, "ac", "collect", str(job.folder / "whole"), status=2).stderr
    )

    assert f"{shard} is damaged" in job.run(nodes="abc", train__steps=4).stderr
    assert "ok (3 shards, 2 copies of each)" in checkpoint_command(job, "abc", "verify").stdout
    assert len(list((job.folder / "b").glob("set-aside-*/shard-00001.safetensors"))) == 1
    job.run(checkpoint__dir="whole")
    assert job.steps("resume") == [4, 4]
    job.assert_equals_unbroken()


def test_the_shared_folder_has_every_nth_save_and_the_last_and_outlasts_all_nodes(job):
    settings = dict(
        checkpoint__every=1, checkpoint__shared_dir="shared", checkpoint__shared_every=3, checkpoint__keep=4
    )
    job.run(nodes="ab", train__steps=4, **settings)
    assert job.kept("shared") == [3, 4]
    assert "lost with its disk" not in job.run(nodes="c", **settings).stderr
    assert (job.kept("shared"), job.kept("c"), job.steps("resume")) == ([3, 4, 6, 8], [5, 6, 7, 8], [4])
    assert [event["step"] for event in job.events("checkpoint") if event["shared_dir"]] == [3, 4, 6, 8]
    shutil.rmtree(job.folder / "shared/step-00000008")
    job.run(nodes="c", **settings)
    assert job.kept("shared")[-1] == 8, "a finished job must still make its last copy"
    job.assert_equals_unbroken()


@pytest.mark.parametrize(("flag", "start"), [("--restart", 0), ("--resume-from 2", 2)])
def test_a_node_that_was_away_does_not_bring_back_what_the_user_gave_up(job, flag, start):
    job.run(nodes="ab", checkpoint__every=2, checkpoint__keep=9)
    job.run(f"train {flag}", nodes="ac", train__steps=3)
    assert "was away" in job.run(nodes="bc", train__steps=5).stdout
    assert job.steps("step")[8:] == list(range(start + 1, 6))
    assert job.kept("b")[-2:] == [3, 5]


def test_one_node_keeps_one_replica_and_says_so(job):
    errors = job.run(via="launch", ranks=2, checkpoint__storage="node-local").stderr
    assert errors.count("Warning: the job has 1 node, so its checkpoints have 1 replica, not 2") == 1


def test_storage_that_is_not_shared_is_refused_before_training(job):
    command = on_nodes("ab", lambda node: ["train", str(job.file), "--set", f"checkpoint.dir={node}"])
    assert 'set checkpoint.storage = "node-local"' in run(command, status=2).stderr
    assert not job.events("step")
