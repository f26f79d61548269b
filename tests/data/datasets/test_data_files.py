"""A run's data is fixed at its start, and stays as private as it was."""

import json
import stat

from conftest import BRAID, read_until, run


def test_a_file_that_is_overwritten_in_place_stops_the_run_before_any_step_uses_it(job):
    original = job.corpus.read_bytes()
    settings = dict(optimizer__lr=1e-5, checkpoint__every=0)
    with job.start(via="launch", ranks=2, train__steps=5000, **settings) as process:
        read_until(process, "step 1/")
        with job.corpus.open("r+b") as file:
            file.write(original.upper())
        read_until(process, "has changed since the run began")
        assert process.wait() == 2
    assert job.kept() == job.steps("step")[-1:]
    job.corpus.write_bytes(original)
    job.assert_equals_unbroken(**settings)


def test_an_edit_between_the_fingerprints_samples_of_a_large_corpus_is_refused(job):
    text = bytearray(b"0123456789abcdef" * 2**21)
    job.corpus.write_bytes(text)
    job.run(train__steps=1, data__validation=0)
    text[100_000] = 0
    job.corpus.write_bytes(text)
    assert "the checksum of data.train was" in job.run(data__validation=0, status=2).stderr


def test_a_resume_keeps_the_runs_list_of_files(job):
    job.run(data__train="corpus*.txt", train__steps=4)
    (job.folder / "corpus-new.txt").write_text("A file that came later. " * 99)
    assert "the run keeps its own list" in job.run(data__train="corpus*.txt").stdout
    job.assert_equals_unbroken()


def test_nothing_that_comes_from_a_private_corpus_is_readable_by_others(job):
    records = job.folder / "private.jsonl"
    records.write_text(99 * (json.dumps({"text": "A secret of some length."}) + "\n"))
    records.chmod(0o600)
    job.run(via="launch", ranks=2, data__format="jsonl", data__train=records, data__cache="tokens")
    run([BRAID, "checkpoint", "export", job.folder / "out", job.folder / "exported"])
    job.run(model__weights="out/checkpoints", output__dir="tuned", train__steps=1)
    for folder in ("tokens", "out", "exported", "tuned"):
        files = [path for path in (job.folder / folder).rglob("*") if path.is_file()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}, folder

    # Its checkpoints are gone by the time it ends, but their folder shows what permissions they had.
    settings = ["--set", "model.weights=out/checkpoints", "--set", "output.dir=verified"]
    run([BRAID, "verify", job.file, "-n", "1", "--trials", "1", "--steps", "3", *settings])
    assert stat.S_IMODE((job.folder / "verified").stat().st_mode) == 0o700


def test_a_validation_file_that_the_training_pattern_matches_is_left_out(job):
    alone = job.run("prepare", data__validation=0).stdout.split()[1]
    (job.folder / "corpus-test.txt").write_text("Held out. " * 99)
    settings = dict(data__train="corpus*.txt", data__validation="./corpus-test.txt")
    output = job.run("prepare", **settings).stdout
    assert output.split()[1] == alone
    assert "corpus-test.txt, which is left out of training" in output
    assert "only validation files" in job.run(**settings | dict(data__train="corpus-*.txt"), status=2).stderr
