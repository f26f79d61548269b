"""`braid eval`, and the evaluations of a fine-tune."""

import json
import math
import os
import shutil
import subprocess
import threading

import pytest
from conftest import IS_SANITIZED, long_test, read_until

MIX = """[{train='corpus.txt', validation=0.05}, {format='synthetic'},
{train='pairs.jsonl', validation='held-out.jsonl'}]""".replace("\n", " ")


def evaluate(job, *flags, **settings):
    return json.loads(job.run(" ".join(["eval --json", *map(str, flags)]), **settings).stdout)


def files_in(job):
    paths = [path for path in job.folder.rglob("*") if "user-cache" not in path.parts]
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file() or path.parent != job.folder}


def peak_bytes(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def mixed_data(job):
    for name, count in [("pairs", 9), ("held-out", 10)]:
        records = [
            dict(prompt=f"{number} is", completion=" odd" * (1 + number % 3)) for number in range(count)
        ]
        (job.folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return dict(data=f"{{mix={MIX}}}")


def test_it_repeats_trainings_evaluation_under_any_plan_and_writes_nothing(job):
    settings = mixed_data(job)
    before = files_in(job)
    start = job.run("eval", **settings)
    assert "the job's start, as it has no checkpoint: random weights" in start.stdout
    assert files_in(job) == before

    job.run(**settings, checkpoint__every=4, train__eval_every=4)
    first, last = job.events("eval")
    text, pairs = last["sources"]
    assert (text["source"], pairs["source"], pairs["name"]) == (1, 3, str(job.folder / "held-out.jsonl"))
    assert (pairs["samples"], pairs["tokens"]) == (10, 4 * 5 + 3 * 9 + 3 * 13)
    assert last["loss"] == pytest.approx(
        (text["loss"] * text["tokens"] + pairs["loss"] * pairs["tokens"]) / last["tokens"], rel=1e-12
    )
    assert [each["perplexity"] for each in (last, pairs)] == pytest.approx(
        [math.exp(each["loss"]) for each in (last, pairs)]
    )

    before = files_in(job)
    launches = [(1, "{data=2}"), (2, "{data=2, zero=3}"), (4, "{tensor=2, pipeline=2}")]
    for ranks, plan in launches:
        result = job.run("eval --json", "launch" if ranks > 1 else "alone", ranks, **settings, parallel=plan)
        assert ("[parallel] table is not followed" in result.stderr) == (ranks == 1)
        found = json.loads(result.stdout)
        assert (found["step"], found["model"]) == (8, str(job.folder / "out/checkpoints/step-00000008"))
        for ours, theirs in zip([found, *found["sources"]], [last, text, pairs], strict=True):
            assert (ours["loss"], ours["tokens"]) == (
                pytest.approx(theirs["loss"], rel=1e-9),
                theirs["tokens"],
            )
    older = evaluate(
        job, "--model", job.folder / "out/checkpoints/step-00000004", **settings, model__layers=1
    )
    assert older["loss"] == pytest.approx(first["loss"], rel=1e-9)
    assert files_in(job) == before

    (job.folder / "pairs.jsonl").unlink()
    assert (
        f"held-out.jsonl (10 samples, 86 targets): {pairs['loss']:.4f}" in job.run("eval", **settings).stdout
    )


def test_without_validation_data_it_says_that_it_takes_the_training_data(job):
    settings = dict(data="{train='corpus.txt', shuffle=false}", model__dropout=0, train__eval_samples=7)
    result = job.run("eval --json", **settings)
    assert "no validation data, so this evaluates 7 samples" in result.stderr
    job.run(**settings, train__steps=1)
    found = json.loads(result.stdout)
    assert (found["data"], found["model"], found["step"]) == ("training", None, 0)
    assert found["loss"] == pytest.approx(job.events("step")[0]["loss"], rel=1e-9)


@long_test
def test_a_classifier_has_an_accuracy_and_no_perplexity(job):
    settings = dict(
        model="{family='wideresnet', depth=10, width=1, classes=3, image_size=8, norm_group=4}",
        data="{format='synthetic', samples=64, validation=0.5}",
        train="{steps=2, batch=8, precision='fp32'}",
    )
    job.run(**settings)
    (logged,) = job.events("eval")
    found = evaluate(job, **settings)
    assert (found["loss"], found["accuracy"]) == pytest.approx((logged["loss"], logged["accuracy"]), rel=1e-5)
    assert "perplexity" not in found | logged


@long_test
def test_it_works_beside_a_job_that_saves_and_prunes(job):
    settings = dict(train__steps=10**6, checkpoint__every=1, checkpoint__keep=1)
    with job.start(**settings) as process:
        read_until(process, "Saved step")
        drain = threading.Thread(target=process.stdout.read)
        drain.start()
        assert evaluate(job, **settings)["step"] > 0
        assert process.poll() is None
        process.kill()
        drain.join()


def test_it_needs_no_memory_for_gradients_or_moments(job):
    settings = dict(
        model="{family='gpt2', layers=2, hidden=1024, heads=8, vocab=256, sequence=8}",
        train="{steps=1, batch=1, precision='fp32', eval_samples=1}",
    )
    small = peak_bytes(job.command("eval", train__eval_samples=1))
    weights = 2 * 12 * 1024**2 * 4
    assert peak_bytes(job.command("eval", **settings)) - small < 1.5 * weights or IS_SANITIZED


def test_what_cannot_be_evaluated_is_refused(job):
    job.run()

    def refusal(*flags, **settings):
        return job.run(" ".join(["eval", *map(str, flags)]), status=2, **settings).stderr

    assert "of another model than the job now describes" in refusal(model__layers=2)
    assert "there is no folder" in refusal("--model", job.folder / "nowhere")
    assert "has no checkpoint, config.json or adapter_config.json" in refusal("--model", job.folder)
    assert "only 17 positions" in refusal("--model", job.folder / "out", model__sequence=18)
    assert "does not learn from the same samples" in refusal(
        "--model", job.folder / "out", model__family="bert"
    )
    for shard in (job.folder / "out/checkpoints").glob("step-*/shard-*"):
        shard.write_text("")
    assert "can be used" in refusal()
    shutil.rmtree(job.folder / "out/checkpoints")
    assert "say that step 8 was saved" in refusal()


def test_a_fine_tune_reports_its_first_loss_once_and_keeps_its_own_best(job):
    job.run(output__dir="base")
    (base,) = job.events("eval", "base")
    # At this rate, every step is worse than the start.
    settings = dict(
        model__weights="base/checkpoints",
        optimizer__lr=1,
        train__eval_every=1,
        checkpoint="{every=1, keep=1}",
    )
    assert "Validation loss before training" in job.run(**settings, train__steps=2).stdout
    job.run(**settings, train__steps=4)
    first, *later = job.events("eval")
    assert job.steps("eval") == [0, 1, 2, 3, 4]
    assert first["loss"] == pytest.approx(base["loss"], rel=1e-9)
    best = min(later, key=lambda event: event["loss"])
    assert first["loss"] < best["loss"]
    assert best["step"] < 4 and best["step"] in job.kept()


def test_a_checkpoint_with_lora_and_frozen_weights_is_evaluated(job):
    job.run(output__dir="base")
    settings = dict(model__weights="base/checkpoints", lora="{rank=2}", optimizer__lr=0.01)
    start = evaluate(job, **settings)
    job.run(**settings)
    first, last = job.events("eval")
    assert first["loss"] != last["loss"]
    assert start["loss"] == pytest.approx(first["loss"], rel=1e-9)
    assert evaluate(job, **settings)["loss"] == pytest.approx(last["loss"], rel=1e-9)
    assert evaluate(job, "--model", job.folder / "out")["loss"] == pytest.approx(last["loss"], rel=1e-9)
