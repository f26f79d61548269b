"""Samples of unequal lengths, packed with no padding."""

import json
import shutil

import pytest
import torch
from conftest import ROOT, assert_held_at_most, long_case, run
from hub import ONE_RANK, load
from small_models import make_small


def write_pairs(job, lengths):
    """Each has that many input tokens."""
    text = " ".join(job.corpus.read_text().split()) * 4
    records = [
        dict(prompt=text[at : at + 2], completion=text[at + 2 : at + size]) for at, size in enumerate(lengths)
    ]
    (job.folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return dict(data="{train='pairs.jsonl', shuffle=false}", model__vocab=257)


@pytest.mark.parametrize("family", ["llama", "t5", long_case("gpt2"), long_case("bert")])
def test_a_padded_job_of_format_1_resumes_to_the_same_losses(job, family):
    """Never make these folders again."""
    stored = ROOT / "tests/checkpoints/format-1/padded"
    shutil.copytree(stored / family, job.folder / "out/checkpoints/step-00000002")
    shutil.copy(stored / f"{family}.toml", job.file)
    for records in stored.glob("*.jsonl"):
        shutil.copy(records, job.folder)
    job.run(via="launch", ranks=2)
    expected = json.loads((stored / "losses.json").read_text())[family]
    assert job.losses() == pytest.approx(expected[2:], rel=1e-9)


def test_isolated_documents_equal_each_document_alone(job):
    documents = ["A rope.", "Twist the strands tightly, then", "x", "Lay them side by side on the walk."] * 2
    (job.folder / "documents.jsonl").write_text(
        "".join(json.dumps(dict(text=text)) + "\n" for text in documents)
    )
    folder = make_small(job, "llama-3.1")
    settings = ONE_RANK | dict(
        model=f"{{from='{folder}', sequence=24}}",
        data="{train='documents.jsonl', shuffle=false, isolate_documents=true}",
        train="{steps=1, batch=4, precision='fp32'}",
    )
    model, _ = load(folder)
    losses = []
    for sample in job.samples(4, **settings):
        tokens, targets = torch.tensor(sample["tokens"]), torch.tensor(sample["targets"])
        starts = (tokens == 3).nonzero().flatten() + 1  # After each end token.
        logits = [model(input_ids=part[None]).logits[0] for part in tokens.tensor_split(starts) if len(part)]
        losses.append(torch.nn.functional.cross_entropy(torch.cat(logits), targets))
    job.run(**settings)
    job.run(**settings, data__isolate_documents=False, output__dir="joined")
    assert job.losses() == pytest.approx([torch.stack(losses).mean().item()], rel=1e-5)
    assert job.losses("joined") != pytest.approx(job.losses(), rel=1e-3)


def test_a_batch_of_the_longest_samples_stays_within_the_memory_limit(job):
    """The last batch has ten times the tokens of the others."""
    settings = write_pairs(job, [25] * 56 + [250] * 8) | dict(
        model="{family='llama', layers=4, hidden=32, heads=2, mlp=2048, sequence=4096, vocab=257}",
        train="{steps=8, batch=8, precision='fp32'}",
        checkpoint__enabled=False,
    )
    job.run(**settings, train__steps=1, output__dir="usual")
    limit = job.events("step", "usual")[0]["peak_bytes"] + 120 * 2**20
    job.run(**settings, parallel__memory_limit=limit)
    steps = job.events("step")
    assert [step["input_tokens"] for step in steps] == [200] * 7 + [2000]
    assert_held_at_most(steps[-1], limit)
    # As one micro-batch, the saved activations of the MLPs alone would not have fitted.
    assert 2000 * 4 * 3 * 2048 * 4 > 120 * 2**20


def test_planning_prices_the_real_lengths(job):
    def best_plan(**settings):
        words = [*job.command("plan", **settings), "--cluster", ROOT / "examples/plan/cluster.toml", "--json"]
        return json.loads(run(words).stdout)

    settings = write_pairs(job, [20, 60] * 8) | dict(train="{batch=64}", model__family="llama")
    short, long = (best_plan(**settings, model__sequence=length)["plans"][0] for length in (64, 8192))
    assert short == long
    (job.folder / "pairs.jsonl").unlink()
    unknown = best_plan(**settings, model__sequence=8192)
    assert unknown["plans"][0]["step_seconds"] > long["step_seconds"]
    assert any("priced at their full length" in note for note in unknown["notes"])
