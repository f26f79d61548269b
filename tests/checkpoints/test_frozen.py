"""Checkpoints that refer to their frozen weights."""

import json
import shutil

import pytest
from conftest import BRAID, ROOT, assert_intact, checkpoint_files, long_test, on_nodes, run

FROZEN = dict(model__freeze='["embedding.*", "layer.0.*"]')
LORA = dict(lora="{rank=2, dropout=0.1}")


def manifest(job, step, output="out"):
    return json.loads((job.folder / output / f"checkpoints/step-{step:08}/manifest.json").read_text())


def sources(job, step, output="out"):
    return [source["source"] for source in manifest(job, step, output)["frozen"]]


def stored(job, step, output="out"):
    shards = manifest(job, step, output)["shards"]
    return {piece["parameter"] for shard in shards for piece in shard["pieces"]}


def export(job, output, name, *flags, status=0):
    return run([BRAID, "checkpoint", "export", job.folder / output, job.folder / name, *flags], status)


def change_one_weight(folder):
    """It is in the middle, where no sample of a tensor's first and last rows would see it."""
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[len(content) // 8 * 4] ^= 1
    (folder / "model.safetensors").write_bytes(content)


@pytest.fixture
def first(job):
    """The checkpoints of another job, of which that of step 2 is permanent, and that of step 1 is not."""
    job.run(output__dir="first", train__steps=2, checkpoint__every=1)
    return job.folder / "first/checkpoints"


@pytest.fixture
def base(job, first):
    """A Hugging Face folder, which the job then starts from."""
    export(job, "first", "base")
    rest = job.file.read_text().partition("[data]")[2]
    job.file.write_text(f'[model]\nfrom = "base"\n[data]{rest}')
    return job.folder / "base"


def test_initialized_frozen_weights_come_from_the_first_seed_on_any_nodes(job):
    job.run(nodes="ab", train__steps=2, parallel="{pipeline=2, stage_blocks=[2, 3]}", **FROZEN)
    saved = json.loads((job.folder / "a/step-00000002/manifest.json").read_text())
    assert saved["format"] == 2 and not saved["shards"][0]["pieces"]
    job.run(nodes="bcd", train__steps=4, parallel="{data=3, zero=3}", **FROZEN)
    job.assert_equals_unbroken(**FROZEN)

    run(
        [
            *job.command(train__seed=5, train__steps=5, output__dir="unbroken", **FROZEN),
            "--allow-change",
            "seed",
        ]
    )
    assert manifest(job, 5, "unbroken")["frozen"] == manifest(job, 4, "unbroken")["frozen"]
    assert "model.freeze" in job.run(output__dir="unbroken", status=2).stderr


def test_a_base_may_move_but_not_change_or_vanish(job, base):
    job.run(train__steps=2, **LORA)
    assert sources(job, 2) == ["model_folder"] and all("lora_" in name for name in stored(job, 2))
    export(job, "out", "before")
    files = checkpoint_files(job.folder / "out/checkpoints")

    copy = shutil.copytree(base, job.folder / "copy")
    change_one_weight(base)
    errors = job.run(via="launch", ranks=2, status=2, **LORA).stderr
    assert all(words in errors for words in ("base model", str(base), "fingerprint", "model.from"))
    (base / "model.safetensors").unlink()
    assert "model.safetensors" in job.run(status=2, **LORA).stderr
    shutil.rmtree(base)
    errors = export(job, "out", "after", status=2).stderr
    assert f"there is no folder {base}" in errors and "--base" in errors
    assert_intact(files)

    export(job, "out", "after", "--base", copy)
    before, after = ((job.folder / name / "model.safetensors").read_bytes() for name in ("before", "after"))
    assert before == after
    job.run(via="launch", ranks=3, model__from=copy, train__steps=4, parallel="{data=3, zero=3}", **LORA)
    assert manifest(job, 4)["frozen"][0]["path"] == str(copy)
    job.assert_equals_unbroken(model__from=copy, **LORA)


@long_test
def test_each_nodes_copy_of_the_base_is_checked(job, base):
    job.run(train__steps=1, **FROZEN)
    for node in "ab":
        shutil.copytree(base, job.folder / f"base-{node}")
    shutil.rmtree(base)
    change_one_weight(job.folder / "base-b")
    command = on_nodes(
        "ab", lambda node: job.words("train", job.file, FROZEN | dict(model__from=f"base-{node}"))
    )
    assert f"on rank 1: the weights in {job.folder / 'base-b'}" in run(command, status=2).stderr


def test_a_permanent_checkpoint_is_referred_to_and_so_is_what_it_refers_to(job, first):
    job.run(model__weights=first, train__steps=2, **FROZEN)
    assert sources(job, 2) == ["checkpoint"] and "layer.0.mlp.up.weight" not in stored(job, 2)
    job.run(model__weights="out/checkpoints", train__steps=1, output__dir="third", **LORA)
    paths = {source["path"] for source in manifest(job, 1, "third")["frozen"]}
    assert paths == {str(first / "step-00000002"), str(job.folder / "out/checkpoints/step-00000002")}
    job.run(model__weights="out/checkpoints", train__steps=1, output__dir="full")
    assert manifest(job, 1, "full")["format"] == 1
    assert job.losses("third")[0] == pytest.approx(job.losses("full")[0], rel=1e-9)

    moved = (job.folder / "first").rename(job.folder / "moved") / "checkpoints"
    assert "there is no folder" in job.run(model__weights=first, status=2, **FROZEN).stderr
    errors = job.run(model__weights=moved / "step-00000001", status=2, **FROZEN).stderr
    assert "has the id" in errors and "model.weights" in errors
    job.run(via="launch", ranks=2, model__weights=moved, train__steps=4, **FROZEN)
    job.assert_equals_unbroken(model__weights=moved, **FROZEN)


def test_frozen_weights_of_a_checkpoint_that_may_be_pruned_are_stored(job, first):
    settings = FROZEN | dict(model__weights=first / "step-00000001", train__precision="bf16")
    job.run(train__steps=4, output__dir="unbroken", checkpoint__every=2, **settings)
    result = job.run(train__steps=2, checkpoint__every=1, **settings)
    assert "will hold a copy of the frozen weights" in result.stdout
    assert sources(job, 2) == ["shards"]
    header = (job.folder / "out/checkpoints/step-00000001/shard-00000.safetensors").read_bytes()
    assert b'"weights/layer.0.mlp.up.weight' in header and b"moment/layer.0." not in header

    shutil.rmtree(first)
    run([*job.command(via="launch", ranks=2, train__steps=4, **settings), "--resume-from", "1"])
    ours, theirs = ([event["loss"] for event in job.events("step", name)] for name in ("out", "unbroken"))
    assert ours[-3:] == pytest.approx(theirs[1:], rel=2e-3)


def test_the_committed_checkpoint_of_format_2_resumes(job):
    """Every later release must draw the same weights from its seed. Never make that folder again."""
    folder = ROOT / "tests/checkpoints/format-2"
    shutil.copytree(folder / "step-00000003", job.folder / "out/checkpoints/step-00000003")
    shutil.copy(folder / "job.toml", job.file)
    job.run()
    assert job.steps("step") == [4, 5, 6]
    # A processor's logarithm and cosine may round the drawn weights differently.
    assert job.losses() == pytest.approx(json.loads((folder / "losses.json").read_text())[3:], rel=1e-6)
