"""Which checkpoint a job starts from, and what it may have changed."""

import json
import math
import shutil

import pytest
from conftest import BRAID, ROOT, run
from safetensors.numpy import load_file


@pytest.fixture
def saved(job):
    """Steps 2 and 4 are saved."""
    job.run(via="launch", ranks=2, checkpoint__every=2, train__steps=4)
    return job.folder / "out/checkpoints"


def contents(folder):
    files = {path.relative_to(folder): path.read_bytes() for path in folder.glob("s*/*")}
    assert files
    return files


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": ("shard-00001.safetensors", flip_a_bit, "is damaged: its checksum is wrong"),
    "a truncated shard": (
        "shard-00000.safetensors",
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        "is cut short",
    ),
    "a missing manifest": ("manifest.json", lambda path: path.unlink(), "is missing"),
    "a flipped bit in the manifest": ("manifest.json", flip_a_bit, "is damaged"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_set_aside_and_the_one_before_is_resumed(job, saved, damage):
    name, spoil, words = DAMAGE[damage]
    good = (saved / "step-00000002/shard-00001.safetensors").read_bytes()
    spoil(saved / "step-00000004" / name)
    message = f"{saved / 'step-00000004' / name} {words}"
    report = run([BRAID, "checkpoint", "verify", saved], status=1).stdout
    assert "step-00000002: ok" in report
    assert message in report
    assert message in job.run(checkpoint__every=0).stderr
    assert (job.steps("resume"), job.kept()) == ([2], [2, 8])
    assert len(list(saved.glob("set-aside-step-00000004-*"))) == 1
    assert (saved / "step-00000002/shard-00001.safetensors").read_bytes() == good
    job.assert_equals_unbroken()


def test_with_nothing_usable_only_a_flag_restarts(job, saved):
    for step in (2, 4):
        flip_a_bit(saved / f"step-{step:08}/shard-00000.safetensors")
    before = contents(saved)
    errors = job.run(checkpoint__every=2, status=2).stderr
    assert errors.count("checksum is wrong") == 2
    assert "--restart" in errors
    assert contents(saved) == before

    shutil.move(saved, job.folder / "moved")
    assert "say that step 4 was saved" in job.run(checkpoint__every=2, status=2).stderr
    job.run("train --restart", checkpoint__dir="moved", model__layers=1)
    assert job.steps("step")[4:] == list(range(1, 9))
    assert job.kept("moved") == [8]
    assert set(contents(job.folder / "moved").values()) >= set(before.values()), (
        "they are set aside, not deleted"
    )


def test_a_newer_format_is_refused_by_name_and_never_passed_over(job, saved):
    manifest = saved / "step-00000004/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    assert (
        "has checkpoint format 3, but this braid reads formats up to 2"
        in job.run(checkpoint__every=2, status=2).stderr
    )
    assert job.kept() == [2, 4]


def test_every_difference_is_printed_and_some_must_be_asked_for(job, saved):
    printed = job.run(checkpoint__every=2, train__steps=5, optimizer__lr=0.002, optimizer__eps=1e-8).stdout
    differences = [line.strip() for line in printed.splitlines() if " was " in line and "is now" in line]
    assert differences == ["optimizer.lr was 0.001, and is now 0.002", "train.steps was 4, and is now 5"]

    text = job.corpus.read_bytes()
    job.corpus.write_bytes(text[:1234] + b"#" + text[1235:])
    changed = dict(checkpoint__every=2, train__seed=1, train__batch=3)
    assert "--allow-change data,seed,batch." in job.run(**changed, status=2).stderr
    assert "--allow-change data." in job.run("train --allow-change seed,batch", **changed, status=2).stderr
    assert (
        "another model"
        in job.run("train --allow-change data", checkpoint__every=2, model__heads=5, status=2).stderr
    )
    assert (
        "model.weights"
        in job.run("train --allow-change data", checkpoint__every=2, optimizer__type="sgd", status=2).stderr
    )
    job.run("train --allow-change data,seed --allow-change batch", **changed)
    manifest = json.loads((saved / "step-00000008/manifest.json").read_text())
    assert (manifest["seed"], manifest["sources"][0]["cursor"]) == (1, 9), "new data is read from its start"


