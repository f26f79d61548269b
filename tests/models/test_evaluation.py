"""`braid eval` gives the loss of transformers, and of PEFT."""

import json
import math

import pytest
import torch
from conftest import long_case
from hub import first_samples, load, loss_of
from small_models import make_small, settings_for
from with_peft import peft


def evaluate(job, settings, *flags):
    settings = settings | dict(data__validation="records.jsonl", train__batch=2)
    return json.loads(job.run(" ".join(["eval --json", *map(str, flags)]), **settings).stdout)


@pytest.mark.parametrize("name", ["llama-3.1", long_case("gpt2"), long_case("t5")])
def test_the_loss_of_a_folder_equals_transformers(job, name):
    folder = make_small(job, name)
    settings = settings_for(job, folder, 40, (36, 20, 8))
    batch = first_samples(job, 3, **settings)
    expected = loss_of(load(folder)[0], batch).item()
    found = evaluate(job, settings)
    assert (found["loss"], found["perplexity"]) == pytest.approx((expected, math.exp(expected)), rel=1e-5)
    assert (found["model"], found["tokens"]) == (str(folder), (batch["targets"] >= 0).sum())

    other = folder.rename(job.folder / "other")
    make_small(job, "t5" if name == "t5" else "qwen2")
    assert evaluate(job, settings, "--model", other)["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_loss_of_an_adapter_equals_pefts(job):

    folder = make_small(job, "llama-3.1")
    settings = settings_for(job, folder, 40, (36, 20, 8))
    batch = first_samples(job, 3, **settings)
    model = load(folder)[0]
    without = loss_of(model, batch).item()
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=3, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    model.save_pretrained(job.folder / "adapter")
    expected = loss_of(model, batch).item()
    assert expected != pytest.approx(without, rel=1e-3)
    assert evaluate(job, settings, "--model", job.folder / "adapter")["loss"] == pytest.approx(
        expected, rel=1e-5
    )
