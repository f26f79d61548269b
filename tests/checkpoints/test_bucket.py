"""Jobs whose checkpoints are in a bucket, which may be slow, down or set up wrongly."""

import json
import os
import shutil
import signal
import threading

import pytest
from cluster import free_port, wait_until
from conftest import BRAID, ROOT, count_errors, long_case, read_until, run
from s3_server import ACCESS_KEY, SECRET_KEY

ENDLESS = dict(train__steps=10**9, optimizer__lr=1e-5)
KEYS = ["checkpoint__dir", "checkpoint__shared_dir"]


def states(folder):
    listed = json.loads(run([BRAID, "checkpoint", "list", folder, "--json"]).stdout)
    return {each["step"]: each["state"] for each in listed["checkpoints"]}


def assert_shows_no_credentials(text):
    assert ACCESS_KEY not in text
    assert SECRET_KEY not in text


def test_every_command_gives_the_same_on_a_disk_and_in_a_bucket(job, bucket):
    def use(folder, output):
        """It returns what a user would see."""
        saving = dict(checkpoint__dir=f"{folder}/run", checkpoint__keep_every=2, output__dir=output)
        printed = job.run(via="launch", ranks=2, train__steps=6, **saving).stdout
        job.run("train --resume-from 4", via="launch", ranks=3, **saving)
        run([BRAID, "checkpoint", "verify", f"{folder}/run"])
        run([BRAID, "checkpoint", "collect", f"{folder}/run", f"{folder}/copy"])
        run([BRAID, "checkpoint", "export", f"{folder}/copy", f"{folder}/model"])
        sample = run([BRAID, "sample", f"{folder}/run", "--prompt", "the", "--tokens", "9"]).stdout
        losses = job.losses(output)
        losses.append(json.loads(job.run("eval --json", **saving).stdout)["loss"])
        job.run(model__weights=f"{folder}/run/step-00000008", output__dir=f"{output}-weights", train__steps=1)
        job.run(model=f"{{from='{folder}/model'}}", data__tokenizer="bytes", output__dir=f"{output}-from")
        losses += job.losses(f"{output}-weights") + job.losses(f"{output}-from")
        assert_shows_no_credentials(printed + (job.folder / output / "metrics.jsonl").read_text())
        return sample, states(f"{folder}/run"), pytest.approx(losses, rel=1e-9), losses

    *on_disk, _ = use(job.folder / "déjà vu", "disk")
    sample, listed, _, losses = use(bucket.url("déjà vu"), "bucket")
    assert [sample, listed, losses] == on_disk
    assert [event["step"] for event in job.events("resume", "bucket")] == [4]
    assert bucket.uploads() == []
    for key in bucket.keys(""):
        assert_shows_no_credentials(bucket.read(key).decode("latin-1"))


def test_checkpoints_that_another_tool_has_copied_resume_in_both_directions(job, bucket):
    job.run(train__steps=3)
    bucket.upload(job.folder / "out/checkpoints", "run")
    job.run(checkpoint__dir=bucket.url("run"), train__steps=5)
    for key in bucket.keys("run/step-"):
        (job.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / key).write_bytes(bucket.read(key))
    job.run(checkpoint__dir="run")
    assert job.steps("resume") == [3, 5]
    job.assert_equals_unbroken()


