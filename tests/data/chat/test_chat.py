"""Chat templates must write what transformers writes, and mark just the answers."""

import itertools
import re
from pathlib import Path

import pytest
from text_driver import BadInput, driver_fixture, published, write_json  # noqa: F401

TEMPLATES = {path.stem: path.read_text() for path in Path(__file__).with_name("templates").iterdir()}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "\x03"


def conversation(*contents, system=None):
    roles = itertools.cycle(["user", "assistant"])
    turns = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return [{"role": "system", "content": system}, *turns] if system else turns


# The first answer also occurs in the question, and the second has a special token in it.
TALK = conversation("Say: oui", " oui\n", "Où? {{ 1 }}", "Là\x1a 中文", system="Be brief. ")


def transformers_text(source, messages, add_generation_prompt=False, **tokens):
    from transformers.utils.chat_template_utils import render_jinja_template

    texts, _ = render_jinja_template(
        [messages],
        chat_template=source,
        add_generation_prompt=add_generation_prompt,
        **(tokens or {"eos_token": END}),
    )
    return texts[0]


def marked_runs(driver, source, messages):
    ids, marks = driver.ask("mark", source=source, messages=messages)
    assert ids == driver.encode(driver.render(source, messages))
    runs = itertools.groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in run] for is_answer, run in runs if is_answer]


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_equal_transformers(driver, name):
    for messages, invites in itertools.product([TALK, TALK[1:], TALK[:2], TALK[1:4]], [False, True]):
        assert driver.render(TEMPLATES[name], messages, invites) == transformers_text(
            TEMPLATES[name], messages, invites
        )


WHITE_SPACE = (
    "a\r\n  {% if true %}\n  b {% endif %}\n\t{# c #}\n  {{ 1 }}\n"
    "  {%+ if true +%}\nd{% endif -%} \n e {#- f -#} g\n\n"
)
SNIPPETS = [WHITE_SPACE, *Path(__file__).with_name("snippets.txt").read_text().splitlines()]


@pytest.mark.parametrize("source", SNIPPETS, ids=range(len(SNIPPETS)))
def test_the_language_equals_jinja(driver, source):
    assert driver.render(source, TALK) == transformers_text(source, TALK)


@pytest.mark.parametrize(
    ("source", "answers"),
    [
        ("chatml", [" oui\n<|im_end|>", "Là\x1a 中文<|im_end|>"]),
        (TEMPLATES["headers"], [f"oui{END}", f"Là\x1a 中文{END}"]),
        (TEMPLATES["brackets"], [f" oui {END}", f" Là\x1a 中文 {END}"]),
        (TEMPLATES["lines"], [f"oui{END}", f"Là\x1a 中文{END}\n{END}"]),
        (TEMPLATES["generation"], [" oui (end)", " Là\x1a 中文 (end)"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}",
            ["oui\n", "Là\x1a 中文\n"],
        ),
        ("{{ messages[-1].content }}", ["Là\x1a 中文"]),
    ],
    ids=["chatml", "headers", "brackets", "lines", "generation", "no end", "last only"],
)
def test_answers_are_marked_with_the_end_of_their_turn(driver, source, answers):
    assert [bytes(run).decode() for run in marked_runs(driver, source, TALK)] == answers


def test_a_published_template_equals_transformers(driver, tmp_path):
    source = driver.open(published(SMOL, tmp_path, "tokenizer.json"))["chat_template"]
    for messages in (TALK, TALK[1:]):
        assert driver.render(source, messages, True) == transformers_text(source, messages, True)
    assert driver.render("chatml", TALK, True) == transformers_text(source, TALK, True)
    runs = marked_runs(driver, source, conversation("Hi", "Hello there.", "Again", "", "And", "Bye"))
    assert runs == [driver.encode(f"{answer}<|im_end|>") for answer in ("Hello there.", "", "Bye")]


def test_a_long_conversation_is_within_the_limits(driver):
    messages = conversation(*["word " * 100] * 2000)
    assert driver.render(TEMPLATES["brackets"], messages) == transformers_text(
        TEMPLATES["brackets"], messages
    )


def test_a_template_may_refuse_a_conversation(driver):
    with pytest.raises(BadInput, match='refuses the conversation, saying "The user and the assistant must'):
        driver.render(TEMPLATES["brackets"], TALK[2:])


GROW = "{% set n = namespace(x=START) %}{% for i in range(99) %}{% set n.x = STEP %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\n{% include 'x' %}", "the template: line 2: the tag include is not supported"),
        ("\n\n{{ 1 | wordwrap }}", 'line 3: the filter "wordwrap" is not supported'),
        ("{{ 1 is prime }}", 'the test "prime" is not supported'),
        ("{{ 'a'.zfill(3) }}", "the string method zfill is not supported"),
        ("{{ lipsum() }}", "the function lipsum is not supported"),
        ("{{ 1 | tojson(default=true) }}", "the argument default is not supported"),
        ("{% if true %}", "found the end where endif should be"),
        ("{% endfor %}", 'found "endfor"'),
        ("{{ 'a }}", "a string is not closed"),
        ("{% break %}", "break is outside a loop"),
        ("{{ bos_token + 'a' }}", '"bos_token" is undefined'),
        ("{{ 'a' + 1 }}", "found an integer where a string is needed"),
        ("{{ 1 // 0 }}", "divides by zero"),
        ("{{ " + "(" * 999 + " }}", "nests more than 64 deep"),
        ("{{ 1" + "+1" * 999 + " }}", "chains more than 200"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurse too deeply"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "steps"),
        ("{{ 'ab' * 999999999999 }}", "more than 64 MiB"),
        (GROW.replace("START", "'a'").replace("STEP", "n.x + n.x"), "more than"),
        (GROW.replace("START", "1").replace("STEP", "[n.x]"), "a value nests more than 64 deep"),
        (GROW.replace("START", "1").replace("STEP", "n"), "a namespace inside another value"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_template_is_named(driver, source, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        driver.render(source, TALK)


def test_a_models_template_for_tools_is_taken_for_chats_that_have_them(driver, tmp_path):
    import transformers

    folder = published(SMOL, tmp_path, "tokenizer.json")
    named = [dict(name="default", template="plain  \n"), dict(name="tool_use", template="\n{{ tools }}\n\n")]
    write_json(folder / "tokenizer_config.json", dict(chat_template=named))
    source = driver.open(folder)["chat_template"]
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for tools in (None, [{"name": "f"}]):
        ours = driver.ask(
            "render", source=source, messages=TALK, add_generation_prompt=False, variables=dict(tools=tools)
        )
        assert ours == reference.apply_chat_template(TALK, tools, tokenize=False)
