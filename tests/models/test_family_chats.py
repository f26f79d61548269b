"""The newer families' own chat templates, on small tokenizers that are put together as theirs are."""

import json

import pytest
import transformers
from conftest import references
from hub import export
from small_models import make_small
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_WORDS = rf"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PHI_4_MINI_WORDS = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?|"
    rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
CHAT = [
    dict(role="user", content="Who's at the ropeWalk, où?"),
    dict(role="assistant", content="The mate,  in 1887."),
    dict(role="user", content="And then?\n"),
    dict(role="assistant", content="HE'LL sail 😀"),
]


def trained(tokenizer, text, **options):
    trainer = trainers.BpeTrainer(vocab_size=500, show_progress=False, **options)
    tokenizer.train_from_iterator(text.splitlines(), trainer)
    return tokenizer


def byte_level(text, words, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    split = pre.Split(Regex(words), "removed", invert=True)
    tokenizer.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return trained(tokenizer, text, initial_alphabet=pre.ByteLevel.alphabet())


def with_byte_fallback(text, normalizer):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    trained(tokenizer, text, special_tokens=["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))])
    file = json.loads(tokenizer.to_str())
    return Tokenizer.from_str(json.dumps(file | dict(added_tokens=file["added_tokens"][:1])))


def qwen3(text):
    tokenizer = byte_level(text, QWEN_WORDS, norm.NFC())
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer, dict(eos_token="<|im_end|>")


def gemma(text):
    tokenizer = with_byte_fallback(text, norm.Replace(" ", "▁"))
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"])
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    begin = [("<bos>", tokenizer.token_to_id("<bos>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=begin)
    return tokenizer, dict(bos_token="<bos>", eos_token="<eos>")


def with_phi_tags(tokenizer):
    """They swallow the white space after them."""
    tags = ("<|user|>", "<|assistant|>", "<|end|>")
    tokenizer.add_special_tokens(
        ["<|endoftext|>", *(AddedToken(tag, rstrip=True, special=True) for tag in tags)]
    )
    return tokenizer, dict(eos_token="<|endoftext|>")


def phi3(text):
    return with_phi_tags(with_byte_fallback(text, norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])))


def phi4_mini(text):
    return with_phi_tags(byte_level(text, PHI_4_MINI_WORDS))


@pytest.mark.parametrize(
    ("template", "make_tokenizer", "family", "end_of_turn"),
    [
        ("qwen3", qwen3, "qwen3", "<|im_end|>"),
        ("gemma", gemma, "gemma2", "<end_of_turn>"),
        ("gemma3", gemma, "gemma3", "<end_of_turn>"),
        ("phi3", phi3, "phi3", "<|end|>"),
        ("phi4_mini", phi4_mini, "phi3", "<|end|>"),
    ],
)
def test_a_chat_has_transformers_ids_and_its_export_stops_at_the_end_of_a_turn(
    job, template, make_tokenizer, family, end_of_turn
):
    folder = make_small(job, family, keys=dict(vocab_size=600))
    backend, specials = make_tokenizer(job.corpus.read_text()[:8000])
    source = (references() / f"trl/chat_templates/{template}.jinja").read_text()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, **specials
    )
    tokenizer.save_pretrained(folder)
    (job.folder / "chat.jsonl").write_text(json.dumps(dict(messages=CHAT)))
    job.file.write_text(
        '[model]\nfrom = "model"\nsequence = 128\n[data]\ntrain = "chat.jsonl"\n'
        '[train]\nsteps = 1\nbatch = 1\n[parallel]\nmicro_batch = 1\n[output]\ndir = "out"\n'
    )

    (sample,) = job.samples(1)
    count = max(place for place, target in enumerate(sample["targets"]) if target >= 0) + 1
    ids = [*sample["tokens"][:count], sample["targets"][count - 1]]
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"][: count + 1]
    answers = tokenizer.decode([target for target in sample["targets"] if target >= 0]).split(end_of_turn)
    expected = [CHAT[1]["content"], CHAT[3]["content"]]
    assert [answer.split("</think>")[-1].strip() for answer in answers[:-1]] == expected
    assert answers[-1].strip() in ("", specials["eos_token"])

    job.run()
    ends = transformers.GenerationConfig.from_pretrained(export(job)).eos_token_id
    assert backend.token_to_id(end_of_turn) in (ends if isinstance(ends, list) else [ends])
