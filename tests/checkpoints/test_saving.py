"""When a job saves, and what it does if the disk, or another job, gets in the way."""

import contextlib
import signal

import pytest
from conftest import BRAID, assert_held_at_most, read_until, run
from disks import SmallDisk

ENDLESS = dict(train__steps=10**9)


@pytest.fixture
def disk(job):
    with contextlib.closing(SmallDisk(job.folder / "disk")) as small:
        yield small


def test_training_outlasts_a_full_disk_but_a_last_save_that_fails_exits_1(job, disk):
    settings = dict(via="launch", ranks=2, output__dir="disk", checkpoint__every=2)
    run([*disk.enter, *job.command(train__steps=2, **settings)])
    disk.fill()
    result = run([*disk.enter, *job.command(**settings)], status=1)
    assert "step 8/8" in result.stdout
    assert result.stderr.count("Warning: step ") == 2
    assert "braid: step 8 is not saved" in result.stderr
    assert "No space left on device" in result.stderr
    assert run([BRAID, "checkpoint", "verify", disk.outside / "checkpoints"]).stdout.startswith(
        "step-00000002: ok"
    )

    with job.start(before=disk.enter, **settings, **ENDLESS) as process:
        read_until(process, "the metrics are written once they can be")
        disk.free()
        read_until(process, "Saved step")
        process.terminate()
        assert process.wait() == 143
    steps = [event["step"] for event in job.events("step", disk.outside)]
    assert steps[-(steps[-1] - 2) :] == list(range(3, steps[-1] + 1)), "the lines that had to wait are there"
    assert "No space left" in job.events("checkpoint_failed", disk.outside)[-1]["error"]


def test_a_read_only_folder_is_named_at_the_start_and_outlasted_later(job, disk):
    settings = dict(checkpoint__dir="disk", checkpoint__every=5, checkpoint__keep=1, **ENDLESS)
    with job.start(before=disk.enter, **settings) as process:
        read_until(process, "Saved step")
        disk.make_read_only()
        for _ in range(2):
            assert "Read-only file system" in read_until(process, "Training goes on")
        process.terminate()
        assert "is not saved" in process.stdout.read()
        assert process.wait() == 1
    steps, durable = len(job.events("step")), job.steps("checkpoint")[-1]
    assert "Read-only file system" in run([*disk.enter, *job.command(**settings)], status=1).stderr
    assert len(job.events("step")) == steps
    run([BRAID, "checkpoint", "verify", disk.outside])
    disk.mount("-o", "remount,rw,bind")
    run([*disk.enter, *job.command(**settings | dict(train__steps=steps))])
    assert job.steps("resume")[0] >= durable


def test_a_second_job_is_refused_and_a_frozen_one_is_taken_over_and_does_no_harm(job):
    settings = dict(checkpoint__dir="saved", checkpoint__every=1, checkpoint__keep=1)
    with job.start(**settings, **ENDLESS) as first:
        read_until(first, "Saved step")
        errors = job.run(output__dir="second", **settings, status=2).stderr
        assert f"another job (process {first.pid} on " in errors
        first.send_signal(signal.SIGSTOP)
        last = job.steps("step")[-1] + 5
        assert "waiting up to 10 s" in job.run(output__dir="second", train__steps=last, **settings).stdout
        work = {path: path.read_bytes() for path in job.folder.glob("saved/s*/*")}
        assert work
        first.send_signal(signal.SIGCONT)
        assert "braid: another job has taken over" in first.stdout.read()
        assert first.wait() == 1
    assert job.kept("saved") == [last]
    assert {path: path.read_bytes() for path in job.folder.glob("saved/s*/*")} == work


def test_saves_by_time(job):
    with job.start(via="launch", ranks=2, checkpoint__every="0.2s", **ENDLESS) as process:
        for _ in range(3):
            read_until(process, "Saved step")
    assert len(set(job.steps("checkpoint"))) >= 3


def test_a_snapshot_is_planned_for_or_forgone_and_the_saves_are_the_same(job):
    settings = dict(model__hidden=600, train__precision="fp32", train__steps=3, train__eval_samples=1)
    settings |= dict(parallel__micro_batch=7, parallel__recompute=0, checkpoint__every=1)
    job.run(**settings)
    (plan,) = job.events("plan")
    assert plan["snapshot_bytes"] == pytest.approx(job.events("checkpoint")[0]["bytes"], rel=0.01)
    assert_held_at_most(job.events("step")[-1], plan["predicted_peak_bytes"])

    limit = plan["predicted_peak_bytes"] - plan["snapshot_bytes"] // 2
    assert (
        "in the foreground" in job.run(output__dir="tight", parallel__memory_limit=limit, **settings).stdout
    )
    assert_held_at_most(job.events("step", "tight")[-1], limit)
    for step in (1, 2):
        shard = f"checkpoints/step-{step:08}/shard-00000.safetensors"
        background, foreground = ((job.folder / output / shard).read_bytes() for output in ("out", "tight"))
        start = 8 + int.from_bytes(background[:8], "little")
        assert background[start:] == foreground[start:]
