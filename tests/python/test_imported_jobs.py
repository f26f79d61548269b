"""An imported folder as `model.from`: training, checkpoints, the way back, and sampling."""

import json
import shlex
import shutil

import pytest
import torch
from conftest import BRAID, ROOT, run
from job_modules import (
    PLAIN_SGD,
    POSITIONS,
    Classifier,
    Decoder,
    assert_same_state,
    evaluate,
    export_run,
    first_batch,
    load_export,
    take_sgd_step,
    use_classifier,
    use_model,
)
from safetensors.torch import load_file

TENSOR_RANKS = dict(via="launch", ranks=2, parallel="{data=1, tensor=2, pipeline=1, zero=0, micro_batch=4}")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return Decoder().double().export(tmp_path_factory.mktemp("decoder") / "model")


@pytest.fixture(scope="module")
def summing_decoder(tmp_path_factory):
    return Decoder(sums=True).double().export(tmp_path_factory.mktemp("summing") / "model")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Classifier().double().export(tmp_path_factory.mktemp("classifier") / "model")


def test_a_decoders_step_on_tensor_ranks_is_pytorchs_and_its_export_is_a_model_again(job, decoder):
    use_model(job, decoder)
    printed = job.run(**TENSOR_RANKS, **PLAIN_SGD).stdout
    assert "Training Decoder (" in printed and "samples can be packed" in printed
    assert "tensor parallelism splits" in printed and "layers.*" in printed and "layers.1" not in printed

    module = Decoder().double()
    take_sgd_step(module, module.loss(first_batch(job)))
    folder = export_run(job)
    assert_same_state(load_file(folder / "model.safetensors"), module.state_dict())

    again = job.run(model__from=folder, output__dir="again", train__steps=1).stdout
    assert "no use" not in again
    assert job.losses("again")[0] == pytest.approx(module.loss(first_batch(job)).item(), rel=1e-9)


def test_a_classifier_comes_back_with_its_scalars_statistics_buffers_and_frozen_weights(job, classifier):
    use_classifier(job, shutil.copytree(classifier, job.folder / "model"))
    (job.folder / "model/preprocessor_config.json").write_text('{"do_resize": false}')
    job.run(**TENSOR_RANKS, **PLAIN_SGD, model__freeze="['hidden.*']")

    module = Classifier().double()
    module.hidden.requires_grad_(False)
    take_sgd_step(module, module.loss(first_batch(job)))
    module.norm.num_batches_tracked.zero_()
    assert_same_state(load_file(export_run(job) / "model.safetensors"), module.state_dict())
    assert (job.folder / "export/preprocessor_config.json").read_text() == '{"do_resize": false}'

    sharded = export_run(job, "sharded", "--precision", "bf16", "--shard-size", "300B")
    index = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    state = {name: load_file(sharded / file)[name] for name, file in index.items()}
    assert state["gain"].dtype == torch.bfloat16 and state["table"].dtype == torch.bool
    Classifier().load_state_dict(state, strict=True)


def test_keys_that_a_graph_fixes_are_refused(job, decoder, classifier):
    use_model(job, decoder)
    for settings, words in [
        (dict(model__layers=1), "model.layers is 1, but an imported model's graph fixes"),
        (dict(model__dropout=0.1), "export it again"),
        (dict(model__family="gpt2"), "is imported; remove it"),
        (dict(model__sequence=POSITIONS + 1), f"to {POSITIONS} positions"),
        (dict(model__norm_group=2), "Decoder has no BatchNorm"),
        (dict(model__add_tokens="['<a>']"), "resize_token_embeddings"),
        (dict(model__freeze="['layer.*']"), "layers.0.up.weight"),
        (dict(model__from=classifier), "the samples of Classifier have a fixed shape"),
    ]:
        assert words in job.run(**settings, status=2).stderr


def test_a_model_without_a_family_gets_the_command_that_imports_it(job):
    folder = job.folder / "Ann's model; $HOME"
    folder.mkdir()
    use_model(job, folder.name)

    def refusal(**config):
        (folder / "config.json").write_text(json.dumps(config))
        return job.run(status=2).stderr

    for config in [
        dict(model_type="gpt_neox"),
        dict(model_type="bert", architectures=["BertForSequenceClassification"]),
        dict(model_type="llama", hidden_act="mish"),
    ]:
        printed = refusal(**config)
        assert "set model.from to OUT" in printed
        assert shlex.split(printed.splitlines()[-1]) == [
            "python",
            "-m",
            "braid",
            "import",
            str(folder),
            "OUT",
        ]
    assert "python -m braid import" in run([BRAID, "sample", folder], status=2).stderr
    assert "import" not in refusal(model_type="llama", hidden_size="wide").replace(str(folder), "")
    assert "import" not in refusal(model_type="falcon", quantization_config={}).replace(str(folder), "")