@pytest.mark.parametrize("key", [long_case("checkpoint__dir"), "checkpoint__shared_dir"])
def test_a_bucket_that_is_set_up_wrongly_stops_the_job_before_its_first_step(job, bucket, key):
    def error_of(url=None, **variables):
        result = job.run(status=2, env=variables, **{key: url or bucket.url("run")})
        assert count_errors(result.stderr) == 1
        assert "step 1/" not in result.stdout
        assert_shows_no_credentials(result.stdout + result.stderr)
        return result.stderr

    assert "has no bucket named no-such-bucket" in error_of("s3://no-such-bucket/run")
    assert "SignatureDoesNotMatch" in error_of(AWS_SECRET_ACCESS_KEY="another-secret")
    assert "InvalidAccessKeyId" in error_of(AWS_ACCESS_KEY_ID="another-key")
    assert "no credentials were found" in error_of(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    closed = f"http://127.0.0.1:{free_port()}"
    assert f"{closed} cannot be reached" in error_of(AWS_ENDPOINT_URL=closed, AWS_MAX_ATTEMPTS="2")
    assert "must not hold credentials" in error_of(f"s3://{ACCESS_KEY}:{SECRET_KEY}@{bucket.name}/run")
    assert "must not hold credentials" in error_of(bucket.url(f"run?X-Amz-Signature={SECRET_KEY}"))
    for condition in ("if-match", "if-none-match"):
        for fault in ("accept", "unsupported"):
            bucket.proxy.fault = lambda request, c=condition, f=fault: f if c in request.headers else None
            assert "does not support conditional writes" in error_of()
    bucket.proxy.fault = lambda request: "deny" if request.method == "DELETE" and not request.query else None
    assert "cannot delete" in error_of()
    assert bucket.kept() == bucket.uploads() == []


def test_a_mistyped_url_is_not_taken_for_a_local_folder(job, monkeypatch):
    job.run(train__steps=1)
    monkeypatch.chdir(job.folder)
    before = sorted(job.folder.iterdir())
    for url in (
        "a.b://bucket",
        "s3:/bucket/run",
        "s3:bucket",
        "s3//bucket",
        "S3://bucket",
        f"s3a://key:{SECRET_KEY}@bucket",
    ):
        assert "s3://BUCKET/KEY" in job.run(checkpoint__shared_dir=url, status=2).stderr
    saved = "out/checkpoints"
    for words in (f"checkpoint export {saved}", f"checkpoint collect {saved}", "doctor --dir", "report"):
        error = run([BRAID, *words.split(), f"gs://key:{SECRET_KEY}@bucket/run"], status=2).stderr
        assert "s3://BUCKET/KEY" in error
        assert_shows_no_credentials(error)
    assert sorted(job.folder.iterdir()) == before


@pytest.mark.parametrize("key", KEYS)
def test_a_new_machine_neither_starts_over_nor_deletes_when_a_manifest_is_missing(job, bucket, key):
    saving = {key: bucket.url("run")}
    job.run(train__steps=2, **saving)
    name = "run/step-00000002/manifest.json"
    manifest = bucket.read(name)
    bucket.delete(name)
    shutil.rmtree(job.folder / "out")
    assert "says that step 2 was saved" in job.run(status=2, **saving).stderr
    bucket.write(name, manifest)
    job.run(**saving)
    assert job.steps("resume") == [2]


def test_a_restart_that_is_killed_before_its_first_save_begins_again(job, bucket):
    saving = dict(checkpoint__dir=bucket.url("run"), checkpoint__every=0)
    job.run(train__steps=1, **saving)
    with job.start("train --restart", **saving, **ENDLESS) as process:
        read_until(process, "tokens/s")
        process.kill()
    shutil.rmtree(job.folder / "out")
    job.run(train__steps=2, **saving)
    assert job.steps("step")[:2] == [1, 2]


def test_the_endpoint_and_credentials_may_be_in_a_profile_and_the_region_may_be_wrong(
    job, bucket, monkeypatch
):
    (job.folder / "config").write_text(f"[profile spot]\nendpoint_url = {bucket.proxy.url}\n")
    (job.folder / "credentials").write_text(
        f"[spot]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    files = dict(AWS_CONFIG_FILE="config", AWS_SHARED_CREDENTIALS_FILE="credentials")
    variables = {name: str(job.folder / file) for name, file in files.items()} | dict(AWS_PROFILE="spot")
    # If the profile's endpoint were ignored, requests would go to this closed port, and not to AWS.
    variables["https_proxy"] = f"http://127.0.0.1:{free_port()}"
    bucket.proxy.fault = lambda request: (
        None if "eu-north-1" in request.headers["authorization"] else "redirect"
    )
    job.run(checkpoint__dir=bucket.url("run"), env=variables)
    assert bucket.kept() == [8]


@pytest.mark.parametrize("key", KEYS)
def test_training_goes_on_through_an_outage_and_saves_again_after_it(job, bucket, monkeypatch, key):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    settings = {key: bucket.url("run")} | (dict(checkpoint__shared_every=1) if "shared" in key else {})
    with job.start(via="launch", ranks=2, checkpoint__every=5, **settings, **ENDLESS) as process:
        read_until(process, "Uploaded step" if "shared" in key else "Saved step")
        bucket.proxy.fault = lambda request: "reset"
        read_until(process, "cannot be reached")
        threading.Thread(target=process.stdout.read).start()
        last = job.steps("step")[-1] + 100
        wait_until(lambda: job.steps("step")[-1] > last, "more steps")
        bucket.proxy.fault = lambda request: None
        wait_until(lambda: max(bucket.kept()) > last, "a save")
        process.send_signal(signal.SIGUSR1)
        assert process.wait() == 128 + signal.SIGUSR1
    assert job.steps("checkpoint_failed")
    assert max(bucket.kept()) == job.steps("stop")[0]
    assert set(states(bucket.url("run")).values()) == {"complete"}
    assert bucket.uploads() == []


@pytest.mark.parametrize("key", KEYS)
def test_an_upload_that_stalls_delays_neither_steps_nor_local_saves(job, bucket, key):
    is_shared = "shared" in key
    has_arrived, may_go = bucket.proxy.hold(
        lambda request: request.method == "PUT" and "shard-" in request.key
    )
    settings = {key: bucket.url("run")} | (dict(checkpoint__shared_every=1) if is_shared else {})
    saving = dict(checkpoint__every=2, checkpoint__keep=1, train__steps=30, data__validation=0)
    with job.start(via="launch", ranks=2, **settings, **saving) as process:
        read_until(process, "step 30/30")
        assert has_arrived.wait(120)
        if is_shared:
            wait_until(lambda: job.steps("checkpoint") == list(range(2, 31, 2)), "every local save")
        assert bucket.kept() == []
        may_go.set()
        assert process.wait() == 0, process.stdout.read()
    assert bucket.kept()[-1] == 30
    assert job.steps("checkpoint_failed") == []


def test_the_last_upload_waits_out_an_outage_within_the_grace_period(job, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    saving = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__grace="1h", checkpoint__every=0)
    with job.start(**saving, **ENDLESS) as process:
        read_until(process, "tokens/s")
        bucket.proxy.fail_shard_requests(5)
        process.terminate()
        printed = process.stdout.read()
        assert process.wait() == 128 + signal.SIGTERM, printed
    assert bucket.kept() == job.steps("stop")


def test_an_outage_does_not_delay_the_last_save_to_a_shared_folder_on_a_disk(job, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    saving = dict(checkpoint__dir=bucket.url("run"), checkpoint__shared_dir="copy", checkpoint__grace="1h")
    with job.start(checkpoint__every=0, **saving, **ENDLESS) as process:
        read_until(process, "tokens/s")
        bucket.proxy.fault = lambda request: "error" if "shard-" in request.key else None
        process.terminate()
        assert "500 InternalError" in process.communicate(timeout=120)[0]
    assert job.kept("copy") == job.steps("checkpoint_failed") != []


def test_a_job_on_one_machine_that_is_stopped_while_it_starts_exits_without_a_handover(job, bucket):
    has_arrived, may_go = bucket.proxy.hold(lambda request: True)
    launch = "launch -n 2 --stuck-timeout 1h train"
    with job.start(launch, checkpoint__shared_dir=bucket.url("run")) as process:
        assert has_arrived.wait(120)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
    may_go.set()


def test_saves_at_every_step_do_not_keep_a_job_from_choosing_its_plan(job, bucket):
    job.run(via="launch", ranks=2, checkpoint__dir=bucket.url("run"), checkpoint__keep_every=1)
    assert bucket.kept() == list(range(1, 9))
    assert any(event.get("candidates") for event in job.events("plan"))


def test_a_last_save_that_does_not_reach_the_bucket_fails_the_job_and_a_rerun_uploads_it(job, bucket):
    bucket.proxy.fault = lambda request: "error" if "shard-" in request.key else None
    failed = job.run(checkpoint__shared_dir=bucket.url("run"), status=1, env=dict(AWS_MAX_ATTEMPTS="2"))
    assert "500 InternalError" in failed.stderr
    bucket.proxy.fault = lambda request: None
    job.run(checkpoint__shared_dir=bucket.url("run"))
    assert bucket.kept() == [8]
    assert job.steps("step") == list(range(1, 9))


def test_a_second_job_is_refused_and_a_frozen_one_cannot_commit_once_it_is_replaced(job, bucket):
    saving = dict(checkpoint__dir=bucket.url("run"), checkpoint__every=3, checkpoint__keep=1)
    with job.start(**saving, **ENDLESS) as stale:
        read_until(stale, "Saved step")
        has_arrived, may_go = bucket.proxy.hold(lambda request: request.commits())
        assert has_arrived.wait(120)
        held = [request for request in bucket.proxy.requests if request.commits()][-1]
        bucket.proxy.fault = lambda request: None
        second = dict(optimizer__lr=1e-5, output__dir="second")
        assert "another job" in job.run(status=2, **saving, **second).stderr

        os.kill(stale.pid, signal.SIGSTOP)
        last = max(bucket.kept()) + 1
        job.run(train__steps=last, **saving, **second)
        before = {key: bucket.read(key) for key in bucket.keys("run/step-")}
        may_go.set()
        wait_until(lambda: held.is_done, "the commit to reach the server")
        os.kill(stale.pid, signal.SIGCONT)
        assert "another job has taken over" in stale.stdout.read()
        assert stale.wait() == 1
    assert bucket.kept()[-1] == last
    assert before.items() <= {key: bucket.read(key) for key in bucket.keys("run/step-")}.items()


def test_each_rank_fetches_only_its_own_ranges_and_fetches_a_damaged_one_again(job, bucket):
    large = dict(model__hidden=192, model__layers=4, train__batch=3, data__validation=0)
    saving = dict(checkpoint__dir=bucket.url("run"), **large)
    job.run(train__steps=1, **saving)
    stored = job.events("checkpoint")[0]["bytes"]
    damaged = []

    def damage_some(request):
        is_new = request.headers.get("range") not in damaged
        if request.method == "GET" and request.key.endswith(".safetensors") and is_new and len(damaged) < 2:
            damaged.append(request.headers["range"])
            return "corrupt"

    bucket.proxy.fault = damage_some
    job.run(via="launch", ranks=3, parallel__data=3, parallel__zero=3, train__steps=2, **saving)
    reads = [each for each in bucket.proxy.requests if each.method == "GET" and "00001/shard" in each.key]
    assert stored < sum(request.received for request in reads) < 1.5 * stored
    assert len(damaged) == 2
    job.assert_equals_unbroken(**large)


def test_a_damaged_or_missing_checkpoint_is_skipped_but_one_that_cannot_be_read_is_not(job, bucket):
    saving = dict(checkpoint__dir=bucket.url("run"), data__validation=0)
    for steps in (1, 2, 3):
        job.run(train__steps=steps, **saving)
    bucket.proxy.fault = lambda request: "error" if "00003/shard" in request.key else None
    assert "500" in job.run(status=1, env=dict(AWS_MAX_ATTEMPTS="2"), **saving).stderr
    assert bucket.kept() == [1, 2, 3]

    bucket.proxy.fault = lambda request: None
    bucket.delete("run/step-00000003/shard-00000.safetensors")
    shard = "run/step-00000002/shard-00000.safetensors"
    bucket.write(shard, bucket.read(shard)[:-1] + b"?")
    assert "is damaged" in run([BRAID, "checkpoint", "verify", bucket.url("run")], status=1).stdout
    job.run(**saving)
    assert job.steps("resume") == [1, 2, 1]
    assert len([key for key in bucket.keys("run/set-aside") if key.endswith("manifest.json")]) == 2
    job.assert_equals_unbroken(data__validation=0)


def test_a_checkpoint_that_only_the_bucket_has_is_kept_once_it_turns_out_to_be_the_best(job, bucket):
    """At this learning rate, the loss only gets worse."""
    settings = dict(checkpoint__shared_dir=bucket.url("run"), checkpoint__keep=1, checkpoint__shared_every=1)
    settings |= dict(train__eval_every=1, checkpoint__every=1, optimizer__lr=0.3)
    job.run(train__steps=1, **settings)
    # As if every node had been lost between the upload and the evaluation.
    for key in bucket.keys("run/"):
        if not any(part in key for part in ("shard-", "manifest")):
            bucket.delete(key)
    shutil.rmtree(job.folder / "out")
    job.run(train__steps=4, **settings)
    losses = {event["step"]: event["loss"] for event in job.events("eval")}
    assert min(losses, key=losses.get) == 1
    assert bucket.kept() == [1, 4]


def test_the_spot_example_trains(job, bucket):
    settings = dict(checkpoint__shared_dir=bucket.url("run"), output__dir=job.folder / "out", train__steps=2)
    run([BRAID, *job.words("train", ROOT / "examples/spot/job.toml", settings)])
    assert job.kept() == bucket.kept() == job.steps("upload") == [2]


def test_the_doctor_checks_a_bucket_and_leaves_nothing_in_it(job, bucket):
    printed = run([BRAID, "doctor", "--dir", bucket.url("run")]).stdout
    assert "with conditional writes" in printed
    assert "MB/s" in printed
    bucket.proxy.fault = lambda request: "accept"
    assert "does not support conditional writes" in run([BRAID, "doctor", "--dir", bucket.url()], 1).stdout
    assert bucket.keys() == bucket.uploads() == []


def test_the_report_of_a_bucket_has_the_steps_of_machines_that_are_gone(job, bucket, monkeypatch):
    for steps in (3, 8):
        shutil.rmtree(job.folder / "out", ignore_errors=True)
        job.run(checkpoint__shared_dir=bucket.url("my run"), train__steps=steps)
    monkeypatch.chdir(job.folder)
    for folder, report in [("out", "out/report.html"), (bucket.url("my run"), "my run-report.html")]:
        run([BRAID, "report", folder])
        assert "8 steps in" in (job.folder / report).read_text()
