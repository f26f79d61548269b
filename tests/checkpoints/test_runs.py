"""Which run a start belongs to."""

import json
import shutil

from conftest import BRAID, assert_intact, checkpoint_files, on_nodes, run


def run_of(job, output="out"):
    return job.events("step", output)[-1]["run"]


def test_a_start_that_finds_two_runs_takes_the_one_that_is_meant_or_names_both(job):
    folder = job.folder / "out/checkpoints"
    job.run(train__steps=2)
    job.run(train__steps=4, output__dir="other", optimizer__lr=0.01)
    shutil.copytree(job.folder / "other/checkpoints/step-00000004", folder / "step-00000004")
    ours, theirs = run_of(job), run_of(job, "other")
    foreign = checkpoint_files(folder)

    errors = job.run(checkpoint__dir=folder, output__dir="third", optimizer__lr=0.5, status=2).stderr
    assert all(words in errors for words in (f"run {ours}: step 2", f"run {theirs}: step 4", "--run ID"))
    job.run(checkpoint__every=1, checkpoint__keep=9, train__steps=5)
    assert job.steps("resume") == [2]
    assert_intact(foreign)
    job.assert_equals_unbroken()

    listed = json.loads(run([BRAID, "checkpoint", "list", folder, "--json"]).stdout)["checkpoints"]
    assert {(each["run"], each["step"]) for each in listed} == {(theirs, 4)} | {
        (ours, n) for n in range(2, 6)
    }
    export = [BRAID, "checkpoint", "export", folder, job.folder / "exported"]
    assert "Choose one with --run ID" in run(export, status=2).stderr
    assert "Exported step 4" in run([*export, "--run", theirs]).stdout
    job.run(f"train --run {theirs}", checkpoint__dir=folder, output__dir="other", optimizer__lr=0.01)
    assert (job.events("resume", "other")[0]["step"], run_of(job, "other")) == (4, theirs)


def test_copies_of_a_run_that_went_different_ways_keep_their_own_checkpoints(job):
    folder = job.folder / "out/checkpoints"
    job.run(train__steps=2)
    shutil.copytree(job.folder / "out", job.folder / "copy")
    job.run(output__dir="copy", optimizer__lr=0.01, train__steps=6, checkpoint__every=1, checkpoint__keep=9)
    job.run(train__steps=3)
    for step in (4, 5, 6):
        shutil.copytree(job.folder / f"copy/checkpoints/step-{step:08}", folder / f"step-{step:08}")
    theirs = checkpoint_files(folder)

    job.run(train__steps=6, checkpoint__every=1, checkpoint__keep=1)
    assert job.steps("resume") == [2, 3]
    assert run_of(job) == run_of(job, "copy")
    assert_intact(theirs)
    job.assert_equals_unbroken()

    listed = json.loads(run([BRAID, "checkpoint", "list", folder, "--json"]).stdout)["checkpoints"]
    names = {each["name"]: each["run"] for each in listed}
    assert set(names) == {path.name for path in folder.glob("step-*")}
    verb = f"train --run {names['step-00000006']}"
    assert "lr was 0.01," in job.run(verb, output__dir="more", checkpoint__dir=folder).stdout


def test_a_run_does_not_go_on_from_what_a_copy_has_added_to_its_folder(job):
    job.run(train__steps=2, checkpoint__dir="both")
    shutil.copytree(job.folder / "out", job.folder / "copy")
    every_step = dict(checkpoint__dir="both", checkpoint__every=1)
    job.run(output__dir="copy", optimizer__lr=0.01, train__steps=5, **every_step)
    theirs = checkpoint_files(job.folder / "both")
    job.run(checkpoint__keep=1, **every_step)
    assert_intact(theirs)
    job.assert_equals_unbroken()


def test_going_back_in_a_copy_gives_up_nothing_of_the_original(job):
    job.run(nodes="a", checkpoint__every=2, checkpoint__keep=9)
    shutil.copytree(job.folder / "a", job.folder / "c")
    shutil.copytree(job.folder / "out", job.folder / "copy")
    job.run("train --resume-from 2", nodes="c", output__dir="copy", optimizer__lr=0.01, train__steps=6)
    both = checkpoint_files(job.folder / "a") | checkpoint_files(job.folder / "c")
    job.run(nodes="ac", train__steps=9, checkpoint__keep=9)
    assert job.steps("resume") == [8]
    assert_intact(both)


def test_a_run_that_was_extended_twice_from_one_step_goes_on_with_the_branch_that_saved_last(job):
    shared = dict(checkpoint__shared_dir="shared")
    job.run(nodes="a", train__steps=2, **shared)
    job.run(nodes="a", train__steps=5)
    job.run(nodes="b", train__steps=4, **shared)
    job.run(nodes="ab", **shared)
    assert job.steps("resume") == [2, 2, 4]


def test_a_restart_leaves_the_run_of_a_job_with_another_output_folder_alone(job):
    job.run(train__steps=2, checkpoint__dir="both")
    theirs = checkpoint_files(job.folder / "both")
    job.run("train --restart", train__steps=2, checkpoint__dir="both", output__dir="other")
    assert_intact(theirs)


def test_a_start_after_a_run_that_never_saved_says_so(job):
    job.run(train__steps=2, checkpoint__enabled=False)
    assert "reached step 2 but left no checkpoint" in job.run(train__steps=2).stdout


def test_a_new_job_does_not_take_over_the_only_run_that_it_finds(job):
    folder = job.folder / "other/checkpoints"
    job.run(train__steps=2, output__dir="other", optimizer__lr=0.01)
    foreign = checkpoint_files(folder)
    assert f"run {run_of(job, 'other')}: step 2" in job.run(checkpoint__dir=folder, status=2).stderr
    job.run("train --restart", checkpoint__dir=folder)
    assert job.steps("step") == list(range(1, 9))
    assert_intact(foreign)


def test_another_runs_checkpoint_does_not_stand_in_for_the_jobs_own_that_are_away(job):
    job.run(nodes="c", output__dir="other", train__steps=2)
    job.run(nodes="a", train__steps=4)
    assert "according to the metrics, but not found" in job.run(nodes="c", status=2).stderr


def test_an_export_on_one_node_of_several_gives_the_command_that_works(job):
    job.run(nodes="ab", checkpoint__replicas=1, train__steps=1)
    words = ["checkpoint", "export", str(job.folder / "a"), str(job.folder / "exported")]
    errors = run([BRAID, *words], status=2).stderr
    assert f"braid launch --hostfile HOSTFILE {' '.join(words)}" in errors
    run(on_nodes("ab", lambda node: [*words[:2], str(job.folder / node), words[3]]))
