"""Each text family against transformers, through a folder in and a folder out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from conftest import BRAID, IS_LONG, long_test, on_nodes, run
from hub import assert_close, download, export, first_samples, load, loss_of
from safetensors.torch import load_file, save_file
from small_models import SMALL, compare_with_transformers, make_small, settings_for

# Every family is also compared with random weights. These add what only real folders show.
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
if IS_LONG:
    REAL += [
        "google-t5/t5-small",
        "distilbert/distilgpt2",
        "EleutherAI/gpt-neo-125m",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "google/flan-t5-small",
    ]


@pytest.mark.parametrize("name", SMALL)
def test_loss_and_every_gradient_equal_transformers_with_padding(job, name):
    folder = make_small(job, name, max_shard_size="40KB")
    compare_with_transformers(job, folder, settings_for(job, folder, 140, (111, 60, 9)))


@pytest.mark.parametrize("name", REAL)
def test_loss_and_every_gradient_of_pretrained_models_equal_transformers(job, name, real_weights):
    folder = Path(download(name))
    worst = compare_with_transformers(job, folder, settings_for(job, folder, 72, (200, 90, 24)))
    real_weights(f"{name}: gradients within {worst:.0e} of transformers'")


@long_test
def test_a_real_model_fine_tuned_on_four_ranks_exports_with_its_validation_loss(
    job, shared_data, real_weights
):
    folder = Path(download("distilbert/distilgpt2"))
    text = shared_data / "shakespeare.txt"
    job.run(
        via="launch",
        ranks=4,
        model=f"{{from='{folder}', sequence=64}}",
        data=f"{{format='text', train='{text}', validation=0.1}}",
        train="{steps=3, batch=4, precision='fp32', eval_samples=8}",
        optimizer__lr=1e-4,
        parallel="{data=1, tensor=2, pipeline=2, zero=0, micro_batch=2, recompute=0}",
        checkpoint="{}",
    )
    exported = export(job)
    tokens = transformers.AutoTokenizer.from_pretrained(exported)(text.read_text(), verbose=False).input_ids
    held_out = torch.tensor(tokens[int(len(tokens) * 0.9) :][: 8 * 64 + 1])
    batch = dict(tokens=held_out[:-1].view(8, 64), targets=held_out[1:].view(8, 64))
    with torch.no_grad():
        before, after = (loss_of(load(each)[0], batch).item() for each in (folder, exported))
    assert job.events("eval")[-1]["loss"] == pytest.approx(after, rel=1e-5)
    assert after < before - 0.1
    real_weights(f"distilbert/distilgpt2: fine-tuned from a validation loss of {before:.4f} to {after:.4f}")

    prompt = "ROMEO:\nWhat light"
    greedy = ["--prompt", prompt, "--tokens", "6", "--temperature", "0"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    written = load(exported)[0].generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, do_sample=False
    )
    assert (
        run([BRAID, "sample", job.folder / "out/checkpoints", *greedy]).stdout
        == tokenizer.decode(written[0]) + "\n"
    )
    for large in ("out", "export"):
        shutil.rmtree(job.folder / large)


@pytest.mark.parametrize(
    ("name", "plan"), [("gpt2", "data=2, tensor=2, pipeline=1"), ("t5", "data=3, tensor=1, pipeline=2")]
)
def test_ranks_that_each_read_their_part_export_the_same_weights(job, name, plan):
    folder = make_small(job, name)
    settings = settings_for(job, folder, 140, (111, 60, 9))
    settings["parallel"] = f"{{{plan}, zero=3, micro_batch=1, recompute=0}}"
    job.run(via="launch", ranks=4 if name == "gpt2" else 6, **settings, optimizer__lr=0)
    before = dict(load(folder)[0].named_parameters())
    narrow = export(job, "narrow", "--precision", "bf16", "--shard-size", "20KB")
    assert len(list(narrow.glob("model-*.safetensors"))) > 3
    for key, weight in load(narrow)[0].named_parameters():
        assert torch.equal(weight, before[key].bfloat16().float()), key
    assert transformers.AutoTokenizer.from_pretrained(narrow)("aé").input_ids == list("aé".encode())


def test_an_untied_t5_that_scales_its_output_exports_with_its_loss(job):
    settings = settings_for(job, make_small(job, "t5"), 140, (111, 60, 9)) | dict(model__tie_embeddings=False)
    job.run(**settings, optimizer="{type='sgd', lr=0.1}")
    exported = export(job)
    assert not json.loads((exported / "config.json").read_text())["tie_word_embeddings"]
    loss = loss_of(load(exported)[0], first_samples(job, 3, **settings))
    job.run(**settings, optimizer="{type='sgd', lr=0.1}", train__steps=2)
    assert job.events("step")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_an_export_of_a_mix_has_its_tokenizer_and_the_jobs_end_token(job):
    settings = settings_for(job, make_small(job, "gpt2"), 140, (111, 60, 9))
    settings["data"] = "{format='jsonl', end_token=7, mix=[{train='records.jsonl'}, {train='records.jsonl'}]}"
    job.run(**settings)
    exported = export(job)
    assert transformers.AutoTokenizer.from_pretrained(exported)("aé").input_ids == list("aé".encode())
    assert load(exported)[0].generation_config.eos_token_id == 7


def test_a_layer_that_the_folders_family_lacks_is_named(job):
    settings = settings_for(job, make_small(job, "gpt2"), 140, (111, 60, 9))
    errors = job.run(**settings, model__activation="swiglu", status=2).stderr
    assert "mlp.gate, but transformers' gpt2 has no such layer" in errors


def test_an_export_takes_any_kept_step_from_private_disks_and_replaces_nothing(job):
    job.run(
        nodes="ab",
        checkpoint__every=2,
        checkpoint__replicas=1,
        train__steps=4,
        parallel__zero=3,
        parallel__data=2,
    )
    job.run(output__dir="plain", checkpoint__dir="out/checkpoints", train__steps=2)
    expected = load_file(export(job, "expected", "--precision", "fp64") / "model.safetensors")
    words = [job.folder / "gathered", "--step", "2", "--precision", "fp64"]
    run(on_nodes("ab", lambda node: ["checkpoint", "export", job.folder / node, *words]))
    assert_close(load_file(job.folder / "gathered/model.safetensors"), expected, 1e-9)

    command = [BRAID, "checkpoint", "export", job.folder / "out/checkpoints"]
    assert "replaces nothing" in run([*command, job.folder / "gathered"], status=2).stderr
    assert "only step-00000002" in run([*command, job.folder / "new", "--step", "3"], status=2).stderr
    assert not list(job.folder.glob("new*"))


def test_unsupported_settings_are_refused_by_name(job):
    folder = make_small(job, "qwen2")
    settings = settings_for(job, folder, 140, (111, 60, 9))
    config = json.loads((folder / "config.json").read_text())

    def refusal(**more):
        return job.run(**settings, **more, status=2).stderr

    for key, value, words in [
        ("model_type", "falcon", '"falcon"'),
        ("architectures", ["Qwen2ForSequenceClassification"], "Qwen2ForSequenceClassification"),
        ("rope_parameters", dict(rope_type="dynamic", factor=2), '"dynamic"'),
        ("use_sliding_window", True, "use_sliding_window"),
        ("quantization_config", dict(bits=4), "quantization_config"),
        ("hidden_act", "mish", '"mish"'),
        ("num_hidden_layers", "2", "num_hidden_layers"),
        ("intermediate_size", 64, "[70, 48], but the model needs [64, 48]"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        assert words in refusal()
    (folder / "config.json").write_text(json.dumps(config))
    assert "has no tensor model.layers.2." in refusal(model__layers=3)

    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {"lm_head.weight": torch.ones(272, 48)}, folder / "whole")
    (folder / "whole").rename(weights)
    assert "set model.tie_embeddings = false" in refusal()
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(weights).items()}, folder / "whole")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "model.safetensors is damaged" in refusal()
    (folder / "whole").rename(weights)
    assert "as I8" in refusal()
    weights.rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin is a pickle" in refusal()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../job.toml"}}')
    assert "must lie in its own folder" in refusal()


def test_a_resume_refuses_other_base_weights_and_takes_the_same_from_another_path(job):
    model = make_small(job, "gpt2")
    job.file.write_text('[data]\nformat = "synthetic"\n[train]\nbatch = 2\n[output]\ndir = "out"\n')
    settings = dict(model__sequence=8, train__steps=2)
    (model / "model.safetensors").chmod(0o600)
    job.run(model__from=model, **settings | dict(train__steps=1))
    assert {path.stat().st_mode & 0o777 for path in job.folder.glob("out/checkpoints/step-*/*")} == {0o600}

    other = shutil.copytree(model, job.folder / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["transformer.wte.weight"][100, 7] += 1
    save_file(tensors, other / "model.safetensors")
    errors = job.run(model__from=other, status=2, **settings).stderr
    assert all(words in errors for words in ("other weights", "--restart", "output.dir"))
    (other / "model.safetensors").write_text("cut short")
    assert "model.safetensors" in job.run(model__from=other, status=2, **settings).stderr

    job.run(via="launch", ranks=2, model__from=model.rename(job.folder / "moved"), **settings)
    assert job.steps("resume") == [1]
