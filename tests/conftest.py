"""The end-to-end tests run the built program as a user would."""

import contextlib
import functools
import gc
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cluster", "schedulers", "switch", "viewers")

# PyTorch and transformers make millions of lasting objects, which every full collection would visit.
gc.set_threshold(100_000)

ROOT = Path(__file__).resolve().parent.parent
BRAID = os.environ.get("BRAID", str(ROOT / "build/bin/braid"))
IS_SANITIZED = "BRAID_SANITIZE" in os.environ
IS_LONG = "BRAID_LONG_TESTS" in os.environ
long_test = pytest.mark.skipif(not IS_LONG, reason="it is one of BRAID_LONG_TESTS")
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


def long_case(*values):
    """A case that repeats its test on another transport, rendezvous or rank."""
    return pytest.param(*values, marks=long_test)


def fail_or_skip_download(what, error):
    """CI must make every comparison."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot download {what}: {error!r}")


def on_nodes(nodes, words_for):
    command = [str(ROOT / "tests/launch/local-mpirun")]
    for node in nodes:
        command += ["-n", "1", "env", f"BRAID_NODE={node}", BRAID, *words_for(node), ":"]
    return command[:-1]


def run(command, status=0, env=None):
    seconds = 3600 if IS_SANITIZED else 600
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=seconds, env=os.environ | (env or {})
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def without_waits(printed):
    """Whether Braid says that it is waiting depends on how busy the machine is."""
    return re.sub(r"(?m)^braid: waiting for .*\n", "", printed)


def count_errors(printed):
    return without_waits(printed).count("braid: ")


def read_until(process, words):
    """What a running job prints, up to the first line with these words."""
    text = ""
    for line in process.stdout:
        text += line
        if words in line:
            return text
    raise AssertionError(f"the job ended without saying {words!r}:\n{text}")


def put_stand_ins(folder, commands):
    """Makes a program of each name that runs that line of shell."""
    for name, command in commands.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#!/bin/sh\n{command}\n")
        (folder / name).chmod(0o755)


def after_mounting(*words):
    """What to put before a command, so that it alone sees the mount that these words make."""
    script = shlex.join(["mount", *map(str, words)]) + ' && exec "$@"'
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def with_shared_memory(size, command):
    """The command, with a /dev/shm of its own."""
    return [*after_mounting("-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm"), *command]


def checkpoint_files(folder):
    """The content of every checkpoint's files in a folder, by path."""
    return {path: path.read_bytes() for path in folder.glob("step-*/*")}


def assert_intact(files):
    assert files
    harmed = [path for path, content in files.items() if not path.exists() or path.read_bytes() != content]
    assert not harmed


def netbench_rows(output):
    """Of each row, the size and the figures of the half that is in place."""
    columns = dict(size=0, count=1, wrong_apart=8, time=9, algbw=10, busbw=11, wrong=12)
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    return [{name: float(row[place]) for name, place in columns.items()} for row in rows]


class Job:
    """A small job in a folder of its own. Settings are `--set` keys, with __ for the dot."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "job.toml"
        self.file.write_text(JOB)
        self.corpus = folder / "corpus.txt"
        self.corpus.write_bytes((ROOT / "examples/demo/rope-walk.txt").read_bytes())

    @staticmethod
    def words(verb, file, settings):
        words = [*verb.split(), str(file)]
        for key, value in settings.items():
            text = json.dumps(value) if isinstance(value, bool) else value
            words += ["--set", f"{key.replace('__', '.')}={text}"]
        return words

    def command(self, verb="train", via="alone", ranks=1, nodes="", **settings):
        """Each letter of `nodes` is a rank under mpirun, on a node of that name with a folder of its own."""
        words = self.words(verb, self.file, settings)
        if not nodes:
            return [*LAUNCHERS[via](ranks), *words]
        local = ["--set", "checkpoint.storage=node-local", "--set"]
        return on_nodes(nodes, lambda node: [*words, *local, f"checkpoint.dir={node}"])

    def run(self, *arguments, status=0, env=None, **settings):
        return run(self.command(*arguments, **settings), status, env)

    @contextlib.contextmanager
    def start(self, *arguments, before=(), **settings):
        """A process whose `stdout` has its errors too."""
        command = [*before, *self.command(*arguments, **settings)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()
                self.kill_ranks()

    def ranks(self):
        """The process of each rank that a launcher has started, by rank."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if str(self.file).encode() not in (process / "cmdline").read_bytes():
                    continue
                for variable in (process / "environ").read_bytes().split(b"\0"):
                    if variable.startswith((b"BRAID_RANK=", b"OMPI_COMM_WORLD_RANK=")):
                        found[int(variable.partition(b"=")[2])] = int(process.name)
        return found

    def kill_ranks(self):
        for process in self.ranks().values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def samples(self, count, **settings):
        """The first, as `braid prepare` shows them."""
        lines = run([*self.command("prepare", **settings), "--show", str(count)]).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def events(self, kind, output="out"):
        """A job that is running may be in the middle of a line."""
        *lines, _ = (self.folder / output / "metrics.jsonl").read_text().split("\n")
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def losses(self, output="out"):
        return [event["loss"] for kind in ("step", "eval") for event in self.events(kind, output)]

    def steps(self, kind):
        return [event["step"] for event in self.events(kind)]

    def kept(self, folder="out/checkpoints"):
        return sorted(int(path.name[5:]) for path in (self.folder / folder).glob("step-????????"))

    def assert_equals_unbroken(self, tolerance=1e-9, **settings):
        """Every step has been trained, some perhaps twice, and each time with the loss of a plain run."""
        last = max(self.steps("step"))
        self.run(output__dir="unbroken", train__steps=last, **settings)
        expected = self.losses("unbroken")
        assert set(self.steps("step")) == set(range(1, last + 1))
        worst = max(abs(event["loss"] / expected[event["step"] - 1] - 1) for event in self.events("step"))
        assert worst <= tolerance
        return worst


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "sm,self")
    # Shared memory needs no hooks, and they double the time to start.
    monkeypatch.setenv("UCX_MEM_EVENTS", "no")
    monkeypatch.setenv("BRAID_PROFILE_CACHE", str(tmp_path / "cache"))
    # The scripts keep their environments where they are.
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    monkeypatch.setenv("BRAID_CACHE", os.environ.get("BRAID_CACHE") or f"{user_cache}/braid")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return Job(tmp_path)


