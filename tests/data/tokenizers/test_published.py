"""Published tokenizers, SentencePiece models, and what `save` writes, against their own libraries."""

import json

import pytest
import sentencepiece
from text_driver import (  # noqa: F401
    PROSE,
    TEXTS,
    download,
    driver_fixture,
    published,
    train_sentence_piece,
    write_json,
)
from tokenizers import Tokenizer

GPT2 = "distilbert/distilgpt2"
BERT = "google-bert/bert-base-uncased"
DISTILBERT = "distilbert/distilbert-base-uncased"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
ROBERTA = "FacebookAI/roberta-base"
T5 = "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ROLES = ("begin", "end", "pad", "mask", "first_sentinel", "prefix", "suffix")
SPECIALS = {
    GPT2: (50256, 50256, None, None, None, [], []),
    BERT: (101, 102, 0, 103, None, [101], [102]),
    MULTILINGUAL: (101, 102, 0, 103, None, [101], [102]),
    ROBERTA: (0, 2, 1, 50264, None, [0], [2]),
    T5: (None, 1, 0, None, 32099, [], [1]),
    SMOL: (1, 2, 2, None, None, [], []),
}
OLD_FILES = {GPT2: ["vocab.json", "merges.txt"], ROBERTA: ["vocab.json", "merges.txt"], BERT: ["vocab.txt"]}
# The library itself takes "<s>" and the like for plain text.
PLAIN_TEXTS = [text for text in TEXTS if "<" not in text]


def library(name):
    return Tokenizer.from_file(str(download(name)))


def roles(facts):
    return tuple(facts[role] for role in ROLES)


@pytest.mark.parametrize("name", SPECIALS)
def test_published_tokenizers_equal_the_library(driver, tmp_path, name):
    facts = driver.open(published(name, tmp_path, "tokenizer.json"))
    reference = library(name)
    assert roles(facts) == SPECIALS[name]
    assert facts["size"] == reference.get_vocab_size()
    assert facts["all"] == sorted(
        i for i, token in reference.get_added_tokens_decoder().items() if token.special
    )
    driver.assert_equals(reference)


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_all_of_shakespeare_has_the_librarys_ids(driver, shared_data, name):
    path = shared_data / "shakespeare.txt"
    driver.open(download(name))
    (expected,) = library(name).encode_batch_fast([path.read_text()], add_special_tokens=False)
    assert driver.ask("encode_file", path=path) == expected.ids


@pytest.mark.parametrize("name", OLD_FILES)
def test_the_older_files_make_the_same_tokenizer(driver, tmp_path, name):
    assert roles(driver.open(published(name, tmp_path, *OLD_FILES[name]))) == SPECIALS[name]
    driver.assert_equals(library(name))


def assert_equals_sentence_piece(driver, processor, texts=PLAIN_TEXTS):
    for text in texts:
        ids = processor.encode(text)
        assert driver.encode(text) == ids, ascii(text[:200])
        assert driver.decode(ids) == processor.decode([i for i in ids if i != processor.unk_id()])


@pytest.mark.parametrize(
    "options", [{"model_type": "unigram"}, {"model_type": "bpe", "byte_fallback": True}], ids=str
)
def test_sentence_piece_models_equal_the_library(driver, tmp_path, options):
    processor = train_sentence_piece(tmp_path / "own.model", **options)
    assert roles(driver.open(tmp_path / "own.model")) == (1, 2, None, None, None, [], [])
    assert_equals_sentence_piece(driver, processor)
    assert driver.encode("the</s>rope") == [*processor.encode("the"), 2, *processor.encode("rope")]


