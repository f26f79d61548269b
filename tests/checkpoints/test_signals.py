"""A signal makes a job save and stop."""

import os
import signal

import pytest
from conftest import count_errors, read_until

ENDLESS = dict(train__steps=10**9)


def stop(job, number, rank=None, after="tokens/s", **settings):
    """Signals one rank, or else the launcher, and returns the event of the stop."""
    with job.start(**ENDLESS | settings) as process:
        read_until(process, "Plan from")
        read_until(process, after)
        os.kill(process.pid if rank is None else job.ranks()[rank], number)
        printed = process.stdout.read()
        assert process.wait() == 128 + number, printed
    assert count_errors(printed) == 1, printed
    event = job.events("stop")[-1]
    assert f"braid: stopped by {number.name} after step {event['step']}, which is saved" in printed
    assert event["step"] == job.steps("step")[-1] == job.steps("checkpoint")[-1]
    return event


def test_any_signal_on_any_rank_or_launcher_saves_at_the_next_boundary(job):
    settings = dict(checkpoint__shared_dir="shared", checkpoint__keep=1)
    stops = [
        stop(job, signal.SIGTERM, **settings),
        stop(job, signal.SIGINT, rank=2, via="launch", ranks=3, **settings),
        stop(job, signal.SIGUSR1, via="launch", ranks=2, checkpoint__every=1, **settings),
        stop(job, signal.SIGTERM, rank=1, via="mpirun", ranks=2, checkpoint__grace="1h", **settings),
        stop(job, signal.SIGUSR1, via="mpirun", ranks=2, **settings),
    ]
    assert not any(event["abandoned"] for event in stops)
    assert job.steps("resume") == [event["step"] for event in stops[:-1]]
    assert job.kept("shared") == [event["step"] for event in stops[-2:]]
    job.assert_equals_unbroken()


def test_a_job_whose_output_is_closed_with_the_signal_still_saves(job):
    with job.start(checkpoint__every=0, **ENDLESS) as process:
        read_until(process, "tokens/s")
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert job.steps("stop") == job.kept() == job.steps("step")[-1:]


def test_a_job_that_keeps_no_checkpoints_dies_of_the_signal(job):
    with job.start(via="launch", ranks=2, checkpoint__enabled=False, **ENDLESS) as process:
        read_until(process, "step 1/")
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(("via", "ranks"), [("launch", 2), ("simulated", 1)])
def test_with_a_grace_an_endless_evaluation_is_abandoned_and_is_made_up_for(job, via, ranks):
    endless = dict(data__format="synthetic", data__samples=2 * 10**9, data__validation=0.5, train__steps=1)
    # Whether the signal comes just before the evaluation or in it, the job would never end if it waited.
    event = stop(job, signal.SIGTERM, via=via, ranks=ranks, after="step 1/", checkpoint__grace=0.2, **endless)
    assert (event["step"], job.events("eval")) == (1, [])
    job.run(checkpoint__every=0, train__eval_samples=5, **endless)
    assert (job.steps("step"), job.steps("eval")) == ([1], [1])


def test_with_no_grace_a_step_is_abandoned_wherever_it_is_and_the_last_whole_one_is_saved(job):
    slow = dict(train__batch=120, checkpoint__grace=0, parallel__micro_batch=1)
    stops = [
        stop(job, signal.SIGTERM, rank=1, via="launch", ranks=2, parallel__tensor=2, **slow),
        stop(
            job,
            signal.SIGINT,
            rank=0,
            nodes="abc",
            parallel__pipeline=3,
            **slow | dict(checkpoint__shared_dir="out/checkpoints"),
        ),
        stop(
            job,
            signal.SIGUSR1,
            via="launch",
            ranks=2,
            parallel__data=2,
            parallel__zero=3,
            checkpoint__every=1,
            **slow,
        ),
    ]
    assert any(event["abandoned"] for event in stops)
    job.run(train__steps=stops[-1]["step"] + 1, train__batch=120, checkpoint__every=0)
    assert job.steps("resume") == [event["step"] for event in stops]
    job.assert_equals_unbroken(train__batch=120)
