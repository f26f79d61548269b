"""`python -m braid import` as its user sees it: the messages, and what happens to OUT."""

import json
import os
import sys

import pytest
import torch
import transformers
from architectures import make_model, save_model
from braid.__main__ import main
from braid.importer import source
from conftest import ROOT, run
from safetensors.torch import load_file

transformers.logging.disable_progress_bar()
ONE_LAYER = dict(num_hidden_layers=1)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refusal(capsys, *words):
    capsys.readouterr()
    assert main(["import", *map(str, words)]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("braid: ")
    return printed.err


def test_a_folder_gets_the_stored_types_its_companions_and_a_new_head(tmp_path, capsys):
    model, out = tmp_path / "model", tmp_path / "new/out"
    make_model("distilbert-masked", **ONE_LAYER).half().save_pretrained(model)
    (model / "additional_chat_templates").mkdir()
    copied = {
        "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]",
        "additional_chat_templates/tool_use.jinja": "{}",
    }
    for name, text in (copied | {"modeling.py": "", "README.md": ""}).items():
        (model / name).write_text(text)
    flags = ["--task", "sequence_classification", "--labels", "bad,good", "--set", "dropout=0.25"]
    words = ["import", str(model), str(out), *flags]
    assert main(words) == 0
    report = capsys.readouterr().out
    assert "The head for 2 classes is new" in report and "Left out, as the model does not use them" in report

    written = contents(out)
    own = {"graph.json", "model.safetensors", "constants.safetensors", "config.json", "tokenizer.json"}
    assert written.keys() == own | copied.keys()
    assert json.loads(written["graph.json"])["labels"] == ["bad", "good"]
    config = transformers.AutoConfig.from_pretrained(out)
    assert (config.dropout, config.id2label) == (0.25, {0: "bad", 1: "good"})
    name = "distilbert.embeddings.word_embeddings.weight"
    ours, theirs = (load_file(folder / "model.safetensors")[name] for folder in (out, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    (out / "merges.txt").write_text("from an earlier import")
    assert main(words) == 0
    assert contents(out) == written
    assert os.listdir(out.parent) == ["out"]


def test_nothing_but_an_import_is_replaced(tmp_path, capsys):
    model, out = save_model("bloom", tmp_path / "model"), tmp_path / "out"
    out.mkdir()
    (out / "graph.json").write_text("{}")
    (out / "job.toml").write_text("")
    before = contents(tmp_path)
    assert "is not an imported model" in refusal(capsys, model, model)
    assert "is not an imported model" in refusal(capsys, model, model / "config.json")
    assert "holds job.toml, which an import would delete" in refusal(capsys, model, out)
    assert "File exists" in refusal(capsys, model, out / "job.toml/out")
    assert contents(tmp_path) == before


def test_a_refused_export_leaves_the_earlier_import(tmp_path, capsys):
    model, out = save_model("xglm", tmp_path / "model", layerdrop=0.1), tmp_path / "out"
    out.mkdir()
    (out / "graph.json").write_text("{}")
    assert "--set layerdrop=0" in refusal(capsys, model, out)
    assert contents(out) == {"graph.json": b"{}"}
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


def test_a_model_that_loops_over_positions_needs_its_length(tmp_path, capsys):
    model = save_model("mamba", tmp_path / "model", **ONE_LAYER)
    assert "choose that with --sequence" in refusal(capsys, model, tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--classes", "1"], "--classes is 1, but must be from 2 to"),
        (["--sequence", "99999"], "--sequence is 99999, but must be from 2 to 16384"),
        (["--labels", "a,a"], "two or more different names"),
        (["--labels", "a,b", "--classes", "3"], "--labels has 2 names"),
    ],
)
def test_bad_options_are_refused(tmp_path, capsys, flags, message):
    assert message in refusal(capsys, tmp_path, tmp_path / "out", *flags)


def test_text_from_the_files_cannot_act_on_the_terminal(tmp_path, capsys):
    save_model("bloom", tmp_path / "model")
    file = tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(architectures=["A\x1b[2J"])))
    assert "is a A\\x1b[2J, whose head" in refusal(capsys, tmp_path / "model", tmp_path / "out")


def test_an_unforeseen_error_is_one_message_too(tmp_path, capsys):
    model = save_model("bloom", tmp_path / "model")
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(max_position_embeddings="many")))
    assert "TypeError: '>' not supported" in refusal(capsys, model, tmp_path / "out")


def test_a_path_that_is_absent_is_not_taken_for_a_hub_name(tmp_path, capsys):
    assert "neither a folder nor a Hub name" in refusal(capsys, tmp_path / "absent", tmp_path / "out")


def test_a_hub_name_takes_its_weights_from_the_same_commit_and_in_one_format(tmp_path, monkeypatch):
    stored, snapshot = tmp_path / "hub", tmp_path / "0123abc"
    make_model("bloom").save_pretrained(stored, max_shard_size="100kB")
    (stored / "pytorch_model.bin").write_text("not wanted")
    snapshot.mkdir()
    requests = []

    def download(repository, revision, allow_patterns):
        requests.append((repository, revision))
        for file in (file for pattern in allow_patterns for file in stored.glob(pattern)):
            (snapshot / file.name).write_bytes(file.read_bytes())
        return str(snapshot)

    monkeypatch.setattr(source, "snapshot_download", download)
    shards = source.Source("owner/model@refs/pr/1").weight_files()
    assert len(shards) > 1 and set(os.listdir(snapshot)) == set(os.listdir(stored)) - {"pytorch_model.bin"}
    assert requests[0] == ("owner/model", "refs/pr/1") and set(requests[1:]) == {("owner/model", "0123abc")}


def test_the_module_runs_as_a_program():
    command = [sys.executable, "-m", "braid", "import", "a", "b", "--classes", "0"]
    errors = run(command, status=2, env={"PYTHONPATH": str(ROOT / "python")}).stderr
    assert errors == "braid: --classes is 0, but must be from 2 to 1000000\n"
