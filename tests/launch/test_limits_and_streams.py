"""Input beyond the limits, closed and full streams, escape codes, and messages that must be true."""

import contextlib
import os
import pty
import subprocess

import pytest
from conftest import BRAID, IS_SANITIZED, ROOT, run

PLAN = ROOT / "examples/plan"
CAPPED = [] if IS_SANITIZED else ["prlimit", f"--as={2**31}"]
TOML_EXCESSES = {
    "dotted parts than the limit of 32": ".".join(20_000 * "a") + " = 1",
    "deeper than the limit of 32": "a = " + 20_000 * "[",
    "the limit of 200,000": "a = [" + 300_000 * "1," + "]",
}
HOSTFILE_EXCESSES = {
    "the limit of 4096 bytes": 5000 * "a",
    "the limit of 16384": "".join(f"n{index}\n" for index in range(20_000)),
}


def command_reading(kind, file):
    return {
        "job": [BRAID, "train", file],
        "cluster": [BRAID, "plan", PLAN / "job.toml", "--cluster", file],
        "hosts": [BRAID, "launch", "--hostfile", file, "--min-nodes", "99999", "train", PLAN / "job.toml"],
    }[kind]


@pytest.mark.parametrize("kind", ["job", "cluster", "hosts"])
def test_a_file_beyond_a_limit_is_refused_by_that_limit(tmp_path, kind):
    file = tmp_path / kind
    for words, text in (HOSTFILE_EXCESSES if kind == "hosts" else TOML_EXCESSES).items():
        file.write_text(text)
        assert words in run([*CAPPED, *command_reading(kind, file)], status=2).stderr
    os.truncate(file, 10**10)
    assert "the limit for such a file" in run([*CAPPED, *command_reading(kind, file)], status=2).stderr


def test_a_line_of_200_megabytes_is_refused_by_its_limit(job):
    job.corpus.write_text('{"text": "' + 200_000_000 * "a" + '"}\n')
    errors = run([*CAPPED, *job.command("prepare", data__format="jsonl")], status=2).stderr
    job.corpus.unlink()
    assert "corpus.txt:1: the line is over the limit of 32" in errors


@pytest.mark.parametrize("via", ["alone", "launch"])
def test_with_standard_output_closed_the_metrics_are_intact(job, via):
    run(["sh", "-c", '"$@" >&-', "sh", *job.command(via=via, ranks=2)])
    assert job.steps("step") == list(range(1, 9))


def test_a_result_that_cannot_be_printed_is_a_failure():
    command = [BRAID, "plan", PLAN / "job.toml", "--cluster", PLAN / "cluster.toml", "--json"]
    assert "No space left" in run(["sh", "-c", '"$@" >/dev/full', "sh", *command], status=1).stderr


def on_terminal(command):
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode(errors="replace")


def test_escape_codes_do_not_reach_a_terminal(job):
    title = "\x1b]0;title\x07"
    sample = [BRAID, "sample", job.folder / title, "--prompt", title, "--tokens", "1"]
    for command in (
        job.command(data__train=f"{title}.txt"),
        job.command(train__precision='"\\u001b]0;title\\u0007"'),
        job.command(via="launch", ranks=2, output__dir=title),
        sample,
    ):
        shown = on_terminal(command)
        assert "]0;title" in shown
        assert "\x1b]" not in shown
    assert run(sample).stdout.startswith(title), "a pipe gets the model's text as it is"


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        (dict(optimizer__lr=".02"), "a digit on each side of its point; write 0.02"),
        (dict(model__dropout="0.9999999999999"), "from 0 to 0.999999999999"),
        (dict(model__family="t5", data__span_length="1e18"), "from 1 to 1000000"),
    ],
)
def test_a_refusal_states_the_rule_that_the_value_breaks(job, settings, rule):
    assert rule in job.run(status=2, **settings).stderr