def test_epochs_are_counted_in_samples_across_a_change_of_batch(job):
    settings = dict(checkpoint__every=0, data__samples=28)
    job.run(train__epochs=1, **settings)
    job.run("train --allow-change batch", train__epochs=2, train__batch=14, **settings)
    assert [event["samples"] for event in job.events("step")] == [7, 7, 7, 7, 14, 14]


def test_any_kept_step_can_be_resumed_and_every_nth_is_kept_for_good(job):
    job.run(checkpoint__every=2, checkpoint__keep=1, checkpoint__keep_every=3)
    assert job.kept() == [3, 6, 8]
    assert (
        "the steps kept are 3, 6, 8" in job.run("train --resume-from 4", checkpoint__keep=1, status=2).stderr
    )
    job.run("train --resume-from 0003", checkpoint__keep=1, train__steps=9)
    assert (job.steps("resume"), job.kept()) == ([3], [3, 9])
    assert run([BRAID, "checkpoint", "list", job.folder / "out"]).stdout.endswith(
        f"try {job.folder}/out/checkpoints\n"
    )
    table = run([BRAID, "checkpoint", "list", job.folder / "out/checkpoints"]).stdout.splitlines()
    assert table[1].startswith("step-00000003") and table[1].endswith("complete, kept for good")
    assert sum("is set aside" in line for line in table) == 2
    job.assert_equals_unbroken()


def test_a_new_job_starts_from_the_weights_alone(job, saved):
    fresh = dict(
        output__dir="new", optimizer__type="sgd", optimizer__lr=0, train__seed=3, checkpoint__every=0
    )
    job.run(via="launch", ranks=3, model__weights=saved, train__steps=1, **fresh)
    assert job.events("eval", "new")[0]["loss"] == pytest.approx(job.events("eval")[0]["loss"], rel=1e-12)
    assert [event["step"] for event in job.events("step", "new")] == [1]
    errors = job.run(
        model__weights=saved / "step-00000002", model__layers=2, output__dir="other", status=2
    ).stderr
    assert "model.layers was 3, and is now 2" in errors
    shutil.rmtree(saved)
    job.run(model__weights=saved, train__steps=2, **fresh)
    assert len(job.events("resume", "new")) == 1, "once it has a checkpoint, it needs the other no more"


def test_safetensors_opens_every_shard(job):
    job.run(
        via="launch",
        ranks=4,
        parallel__tensor=2,
        parallel__data=2,
        checkpoint__every=4,
        train__precision="bf16",
    )
    folders = list((job.folder / "out/checkpoints").glob("step-*"))
    assert len(folders) == 2
    for folder in folders:
        manifest = json.loads((folder / "manifest.json").read_text())
        tensors = [
            tensor for shard in manifest["shards"] for tensor in load_file(folder / shard["file"]).values()
        ]
        weights = sum(math.prod(shape) for shape in manifest["shapes"].values())
        assert (len(manifest["shards"]), sum(tensor.size for tensor in tensors)) == (4, 3 * weights)
    assert job.kept() == [4, 8]


def test_the_committed_checkpoint_of_format_1_resumes(job):
    """Every later release must pass this. Never make that folder again."""
    stored = ROOT / "tests/checkpoints/format-1"
    shutil.copytree(stored / "step-00000003", job.folder / "out/checkpoints/step-00000003")
    shutil.copy(stored / "job.toml", job.file)
    job.run(via="launch", ranks=3)
    assert job.steps("step") == [4, 5, 6]
    assert job.losses() == pytest.approx(json.loads((stored / "losses.json").read_text())[3:], rel=1e-9)


def test_a_chat_job_of_format_1_resumes_and_says_that_its_samples_differ(job):
    stored = ROOT / "tests/checkpoints/format-1/chats"
    shutil.copytree(stored / "step-00000002", job.folder / "out/checkpoints/step-00000002")
    shutil.copy(stored / "job.toml", job.file)
    chats = (stored / "chats.jsonl").read_text()
    (job.folder / "chats.jsonl").write_text(2 * chats)
    assert "also reads some data differently" in job.run(status=2).stderr

    (job.folder / "chats.jsonl").write_text(chats)
    assert "now read differently" in job.run(train__steps=3).stderr
    assert "differently" not in job.run().stderr
    assert job.steps("step") == [3, 4]
    (job.folder / "chats.jsonl").write_text(chats.replace("Nine", "Five"))
    assert "--allow-change data" in job.run(train__steps=5, status=2).stderr
