"""Small tokenizers, trained here, must give the ids and the texts that the `tokenizers` library gives."""

import functools
import json

import pytest
from text_driver import ODD_TEXTS, PROSE, TEXTS, driver_fixture, mixtures, write_json  # noqa: F401
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = (
    CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def trained(model, trainer, texts=(PROSE,), **stages):
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.train_from_iterator([line for text in texts for line in text.splitlines()], trainer)
    return tokenizer


def edited(tokenizer, edit):
    file = json.loads(tokenizer.to_str())
    edit(file)
    return Tokenizer.from_str(json.dumps(file))


def bpe_trainer(**options):
    return trainers.BpeTrainer(**{"vocab_size": 900, "show_progress": False, **options})


def byte_level(pre_tokenizer, **options):
    trainer = bpe_trainer(initial_alphabet=pre.ByteLevel.alphabet(), special_tokens=["<|endoftext|>"])
    return trained(
        models.BPE(**options),
        trainer,
        (PROSE, *ODD_TEXTS),
        pre_tokenizer=pre_tokenizer,
        decoder=decoders.ByteLevel(),
    )


def llama3():
    split = pre.Sequence([pre.Split(Regex(LLAMA3), "isolated"), pre.ByteLevel(False, use_regex=False)])
    # Without its last merges, some words can only be found whole.
    return edited(
        byte_level(split, ignore_merges=True),
        lambda file: file["model"].update(merges=file["model"]["merges"][:300]),
    )


def llama2(byte_tokens=BYTES, **stages):
    tokenizer = trained(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        bpe_trainer(special_tokens=["<unk>", "<s>", "</s>", *byte_tokens]),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        ),
        post_processor=processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)]),
        **stages,
    )
    return edited(tokenizer, lambda file: file.update(added_tokens=file["added_tokens"][:3]))


def word_piece():
    return trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(
            vocab_size=900, special_tokens=["[UNK]", "[CLS]", "[SEP]", "[MASK]"], show_progress=False
        ),
        (PROSE, *ODD_TEXTS[:9]),
        normalizer=norm.BertNormalizer(),
        pre_tokenizer=pre.BertPreTokenizer(),
        post_processor=processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
        decoder=decoders.WordPiece(),
    )


def unigram():
    return trained(
        models.Unigram(),
        trainers.UnigramTrainer(
            vocab_size=400, special_tokens=["<unk>", "</s>"], unk_token="<unk>", show_progress=False
        ),
        normalizer=norm.NFKC(),
        pre_tokenizer=pre.Metaspace(),
        decoder=decoders.Metaspace(),
    )


def fall_back_on_bytes(file):
    file["model"]["vocab"] += [[token, -20.0] for token in BYTES]
    file["model"]["byte_fallback"] = True


KINDS = {
    "gpt2": lambda: byte_level(pre.ByteLevel(add_prefix_space=False)),
    "prefix space": lambda: byte_level(pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)])),
    "llama3": llama3,
    "llama2": lambda: llama2(normalizer=norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])),
    "mistral": lambda: llama2(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
    "some bytes": lambda: llama2(BYTES[:0xE0], pre_tokenizer=pre.Metaspace()),
    "word ends": lambda: trained(
        models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
        bpe_trainer(special_tokens=["<unk>"], end_of_word_suffix="</w>"),
        pre_tokenizer=pre.Whitespace(),
        decoder=decoders.BPEDecoder(),
    ),
    "continuations": lambda: trained(
        models.BPE(continuing_subword_prefix="##"),
        bpe_trainer(continuing_subword_prefix="##"),
        pre_tokenizer=pre.Whitespace(),
    ),
    "word piece": word_piece,
    "unigram": unigram,
    "unigram of bytes": lambda: edited(unigram(), fall_back_on_bytes),
}


@functools.cache
def of_kind(kind):
    return KINDS[kind]()


def revealing(**stages):
    """Its ids show every character, and where each word starts."""
    alphabet = [*BYTES, "#"]
    model = models.BPE(
        {token: i for i, token in enumerate(alphabet)}, [], byte_fallback=True, continuing_subword_prefix="#"
    )
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def check(driver, tmp_path, tokenizer, texts=TEXTS):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    facts = driver.open(tmp_path)
    driver.assert_equals(tokenizer, texts)
    assert facts["size"] == tokenizer.get_vocab_size()
    assert facts["prefix"] + driver.encode("a") + facts["suffix"] == tokenizer.encode("a").ids


