"""`braid sample` on Hugging Face folders and adapters, and its key/value cache, against transformers."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from conftest import BRAID, long_case, long_test, run
from hub import export, load
from small_models import edit, make_small
from test_hub_names import downloads, hub  # noqa: F401
from test_lora import make_adapter

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")

END, MASK = 271, 270
PROMPT = [17, 230, 5, 88, 140, 9, 61, 200, 33, 120, 74, 3]  # Longer than the small models' windows.
TEMPLATE = (
    "{% for m in messages %}{{ 'w7' if m.role == 'user' else 'w8' }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}w8 {% endif %}"
)


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


def save_word_tokenizer(folder, **options):
    """Token N is the word wN, so that a text shows every token."""
    words = {f"w{token}": token for token in range(272)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)


def make_folder(job, name, keys=None, **options):
    folder = make_small(job, name, dict(eos_token_id=END) | (keys or {}))
    save_word_tokenizer(folder, **options)
    return folder


def sample(model, *flags, prompt=PROMPT, tokens=40, status=0):
    words = ["--prompt", text_of(prompt), "--tokens", str(tokens), "--temperature", "0"]
    return run([BRAID, "sample", model, *words, *flags], status)


def sampled(model, *flags, **options):
    return [int(word[1:]) for word in sample(model, *flags, **options).stdout.split()]


def generated(model, prompt=PROMPT, tokens=40):
    """What Braid shows of transformers' greedy output, which is neither T5's start nor the stop token."""
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=False,
        use_cache=False,
    )[0].tolist()
    return [token for token in output[model.config.is_encoder_decoder :] if token != END]


# Untied output layers keep these random models from repeating their last token.
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("gpt2", PROMPT),
        ("mistral", PROMPT[:1]),
        ("gemma2", PROMPT),
        ("gemma3", PROMPT[:5]),
        *(long_case(name, PROMPT) for name in ("gpt_neo", "opt", "opt-350m", "llama-3.1", "mistral")),
        *(long_case(name, PROMPT) for name in ("qwen2", "qwen3", "granite")),
    ],
)
def test_greedy_text_equals_transformers(job, name, prompt):
    folder = make_folder(job, name, dict(tie_word_embeddings=False))
    expected = generated(load(folder)[0], prompt)
    assert len(set(expected[len(prompt) :])) > 5, "the text must depend on its context"
    assert sampled(folder, prompt=prompt) == expected


@pytest.mark.parametrize("prompt", [PROMPT, long_case(PROMPT[:1])])
def test_t5s_greedy_answer_equals_transformers(job, prompt):
    folder = make_folder(
        job, "t5", dict(relative_attention_num_buckets=8, relative_attention_max_distance=20)
    )
    model, _ = load(folder)
    with torch.no_grad():
        # So that it attends sharply by distance, and does not repeat one token.
        model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.mul_(10)
        model.decoder.final_layer_norm.weight[::2].neg_()
        model.shared.weight.mul_(4)
        for block in model.decoder.block:
            block.layer[0].SelfAttention.o.weight.mul_(3)
    model.save_pretrained(folder)
    expected = generated(model, prompt)
    assert len(set(expected)) > 5, "the text must depend on its context"
    assert sampled(folder, prompt=prompt) == expected


@pytest.mark.parametrize("prompt", [PROMPT, long_case(3 * PROMPT)])
def test_longrope_takes_the_factors_for_the_length_of_the_text(job, prompt):
    folder = make_folder(job, "phi3")
    assert sampled(folder, prompt=prompt, tokens=18) == generated(load(folder)[0], prompt, 18)


def test_past_the_position_table_the_model_sees_the_last_tokens(job):
    folder = make_folder(job, "gpt2", dict(n_positions=16, tie_word_embeddings=False))
    model, _ = load(folder)
    tokens = list(PROMPT)
    for _ in range(12):
        tokens.append(model(torch.tensor([tokens[-16:]])).logits[0, -1].argmax().item())
    assert sampled(folder, tokens=12) == tokens
    assert sampled(folder, prompt=tokens[:20], tokens=4) == tokens


@long_test
def test_a_folder_fills_masks(job):
    folder = make_folder(job, "bert-untied", mask_token=f"w{MASK}")
    tokens = [*PROMPT[:4], MASK, *PROMPT[4:]]
    guess = load(folder)[0](torch.tensor([tokens])).logits[0, 4].argmax().item()
    assert sampled(folder, prompt=tokens) == [*PROMPT[:4], guess, *PROMPT[4:]]


def test_a_chat_uses_the_folders_template_and_stops_at_the_tokens_of_either_config(job):
    folder = make_folder(job, "llama-3.1", chat_template=TEMPLATE)
    question = [7, *PROMPT, 8]
    answer = generated(load(folder)[0], question, 12)[len(question) :]
    assert sampled(folder, "--chat", tokens=12) == answer
    for name, place in (("config.json", 8), ("generation_config.json", 4)):
        edit(folder / name, eos_token_id=[END, answer[place]])
        assert sampled(folder, "--chat") == answer[:place]


def test_an_adapter_runs_on_the_base_that_it_names_or_is_given(job):
    folder = make_folder(job, "llama-3.1")
    expected = generated(make_adapter(job, folder))
    assert expected != generated(load(folder)[0])
    adapter = job.folder / "adapter"
    assert sampled(adapter) == expected
    folder.rename(job.folder / "moved")
    assert "name its folder with --base" in sample(adapter, status=2).stderr
    assert sampled(adapter, "--base", job.folder / "moved") == expected


def test_a_hub_name_is_downloaded(job, hub):  # noqa: F811
    save_word_tokenizer(job.folder / "words")
    words = ["--tokenizer", job.folder / "words"]
    assert sampled("our/model", *words) == sampled(job.folder / "model", *words)
    assert downloads(hub)
    assert "our/other is not a folder, and " in sample("our/other", status=2).stderr


@pytest.mark.parametrize("precision", ["fp32", long_case("fp64")])
def test_a_checkpoint_and_its_export_give_the_same_text(job, precision):
    folder = make_folder(job, "mistral")
    (job.folder / "text.jsonl").write_text(json.dumps(dict(prompt="w1 ", completion=text_of(PROMPT))))
    job.run(
        model=f"{{from='{folder}', sequence=16}}",
        data=f"{{format='jsonl', train='text.jsonl', end_token={END}}}",
        train=f"{{steps=1, batch=1, precision='{precision}'}}",
        checkpoint="{}",
    )
    exported = export(job)
    assert sampled(job.folder / "out") == generated(load(exported)[0])
    drawn = ["--prompt", text_of(PROMPT), "--tokens", "20", "--seed", "3"]
    assert len({run([BRAID, "sample", each, *drawn]).stdout for each in (job.folder / "out", exported)}) == 1


def test_what_a_folder_cannot_do_is_refused(job):
    folder = make_folder(job, "gpt2")
    for flags, message in (
        (["--step", "3"], "--step chooses among checkpoints"),
        (["--run", "a"], "--run chooses among checkpoints"),
        (["--base", folder], "is a whole model"),
        (["--chat", "--chat-template", "1"], "the number of a job's corpus"),
        (["--chat"], "name one with --chat-template"),
    ):
        assert message in sample(folder, *flags, status=2).stderr
    (folder / "model.safetensors").unlink()
    assert "download the weights" in sample(folder, status=2).stderr
    (folder / "tokenizer.json").unlink()
    assert "name one with --tokenizer" in sample(folder, status=2).stderr
    shutil.rmtree(folder)
    assert "which cannot chat" in sample(make_folder(job, "t5"), "--chat", status=2).stderr