def test_t5s_model_has_its_sentinels(driver, tmp_path):
    facts = driver.open(published(T5, tmp_path, "spiece.model"))
    assert (roles(facts), facts["size"]) == (SPECIALS[T5], 32100)
    assert_equals_sentence_piece(driver, sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model")))
    driver.assert_equals(library(T5), ["The <extra_id_0> walks in <extra_id_99> park</s>"])


def test_shakespeare_has_sentence_pieces_ids(driver, tmp_path, shared_data):
    # Over so long a text, the library's releases round a unigram model's scores differently.
    processor = train_sentence_piece(tmp_path / "tokenizer.model", model_type="bpe")
    driver.open(tmp_path)
    path = shared_data / "shakespeare.txt"
    assert driver.ask("encode_file", path=path) == processor.encode(path.read_text())


@pytest.mark.parametrize("legacy", [False, True])
def test_only_a_legacy_llama_puts_a_space_after_an_added_token(driver, tmp_path, legacy):
    processor = train_sentence_piece(tmp_path / "tokenizer.model", model_type="bpe")
    size = processor.get_piece_size()
    added = {str(size): {"content": "<|user|>", "special": True}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "added_tokens_decoder": added}
    write_json(tmp_path / "tokenizer_config.json", config)
    assert driver.open(tmp_path)["prefix"] == [1]
    ids = driver.encode("the<|user|>the")
    assert ids[:2] == [processor.piece_to_id("▁the"), size]
    assert "".join(processor.id_to_piece(ids[2:])) == ("▁the" if legacy else "the")


def assert_saves(driver, folder, texts=TEXTS):
    """transformers and Braid both read what Braid saves, as the tokenizer that it was."""
    from transformers import AutoTokenizer

    expected = [driver.encode(text) for text in texts]
    driver.ask("save", path=folder)
    facts = driver.open(folder)
    loaded = AutoTokenizer.from_pretrained(folder)
    for text, ids in zip(texts, expected, strict=True):
        assert loaded.encode(text) == facts["prefix"] + ids + facts["suffix"], ascii(text)
        assert driver.encode(text) == ids
    assert len(loaded) == facts["size"]
    assert (loaded.pad_token_id, loaded.mask_token_id) == (facts["pad"], facts["mask"])
    assert loaded.chat_template == facts["chat_template"]
    return facts


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (SMOL, ["tokenizer.json"]),
        (T5, ["tokenizer.json"]),
        (T5, ["spiece.model"]),
        (ROBERTA, OLD_FILES[ROBERTA]),
        (BERT, OLD_FILES[BERT]),
    ],
    ids=str,
)
def test_transformers_loads_what_is_saved(driver, tmp_path, name, files):
    facts = driver.open(published(name, tmp_path / "published", *files))
    assert assert_saves(driver, tmp_path / "saved") == facts


def test_saved_bytes_keep_their_ids(driver, tmp_path):
    facts = driver.open("bytes")
    assert (facts["size"], facts["all"], roles(facts)) == (256, [0, 3, 26], (None, 3, 0, 26, None, [], []))
    texts = [*TEXTS, "".join(map(chr, range(0x200)))]
    assert [driver.encode(text) for text in texts] == [list(text.encode()) for text in texts]
    assert driver.decode([0, 104, 3, -1, 256, 26, 0xC3, 0xA9]) == "hé"
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    assert roles(assert_saves(driver, tmp_path, texts)) == roles(facts)


@pytest.mark.parametrize(
    ("name", "files", "side"),
    [
        (DISTILBERT, ["tokenizer.json"], "right"),
        (DISTILBERT, ["vocab.txt"], "left"),
        (ROBERTA, ["tokenizer.json"], "right"),
        (ROBERTA, OLD_FILES[ROBERTA], "right"),
        (GPT2, ["tokenizer.json"], "right"),
        (T5, ["spiece.model"], "right"),
    ],
    ids=str,
)
def test_a_classifiers_texts_are_framed_and_cut_as_in_transformers(driver, tmp_path, name, files, side):
    from transformers import AutoTokenizer

    config = published(name, tmp_path, *files) / "tokenizer_config.json"
    write_json(config, json.loads(config.read_text()) | {"truncation_side": side})
    driver.open(tmp_path)
    whole = published(name, tmp_path / "whole", "tokenizer.json")
    reference = AutoTokenizer.from_pretrained(whole, truncation_side=side)
    texts = [" ".join(PROSE.split()[10 * count :][:count]) for count in range(1, 14)]
    singles = [{"sentence": text} for text in texts]
    pairs = [{"premise": first, "hypothesis": second} for first in texts for second in texts]
    classes = ["entailment", "neutral", "contradiction"]
    for records, sequence in [(singles, 9), (pairs, 13), (pairs, 14)]:
        labelled = [record | {"label": classes[index % 3]} for index, record in enumerate(records)]
        path = write_json(tmp_path / f"{sequence}.json", labelled)
        examples = driver.ask(
            "labelled", path=path, sequence=sequence, classes=classes, cache=tmp_path / "cache"
        )
        assert examples == [
            [reference(*record.values(), truncation=True, max_length=sequence).input_ids, index % 3]
            for index, record in enumerate(records)
        ]
