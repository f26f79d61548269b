"""What a run does, as its metrics and its output tell."""

import json
import math

import pytest
from conftest import IS_SANITIZED, ROOT, assert_held_at_most, long_test

PLAN_KEYS = {"data", "tensor", "pipeline", "zero", "micro_batch", "recompute", "schedule", "stage_blocks"}
OPTIONAL_PLAN_KEYS = {"stage_recompute", "replica_batches", "placement", "ranks", "stage_tensor"}
OPTIONAL_PLAN_KEYS |= {"virtual_stages", "zero_group", "sequence_parallel", "selective_recompute"}
MEBIBYTE = 2**20


def assert_equals_one_rank(job, **settings):
    job.run(output__dir="alone", **settings)
    assert job.losses() == pytest.approx(job.losses("alone"), rel=1e-9)


def test_the_planner_profiles_real_steps_then_prints_its_choice(job):
    output = job.run(via="launch", ranks=3, train__eval_every=5, checkpoint__every=6).stdout
    start, decision = job.events("plan")
    assert (start["step"], decision["step"]) == (0, 3)
    assert decision.keys() >= {
        "time",
        "reason",
        "predicted_seconds",
        "predicted_peak_bytes",
        "switch_seconds",
    }
    assert PLAN_KEYS <= decision["plan"].keys() <= PLAN_KEYS | OPTIONAL_PLAN_KEYS
    steps = job.events("step")
    assert [step["plan"] for step in steps] == 3 * [start["plan"]] + 5 * [decision["plan"]]
    assert all(step["world"] == 3 and step["samples"] == 7 and step["seconds"] > 0 for step in steps)
    assert steps[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert [event["step"] for event in job.events("eval")] == [5, 8]
    assert [event["step"] for event in job.events("checkpoint")] == [5, 6, 8], "the best is saved too"
    assert all(words in output for words in ("Plan from step 4", "tokens/s", "left"))
    assert_equals_one_rank(job, train__eval_every=5)


def test_a_history_of_switches_is_replayed(job):
    history = "[{after_step=2, tensor=2}, {after_step=3, pipeline=2}, {after_step=5, data=2, zero=3}]"
    output = job.run(via="mpirun", ranks=2, parallel__data=2, switch=history).stdout
    assert "\033" not in output, "a log gets no terminal codes"
    plans = [
        (e["step"], e["plan"]["data"], e["plan"]["tensor"], e["plan"]["pipeline"]) for e in job.events("plan")
    ]
    assert plans == [(0, 2, 1, 1), (2, 1, 2, 1), (3, 1, 1, 2), (5, 2, 1, 1)]
    assert_equals_one_rank(job)


def test_a_reported_plan_can_be_pasted_back(job):
    job.run(via="launch", ranks=2, parallel__pipeline=2)
    plan = job.events("plan")[-1]["plan"]
    job.run(
        via="launch",
        ranks=2,
        output__dir="again",
        **{f"parallel__{key}": json.dumps(plan[key]) for key in plan},
    )
    assert [event["plan"] for event in job.events("plan", "again")] == [plan]


def test_a_job_resumes_under_other_launchers_and_rank_counts(job):
    # An epoch is five steps and a bit.
    settings = dict(data__samples=37, train__eval_every=2)
    job.run(via="mpirun", ranks=3, checkpoint__every=2, train__steps=4, **settings)
    job.run(via="launch", ranks=4, checkpoint__every=2, train__steps=6, parallel__zero=3, **settings)
    job.run(checkpoint__every=2, train__steps=14, **settings)
    assert [(event["step"], event["world"]) for event in job.events("resume")] == [(4, 4), (6, 1)]
    assert "Nothing to do" in job.run(checkpoint__every=2, train__steps=14, **settings).stdout
    assert_equals_one_rank(job, train__steps=14, **settings)


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(job):
    settings = dict(via="launch", ranks=2, train__precision="fp32", optimizer__type="sgd", checkpoint__keep=1)
    job.run(**settings, train__steps=3)
    result = job.run(**settings, optimizer__lr=1e30, status=1)
    assert result.stderr.count("loss is non-finite") == 1
    assert "step 5" in result.stderr
    # Nor does a save on the very step that ruins the weights replace it, whether or not they overflow.
    assert "is not saved" in job.run(**settings, optimizer__lr=1e30, checkpoint__every=1, status=1).stderr
    assert "set aside" in job.run(**settings, optimizer__lr=1e14, checkpoint__every=1, status=1).stderr
    job.run(**settings)
    assert [event["step"] for event in job.events("resume")] == [3, 3, 3, 3]
    assert job.kept() == [3, 8]


def test_the_planner_keeps_a_memory_limit_that_plain_data_parallelism_exceeds(job):
    settings = dict(via="launch", ranks=3, model__hidden=600, model__layers=6, train__precision="fp32")
    settings |= dict(train__steps=6, train__eval_samples=1)
    limit = (600 if IS_SANITIZED else 450) * MEBIBYTE  # A sanitized process starts larger.
    job.run(**settings, parallel__data=3, parallel__zero=0, parallel__memory_limit=limit, status=3)
    job.run(**settings, parallel__memory_limit=limit)
    assert_held_at_most(job.events("step")[-1], limit)


@long_test
def test_shakespeare_is_learnt_under_mpirun_with_nothing_pinned(job, shared_data):
    job.file.write_text((ROOT / "benchmarks/jobs/shakespeare.toml").read_text())
    job.run(via="mpirun", ranks=2, data__train=shared_data / "shakespeare.txt", output__dir="out")
    assert job.events("eval")[-1]["loss"] <= 2.36


def test_an_fp16_overflow_is_skipped_and_a_resume_keeps_the_scale(job):
    fp16 = dict(train__loss_scale=2**25, train__loss_scale_window=3, train__precision="fp16")
    job.run(via="launch", ranks=2, train__steps=14, output__dir="unbroken", **fp16)
    printed = job.run(via="launch", ranks=2, train__steps=2, checkpoint__every=0, status=1, **fp16).stdout
    assert "Step 2 overflowed fp16 at a loss scale of 16777216" in printed
    job.run(
        via="mpirun", ranks=3, train__steps=14, checkpoint__every=0, **fp16 | {"train__precision": "auto"}
    )

    def history(output):
        return [(step["loss_scale"], step["skipped"]) for step in job.events("step", output)]

    assert history("out") == history("unbroken")
    assert history("out")[:3] == [(2**25, True), (2**24, True), (2**23, True)]
    assert all((step["grad_norm"] is None) == step["skipped"] for step in job.events("step"))
    assert not all(skipped for _, skipped in history("out"))
