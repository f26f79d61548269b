"""Bad input ends every rank with the right status, and one message that names the cause."""

import struct
import subprocess

import pytest
from conftest import BRAID, count_errors

launchers = pytest.mark.parametrize("via", ["alone", "launch", "mpirun"])


def refusal(job, via, status=2, **settings):
    errors = job.run(via=via, ranks=2, status=status, **settings).stderr
    assert count_errors(errors) == 1, errors
    return errors


@launchers
def test_a_misspelt_key(job, via):
    job.file.write_text(job.file.read_text().replace("layers", "layres"))
    assert "job.toml:3: unknown key model.layres; did you mean model.layers?" in refusal(job, via)


@launchers
def test_an_impossible_plan(job, via):
    assert "parallel.tensor is 4, but the model has 3 heads; use 3 or fewer" in refusal(
        job, via, parallel__tensor=4
    )


def test_an_impossible_switch_is_refused_before_the_first_step(job):
    assert "switch.data is 3, but the job has 2 ranks" in refusal(
        job, "launch", switch="[{after_step=5, data=3}]"
    )
    assert job.events("step") == []


@launchers
def test_a_missing_or_short_data_file(job, via):
    assert "absent.txt: No such file" in refusal(job, via, data__train="absent.txt")
    job.corpus.write_text("too short")
    assert "corpus.txt is too short" in refusal(job, via)


@launchers
def test_an_error_in_verifys_first_trial_reaches_the_ranks_that_sit_it_out(job, via):
    errors = job.run("verify", via=via, ranks=2, status=2, data__train="absent.txt").stderr
    assert count_errors(errors) == 1
    assert "absent.txt: No such file" in errors


@launchers
def test_a_token_outside_the_vocabulary(job, via):
    job.corpus.write_bytes(struct.pack("<1000H", *[5] * 900, 256, *[5] * 99))
    message = refusal(job, via, data__format="tokens", data__dtype="uint16")
    assert "token 256 at position 900 is outside the vocabulary" in message


@launchers
def test_when_nothing_fits(job, via):
    message = refusal(job, via, status=3, model__hidden=30000, parallel__memory_limit="1GiB")
    assert all(words in message for words in ("1.00 GiB", "memory_limit", "GiB short", "optimizer"))


def test_a_limit_beyond_the_machine_does_not_make_a_model_fit(job):
    settings = dict(model__hidden=120000, model__layers=100, parallel__memory_limit="900TiB")
    assert "its share of the node" in refusal(job, "alone", status=3, **settings)


def test_another_jobs_checkpoint_is_left_alone(job):
    job.run(checkpoint__keep=1)
    message = refusal(job, "launch", checkpoint__keep=1, train__batch=8, model__layers=2)
    assert "train.batch was 7, and is now 8" in message
    assert "model.layers was 3, and is now 2" in message
    job.corpus.write_bytes(job.corpus.read_bytes().upper())
    assert "data.train was" in refusal(job, "alone", checkpoint__keep=1)
    assert (job.folder / "out/checkpoints/step-00000008/manifest.json").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "command"),
        ("train", "job is required"),
        ("train absent.toml", "absent.toml: No such file"),
        ("launch -n 0 train job.toml", "-n"),
        ("launch -n 2 launch -n 2 train job.toml", "one launcher"),
        ("launch -n 2", "command to launch"),
        ("launch \u2014num_gpus=2 train job.toml", "long dash"),
        ("launch -n 2 train job.toml \u2013set x=1", "plain hyphens: --set"),
        ("launch -n 2 train job.toml --sett x=1", "--sett"),
    ],
)
def test_a_bad_command_line(job, words, cause):
    result = subprocess.run(
        [BRAID, *words.split()], capture_output=True, text=True, cwd=job.folder, timeout=60
    )
    assert result.returncode == 2
    assert count_errors(result.stderr) == 1
    assert cause in result.stderr