@pytest.mark.parametrize("kind", KINDS)
def test_models_equal_the_library(driver, tmp_path, kind):
    check(driver, tmp_path, of_kind(kind))


@pytest.mark.parametrize("kind", ["llama3", "llama2", "word piece", "unigram"])
def test_shakespeare_has_the_librarys_ids(driver, tmp_path, shared_data, kind):
    check(driver, tmp_path, of_kind(kind), [(shared_data / "shakespeare.txt").read_text()[:100_000]])


@pytest.mark.parametrize(
    "normalizer",
    [
        *(norm.NFC(), norm.NFD(), norm.NFKC(), norm.NFKD(), norm.Lowercase(), norm.StripAccents()),
        *(norm.Strip(), norm.Strip(left=False), norm.Prepend("▁"), norm.Replace("  ", "")),
        *(norm.Replace(Regex(pattern), "_") for pattern in (r"\s+", r"^\S|\d$", r"[\u0300-\u036f]", "x*")),
        *(
            norm.BertNormalizer(),
            norm.BertNormalizer(False, False, True, False),
            norm.BertNormalizer(lowercase=False),
        ),
        norm.Sequence([norm.NFD(), norm.Sequence([norm.StripAccents(), norm.Lowercase()])]),
    ],
    ids=str,
)
def test_normalizers_equal_the_library(driver, tmp_path, normalizer):
    check(driver, tmp_path, revealing(normalizer=normalizer), TEXTS[:80])


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(
            pre.Whitespace(),
            pre.WhitespaceSplit(),
            pre.BertPreTokenizer(),
            pre.Digits(True),
            pre.Digits(False),
        ),
        *(pre.Punctuation(behavior) for behavior in BEHAVIORS),
        *(pre.Split(" ", behavior, invert) for behavior in BEHAVIORS for invert in (False, True)),
        *(
            pre.Split(Regex(pattern), "isolated")
            for pattern in (LLAMA3, r" ?[^(\s|[.,!?…。])]+", r"(?=\p{Lu})")
        ),
        *(
            pre.Metaspace("▁", scheme, split)
            for scheme in ("always", "first", "never")
            for split in (False, True)
        ),
        pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")]),
        pre.ByteLevel(),
    ],
    ids=str,
)
def test_pre_tokenizers_equal_the_library(driver, tmp_path, pre_tokenizer):
    check(driver, tmp_path, revealing(pre_tokenizer=pre_tokenizer), TEXTS[:80])


def test_added_tokens_equal_the_library(driver, tmp_path):
    tokenizer = revealing(normalizer=norm.Lowercase(), pre_tokenizer=pre.Metaspace(prepend_scheme="first"))
    tokenizer.add_special_tokens([AddedToken("<L>", lstrip=True), AddedToken("<R>", rstrip=True), "<s><s>"])
    tokenizer.add_tokens([AddedToken("Word", single_word=True), AddedToken("RAW", normalized=False), "Any"])
    words = ("<L>", "<R>", "<s>", "Word", "word", "RAW", "raw", "ANY", " ", "\n ")
    check(driver, tmp_path, tokenizer, mixtures(400, words))


def test_merges_may_be_strings(driver, tmp_path):
    file = json.loads(of_kind("gpt2").to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    driver.open(write_json(tmp_path / "tokenizer.json", file))
    driver.assert_equals(of_kind("gpt2"))


def test_threads_share_a_tokenizer(driver, tmp_path):
    of_kind("gpt2").save(str(tmp_path / "tokenizer.json"))
    driver.open(tmp_path)
    assert driver.ask("encode_on_threads", text=PROSE * 3) == [of_kind("gpt2").encode(PROSE * 3).ids] * 4


def test_a_long_run_of_accents_is_put_in_order(driver, tmp_path):
    check(driver, tmp_path, revealing(normalizer=norm.NFC()), ["a" + "\u0301\u0323" * 5000])
