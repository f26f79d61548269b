"""What a checkpoint carries, and what an export keeps of the model that it came from."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from conftest import BRAID, ROOT, run
from hub import export, first_samples, load, loss_of
from safetensors.torch import load_file, save_file
from small_models import LLAMA_3, edit, make_small, settings_for

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = [dict(role="user", content="Who is it?")]


def save_tokenizer(job, folder, size=200, extra=(), **options):
    """Of Llama 2's kind, with a marker before each text."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    specials = ["</s>", "<unk>", "<other>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator([job.corpus.read_text(), "=()?"], trainer)
    tokenizer.add_tokens(list(extra))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", **options)
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.fixture
def base(job):
    """A model whose end tokens are not its template's end of turn, and a job that tunes it on one chat."""
    folder = make_small(job, "mistral")
    save_tokenizer(job, folder, chat_template=CHATML, padding_side="left")
    edit(folder / "config.json", eos_token_id=[0, 2], bos_token_id=9, a_key_of_its_own=5)
    edit(
        folder / "generation_config.json",
        eos_token_id=[0, 2],
        repetition_penalty=1.0,
        _from_model_config=False,
    )
    (job.folder / "chat.jsonl").write_text(
        json.dumps(dict(messages=[*QUESTION, dict(role="assistant", content="the mate")]))
    )
    job.file.write_text(
        '[model]\nfrom = "model"\nsequence = 40\n[data]\ntrain = "chat.jsonl"\n'
        '[train]\nsteps = 1\nbatch = 1\n[optimizer]\nlr = 0.01\n[output]\ndir = "out"\n'
    )
    return folder


def sample(job, *flags, status=0, folder="out"):
    words = ["--chat", "--prompt", QUESTION[0]["content"], "--temperature", "0", "--tokens", "30"]
    return run([BRAID, "sample", job.folder / folder, *words, *flags], status)


def test_a_checkpoint_alone_samples_and_exports_a_model_that_stops(job, base):
    job.run(via="launch", ranks=2, train__steps=40)
    source = {
        name: json.loads((base / name).read_text()) for name in ("config.json", "generation_config.json")
    }
    shutil.rmtree(base)
    assert sample(job).stdout.strip() == "the mate"

    exported = export(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    answer = load(exported)[0].generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.size(1) :]
    assert tokenizer.decode(answer).strip() == "the mate<|im_end|>"
    assert tokenizer.padding_side == "left"
    for name, config in source.items():
        assert (
            json.loads((exported / name).read_text()).items()
            >= (config | dict(eos_token_id=[0, 2, 4])).items()
        )


def test_an_export_changes_only_what_the_job_changed(job, base):
    job.run(data__train=job.corpus, model__layers=1, model__rope_theta=77)
    source = json.loads((base / "config.json").read_text())
    config = json.loads((export(job) / "config.json").read_text())
    assert {key for key in source if config.get(key) != source[key]} == {
        "num_hidden_layers",
        "rope_parameters",
    }
    assert load(job.folder / "export")[0].config.rope_parameters["rope_theta"] == 77


def test_a_mix_with_two_templates_needs_one_to_be_chosen(job, base):
    (job.folder / "other.jinja").write_text("# " + CHATML)
    job.run(data="{mix=[{train='chat.jsonl'}, {train='chat.jsonl', chat_template='other.jinja'}]}")
    assert "choose one with --chat-template 1 or 2" in sample(job, status=2).stderr
    run([BRAID, "checkpoint", "export", job.folder / "out", job.folder / "refused"], status=2)
    assert (export(job, "first", "--chat-template", "1") / "chat_template.jinja").read_text() == CHATML


def test_a_tokenizer_must_be_the_models_or_only_add_tokens(job, base):
    save_tokenizer(job, job.folder / "smaller", size=150)
    save_tokenizer(job, job.folder / "larger", extra=["<tool>"], chat_template=CHATML)
    assert "not the tokenizer of model.from" in job.run(data__tokenizer="smaller", status=2).stderr
    job.run(data__tokenizer="larger", output__dir="added")
    job.run()
    assert "its token 150 is missing" in sample(job, "--tokenizer", job.folder / "smaller", status=2).stderr
    sample(job, "--tokenizer", job.folder / "larger")
    (base / "tokenizer.json").unlink()
    again = dict(
        model__weights="out/checkpoints",
        data__tokenizer="smaller",
        data__train=job.corpus,
        output__dir="again",
    )
    assert "not the tokenizer of model.weights" in job.run(**again, status=2).stderr


