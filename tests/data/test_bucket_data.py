"""Data in a bucket gives the samples that the same files on a disk do."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

from conftest import count_errors


def downloads(bucket):
    return [request.key for request in bucket.proxy.requests if request.method == "GET" and request.key]


def test_a_pattern_matches_over_a_thousand_keys_with_spaces_and_accents(job, bucket):
    files = {f"mes données/é {index:04}+a&b%20.jsonl": f"Line {index:04}." for index in range(1100)}
    files |= {"mes données/other.jsonl": "Not this.", "mes données/é sub/é 1.jsonl": "Nor this."}

    def write(key):
        content = json.dumps(dict(text=files[key])).encode()
        (job.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / key).write_bytes(content)
        bucket.write(key, content)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, files))
    pattern = "mes données/é *.jsonl"
    on_disk = job.samples(10**4, data=f"{{train='{pattern}'}}")
    assert len(on_disk) > 500
    assert job.samples(10**4, data=f"{{train='{bucket.url(pattern)}'}}") == on_disk
    assert len(downloads(bucket)) == 1100
    assert any("continuation-token" in request.query for request in bucket.proxy.requests)


def test_data_is_downloaded_once_for_each_version_and_a_resume_notices_a_change(job, bucket):
    bucket.write("corpus.txt", job.corpus.read_bytes())
    data = dict(data__train=bucket.url("corpus.txt"))
    job.run(via="launch", ranks=3, train__steps=4, **data)
    job.run(**data)
    assert downloads(bucket) == ["corpus.txt"]
    job.assert_equals_unbroken()
    manifest = job.folder / "out/checkpoints/step-00000008/manifest.json"
    assert "user-cache" not in manifest.read_text()
    # Whether the bucket is public is not known.
    for private in (manifest, job.folder / "user-cache/braid/s3"):
        assert not private.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)

    bucket.write("corpus.txt", job.corpus.read_bytes().upper())
    assert "--allow-change data" in job.run(train__steps=9, status=2, **data).stderr


def test_an_object_that_is_gone_no_longer_matches(job, bucket):
    for name in "ab":
        bucket.write(f"{name}.txt", name.encode() * 100)
    data = dict(data__train=bucket.url("*.txt"), data__validation=0)
    assert len(job.samples(100, **data)) > 10
    bucket.delete("b.txt")
    (job.folder / "a.txt").write_text("a" * 100)
    assert job.samples(100, **data) == job.samples(100, data__train="a.txt", data__validation=0)


def test_what_cannot_be_in_a_bucket_is_refused_with_the_cause(job, bucket):
    bucket.write("texts/a.txt", b"a" * 100)
    for settings, cause in [
        (dict(data__train=bucket.url("missing*.txt")), "no object matches"),
        (dict(data__train=bucket.url("texts")), "is a folder"),
        (dict(data__train=bucket.url("texts")), "texts/*.txt"),
        (dict(data__train="s3://no-such-bucket/a.txt"), "has no bucket named"),
        (dict(data__train="gs://bucket/a.txt"), "s3://BUCKET/KEY"),
        (dict(data__cache=bucket.url("cache")), "data.cache"),
        (dict(output__dir=bucket.url("out")), "checkpoint.shared_dir"),
        (dict(checkpoint__dir=bucket.url("run"), checkpoint__storage="node-local"), "checkpoint.shared_dir"),
        (dict(model__weights=bucket.url("texts")), "no checkpoint"),
    ]:
        error = job.run(status=2, **settings).stderr
        assert cause in error
        assert count_errors(error) == 1
    assert bucket.keys() == ["texts/a.txt"]
