"""`model.add_tokens` against transformers' `add_tokens` and PEFT's `trainable_token_indices`."""

import json
import math
import shutil

import family_tokenizers
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from conftest import BRAID, long_case, long_test, run
from hub import ONE_RANK, assert_close, export, first_samples, load, loss_of
from small_models import edit, make_small
from with_peft import peft

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")

TOKENS = ["<tool>", "</tool>", 'a "Café"']
TEXT = 'The<tool>rope </tool> was a "Café"\n<tool></tool>'
RATE = 2**16
SGD = dict(optimizer=f"{{type='sgd', lr={RATE}}}")
VALIDATION = dict(data__validation="records.jsonl")
LORA = dict(lora="{rank=4, alpha=10}")


def make_model(job, name, spare=0):
    """A folder with a tokenizer, and the id of the first new token. The tables have `spare` more rows."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=family_tokenizers.phi3(job.corpus.read_text())[0],
        eos_token="<|endoftext|>",
        mask_token="<|end|>",
    )
    folder = make_small(job, name, dict(vocab_size=len(tokenizer) + spare))
    tokenizer.save_pretrained(folder)
    return folder, len(tokenizer)


def adding_job(job, folder, fields=("prompt", "completion")):
    """Every field of the three records has new tokens."""
    if json.loads((folder / "config.json").read_text())["model_type"] == "bert":
        fields = ["text"]
    text = " ".join(job.corpus.read_text().split())
    records = [
        {field: text[at * place :][: at // 20] + TEXT[at // 100 :] for place, field in enumerate(fields, 1)}
        for at in (100, 200, 300)
    ]
    (job.folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return ONE_RANK | dict(
        model=f"{{from='{folder}', sequence=64, dropout=0}}",
        model__add_tokens=json.dumps(TOKENS),
        data="{train='records.jsonl', pack=false, shuffle=false}",
        train="{steps=1, batch=3, precision='fp32', clip=0}",
        checkpoint="{}",
    )


def without_tokens(settings):
    return {key: value for key, value in settings.items() if key != "model__add_tokens"}


def grown(folder, first):
    """As transformers resizes it, but with no noise on the mean, and also in spare rows."""
    model = load(folder)[0]
    old = min(first, model.config.vocab_size)
    model.resize_token_embeddings(max(model.config.vocab_size, first + len(TOKENS)), mean_resizing=False)
    output = model.get_output_embeddings()
    with torch.no_grad():
        for table in (model.get_input_embeddings().weight, output.weight, output.bias):
            if table is not None:
                table[old : first + len(TOKENS)] = table[:old].mean(0)
    return model


def first_loss(job):
    return pytest.approx(job.events("step")[0]["loss"], rel=1e-5)


def evaluated(job, settings, *flags):
    return json.loads(run([*job.command("eval", **settings), "--json", *flags]).stdout)["loss"]


@pytest.mark.parametrize(
    ("name", "spare", "freeze"),
    [
        ("llama-3.1", 1, []),
        ("gpt2", 9, ["*"]),
        ("bert-untied", 0, ["embedding.tokens.*", "head.output.weight"]),
        long_case("llama-3.1", 0, ["head.*"]),
        # Its tokenizer has a token that it has no row for.
        long_case("gemma3", -1, ["*"]),
        long_case("t5", 9, ["embedding.*"]),
    ],
)
def test_loss_and_gradients_equal_those_of_a_resized_model(job, name, spare, freeze):
    """One step of plain SGD, at so large a rate that it shows the gradients."""
    folder, first = make_model(job, name, spare)
    settings = adding_job(job, folder) | dict(model__freeze=json.dumps(freeze))
    batch = first_samples(job, 3, **settings)
    assert set(range(first, first + 3)) <= set(batch["tokens"].flatten().tolist())
    job.run(**settings, **SGD)
    model, after = grown(folder, first), load(export(job))[0]
    loss = loss_of(model, batch)
    loss.backward()
    assert loss.item() == first_loss(job)
    assert after.config.vocab_size == first + max(spare, 3)

    is_new = torch.arange(after.config.vocab_size).sub(first + 1).abs() <= 1
    frozen = {"input": freeze not in ([], ["head.*"]), "output": bool(freeze)}
    for side, is_frozen in frozen.items():
        before, now = (getattr(each, f"get_{side}_embeddings")().weight for each in (model, after))
        change = (before - now).detach() / RATE
        assert_close({side: change[is_new]}, {side: before.grad[is_new]}, 1e-4)
        if is_frozen:
            assert change[~is_new].abs().max() < 1e-12
        else:
            assert_close({side: change}, {side: before.grad}, 1e-4)


@pytest.mark.parametrize(
    ("name", "spare"), [("llama-3.1", 0), long_case("gemma2", 9), long_case("opt", 0), long_case("t5", 9)]
)
def test_loss_and_gradients_from_an_adapter_with_tokens_equal_pefts(job, name, spare):
    folder, first = make_model(job, name, spare)
    ids = list(range(first, first + 3))
    indices = dict(embed_tokens=ids, lm_head=ids) if name == "llama-3.1" else ids
    config = peft.LoraConfig(r=5, target_modules="all-linear", trainable_token_indices=indices)
    model = peft.get_peft_model(grown(folder, first), config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * torch.randn_like(weight) / 10
    model.save_pretrained(job.folder / "adapter", save_embedding_layers=False)
    settings = adding_job(job, folder) | dict(lora="{from='adapter'}")
    job.run(**settings, **SGD)
    loss = loss_of(model, first_samples(job, 3, **settings))
    loss.backward()
    assert loss.item() == first_loss(job)

    after = peft.PeftModel.from_pretrained(grown(folder, first), export(job, "new", "--adapter"))
    before = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    ours = {name: (weight - after.get_parameter(name)).detach() / RATE for name, weight in before.items()}
    for kind in ("lora_", "trainable_tokens"):
        assert_close(ours, {name: weight.grad for name, weight in before.items() if kind in name}, 1e-4)


@pytest.mark.parametrize(("name", "spare"), [("qwen2", 0), long_case("llama-3.1", 9), long_case("gpt2", 0)])
def test_a_lora_job_resumes_under_another_plan_and_exports_what_it_trained(job, name, spare):
    folder, first = make_model(job, name, spare)
    settings = adding_job(job, folder) | LORA | VALIDATION | dict(optimizer="{lr=0.02}", train__steps=3)
    batch = first_samples(job, 3, **settings)
    job.run("train", "launch", 4, **settings | dict(parallel="{data=2, tensor=2, zero=3}"))
    assert loss_of(grown(folder, first), batch).item() == first_loss(job)
    adapter, merged = export(job, "adapter", "--adapter"), export(job, "merged")
    shard_bytes = sum(path.stat().st_size for path in job.folder.glob("out/checkpoints/step-*3/shard-*"))
    assert shard_bytes < (merged / "model.safetensors").stat().st_size
    sample = [BRAID, "sample", "--prompt", TEXT, "--tokens", "1", "--temperature", "0", job.folder / "out"]
    assert run(sample).stdout.count("<tool>") >= 2

    changed = dict(model__add_tokens=json.dumps(TOKENS[::-1]), train__steps=4)
    assert "a change of model.add_tokens" in job.run(**settings | changed, status=2).stderr
    # Every step has the same batch, so the next one's loss is that of the exports.
    job.run(**settings | dict(train__steps=4))
    last = pytest.approx(job.events("step")[3]["loss"], rel=1e-5)
    assert loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval(), batch).item() == last
    assert loss_of(load(merged)[0], batch).item() == last
    assert evaluated(job, settings, "--model", merged) == last
    assert evaluated(job, without_tokens(settings), "--model", adapter) == last

    job.run(**without_tokens(settings) | dict(lora="{from='adapter'}", output__dir="next"))
    assert job.events("step", "next")[0]["loss"] == last
    other = changed | dict(lora="{from='adapter'}")
    assert "model.add_tokens gives others" in job.run(**settings | other, status=2).stderr


@long_test
def test_plans_that_divide_the_vocabulary_agree(job):
    """Only the second of three tensor ranks has the new tokens' logits."""
    settings = adding_job(job, make_model(job, "gpt2", spare=250)[0]) | LORA
    del settings["parallel"]
    result = run([*job.command("verify", "launch", 3, **settings), "--trials", "1", "--seed", "4"])
    assert "start on  data 1 x tensor 3" in result.stdout.split("In fp32")[0]


