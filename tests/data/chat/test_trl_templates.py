"""Every chat template in TRL's package, against transformers' text and TRL's masks."""

import functools
import itertools
import json
import re

import pytest
from conftest import ROOT, references
from text_driver import BadInput, Driver, published

CASES = ROOT / "tests/data/readers/cases"
SPECIALS = {"bos_token": "<|begin|>", "eos_token": "<|stop|>"}
TAG = re.compile(r"<[^<>\s'\"{}+~]{1,40}>|<\uff5c[^<>\n]{1,40}>|\[/?[A-Z_]{3,20}\]")

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Next high tide",
            "parameters": {
                "type": "object",
                "properties": {
                    "port": {"type": "string", "description": "A harbour", "enum": ["Nørre", "South"]},
                    "days": {"type": "integer", "description": "How far ahead", "default": 1},
                },
                "required": ["port"],
            },
        },
    }
]


def user(number):
    return {"role": "user", "content": f"QUESTION {number}, où?"}


def assistant(number, **fields):
    return {"role": "assistant", "content": f"Answer {number}.", **fields}


def call(*numbers, content=""):
    function = {"name": "tide", "arguments": {"port": "Nørre", "days": 2}}
    calls = [{"id": f"call0000{number}", "type": "function", "function": function} for number in numbers]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(number):
    return {
        "role": "tool",
        "name": "tide",
        "tool_call_id": f"call0000{number}",
        "content": f"RESULT {number}",
    }


def reasoned(number):
    return assistant(number, reasoning_content=f"Reason {number}.", thinking=f"Reason {number}.")


SYSTEM = {"role": "system", "content": "SYSTEM words"}
CHATS = {
    "plain": [user(1), assistant(1)],
    "turns": [SYSTEM, user(1), assistant(1), user(2), assistant(2), user(3), assistant(3)],
    "tool": [user(1), call(1), result(1), assistant(1)],
    "tool last": [SYSTEM, user(1), assistant(1), user(2), call(1)],
    "tools": [
        user(1),
        call(1, 2),
        result(1),
        result(2),
        call(3),
        result(3),
        assistant(1),
        user(2),
        assistant(2),
    ],
    "tool with words": [user(1), call(1, content="Looking."), result(1), assistant(1)],
    "reasoning": [user(1), reasoned(1)],
    "reasoning turns": [user(1), reasoned(1), user(2), reasoned(2)],
    "reasoning in tags": [user(1), {"role": "assistant", "content": "<think>\nReason.\n</think>\n\nAnswer."}],
}

# Its generation prompt ends with a space, which its variant's mask takes in.
EXCEPTIONS = {("mistral_v2", "reasoning in tags")}

# These take only lists of pictures and text, and write nothing for a string.
NOT_FOR_TEXT = ("idefics", "llava", "smolvlm")


@pytest.fixture(scope="module")
def templates():
    folder = references() / "trl/chat_templates"
    found = {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}
    assert len(found) > 10, f"{folder} lacks TRL's templates"
    return {name: source for name, source in found.items() if not name.startswith(NOT_FOR_TEXT)}


@pytest.fixture(scope="module")
def both(templates, tmp_path_factory):
    """Braid and transformers, with a real tokenizer to which every template's tags are added."""
    from transformers import PreTrainedTokenizerFast
    from transformers.utils import chat_template_utils

    # Its own cache holds too few.
    chat_template_utils._compile_jinja_template = functools.cache(chat_template_utils._compile_jinja_template)

    folder = tmp_path_factory.mktemp("tokenizer")
    file = published("HuggingFaceTB/SmolLM2-135M-Instruct", folder, "tokenizer.json") / "tokenizer.json"
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), **SPECIALS)
    tokenizer.add_tokens(sorted({*TAG.findall("\n".join(templates.values()))}), special_tokens=True)
    tokenizer.save_pretrained(folder / "tagged")
    with Driver() as driver:
        driver.open(folder / "tagged")
        yield driver, tokenizer


@functools.cache
def rendered(tokenizer, source, kind):
    """None where transformers cannot render it."""
    tools = TOOLS if kind.startswith("tool") else None
    try:
        return tokenizer.apply_chat_template(
            CHATS[kind], tools, chat_template=source, return_assistant_tokens_mask="endgeneration" in source
        )
    except Exception:
        return None


