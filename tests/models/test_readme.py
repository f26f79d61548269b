"""The README's commands, in order and as they are written."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import tokenizers
import transformers
from cluster import free_port
from conftest import BRAID, ROOT

README = (ROOT / "README.md").read_text()
TEMPLATE = (
    "{% for each in messages %}{{ each.role }}: {{ each.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_chat_model(folder):
    """A far smaller one than the README names."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({each: id for id, each in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    shape = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=257, eos_token_id=256, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def lay_out_checkout(folder):
    """With all that the README leaves to its reader. The suite's own run stands for building and testing."""
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("runs"))
    (folder / "build").symlink_to(Path(BRAID).parent.parent)
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/demo", folder / "scripts")
    for script in ("build", "test"):
        (folder / "scripts" / script).symlink_to(shutil.which("true"))
    (folder / "hosts").write_text("localhost slots=2\n")
    chat = [dict(role="user", content="Who are you?"), dict(role="assistant", content="A model.")]
    (folder / "chats.jsonl").write_text((json.dumps(dict(messages=chat)) + "\n") * 16)
    make_chat_model(folder / re.search(r'from = "(.*)"', README)[1])


def commands():
    """Each with the lines that the README shows it printing."""
    for kind, block, inline in re.findall(r"```(\w+)\n(.*?)```|`(build/bin/braid .*?)`", README, re.DOTALL):
        lines = block.splitlines()
        if inline:
            yield inline, []
        elif kind == "sh":
            yield from ((line, []) for line in lines)
        elif kind == "console":
            yield lines[0].removeprefix("$ "), lines[1:]


def test_every_command_works_and_prints_what_is_shown(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    lay_out_checkout(job.folder)
    job.file.write_text(re.search(r"```toml\n(.*?)```", README, re.DOTALL)[1])
    losses = []
    for command, shown in commands():
        if "--hostfile" in command:
            command = command.replace("--hostfile", f"--master-port {free_port()} --hostfile")
        result = subprocess.run(command, shell=True, cwd=job.folder, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        for line in shown:
            if line.startswith(("Resuming", "  train.steps")):
                assert line in result.stdout
            elif found := re.match(r"(step (?:1|100)/100  loss |Validation loss.*: )([\d.]+)", line):
                printed = re.search(re.escape(found[1]) + r"([\d.]+)", result.stdout)
                losses.append(abs(float(printed[1]) - float(found[2])))
        # The run that the README shows is another first run.
        if command.startswith("scripts/demo") or "--hostfile" in command:
            shutil.rmtree(job.folder / ("runs" if "--hostfile" in command else "examples/demo/runs"))
    assert len(losses) == 4
    assert max(losses) < 0.02  # The precision depends on the processor.
    transformers.AutoModelForCausalLM.from_pretrained(job.folder / "my-model")


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
