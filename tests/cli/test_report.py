"""TensorBoard's files and `braid report`."""

import json
import math
import shutil

import pytest
from conftest import BRAID, run
from viewers import shown_report, tensorboard_scalars

MARKUP = '<img src=x onerror=alert(1)> & "it\'s" <b>bold'


def test_tensorboard_reads_what_was_logged_and_replayed_steps_once(job):
    settings = dict(checkpoint__every=4, checkpoint__keep=3, train__eval_every=2)
    job.run(**settings)
    job.run("train --resume-from 4", optimizer__lr=0.01, train__steps=7, **settings)
    scalars = tensorboard_scalars(job.folder / "out")
    latest = {event["step"]: event for event in job.events("step") if event["step"] <= 7}
    for tag, key in [
        ("train/loss", "loss"),
        ("train/lr", "lr"),
        ("train/epoch", "epoch"),
        ("train/grad_norm", "grad_norm"),
        ("machines/peak_bytes", "peak_bytes"),
    ]:
        assert scalars[tag] == [[step, pytest.approx(event[key], rel=1e-6)] for step, event in latest.items()]
    assert [step for step, _ in scalars["validation/loss"]] == [2, 4, 6, 7]
    assert scalars["validation/loss"][-1][1] == pytest.approx(job.events("eval")[-1]["loss"], rel=1e-6)
    assert scalars["validation/perplexity"][-1][1] == pytest.approx(
        job.events("eval")[-1]["perplexity"], rel=1e-6
    )
    shown = shown_report(job.folder / "out")
    assert "7 steps in" in shown["text"]
    for title in ("Learning rate", "Gradient norm, before clipping", "Epoch"):
        assert shown["figures"][title]["points"] == [7]


def test_a_models_own_metrics_and_each_source_are_shown(job):
    job.run(train__steps=1)
    folder = job.folder / "out"
    step = job.events("step")[0] | dict(seconds=2, tokens=10, input_tokens=8000, reward_margin=0.25)
    sources = [
        dict(source=1, name=MARKUP, loss=1.5),
        dict(source=3, name="b", loss=2.5, reward_margin=0.75),
        7,
    ]
    events = [step, job.events("eval")[0] | dict(reward_margin=0.5, sources=sources)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    shown = shown_report(folder)
    assert shown["figures"]["reward_margin"]["points"] == [2, 2]
    assert "4,000" in shown["figures"]["Tokens a second"]["labels"]
    assert f"{MARKUP}\t1.5000" in shown["text"]


def test_the_report_marks_switches_and_saves_and_shows_markup_as_text(job):
    job.file.write_text(job.file.read_text() + "[[switch]]\nafter_step = 3\npipeline = 2\ndata = 1\n")
    job.run(via="launch", ranks=2, parallel__data=2, checkpoint__every=4, env=dict(BRAID_NODE=MARKUP))
    folder = shutil.move(job.folder / "out", job.folder / MARKUP)
    with (folder / "metrics.jsonl").open("a") as metrics:
        print(
            json.dumps(dict(event="generation", time=2e9, number=2, reason=MARKUP, nodes=[MARKUP], world=1)),
            file=metrics,
        )
        print(
            json.dumps(dict(event="plan", time=2e9, step=8, reason=MARKUP, plan={MARKUP: MARKUP})),
            file=metrics,
        )
        metrics.write('{"event":"step","time":2e9,"step":9,"lo')
    shown = shown_report(folder)
    assert shown["title"] == shown["heading"] == MARKUP
    assert not {"img", "b", "script"} & set(shown["tags"])
    assert f"now world 1 on {MARKUP}" in shown["text"]
    assert "Left out: 1 damaged line" in shown["text"]
    loss = shown["figures"]["Loss"]
    assert loss["points"][0] == 8
    marks = [(style, text.partition(":")[0]) for style, text in loss["marks"]]
    assert {("save", "After step 4"), ("switch", "After step 3")} < set(marks)
    for side in ("Measured", "Predicted"):
        assert {"rank 0", "rank 1"} < set(shown["figures"][side]["labels"])
        assert any(span.startswith("backward") for span in shown["figures"][side]["spans"])

    (folder / "timeline.json").write_text("{")
    warnings = run([BRAID, "report", folder]).stderr
    assert "leaves out 1 damaged line" in warnings
    assert "timeline.json is damaged" in warnings


def test_a_report_of_100000_steps_stays_small_and_keeps_a_spike(job):
    folder = job.folder / "long"
    folder.mkdir()
    with (folder / "metrics.jsonl").open("w") as metrics:

        def record(event, step, **fields):
            print(json.dumps(dict(event=event, time=1e9 + step, step=step, **fields)), file=metrics)

        for step in range(1, 100_001):
            if step % 25_000 == 1:
                plan = dict(data=4, tensor=1, pipeline=1, micro_batch=1 + step // 25_000)
                record(
                    "plan",
                    step - 1,
                    plan=plan,
                    reason="test",
                    predicted_seconds=0.5,
                    predicted_peak_bytes=2**31,
                )
            loss = 40 if step == 54_321 else 2 + 9 / step**0.3 + 0.1 * math.sin(step)
            sizes = dict(samples=16, tokens=4096, world=4, peak_bytes=2e9 + step)
            record("step", step, loss=loss, seconds=0.5 + step % 7 / 100, **sizes)
            if step % 10 == 0:
                record("checkpoint", step, pause_seconds=0.01)
    shown = shown_report(folder)
    assert (folder / "report.html").stat().st_size < 400_000
    assert "100,000 steps" in shown["text"]
    assert {"40", "100,000"} < set(shown["figures"]["Loss"]["labels"])
    assert sum(style == "switch" for style, _ in shown["figures"]["Loss"]["marks"]) == 3


def test_a_step_traced_before_a_restart_is_left_out(job):
    job.run(checkpoint__every=4, output__trace_step=7)
    assert "Step 7 by rank" in shown_report(job.folder / "out")["text"]
    job.run("train --restart", checkpoint__every=4, output__trace_step=7, train__steps=3)
    assert "has no traced step" in shown_report(job.folder / "out")["text"]


def test_a_folder_without_a_run_is_refused(job):
    assert "is no folder" in run([BRAID, "report", job.file], status=2).stderr
    assert "has no metrics.jsonl with a step" in run([BRAID, "report", job.folder], status=2).stderr