def assert_held_at_most(step, limit):
    """A sanitizer's own memory counts in a process's, and no plan allows for it."""
    assert step["peak_bytes"] <= limit or IS_SANITIZED


@pytest.fixture
def own_crashes(monkeypatch):
    """For a test that crashes a rank on purpose, which a sanitizer would otherwise report."""
    for name in ("ASAN_OPTIONS", "TSAN_OPTIONS"):
        monkeypatch.setenv(name, os.environ.get(name, "") + ":handle_segv=0:handle_sigbus=0")


@pytest.fixture
def cluster(job, monkeypatch, request):
    """Its parameter, if it has one, is the kind of rendezvous."""
    from cluster import Cluster  # It imports this file.

    monkeypatch.setenv("HOME", str(job.folder))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    with contextlib.closing(Cluster(job)) as nodes:
        if getattr(request, "param", "") == "etcd":
            nodes.use_etcd()
        yield nodes


@pytest.fixture
def switch(cluster):
    """Puts the cluster's nodes in network namespaces."""
    from switch import Switch

    with contextlib.closing(Switch(cluster.job.folder)) as cluster.network:
        yield cluster.network


@pytest.fixture
def slurm(cluster, switch, monkeypatch):
    """Starts a command on the controller's node."""
    from schedulers import begin, start_slurm

    start_slurm(cluster, monkeypatch)
    return lambda *command: begin(cluster, command)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from s3_server import Server

    with contextlib.closing(Server(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def bucket(s3_server, job, monkeypatch):
    """A new bucket. Braid reaches it through its `proxy`, and the test directly."""
    from s3_server import Bucket

    with contextlib.closing(Bucket(s3_server)) as new:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in (s3_server.variables | dict(AWS_ENDPOINT_URL=new.proxy.url)).items():
            monkeypatch.setenv(name, value)
        yield new


@pytest.fixture
def gpu_network(job, monkeypatch):
    """The folder through which simulated GPUs in different processes reach each other."""
    network = job.folder / "network"
    network.mkdir()
    monkeypatch.setenv("BRAID_SIMULATED_NETWORK", str(network))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    return network


@pytest.fixture
def shared_data():
    if not os.environ.get("BRAID_TEST_DATA"):
        pytest.skip("needs scripts/test --data DIR, with shakespeare.txt in DIR")
    return Path(os.environ["BRAID_TEST_DATA"]).resolve()


@functools.cache
def references():
    """Makes the packages of scripts/with-references importable, and gives their folder."""
    command = [ROOT / "scripts/with-references", "printenv", "PYTHONPATH"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        fail_or_skip_download("the reference packages", result.stderr)
    folder = result.stdout.strip().split(":")[0]
    sys.path.append(folder)
    return Path(folder)


REAL_WEIGHTS = []


@pytest.fixture
def real_weights():
    """Notes that a pretrained model was used, for the end of the run."""
    return REAL_WEIGHTS.append


def pytest_terminal_summary(terminalreporter):
    for line in REAL_WEIGHTS:
        terminalreporter.write_line(f"Real weights of {line}")
