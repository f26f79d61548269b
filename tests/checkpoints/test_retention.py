"""What a job keeps when nothing is asked for, and what it says of a run that has ended or gone wrong."""

import json
import re

from conftest import BRAID, run


def test_a_job_with_no_checkpoint_table_keeps_its_weights_unless_it_opts_out(job):
    job.run()
    assert job.kept() == [8]
    job.run(output__dir="none", checkpoint__enabled=False)
    assert not (job.folder / "none/checkpoints").exists()


def test_the_best_checkpoint_outlasts_pruning_and_a_resume(job):
    overfitting = dict(data__samples=7, optimizer__lr=0.01, train__eval_every=5, checkpoint__keep=1)
    overfitting |= dict(checkpoint__shared_dir="shared", checkpoint__shared_every=100)
    job.run(train__steps=40, checkpoint__every=4, **overfitting)
    best = min(job.events("eval"), key=lambda event: event["loss"])
    assert best["step"] < 30
    assert job.kept() == job.kept("shared") == [best["step"], 40]
    run([BRAID, "checkpoint", "verify", job.folder / "shared"])
    job.run(train__steps=50, checkpoint__every=4, **overfitting)
    assert job.kept() == [best["step"], 40, 50]
    listed = run([BRAID, "checkpoint", "list", job.folder / "out/checkpoints", "--json"]).stdout
    assert json.loads(listed)["checkpoints"][0]["validation_loss"] == best["loss"]

    job.run(train__steps=51, checkpoint__keep_best=False, **overfitting)
    assert job.kept() == [40, 50, 51]


def test_a_divergence_is_reported_and_the_checkpoint_before_it_is_kept(job):
    settings = dict(data__validation=0, checkpoint__every=1, checkpoint__keep=1, train__steps=40)
    ramp = dict(optimizer__lr=20, lr_schedule__start_lr=1e-3, lr_schedule__delay_steps=20)
    settings |= dict(checkpoint__shared_dir="shared", checkpoint__shared_every=100)
    errors = job.run(**settings, **ramp, lr_schedule__warmup_steps=2).stderr
    losses = job.losses()
    assert losses[-1] > 20 * losses[19]
    assert job.kept() == job.kept("shared") == [20, 40]
    (event,) = job.events("divergence")
    assert event["kept_step"] == 20
    assert "--resume-from 20" in errors


def test_extending_a_finished_run_keeps_its_end_and_prints_the_jump_of_the_rate(job):
    settings = dict(lr_schedule__type="cosine", checkpoint__every=1, checkpoint__keep=1, data__validation=0)
    job.run(**settings)
    printed = job.run(train__steps=16, **settings).stdout
    assert job.kept() == [8, 16]
    after = job.events("step")[8]["lr"]
    assert re.search(rf"jumps from 0 to {after:.3g}, which is {after * 1e5:.0f}% of its peak", printed)


def test_a_finished_run_with_other_settings_is_refused(job):
    job.run()
    errors = job.run(optimizer__lr=0.01, status=2).stderr
    assert all(words in errors for words in ("optimizer.lr was 0.001", "--restart", "output.dir"))
    assert "train.steps was 8, and is now 4" in job.run(train__steps=4, status=2).stderr
    assert "Nothing to do" in job.run(output__print_every=2).stdout
    assert len(job.events("eval")) == 1


def test_a_run_whose_steps_all_overflow_fp16_fails_and_resumes_with_a_lower_scale(job):
    settings = dict(train__precision="fp16", train__loss_scale=1e18, train__loss_scale_window=0)
    assert "all 8 steps overflowed" in job.run(**settings, status=1).stderr
    assert "the last 100 steps" in job.run(**settings, train__steps=200, status=1).stderr

    job.run(**settings | dict(train__loss_scale=8), train__steps=200)
    last = job.events("step")[-1]
    assert (last["step"], last["loss_scale"], last["skipped"]) == (200, 8, False)
