"""The files beside a tokenizer, and what is said of those that are wrong."""

import re
from pathlib import Path

import pytest
from text_driver import BadInput, Driver, driver_fixture, train_sentence_piece, write_json  # noqa: F401

VOCAB = {"<s>": 0, "<pad>": 1, "</s>": 2, "a": 3, "b": 4, "ab": 5}
BPE = {"type": "BPE", "vocab": VOCAB, "merges": ["a b"]}


def refused(words):
    return pytest.raises(BadInput, match=re.escape(words))


def tokenizer_file(folder, **parts):
    folder.mkdir(exist_ok=True)
    return write_json(folder / "tokenizer.json", {"model": BPE, **parts})


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"model": None}, "model.vocab is missing"),
        ({"model": BPE | {"type": "WordLevel"}}, 'model.type is "WordLevel", but only BPE'),
        ({"model": BPE | {"dropout": 0.1}}, "model.dropout is 0.1, but BPE dropout is not supported"),
        ({"model": BPE | {"merges": ["b a"]}}, 'model.merges[0] is "b a", but the vocabulary lacks "ba"'),
        ({"model": BPE | {"merges": ["ab"]}}, "two tokens with a space"),
        ({"model": BPE | {"vocab": VOCAB | {"c": -1}}}, "model.vocab.c is -1"),
        ({"model": BPE | {"vocab": VOCAB | {"c": 2**31 - 1}}}, "there are only 7 tokens"),
        ({"model": BPE | {"vocab": VOCAB | {"c": 3}}}, '"a" has that id too'),
        (
            {"model": {"type": "WordPiece", "vocab": VOCAB, "unk_token": "?"}},
            'unk_token is "?", but the vocab',
        ),
        ({"model": {"type": "Unigram", "vocab": [["a", 0]], "unk_id": 1}}, "model.unk_id is 1"),
        (
            {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Nmt"}]}},
            'normalizers[0].type is "Nmt"',
        ),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAEAAA=="}}, "charsmap is damaged"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, 'pre_tokenizer.type is "UnicodeScripts"'),
        ({"pre_tokenizer": split("(a")}, 'the pattern "(a" is not a regular expression'),
        ({"pre_tokenizer": split("[a-z&&b]")}, "an intersection inside a class"),
        ({"decoder": {"type": "CTC"}}, 'decoder.type is "CTC"'),
        ({"post_processor": {"type": "BertProcessing", "cls": ["x", 9], "sep": ["y", 0]}}, "adds the id 9"),
        (
            {"added_tokens": [{"id": 9, "content": "<x>"}]},
            '"<x>" has the id 9, but the vocabulary gives it 6',
        ),
    ],
)
def test_a_wrong_part_is_named(driver, tmp_path, parts, words):
    with refused(words) as caught:
        driver.open(tokenizer_file(tmp_path, **parts))
    assert str(caught.value).startswith(f"{tmp_path}/tokenizer.json: ")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("readme.txt", "", "holds no tokenizer"),
        ("tokenizer.json", '{"model": {"voc', "is not valid JSON"),
        ("tokenizer.json", "[" * 100, "nests more than 32 levels deep"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "neither JSON nor a SentencePiece model"),
        ("tokenizer.model", "", "neither JSON nor a SentencePiece model"),
        ("vocab.json", "{}", "no merges.txt beside it"),
        ("vocab.txt", "a\nb\n", "lacks the cls_token"),
    ],
)
def test_a_wrong_file_is_named(driver, tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with refused(words):
        driver.open(tmp_path)


def test_a_damaged_sentence_piece_model_is_refused(driver, tmp_path):
    path = tmp_path / "tokenizer.model"
    train_sentence_piece(path)
    whole = path.read_bytes()
    rules = whole.index(b"nmt_nfkc") + 100
    path.write_bytes(whole[:rules] + b"\x7f" * 8 + whole[rules + 8 :])
    with refused("charsmap is damaged"):
        driver.open(path)
    path.write_bytes(whole.replace(b"rope", b"r\xffpe", 1))
    with refused("is not UTF-8"):
        driver.open(path)


@pytest.mark.parametrize("name", ["bpe", "unigram", "word_piece"])
def test_the_fuzzers_seeds_are_valid(driver, name):
    driver.open(Path(__file__).parent / f"seeds/{name}.json")
    assert driver.encode("ab")


def test_a_wrong_config_is_named(driver, tmp_path):
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": 2})
    with refused("tokenizer_config.json: eos_token is 2"):
        driver.open(tokenizer_file(tmp_path))


@pytest.mark.parametrize("name", ["vocab.json", "vocab.txt", "spiece.model"])
def test_the_rules_of_an_unknown_class_are_not_guessed(driver, tmp_path, name):
    (tmp_path / name).touch()
    (tmp_path / "merges.txt").touch()
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "OddTokenizer"})
    with refused('a tokenizer of the kind "odd"'):
        driver.open(tmp_path)


