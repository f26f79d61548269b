"""Direct preference optimization, against TRL's loss on the same weights."""

import collections
import json
import math
from types import SimpleNamespace

import pytest
import torch
from conftest import run
from hub import assert_close, export, load
from small_models import make_small
from trl_dpo import dpo_trainer

BATCH, BETA, RATE = 3, 0.3, 0.05
LORA = dict(lora="{rank=4, alpha=16}")


def dpo_settings(job, name="llama-3.1"):
    """The answers are of very unequal lengths."""
    text = " ".join(job.corpus.read_text().split())
    records = [
        dict(
            prompt=text[at : at + 9],
            chosen=text[at + 9 : at + 11 + at % 31],
            rejected=text[-at:][: 1 + at % 17],
        )
        for at in range(100, 1300, 100)
    ]
    (job.folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return dict(
        model=f"{{from='{make_small(job, name)}', sequence=64}}",
        data="{train='pairs.jsonl', shuffle=false, validation=0.25}",
        train=f"{{objective='dpo', dpo_beta={BETA}, steps=2, batch={BATCH}, precision='fp32', clip=0}}",
        optimizer=f"{{type='sgd', lr={RATE}}}",
    )


class WithLogProbabilities(torch.nn.Module):
    """What TRL's trainer makes of a model. The statistics that it only logs are zero."""

    is_gradient_checkpointing = gradient_checkpointing_disable = gradient_checkpointing_enable = None

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels, **_):
        logits = self.model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1].double()
        log_probs = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
        zeros = torch.zeros_like(log_probs)
        return SimpleNamespace(log_probs=log_probs, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())


def trl_loss(model, reference, pairs):
    """The loss, and the metrics."""
    trl = dpo_trainer()
    sides = [pair[side] for side in ("chosen", "rejected") for pair in pairs]

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    inputs = dict(
        input_ids=padded(side["tokens"] + side["targets"][-1:] for side in sides),
        attention_mask=padded([1] * (len(side["tokens"]) + 1) for side in sides),
        completion_mask=padded([0] + [int(target >= 0) for target in side["targets"]] for side in sides),
    )
    trainer = SimpleNamespace(
        model=WithLogProbabilities(model).eval(),
        ref_model=WithLogProbabilities(reference),
        accelerator=SimpleNamespace(device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x),
        args=SimpleNamespace(gradient_checkpointing_kwargs=None),
        beta=BETA,
        loss_types=["sigmoid"],
        loss_weights=[1.0],
        f_divergence_type="reverse_kl",
        _metrics=dict(eval=collections.defaultdict(list)),
        _total_train_tokens=0,
        **dict.fromkeys(["ld_alpha", "aux_loss_enabled", "precompute_ref_logps", "use_weighting"]),
    )
    return trl.DPOTrainer._compute_loss(trainer, trainer.model, inputs, False), trainer._metrics["eval"]


def assert_equals_trl(event, loss, metrics):
    assert event["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert event["reward_margin"] == pytest.approx(metrics["rewards/margins"][0], rel=1e-3)
    assert event["reward_accuracy"] == pytest.approx(metrics["rewards/accuracies"][0])
    assert abs(event["loss"] - math.log(2)) > 0.01, "the model must have moved from its reference"


# GPT-2's config has dropout, which DPO turns off, and Gemma 2 caps its logits.
@pytest.mark.parametrize(("name", "more"), [("gemma2", {}), ("gpt2", LORA)])
def test_loss_rewards_and_gradients_equal_trls(job, name, more):
    settings = dpo_settings(job, name) | more
    pairs = job.samples(2 * BATCH, **settings)
    job.run(**settings, train__steps=1)
    reference, model = load(job.folder / "model")[0], load(export(job, "first"))[0]
    # The longer run needs the references of further pairs, from the weights that it started with.
    job.run(via="launch", ranks=2, **settings)

    first, second = job.events("step")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert second["input_tokens"] == sum(
        len(side["tokens"]) for pair in pairs[BATCH:] for side in pair.values()
    )
    loss, metrics = trl_loss(model, reference, pairs[BATCH:])
    assert_equals_trl(second, loss, metrics)
    after, _ = load(export(job, "second"))
    if not more:
        loss.backward()
        steps = {
            name: (weight - after.get_parameter(name)) / RATE for name, weight in model.named_parameters()
        }
        assert_close(steps, {name: weight.grad for name, weight in model.named_parameters()}, 1e-4)

    held_out = job.samples(12, **settings, data__validation=0)[9:]
    evaluated = json.loads(run([*job.command("eval", **settings), "--json"]).stdout)
    for event in (job.events("eval")[-1], evaluated):
        assert_equals_trl(event, *trl_loss(after, reference, held_out))
        assert event.get("perplexity") is None


def test_a_resume_needs_the_starting_weights_only_for_new_pairs(job):
    settings = dpo_settings(job) | dict(checkpoint="{every=1, keep=9}")
    job.run(**settings)
    unbroken = job.losses()[:2]
    (job.folder / "model/model.safetensors").rename(job.folder / "elsewhere")
    run([*job.command(**settings), "--resume-from", "1"])
    assert job.events("step")[-1]["loss"] == pytest.approx(unbroken[1], rel=1e-6)
    assert job.steps("step") == [1, 2, 2]
    assert (
        "DPO needs the weights that it started from" in job.run(status=2, **settings, train__steps=3).stderr
    )


def test_other_weights_never_become_the_reference(job):
    settings = dpo_settings(job)
    base = dict(
        model="{family='llama', layers=1, hidden=16, heads=2, vocab=256, sequence=64}", output__dir="sft"
    )
    job.run(**base, train__steps=1)
    settings |= dict(model=base["model"], model__weights="sft/checkpoints")
    job.run(**settings)
    job.run(**base, train__steps=2)
    # The checkpoint has the references of its validation data.
    evaluated = json.loads(run([*job.command("eval", **settings), "--json"]).stdout)
    assert evaluated["loss"] == pytest.approx(job.events("eval")[-1]["loss"], rel=1e-6)
    longer = settings | dict(train__steps=3)
    without_weights = {key: value for key, value in longer.items() if key != "model__weights"}
    for changed in (longer, without_weights):
        assert "would now start from others" in job.run(status=2, **changed).stderr
    job.run(**longer | dict(model__weights="sft/checkpoints/step-00000001"))


def test_it_has_its_own_default_rate_and_shows_both_answers(job):
    settings = dpo_settings(job) | dict(optimizer="{}")
    job.run(**settings, train__steps=1)
    assert job.events("step")[0]["lr"] == 1e-6
    shown = run([*job.command("prepare", **settings), "--show", "1", "--decode"]).stdout
    assert "Sample 1, chosen" in shown
    assert "Sample 1, rejected" in shown


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(train__objective="dpo", model__family="bert"), "causal language models"),
        (dict(train__objective="dpo", data="{format='synthetic'}"), "no preference pairs"),
        (dict(train__objective="dpo"), '"chosen" and "rejected"'),
        (dict(train__dpo_beta=0.2), 'objective = "dpo"'),
    ],
)
def test_a_job_that_cannot_be_dpo_is_refused(job, settings, cause):
    assert cause in job.run(status=2, **settings).stderr