@long_test
def test_a_job_starts_from_a_checkpoint_with_the_same_tokens(job):
    folder, _ = make_model(job, "llama-3.1")
    plain = adding_job(job, folder) | VALIDATION | dict(optimizer="{lr=0.02}")
    job.run(**plain)
    trained = job.events("eval")[-1]["loss"]
    # The new rows of a frozen table start from those that the first job has trained.
    frozen = plain | dict(model__weights="out/checkpoints", model__freeze="*", output__dir="second")
    job.run(**frozen)
    assert job.events("step", "second")[0]["loss"] == pytest.approx(trained, rel=1e-5)

    third = dict(model__weights="second/checkpoints", output__dir="third")
    assert "keep that table frozen" in job.run(**plain | third, status=2).stderr
    more = dict(model__add_tokens=json.dumps([*TOKENS, "<more>"]))
    assert "To add tokens to a checkpoint" in job.run(**frozen | third | more, status=2).stderr

    # DPO's reference is the start, with the rows of the second job.
    dpo = adding_job(job, folder, ["prompt", "chosen", "rejected"]) | dict(train__objective="dpo")
    job.run(**dpo | third, model__freeze="*")
    assert job.events("step", "third")[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)


def test_dpos_reference_under_lora_has_the_first_rows(job):
    """Only the new rows train, so the reference would equal the model if it used them."""
    settings = (
        adding_job(job, make_model(job, "gpt2")[0], ["prompt", "chosen", "rejected"]) | LORA | VALIDATION
    )
    settings |= dict(model__freeze="*.lora_?", train__objective="dpo", train__steps=2, optimizer="{lr=0.02}")
    job.run(**settings)
    first, second = (step["loss"] for step in job.events("step"))
    assert first == pytest.approx(math.log(2), rel=1e-5)
    assert second < first - 0.01
    # An evaluation computes the reference again, from the trained checkpoint.
    assert evaluated(job, settings) == pytest.approx(job.events("eval")[-1]["loss"], rel=1e-5)


