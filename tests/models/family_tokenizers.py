"""Small tokenizers that are put together as those of the newer families are, each with its special tokens."""

import json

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