def test_a_pair_has_the_ids_of_its_joined_text(job, base):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    file = ROOT / "tests/data/readers/cases/pair_boundary.jsonl"
    samples = job.samples(2, data__train=file, data__shuffle=False)
    for line, found in zip(file.read_text().splitlines(), samples, strict=True):
        pair = json.loads(line)
        ids = [*tokenizer.encode(pair["prompt"] + pair["completion"]), 0]
        start = len(tokenizer.encode(pair["prompt"]))
        assert found["tokens"][: len(ids) - 1] == ids[:-1]
        assert [target for target in found["targets"] if target >= 0] == ids[start:]


def first_loss(job, settings):
    shutil.rmtree(job.folder / "out", ignore_errors=True)
    job.run(**settings)
    return job.events("step")[0]["loss"]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt2", dict(num_attention_heads=2)),
        ("gpt_neo", dict(num_attention_heads=2)),
        ("t5", dict(num_heads=3, num_attention_heads=6, d_kv=10, head_dim=5)),
        ("llama-3.1", dict(rope_scaling={})),
        ("llama-3.1", dict(original_max_position_embeddings=8, rope_scaling=LLAMA_3)),
    ],
)
def test_each_spelling_of_a_config_gives_transformers_loss(job, name, keys):
    folder = make_small(job, name)
    edit(folder / "config.json", **keys)
    settings = settings_for(job, folder, 140, (111, 60, 9))
    loss = loss_of(load(folder)[0], first_samples(job, 3, **settings)).item()
    assert first_loss(job, settings) == pytest.approx(loss, rel=1e-5)


def test_no_tensor_takes_the_place_of_another(job):
    folder = make_small(job, "t5")
    settings = settings_for(job, folder, 140, (111, 60, 9))
    weights = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    embedding = tensors.pop("shared.weight")
    head = embedding.clone()
    head[100, 20] += 1
    save_file(tensors | {"shared.weight": embedding, "lm_head.weight": head}, weights)
    assert "which differ" in job.run(**settings, status=2).stderr

    edit(folder / "config.json", remove=["scale_decoder_outputs"], tie_word_embeddings=False)
    head = torch.randn_like(head)
    save_file(tensors | {"shared.weight": embedding, "lm_head.weight": head}, weights)
    usual = first_loss(job, settings)
    save_file(tensors | {"decoder.embed_tokens.weight": embedding, "lm_head.weight": head}, weights)
    assert first_loss(job, settings) == usual
    for kept, lacking in (("lm_head.weight", "shared.weight"), ("shared.weight", "lm_head.weight")):
        save_file(tensors | {kept: head}, weights)
        assert f"has no tensor {lacking}" in job.run(**settings, output__dir="new", status=2).stderr


def test_the_end_token_is_added_where_an_answer_ends_with_no_special_token(job, base):
    vocabulary = ["</s>", "<0x0A>", "a", "<", ">", "><"]
    model = tokenizers.models.BPE(
        {text: id for id, text in enumerate(vocabulary)}, [(">", "<")], byte_fallback=True
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(base)
    messages = [dict(role=role, content="a") for role in ("user", "assistant", "user")]
    (job.folder / "chat.jsonl").write_text(json.dumps(dict(messages=messages)))
    for turn, expected in (
        ("{{ m.content }}{{ '\\n' }}", "a\n⟦a\n</s>⟧"),
        ("<a>{{ m.content }}<aa>", "⟦a<aa></s>⟧"),
    ):
        (base / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
        assert expected in run([*job.command("prepare"), "--show", "1", "--decode"]).stdout


def test_a_config_that_could_not_be_exported_is_refused_before_training(job, base):
    edit(base / "generation_config.json", max_time=float("inf"))
    assert "generation_config.json: " in job.run(status=2).stderr