def test_a_resume_takes_the_same_module_exported_again_and_refuses_another_graph(job, decoder):
    use_model(job, decoder)
    job.run()
    again = Decoder().double().export(job.folder / "again")
    assert "Resuming after step 2" in job.run(model__from="again", train__steps=3).stdout
    (again / "model.safetensors").unlink()
    assert "Resuming after step 3" in job.run(model__from="again", train__steps=4).stdout

    other = Decoder(dropout=0.5).double().export(job.folder / "other")
    refusal = job.run(model__from=other, train__steps=5, status=2).stderr
    assert "another graph.json in model.from" in refusal and "model.weights" in refusal
    started = job.run(model__from=other, model__weights="out/checkpoints", output__dir="next").stdout
    assert "starting from the weights of" in started


def test_a_checkpoint_is_evaluated_and_exported_without_the_folder(job, decoder, summing_decoder):
    use_model(job, shutil.copytree(decoder, job.folder / "model"))
    job.run()
    few = dict(train__eval_samples=4)
    own = evaluate(job, **few)
    shutil.rmtree(job.folder / "model")
    for model in (job.folder / "out", export_run(job)):
        assert evaluate(job, "--model", model, model__from=summing_decoder, **few) == pytest.approx(
            own, rel=1e-9
        )


def test_constants_too_large_for_a_checkpoint_are_found_in_the_folder(job, classifier):
    module = Classifier()
    module.table = torch.ones(49_000_000, dtype=torch.bool)
    use_classifier(job, module.export(job.folder / "model"))
    assert "too large for checkpoints to carry" in job.run().stdout
    assert sum(file.stat().st_size for file in job.folder.glob("out/checkpoints/*/*")) < 1_000_000

    moved = (job.folder / "model").rename(job.folder / "moved")
    command = [BRAID, "checkpoint", "export", job.folder / "out", job.folder / "export"]
    refusal = run([*command, "--base", classifier], status=2).stderr
    assert "has another graph or other constants" in refusal and "has no graph.json" in refusal
    module.table.zero_()
    assert load_export(module, export_run(job, "export", "--base", moved)).table.all()


@pytest.mark.parametrize("sums", [False, True])
def test_sampling_is_pytorchs_greedy_decoding_with_and_without_the_cache(job, decoder, summing_decoder, sums):
    use_model(job, summing_decoder if sums else decoder)
    printed = job.run(train__steps=40, optimizer__lr=0.02).stdout
    assert ("samples cannot be packed" in printed) == sums
    folder = export_run(job)
    module = load_export(Decoder(sums=sums).double(), folder)
    tokens = list(b"T")
    for _ in range(POSITIONS + 3):
        tokens.append(module(torch.tensor([tokens[-POSITIONS:]]))[0, -1].argmax().item())
    flags = ["--prompt", "T", "--temperature", "0", "--tokens", str(POSITIONS + 3)]
    for model in (job.folder / "out", folder):
        assert run([BRAID, "sample", model, *flags]).stdout == bytes(tokens).decode() + "\n"


def test_dpo_starts_at_its_reference_despite_dropout_and_needs_packing(job, summing_decoder):
    pairs = [dict(prompt=f"{number} is", chosen=" good", rejected=" not") for number in range(4)]
    (job.folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    folder = Decoder(dropout=0.5).export(job.folder / "model")
    use_model(job, folder, data='train = "pairs.jsonl"\nend_token = 10', model="")
    job.run(train__objective="dpo")
    assert job.losses()[0] == pytest.approx(torch.tensor(2.0).log().item(), rel=1e-6)
    for settings in (dict(train__objective="dpo"), dict(data__isolate_documents=True)):
        assert "can be packed" in job.run(model__from=summing_decoder, **settings, status=2).stderr


def test_a_plan_says_what_is_split_and_escapes_the_graphs_text(job, decoder):
    folder = shutil.copytree(decoder, job.folder / "model")
    graph = json.loads((folder / "graph.json").read_text())
    graph["replicated"] = [
        dict(name=f"layers.{layer}.gate", elements=100, reason=f"layers.{layer}.sort \x1b[2Jsorts it")
        for layer in range(2)
    ]
    (folder / "graph.json").write_text(json.dumps(graph))
    use_model(job, folder)
    cluster = ROOT / "examples/plan/cluster.toml"
    printed = run([*job.command("plan"), "--cluster", cluster]).stdout
    share = 200 / sum(weight.numel() for weight in Decoder().parameters())
    assert (
        f"it replicates layers.*.gate ({share:.1%} of all weights): layers.*.sort \\u001b[2Jsorts it."
        in printed
    )


def test_a_micro_batch_from_a_deepspeed_config_keeps_batch_norms_groups(job, classifier):
    use_model(job, classifier, data='format = "synthetic"', model="")
    (job.folder / "ds.json").write_text('{"train_batch_size": 32, "gradient_accumulation_steps": 8}')
    run([*job.command(), "--deepspeed-config", job.folder / "ds.json"])
    assert job.events("plan")[0]["plan"]["micro_batch"] == 16
