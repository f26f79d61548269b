"""LoRA on imported models against PEFT, and their way back to transformers."""

import importlib
import json
import logging

import pytest
import torch
import transformers
from architectures import save_model
from braid.__main__ import main
from conftest import BRAID, references, run
from job_modules import (
    PLAIN_SGD,
    Classifier,
    Decoder,
    assert_same_state,
    export_run,
    first_batch,
    take_sgd_step,
    use_classifier,
    use_model,
)
from safetensors.torch import load_file

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")


@pytest.fixture(scope="module")
def peft():
    references()
    return importlib.import_module("peft")


def with_adapter(peft, module, folder, **options):
    """No B is zero, as otherwise no A would have a gradient."""
    model = peft.get_peft_model(module, peft.LoraConfig(r=3, lora_alpha=5, **options)).double()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "modules_to_save" in name:
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def assert_adapter_equals(peft, model, folder):
    theirs = peft.get_peft_model_state_dict(model)
    assert_same_state(load_file(folder / "adapter_model.safetensors"), theirs)


def test_a_step_from_pefts_adapter_trains_the_head_too_and_goes_back(job, peft):
    use_classifier(job, Classifier().double().export(job.folder / "model"))
    options = dict(target_modules=["hidden"], modules_to_save=["fc", "second"])
    model = with_adapter(peft, Classifier().double(), job.folder / "adapter", **options)
    job.run(**PLAIN_SGD, lora__from="adapter")

    take_sgd_step(model, model.loss(first_batch(job)))
    folder = export_run(job, "trained", "--adapter")
    assert_adapter_equals(peft, model, folder)
    assert_adapter_equals(peft, peft.PeftModel.from_pretrained(Classifier().double(), folder), folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(job.folder / "model")

    # Braid's LoRA freezes BatchNorm's statistics too.
    model.norm.reset_running_stats()
    assert_same_state(load_file(export_run(job) / "model.safetensors"), model.merge_and_unload().state_dict())


def test_a_frozen_head_from_an_adapter_is_kept_in_the_checkpoint(job, peft):
    use_classifier(job, Classifier().double().export(job.folder / "model"))
    options = dict(target_modules=["hidden"], modules_to_save=["fc"])
    model = with_adapter(peft, Classifier().double(), job.folder / "adapter", **options)
    job.run(lora__from="adapter", model__freeze="['fc.*']")
    exported = load_file(export_run(job) / "model.safetensors")
    assert torch.equal(exported["fc.weight"], model.fc.modules_to_save["default"].weight)


def test_all_linear_adapts_a_transposed_stack_once_and_not_the_tied_head(job):
    use_model(job, Decoder().double().export(job.folder / "model"))
    job.run(lora__rank=2, lora__alpha=6, optimizer__lr=0.1)
    adapter = load_file(export_run(job, "adapter", "--adapter") / "adapter_model.safetensors")
    config = json.loads((job.folder / "adapter/adapter_config.json").read_text())
    assert config["target_modules"] == ["down", "out", "qkv", "up"] and config["fan_in_fan_out"]
    assert config["task_type"] is None and len(adapter) == 2 * 4 * 2

    a, b = (adapter[f"base_model.model.layers.1.qkv.lora_{factor}.weight"] for factor in "AB")
    merged = load_file(export_run(job) / "model.safetensors")["layers.1.qkv.weight"]
    assert b.abs().min() > 0
    torch.testing.assert_close(merged, Decoder().double().layers[1].qkv.weight + 3 * (b @ a).T)

    for settings, words in [
        (dict(lora__targets="['head']"), "none whose weight is tied"),
        (dict(lora__modules_to_save="['head']"), "is tied to"),
        (dict(lora__modules_to_save="['layers.0.nrom']"), 'did you mean "layers.0.norm"?'),
        (dict(lora__modules_to_save="['norm']", train__objective="dpo"), "no module may train in full"),
    ]:
        assert words in job.run(**settings, status=2).stderr


def test_multihead_attention_is_adapted_by_name_and_only_exported_merged(job):
    class Attending(Classifier):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, images):
            x = self.second(self.norm(self.first(images))).flatten(2).transpose(1, 2)
            return self.fc(self.hidden(self.attention(x, x, x, need_weights=False)[0].mean(1)))

    module = Attending().double()
    use_classifier(job, module.export(job.folder / "model"))
    job.run(lora__targets="['in_proj_weight', 'out_proj']")
    merged = load_file(export_run(job) / "model.safetensors")
    changed = {name for name, tensor in module.state_dict().items() if not torch.equal(merged[name], tensor)}
    assert changed == {"attention.in_proj_weight", "attention.out_proj.weight", "fc.weight", "fc.bias"}
    command = [BRAID, "checkpoint", "export", job.folder / "out", job.folder / "adapter", "--adapter"]
    assert "by leaving out --adapter" in run(command, status=2).stderr


@pytest.mark.parametrize(
    ("name", "loader"), [("bloom", "CausalLM"), ("distilbert", "SequenceClassification")]
)
def test_transformers_and_peft_load_the_exports_without_warnings(
    job, peft, caplog, monkeypatch, name, loader
):
    assert main(["import", str(save_model(name, job.folder / "source")), str(job.folder / "model")]) == 0
    use_model(job, "model", data='format = "synthetic"\nsamples = 16')
    job.run(lora__rank=2, optimizer__lr=0.1)
    merged, adapter = export_run(job), export_run(job, "adapter", "--adapter")

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    ours = getattr(transformers, f"AutoModelFor{loader}").from_pretrained(merged)
    assert ours.dtype == torch.float64
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    theirs = getattr(peft, f"AutoPeftModelFor{loader}").from_pretrained(adapter, dtype=torch.float64)
    assert_same_state(ours.state_dict(), theirs.merge_and_unload().state_dict(), 1e-6)
    base = load_file(job.folder / "model/model.safetensors")
    assert sum(not torch.equal(ours.state_dict()[key].float(), base[key]) for key in base) >= 8
