"""What a run leaves for the planner: its profile, and its traces."""

import itertools
import json
import subprocess

from conftest import BRAID


def test_a_profile_is_cached_and_prices_plans_offline(job):
    job.run(via="launch", ranks=2)
    decision = job.events("plan")[1]
    profile = job.folder / "out/profile.json"
    pinned = {f"parallel__{key}": json.dumps(value) for key, value in decision["plan"].items()}
    priced = subprocess.check_output([*job.command("plan", **pinned), "--profile", profile, "--json"])
    assert json.loads(priced)["plans"][0]["step_seconds"] == decision["predicted_seconds"]
    other = subprocess.run(
        [*job.command("plan", model__hidden=60), "--profile", profile], capture_output=True, text=True
    )
    assert (other.returncode, "hidden 30" in other.stderr) == (2, True)

    def first_reason(output, **settings):
        job.run(via="launch", ranks=2, train__steps=1, output__dir=output, **settings)
        return job.events("plan", output)[0]["reason"]

    assert first_reason("deeper", model__layers=4) == "the fastest by an earlier profile"
    assert first_reason("wider", model__hidden=60) == "the fastest by estimate"
    next((job.folder / "cache").iterdir()).write_text("{")
    assert first_reason("damaged") == "the fastest by estimate"


def test_a_short_run_prints_a_line_for_each_decision_and_candidates_on_request(job):
    plain = job.run(via="launch", ranks=2).stdout
    assert plain.count("micro-batch") == len(job.events("plan")) == 2
    candidates = job.events("plan")[1]["candidates"]
    assert len(candidates) > 2
    subprocess.run([BRAID, "report", job.folder / "out"], check=True)
    assert "Candidates after step 3" in (job.folder / "out/report.html").read_text()
    detailed = job.run(via="launch", ranks=2, output__dir="detailed", output__candidates=True).stdout
    assert detailed.count("micro-batch") == 2 + len(job.events("plan", "detailed")[1]["candidates"])


def test_a_resume_on_other_ranks_starts_from_the_runs_own_profile(job):
    without_cache = dict(via="launch", env=dict(BRAID_PROFILE_CACHE="off"))
    job.run(ranks=2, train__steps=4, **without_cache)
    job.run(ranks=2, train__steps=5, **without_cache)
    job.run(ranks=3, train__steps=6, **without_cache)
    reasons = [event["reason"] for event in job.events("plan")[2:]]
    assert reasons == ["the fastest by what this run has measured", "the fastest by an earlier profile"]


def test_predicted_and_measured_traces_have_the_same_tracks_and_passes(job):
    job.run(
        via="launch",
        ranks=2,
        parallel__pipeline=2,
        parallel__micro_batch=2,
        train__steps=2,
        output__trace_step=2,
    )

    def tracks(name):
        events = json.loads((job.folder / f"out/trace-{name}.json").read_text())["traceEvents"]
        labels = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
        found = {}
        for event in (event for event in events if event["ph"] == "X"):
            found.setdefault((labels[event["pid"]], labels[event["tid"]]), []).append(event)
        for spans in found.values():
            # Perfetto drops a span that overlaps its neighbour.
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
        return {
            track: [
                span["name"] for span in spans if "micro-batch" in span["name"] and "wait" not in span["name"]
            ]
            for track, spans in found.items()
        }

    measured = tracks("measured")
    assert measured == tracks("predicted")
    assert measured.keys() == set(itertools.product(("rank 0", "rank 1"), ("compute", "transfers")))
    assert "backward head micro-batch 2" in measured["rank 1", "compute"]