def write_tokenizer(job, kind):
    text, folder = job.corpus.read_text(), job.folder / "tokenizer"
    folder.mkdir()
    if kind == "tokenizer.json":
        family_tokenizers.phi3(text)[0].save(str(folder / kind))
    elif kind == "vocab.json":
        family_tokenizers.phi4_mini(text)[0].model.save(str(folder))
    elif kind == "vocab.txt":
        words = tokenizers.BertWordPieceTokenizer()
        words.train_from_iterator([text], show_progress=False)
        words.save_model(str(folder))
    else:
        options = dict(vocab_size=400, byte_fallback=True, model_type="bpe", minloglevel=2)
        sentencepiece.SentencePieceTrainer.train(
            input=job.corpus, model_prefix=folder / "tokenizer", **options
        )
    return folder


@pytest.mark.parametrize("kind", ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"])
def test_each_kind_of_tokenizer_gains_the_tokens_and_exports_them(job, kind):
    (job.folder / "text.jsonl").write_text(json.dumps(dict(text=TEXT)) + "\n")
    settings = ONE_RANK | dict(
        model="{family='gpt2', layers=1, hidden=8, heads=1, sequence=64}",
        data=f"{{train='text.jsonl', pack=false, tokenizer='{write_tokenizer(job, kind)}', end_token=1}}",
        train="{steps=1, batch=1}",
        checkpoint="{}",
    )
    # This fills the token cache, which the job must not use.
    (plain,) = job.samples(1, **settings)
    settings["model__add_tokens"] = json.dumps(TOKENS)
    (sample,) = job.samples(1, **settings)
    job.run(**settings)
    shutil.rmtree(job.folder / "tokenizer")
    folder = export(job)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    first = json.loads((folder / "config.json").read_text())["vocab_size"] - 3
    assert [token - first for token in ids if token >= first] == [0, 1, 2, 0, 1]
    assert max(plain["tokens"]) < first
    start = sample["tokens"].index(ids[0])
    assert sample["tokens"][start : start + len(ids)] == ids
    if kind != "tokenizer.model":
        alone = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        assert alone.encode(TEXT, add_special_tokens=False).ids == ids


def test_tokens_that_cannot_be_added_are_refused_with_the_cause(job):
    assert "the job has no tokenizer" in job.run(model__add_tokens="['<a>']", status=2).stderr
    image_model = dict(model="{family='wideresnet', depth=10, width=1, classes=2, add_tokens=['<a>']}")
    assert "only to Braid's text models" in job.run(**image_model, status=2).stderr
    folder, first = make_model(job, "gpt2")
    settings = adding_job(job, folder)
    for tokens, cause in [
        (["<a>", "<|user|>"], f'already has "<|user|>", as token {first - 3}'),
        (["<a>", "<a>"], '"<a>" twice'),
        ([""], "1 to 200 bytes, and one has 0"),
        (["a" * 201], "and one has 201"),
        (["a"] * 16385, "at most 16384"),
        ([1], "a list of names"),
    ]:
        assert cause in job.run(**settings | dict(model__add_tokens=json.dumps(tokens)), status=2).stderr


def test_an_adapter_whose_tokens_do_not_fit_is_refused_with_the_cause(job):
    folder, first = make_model(job, "gpt2")
    job.run(**adding_job(job, folder), **LORA)
    adapter = export(job, "adapter", "--adapter")
    settings = without_tokens(adding_job(job, folder)) | dict(lora="{from='adapter'}", output__dir="next")

    def refusal(**changes):
        return job.run(**settings | changes, status=2).stderr

    assert "this tokenizer has it already" in refusal(data__tokenizer=adapter)
    assert "the job has no tokenizer" in refusal(data__tokenizer="bytes")
    assert "model.add_tokens gives others" in refusal(model__add_tokens='["<other>"]')
    for indices, cause in [
        ([first, first + 2], "consecutive ids"),
        (dict(wte=[first], lm_head=[first + 1]), "the same in each layer"),
        ([5, 6, 7], f"its tokenizer ends at {first + 2}"),
    ]:
        edit(adapter / "adapter_config.json", trainable_token_indices=indices)
        assert cause in refusal()
    (adapter / "tokenizer.json").unlink()
    assert "but no tokenizer" in refusal()
