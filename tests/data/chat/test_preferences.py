"""Preference pairs have the tokens and the loss masks that TRL's DPO trainer gives them."""

import json

import pytest
from conftest import references
from text_driver import Driver, published
from trl_dpo import trl_examples


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


HISTORY = [{"role": "system", "content": "Be brief."}, user("Où?"), assistant("Ici."), user("And when?")]
LONG = "and so on, " * 30
SCHEMAS = {
    "texts": [
        dict(prompt="The tide is", chosen=" high.", rejected=" low.<|im_end|>"),
        dict(prompt="The tide is hi", chosen="gh", rejected=", he said"),
        dict(prompt="Tide: ", chosen="", rejected=LONG),
        dict(prompt="<|im_start|>The tide", chosen=" turns", rejected=" stays"),
        dict(prompt=LONG, chosen="a", rejected="b"),
    ],
    "texts with their prompt": [
        dict(chosen="Human: When?\n\nAssistant: At noon.", rejected="Human: When?\n\nAssistant: Never."),
        dict(chosen="It is thé noir", rejected="It is thè noir"),
        dict(chosen="It is high", rejected="It is high, or low"),
    ],
    "chats": [
        dict(prompt=[user("When?")], chosen=[assistant("At noon.")], rejected=[assistant("At night.")]),
        dict(prompt=HISTORY, chosen=[assistant("\nNow.")], rejected=[assistant(LONG)]),
        dict(
            prompt=[user("When?")],
            chosen=[assistant("Now."), user("Now?"), assistant("Yes.")],
            rejected=[assistant("")],
        ),
        dict(prompt=[user(LONG)], chosen=[assistant("a")], rejected=[assistant("b")]),
    ],
    "chats with their prompt": [
        dict(chosen=[*HISTORY, assistant("Now.")], rejected=[*HISTORY, assistant("Later.")]),
        dict(chosen=[*HISTORY, assistant("Now.")], rejected=[*HISTORY[:2], assistant("Là.")]),
    ],
}


@pytest.fixture(scope="module", params=["as published", "with a start token"])
def both(request, tmp_path_factory):
    references()
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    folder = published(
        "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("model"), "tokenizer.json"
    )
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    if request.param == "with a start token":
        theirs.backend_tokenizer.post_processor = TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
        theirs.save_pretrained(folder)
        assert theirs("a")["input_ids"][0] == 1
    with Driver() as driver:
        driver.open(folder)
        yield driver, theirs


def our_examples(driver, path, sequence, cache):
    return driver.ask("pairs", path=path, sequence=sequence, cache=cache)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_each_schema_is_tokenized_as_in_trl_in_every_container(both, schema, tmp_path):
    import pandas

    driver, tokenizer = both
    expected = trl_examples(SCHEMAS[schema], tokenizer, 64)
    frame = pandas.DataFrame(SCHEMAS[schema])
    frame.to_json(tmp_path / "pairs.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "pairs.json.gz", orient="records")
    frame.to_csv(tmp_path / "pairs.csv")
    frame.to_csv(tmp_path / "pairs.tsv", sep="\t")
    frame.to_parquet(tmp_path / "pairs.parquet")
    frame.to_feather(tmp_path / "pairs.arrow")
    for path in sorted(tmp_path.glob("pairs.*")):
        assert our_examples(driver, path, 64, tmp_path / "cache") == expected, path.name


@pytest.mark.parametrize("both", ["as published"], indirect=True)
def test_real_sharegpt_pairs_are_tokenized_as_in_trl(both, shared_data, tmp_path):
    driver, tokenizer = both
    roles = {"human": "user", "gpt": "assistant", "system": "system"}

    def converted(*messages):
        return [{"role": roles[message["from"]], "content": message["value"]} for message in messages]

    path = shared_data / "chats/dpo_en_demo.json"
    records = [
        dict(
            prompt=converted(*each["conversations"]),
            chosen=converted(each["chosen"]),
            rejected=converted(each["rejected"]),
        )
        for each in json.loads(path.read_text())
    ]
    expected = trl_examples(records, tokenizer, 512)
    assert len(records) < len(expected) < 2 * len(records)
    assert our_examples(driver, path, 512, tmp_path) == expected
