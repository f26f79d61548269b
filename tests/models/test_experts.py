"""What mixtures of experts add to the comparisons of every family: their files, and the balancing loss."""

import json

import pytest
import torch
from conftest import BRAID, run
from hub import assert_close, export, first_samples, load, loss_of
from safetensors.torch import load_file
from small_models import edit, make_small, settings_for

LETTERS = (111, 60, 9)


def routing_of(model, batch):
    """By the manual's formula: the balancing loss, and each layer's loads."""
    losses, counts = [], 0
    for tokens, targets in zip(batch["tokens"], batch["targets"], strict=True):
        length = (targets >= 0).nonzero().max() + 1
        logits = torch.stack(model(input_ids=tokens[None, :length], output_router_logits=True).router_logits)
        experts = logits.size(-1)
        choices = logits.topk(model.config.num_experts_per_tok).indices
        chosen = torch.nn.functional.one_hot(choices, experts).sum((1, 2))
        losses.append(experts * (chosen / length * logits.softmax(-1).mean(1)).sum(-1).mean())
        counts = counts + chosen
    return torch.stack(losses).mean(), counts / counts.float().mean(-1, keepdim=True)


def test_the_balancing_loss_and_its_gradient_follow_the_manual_and_are_reported(job):
    rate, weight = 2**16, 0.5
    folder = make_small(job, "mixtral", dict(router_aux_loss_coef=weight))
    settings = settings_for(job, folder, 140, LETTERS) | dict(parallel="{context=2, expert=2, micro_batch=2}")
    job.run("launch -n 2 train", **settings, optimizer=f"{{type='sgd', lr={rate}}}")

    model, batch = load(folder)[0], first_samples(job, 3, **settings)
    cross_entropy = loss_of(model, batch)
    balance_loss, loads = routing_of(model, batch)
    (cross_entropy + weight * balance_loss).backward()
    (step,) = job.events("step")
    assert (step["plan"]["context"], step["plan"]["expert"]) == (2, 2)
    assert step["loss"] == pytest.approx(cross_entropy.item(), rel=1e-5)
    assert step["balance_loss"] == pytest.approx(balance_loss.item(), rel=1e-5)
    assert torch.allclose(torch.tensor(step["expert_loads"]), loads, atol=1e-3)
    assert (step["min_expert_load"], step["max_expert_load"]) == pytest.approx((loads.min(), loads.max()))

    after = load(export(job))[0]
    with torch.no_grad():
        ours = {name: (each - after.get_parameter(name)) / rate for name, each in model.named_parameters()}
    assert_close(ours, {name: each.grad for name, each in model.named_parameters()}, 1e-4)

    run([BRAID, "report", job.folder / "out"])
    page = (job.folder / "out/report.html").read_text()
    assert "balance_loss" in page
    assert f"{loads[1].max():.2f} (expert {loads[1].argmax()})" in page


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_stacked_experts_and_small_shards_load_on_ranks_that_divide_them(job, name):
    folder = make_small(job, name, save_original_format=False, max_shard_size="20KB")
    stored = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert "model.layers.1.mlp.experts.gate_up_proj" in stored
    settings = settings_for(job, folder, 140, LETTERS) | dict(parallel="{data=2, expert=2, zero=3}")
    job.run("launch -n 2 train", **settings, optimizer__lr=0)
    model = load(folder)[0]
    loss = loss_of(model, first_samples(job, 3, **settings))
    assert job.events("step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)

    # An export has a tensor for each matrix, as the published models do.
    exported = export(job)
    assert any(".experts.4." in key for key in load_file(exported / "model.safetensors"))
    weights = load(exported)[0].state_dict()
    assert all(torch.equal(weights[key], value) for key, value in model.state_dict().items())


def test_keys_that_cannot_be_followed_are_bad_input(job):
    folder = make_small(job, "mixtral")
    settings = settings_for(job, folder, 140, LETTERS)
    assert "has only 5 experts" in job.run(**settings, model__active_experts=6, status=2).stderr
    for target in ("gate", "w1"):
        assert "experts and routers" in job.run(**settings, lora=f"{{targets=['{target}']}}", status=2).stderr
    edit(folder / "config.json", router_jitter_noise=0.01)
    assert "set it to 0" in job.run(**settings, status=2).stderr
    scratch = "{family='qwen3_moe', layers=2, hidden=8, heads=2, vocab=256, sequence=8}"
    assert "none would have experts" in job.run(model=scratch, model__experts_every=3, status=2).stderr
    assert "count from 0" in job.run(model=scratch, model__dense_layers=[2], status=2).stderr


def test_a_short_run_reports_its_last_loads_by_layer_and_a_refused_resume_shows_defaults(job):
    sizes = "layers=2, hidden=8, heads=2, vocab=256, sequence=8"
    model = f"{{family='qwen3_moe', dense_layers=[0], experts=6, {sizes}}}"
    job.run(model=model, train__steps=3)
    assert [step["step"] for step in job.events("step") if "expert_loads" in step] == [1, 3]
    (name,) = job.events("step")[-1]["expert_layers"]
    assert name.startswith("layer.1.")
    run([BRAID, "report", job.folder / "out"])
    assert name in (job.folder / "out/report.html").read_text()
    assert "model.experts was 6, and is now 8" in job.run(model=model, model__experts=8, status=2).stderr


def test_a_sequence_beyond_the_pretrained_context_is_warned_of_unless_positions_are_scaled(job):
    folder = make_small(job, "mixtral")
    edit(folder / "config.json", max_position_embeddings=8)
    settings = settings_for(job, folder, 140, LETTERS) | dict(model__sequence=16)
    assert "context length is 8" in job.run("eval", **settings).stderr
    assert "context length" not in job.run(**settings, model__rope_factor=2).stderr