def marked(driver, source, kind, verb="mark"):
    variables = {"tools": TOOLS} if kind.startswith("tool") else {}
    return driver.ask(verb, source=source, messages=CHATS[kind], variables=variables)


def shown(tokenizer, ids, mask):
    """With the targets in brackets, which leave out the white space after the end of a turn."""
    text = ""
    for is_target, run in itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        piece = tokenizer.backend_tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        text += f"⟦{piece}⟧" if is_target else piece
    return re.sub(r"(?<=>)⟧(\s+)⟦|(?<=>)(\s+)⟧", lambda at: at[1] or f"⟧{at[2]}", text)


def variant_of(name, templates):
    for candidate in (name, f"{name}_training", re.sub(r"_v\d+$", "", name) + "_training"):
        if candidate.endswith("_training") and candidate in templates:
            return templates[candidate]
    return None


@pytest.mark.parametrize("kind", CHATS)
def test_ids_and_targets(both, templates, kind):
    driver, tokenizer = both
    faults, compared, masks = [], 0, 0
    for name, source in templates.items():
        expected = rendered(tokenizer, source, kind)
        if expected is None:
            continue
        compared += 1
        try:
            ids, mask = marked(driver, source, kind)
        except BadInput as error:
            faults.append(f"{name}: {error}")
            continue
        ours = shown(tokenizer, ids, mask)
        if ids != expected["input_ids"]:
            faults.append(f"{name}: ids\n  {ours!r}\n  {tokenizer.decode(expected['input_ids'])!r}")
            continue
        if re.search("⟦[^⟧]*(QUESTION|où|RESULT|SYSTEM|harbour)", ours):
            faults.append(f"{name}: not an answer\n  {ours!r}")
        counts = marked(driver, source, kind, "count")
        if "⟦" not in ours and not counts["emptied"]:
            faults.append(f"{name}: no target\n  {ours!r}")
        variant = variant_of(name, templates)
        trl = rendered(tokenizer, variant, kind) if variant else None
        # An answer of which the template writes nothing is not trained.
        if trl is None or trl["input_ids"] != ids or counts["emptied"]:
            continue
        masks += 1
        theirs = shown(tokenizer, ids, trl["assistant_masks"])
        if ours != theirs and (name, kind) not in EXCEPTIONS:
            start = max(0, min(ours.find("⟦"), theirs.find("⟦")) - 40)
            faults.append(f"{name}: targets\n  {ours[start:]!r}\n  {theirs[start:]!r}")
    assert not faults, "\n".join(faults)
    assert compared > 150 and masks > 100


def trained(both, source, messages):
    driver, tokenizer = both
    ids, mask = driver.ask("mark", source=source, messages=messages)
    return re.findall("⟦([^⟧]*)⟧", shown(tokenizer, ids, mask))


def test_reasoning_is_trained_from_the_end_of_the_generation_prompt(both, templates):
    for line in (CASES / "reasoning.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        expected = "<think>\nDivide by two.\n</think>\n\nSeven.<|im_end|>"
        assert trained(both, templates["qwen3"], messages) == [expected]
        for name, shortened in (("qwen3", 0), ("deepseek_r1_distill", 1)):
            assert both[0].ask("count", source=templates[name], messages=messages)["shortened"] == shortened


def test_a_call_is_trained_whether_its_content_is_empty_or_null(both, templates):
    for line in (CASES / "tool_call.jsonl").read_text().splitlines():
        assert trained(both, templates["qwen2_5"], json.loads(line)["messages"]) == [
            '<tool_call>\n{"name": "tide", "arguments": {"port": "Northhaven"}}\n</tool_call><|im_end|>',
            "At 06:40.<|im_end|>",
        ]


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen3", {"<|im_end|>"}),
        ("gptoss", {"<|call|>", "<|return|>"}),
        ("glm5", {"<|user|>", "<|observation|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
    ],
)
def test_the_tokens_that_end_answers_are_found(both, templates, name, stops):
    driver, tokenizer = both
    assert (
        set(tokenizer.convert_ids_to_tokens(marked(driver, templates[name], "tools", "count")["stops"]))
        == stops
    )


def test_no_template_refuses_a_long_chat(both, templates):
    _, tokenizer = both
    messages = [message for number in range(150) for message in (user(number), assistant(number))]
    for name, source in templates.items():
        if (
            not name.endswith("_training")
            and not re.search(r"_v\d", name)
            and rendered(tokenizer, source, "plain")
        ):
            assert len(trained(both, source, messages)) == 150, name
