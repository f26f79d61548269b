"""The end-to-end tests run the built program as a user would."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BRAID = os.environ.get("BRAID", str(ROOT / "build/bin/braid"))
LAUNCHERS = {
    "alone": lambda ranks: [BRAID],
    "launch": lambda ranks: [BRAID, "launch", "-n", str(ranks)],
    "simulated": lambda ranks: [f"{BRAID}_simulated", *(["launch", "-n", str(ranks)] if ranks > 1 else [])],
    "mpirun": lambda ranks: [str(ROOT / "tests/launch/local-mpirun"), "-n", str(ranks), BRAID],
    "two hosts": lambda ranks: [str(ROOT / "tests/launch/two-host-mpirun"), BRAID],
}

JOB = """\
[model]
family = "gpt2"
layers = 3
hidden = 30
heads = 3
vocab = 256
sequence = 17
dropout = 0.1

[data]
format = "text"
train = "corpus.txt"
validation = 0.1

[train]
steps = 8
batch = 7
precision = "fp64"

[output]
dir = "out"
"""


class Job:
    """A small job in a folder of its own. Settings are `--set` keys, with __ for the dot."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "job.toml"
        self.file.write_text(JOB)
        self.corpus = folder / "corpus.txt"
        self.corpus.write_bytes((ROOT / "examples/demo/rope-walk.txt").read_bytes())

    def command(self, verb="train", via="alone", ranks=1, **settings):
        words = [*LAUNCHERS[via](ranks), *verb.split(), str(self.file)]
        for key, value in settings.items():
            text = json.dumps(value) if isinstance(value, bool) else value
            words += ["--set", f"{key.replace('__', '.')}={text}"]
        return words

    def run(self, *arguments, status=0, env=None, **settings):
        command = self.command(*arguments, **settings)
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=600, env=os.environ | (env or {})
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def events(self, kind, output="out"):
        lines = (self.folder / output / "metrics.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def losses(self, output="out"):
        return [event["loss"] for kind in ("step", "eval") for event in self.events(kind, output)]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "sm,self")
    monkeypatch.setenv("BRAID_PROFILE_CACHE", str(tmp_path / "cache"))
    return Job(tmp_path)


@pytest.fixture
def shared_data():
    if not os.environ.get("BRAID_TEST_DATA"):
        pytest.skip("needs scripts/test --data DIR, with shakespeare.txt in DIR")
    return Path(os.environ["BRAID_TEST_DATA"])
