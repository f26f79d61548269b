"""LoRA against PEFT: losses, gradients, and adapters that cross in both directions."""

import dataclasses
import json

import pytest
import torch
from conftest import BRAID, IS_LONG, long_case, run
from hub import assert_close, export, first_samples, load, loss_of
from safetensors.torch import load_file, save_file
from small_models import edit, make_small, settings_for
from with_peft import peft

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")


def make_adapter(job, folder, **options):
    """No B is zero, as otherwise no A would have a gradient."""
    config = peft.LoraConfig(**dict(r=5, lora_alpha=12, target_modules="all-linear") | options)
    model = peft.get_peft_model(load(folder)[0], config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
    model.save_pretrained(job.folder / "adapter")
    return model.eval()


def adapter_weights(model):
    return {name: weight for name, weight in model.named_parameters() if ".lora_" in name}


def job_on(job, folder):
    return settings_for(job, folder, 40, (60, 20, 9))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-3.1", {}),
        ("gpt2", dict(use_rslora=True)),
        ("t5", dict(target_modules=r".*decoder.*Attention\.(q|v)|.*wo", exclude_modules=r".*block\.1\..*wo")),
        # PEFT ignores the name that Phi-3 lacks.
        ("phi3", dict(target_modules=["qkv_proj", "gate_up_proj", "q_proj"], layers_to_transform=1)),
        long_case("bert-untied", {}),
        long_case("roberta", dict(target_modules=["query", "output.dense"], layers_to_transform=[0])),
        long_case("opt-350m", {}),
        long_case("gpt_neo", {}),
        long_case("qwen2", dict(target_modules=["v_proj"], layers_to_transform=[1], layers_pattern="layers")),
        long_case("qwen3", {}),
        long_case("gemma2", {}),
        long_case("gemma3", {}),
        long_case("granite", {}),
        ("mixtral", dict(target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])),
        long_case("qwen3-moe", dict(target_modules=["q_proj", "v_proj"])),
        long_case("granitemoe", dict(target_modules=["q_proj", "o_proj"])),
    ],
)
def test_loss_and_every_adapter_gradient_equal_pefts(job, name, options):
    """One step of plain SGD from PEFT's adapter, at so large a rate that it shows the gradients."""
    rate = 2**16
    folder = make_small(job, name)
    model = make_adapter(job, folder, **options)
    settings = job_on(job, folder) | dict(lora="{from='adapter'}")
    job.run(**settings, optimizer=f"{{type='sgd', lr={rate}}}")
    loss = loss_of(model, first_samples(job, 3, **settings))
    loss.backward()
    assert job.events("step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)

    after = adapter_weights(peft.PeftModel.from_pretrained(load(folder)[0], export(job, "new", "--adapter")))
    before = adapter_weights(model)
    assert after.keys() == before.keys()
    with torch.no_grad():
        ours = {name: (weight - after[name]) / rate for name, weight in before.items()}
    assert_close(ours, {name: weight.grad for name, weight in before.items()}, 1e-4)


@pytest.mark.parametrize("name", ["gpt2", long_case("qwen2")])
def test_a_new_adapter_starts_at_the_base_model_and_exports_as_what_was_trained(job, name):
    folder = make_small(job, name)
    settings = job_on(job, folder) | dict(lora="{rank=4, alpha=10}", optimizer="{lr=0.02}", train__steps=4)
    batch = first_samples(job, 3, **settings)
    job.run(**settings)
    adapter, merged = export(job, "adapter", "--adapter"), export(job, "merged")
    assert {path.name for path in adapter.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    sample = [BRAID, "sample", job.folder / "out", "--prompt", "The", "--tokens", "2", "--temperature", "0"]
    # Every step has the same batch, so the next one's loss is that of the exports.
    job.run(**settings | dict(train__steps=5))
    first, *_, last = (step["loss"] for step in job.events("step"))
    assert last < 0.95 * first
    assert loss_of(load(folder)[0], batch).item() == pytest.approx(first, rel=1e-5)
    # This class finds the base model by the name in the adapter's config.
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval()
    assert loss_of(loaded, batch).item() == pytest.approx(last, rel=1e-5)
    model, unexpected_keys = load(merged)
    assert not unexpected_keys
    assert loss_of(model, batch).item() == pytest.approx(last, rel=1e-5)

    text = run(sample).stdout
    folder.rename(job.folder / "moved")
    assert "--base" in run(sample, status=2).stderr
    assert run([*sample, "--base", job.folder / "moved"]).stdout == text
    export(job, "without-the-base", "--adapter")


def test_ranks_load_their_parts_of_an_adapter(job):
    folder = make_small(job, "gpt2")
    model = make_adapter(job, folder)
    settings = job_on(job, folder) | dict(lora="{from='adapter', rank=5, targets='all-linear'}")
    job.run("train", "launch", 4, **settings, parallel__data=2, parallel__tensor=2, parallel__zero=3)
    loss = loss_of(model, first_samples(job, 3, **settings))
    assert job.events("step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [("gpt2", ".transformer.h.", ".h."), long_case("gemma3", ".layers.", ".language_model.layers.")],
)
def test_an_adapter_may_have_been_trained_on_another_class_of_the_model(job, name, usual, other):
    folder = make_small(job, name)
    model = make_adapter(job, folder)
    weights = job.folder / "adapter/adapter_model.safetensors"
    tensors = load_file(weights)
    assert all(usual in key for key in tensors)
    save_file({key.replace(usual, other): tensor.clone() for key, tensor in tensors.items()}, weights)
    settings = job_on(job, folder) | dict(lora="{from='adapter'}")
    job.run(**settings)
    loss = loss_of(model, first_samples(job, 3, **settings))
    assert job.events("step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(job):
    folder = make_small(job, "llama-3.1")
    make_adapter(job, folder, target_modules=["q_proj", "v_proj"])
    settings = job_on(job, folder) | dict(lora="{from='adapter'}")
    config, weights = (
        job.folder / "adapter/adapter_config.json",
        job.folder / "adapter/adapter_model.safetensors",
    )
    text, tensors = config.read_text(), load_file(weights)

    def refusal(**changes):
        return job.run(**settings | changes, status=2).stderr

    assert "lora.rank is 6, but the adapter" in refusal(lora__rank=6)
    assert "lora.alpha is 6, but the adapter" in refusal(lora__alpha=6)
    assert '["q_proj", "v_proj"]; remove it' in refusal(lora__targets="all-linear")
    assert "in the shape [16, 5], but the model needs [24, 5]" in refusal(model__kv_heads=3)
    assert "has no tensor base_model.model.model.layers.2." in refusal(model__layers=3)
    assert "and 3 more, for which the model has no place" in refusal(model__layers=1)
    for keys, cause in [
        (dict(target_modules=["c_attn"]), "selects none of the model's layers"),
        (dict(target_modules=["q_proj", "embed_tokens"]), "only linear layers"),
        (dict(use_dora=True), "use_dora is true, but Braid does not support"),
        (dict(peft_type="IA3"), "peft_type"),
    ]:
        edit(config, **keys)
        assert cause in refusal()
        config.write_text(text)

    job.run(**settings)
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, weights)
    assert "another start than the adapter in lora.from" in refusal(train__steps=2)
    weights.rename(weights.with_suffix(".bin"))
    assert "adapter_model.bin is a pickle" in refusal()
    job.run(**settings | dict(lora="{rank=5, alpha=12, targets=['v_proj', 'q_proj']}", train__steps=2))
    assert job.steps("step") == [1, 2]


def test_every_option_of_pefts_config_is_followed_or_refused(job):
    """A new option of PEFT's must be refused when it is set, unless it is listed here."""
    accepted = """
        r lora_alpha lora_dropout use_rslora target_modules exclude_modules layers_to_transform layers_pattern
        auto_mapping peft_version base_model_name_or_path revision inference_mode fan_in_fan_out
        runtime_config megatron_core qalora_group_size ensure_weight_tying
        loftq_config eva_config corda_config astra_config lora_ga_config
    """
    (job.folder / "adapter").mkdir()
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    for option in sorted(options - set(accepted.split()))[:: 1 if IS_LONG else 4]:
        config = dict(peft_type="LORA", target_modules=["c_attn"]) | {option: {"c_attn": 3}}
        (job.folder / "adapter/adapter_config.json").write_text(json.dumps(config))
        assert f"adapter_config.json: {option}" in job.run(lora__from="adapter", status=2).stderr


def test_only_a_job_with_lora_has_an_adapter_to_export(job):
    job.run(train__steps=1, model__freeze="['layer.*']")
    command = [BRAID, "checkpoint", "export", job.folder / "out", job.folder / "adapter", "--adapter"]
    assert "no [lora] table" in run(command, status=2).stderr
    assert not (job.folder / "adapter").exists()


def test_an_adapter_of_the_dense_layers_among_experts_loads_in_peft(job):
    folder = make_small(job, "qwen3-moe")
    settings = job_on(job, folder) | dict(lora="{targets=['gate_proj', 'q_proj']}", optimizer__lr=0.1)
    job.run(**settings)
    adapted = peft.PeftModel.from_pretrained(load(folder)[0], export(job, "new", "--adapter")).eval()
    assert len(adapter_weights(adapted)) == 2 * (4 + 6)
    batch = first_samples(job, 3, **settings)
    assert loss_of(adapted, batch).item() == pytest.approx(
        loss_of(load(export(job))[0], batch).item(), rel=1e-5
    )
