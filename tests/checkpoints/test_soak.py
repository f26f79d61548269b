"""Kills a job again and again. BRAID_SOAK_KILLS and BRAID_SOAK_SEED make it longer, or different."""

import collections
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
from cluster import wait_until
from conftest import BRAID, read_until, run
from s3_proxy import FAULTS

KILLS = int(os.environ.get("BRAID_SOAK_KILLS", "8"))
SEED = int(os.environ.get("BRAID_SOAK_SEED", "0"))


def events_so_far(job, kind):
    return job.steps(kind) if (job.folder / "out/metrics.jsonl").exists() else []


def next_nodes(job, chance, nodes, may_lose_one):
    """One to four. At most one is lost at a time, and one that returns may have its old disk or a new one."""
    staying = list(nodes)
    if may_lose_one and len(staying) > 1 and chance.random() < 0.7:
        lost = staying.pop(chance.randrange(len(staying)))
        if chance.random() < 0.5:
            shutil.rmtree(job.folder / lost, ignore_errors=True)
    if len(staying) < 4 and (not staying or chance.random() < 0.5):
        staying.append(chance.choice([node for node in "abcde" if node not in staying]))
    chance.shuffle(staying)
    return "".join(staying)


def live_and_die(job, chance, **settings):
    """The pauses choose the moment of the kill. Nothing depends on how long they really take."""
    with job.start(train__steps=10**9, **settings) as launcher:
        printed = ""
        if chance.random() < 0.15:
            time.sleep(chance.uniform(0, 1.2))
        else:
            printed = read_until(launcher, "tokens/s" if chance.random() < 0.8 else "Plan from")
            time.sleep(chance.uniform(0, 0.25))
        assert launcher.poll() is None, launcher.stdout.read()
        ranks = job.ranks()
        if ranks and chance.random() < 0.5:
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(sorted(ranks.values())), signal.SIGKILL)
            # The others go on for a moment, as they would until a launcher noticed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(0.1)
        # mpirun is left to clear up after its ranks.
        while "nodes" in settings and launcher.poll() is None:
            job.kill_ranks()
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(0.1)
        launcher.kill()
        # A node that returns may hold its part of a commit that the others have dropped.
        assert "nodes" in settings or "Warning" not in printed + launcher.stdout.read()


@pytest.mark.parametrize("storage", ["shared", "node-local"])
def test_no_kill_loses_a_checkpoint_that_was_reported(job, storage):
    chance = random.Random(f"{SEED} {storage}")
    nodes, has_replicas, durable, lives_by_ranks = "ab", False, 0, [0] * 5
    for _ in range(KILLS // 2):
        settings = dict(checkpoint__every=chance.choice([1, 1, 2, 5]), checkpoint__keep=chance.choice([1, 2]))
        settings |= dict(checkpoint__background=chance.random() < 0.8, parallel__zero=chance.randrange(4))
        if storage == "shared":
            settings |= dict(via="launch", ranks=chance.randint(1, 4))
        else:
            nodes = next_nodes(job, chance, nodes, has_replicas)
            settings |= dict(nodes=nodes)
        lives_by_ranks[settings.get("ranks", len(nodes))] += 1
        resumes, steps, saves = (len(events_so_far(job, kind)) for kind in ("resume", "step", "checkpoint"))
        live_and_die(job, chance, **settings)
        resumed = events_so_far(job, "resume")[resumes:]
        assert all(step >= durable for step in resumed)
        assert all(step > durable for step in events_so_far(job, "step")[steps:])
        saved = events_so_far(job, "checkpoint")[saves:]
        has_replicas = bool(resumed or saved)
        durable = max([durable, *saved])

    last = max(job.steps("step")) + 2
    job.run(checkpoint__every=0, train__steps=last, **({} if storage == "shared" else dict(nodes=nodes)))
    assert job.steps("resume")[-1:] >= [durable] or durable == 0
    worst = job.assert_equals_unbroken(1e-7)
    print(
        f"\n{storage}: {KILLS // 2} kills ({lives_by_ranks[1:]} on 1 to 4 ranks), "
        f"{len(job.steps('resume'))} resumes, "
        f"{len(job.steps('checkpoint'))} saves, {last} steps, losses within {worst:.1e}"
    )


def test_no_kill_or_fault_of_the_network_loses_a_checkpoint_that_reached_a_bucket(job, bucket, monkeypatch):
    """Every disk is lost with each kill. The bucket is `dir` in some lives, and `shared_dir` in others."""
    monkeypatch.setenv("BRAID_S3_TIMEOUT", "1")
    chance, network, faults = random.Random(SEED), random.Random(SEED), collections.Counter()

    def fault(request):
        # A timeout takes a second.
        (kind,) = network.choices([None, *FAULTS], [300, *(1 if each == "timeout" else 5 for each in FAULTS)])
        faults[kind] += 1
        return kind

    bucket.proxy.fault = fault
    url, lives, durable, saves = bucket.url("run"), [], 0, 0
    for _ in range(KILLS if "BRAID_SOAK_KILLS" in os.environ else 3):
        settings = dict(checkpoint__every=chance.choice([1, 2, 5]), checkpoint__keep=chance.choice([1, 2]))
        settings |= dict(via="launch", ranks=chance.randint(1, 3), parallel__zero=chance.randrange(4))
        is_direct = chance.random() < 0.5
        settings |= dict(checkpoint__dir=url) if is_direct else dict(checkpoint__shared_dir=url)
        settings |= {} if is_direct else dict(checkpoint__shared_every=1)
        with job.start(train__steps=10**9, optimizer__lr=1e-5, **settings) as launcher:
            if chance.random() < 0.85:
                read_until(launcher, "Saved step" if is_direct else "Uploaded step")
            time.sleep(chance.uniform(0, 1))
            assert launcher.poll() is None, launcher.stdout.read()
        wait_until(lambda: not job.ranks(), "the ranks to die")

        assert all(step >= durable for step in events_so_far(job, "resume"))
        assert all(step > durable for step in events_so_far(job, "step"))
        saved = events_so_far(job, "checkpoint" if is_direct else "upload")
        durable, saves = max([durable, *saved]), saves + len(saved)
        assert max(bucket.kept(), default=0) >= durable
        lives.append(job.events("step") if events_so_far(job, "step") else [])
        shutil.rmtree(job.folder / "out", ignore_errors=True)

    last = max(event["step"] for life in lives for event in life) + 2
    job.run(checkpoint__dir=url, train__steps=last, optimizer__lr=1e-5)
    assert job.steps("resume")[0] >= durable > 0
    run([BRAID, "checkpoint", "verify", url])
    assert bucket.uploads() == []
    assert not bucket.keys("run/set-aside")
    assert set(bucket.logged_steps("step")) == set(range(1, last + 1))
    with (job.folder / "out/metrics.jsonl").open("a") as metrics:
        metrics.writelines(json.dumps(event) + "\n" for life in lives for event in life)
    worst = job.assert_equals_unbroken(1e-7, optimizer__lr=1e-5)
    print(f"\nbucket: {len(lives)} kills, {saves} durable saves, {last} steps, losses within {worst:.1e}")
    print(f"faults in {faults.total()} requests: { {kind: faults[kind] for kind in FAULTS} }")