def test_text_must_be_utf8(driver, tmp_path):
    driver.open(tokenizer_file(tmp_path))
    (tmp_path / "latin").write_bytes(b"caf\xe9 au lait")
    with refused("the text has 0xE9 at byte 3"):
        driver.ask("encode_file", path=tmp_path / "latin")


def test_a_runaway_tokenizer_is_stopped(driver, tmp_path):
    doubling = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
    driver.open(tokenizer_file(tmp_path, normalizer={"type": "Sequence", "normalizers": [doubling] * 60}))
    with refused("more than 64 times as long"):
        driver.encode("a")
    driver.open(tokenizer_file(tmp_path, pre_tokenizer=split("(a+)+$")))
    with refused("gave up on the text"):
        driver.encode("a" * 100 + "b")


def test_the_files_beside_it_name_the_special_tokens(driver, tmp_path):
    added = [{"id": 0, "content": "<s>", "special": True}, {"id": 2, "content": "</s>", "special": True}]
    facts = driver.open(tokenizer_file(tmp_path, added_tokens=added))
    assert (facts["begin"], facts["end"], facts["pad"], facts["chat_template"]) == (0, 2, None, None)

    templates = [{"name": "tools", "template": "with tools"}, {"name": "default", "template": "plain"}]
    write_json(tmp_path / "tokenizer_config.json", {"bos_token": None, "chat_template": templates})
    write_json(tmp_path / "special_tokens_map.json", {"pad_token": {"content": "<pad>"}, "mask_token": "<m>"})
    facts = driver.open(tmp_path)
    assert (facts["begin"], facts["pad"], facts["mask"], facts["chat_template"]) == (None, 1, 6, "plain")
    assert (facts["all"], driver.encode("ab<m><pad>")) == ([0, 1, 2, 6], [5, 6, 1])
    assert driver.decode([-1, 5, 6, 7]) == "ab"

    (tmp_path / "chat_template.jinja").write_text("from its file")
    assert driver.open(tmp_path)["chat_template"] == "from its file"


def test_opts_files_begin_each_text_with_its_end(driver, tmp_path):
    write_json(tmp_path / "vocab.json", VOCAB)
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    write_json(tmp_path / "config.json", {"model_type": "opt"})
    facts = driver.open(tmp_path)
    assert (facts["prefix"], facts["end"], facts["pad"], driver.encode("abb")) == ([2], 2, 1, [5, 4])


def test_the_fingerprint_follows_the_ids_and_not_the_place(driver, tmp_path):
    def fingerprint(folder, **parts):
        return driver.open(tokenizer_file(tmp_path / folder, **parts))["fingerprint"]

    first = fingerprint("a")
    assert fingerprint("b") == first != fingerprint("c", model=BPE | {"merges": []})
    write_json(tmp_path / "b/added_tokens.json", {"ba": 6})
    assert fingerprint("b") != first


def test_a_build_without_a_library_says_which(tmp_path):
    with Driver("text_driver_bare") as bare:
        assert bare.render("chatml", [], True) == "<|im_start|>assistant\n"
        bare.ask("save", path=tmp_path)
        bare.open(tmp_path)
        assert bare.encode("é") == [0xC3, 0xA9]
        with refused("built without PCRE2"):
            bare.open(tokenizer_file(tmp_path, pre_tokenizer={"type": "ByteLevel"}))
        with refused("built without utf8proc"):
            bare.open(tokenizer_file(tmp_path, normalizer={"type": "NFC"}))
        (tmp_path / "spiece.model").touch()
        with refused("built without SentencePiece"):
            bare.open(tmp_path / "spiece.model")
