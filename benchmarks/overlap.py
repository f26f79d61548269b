"""What a second rank adds, and how much of its transfers hides behind the arithmetic on a slow link."""

import argparse
import os
import statistics
import tempfile
import tomllib
from pathlib import Path

import runs

WORKLOAD = "small"
TIMED_STEPS = 5
SETTINGS: dict[str, object] = {"train.steps": 4 + TIMED_STEPS}

# A full Ethernet frame, over the bytes of TCP that it carries.
FRAMING = 1514 / 1448


def step_seconds(events: list[runs.Event]) -> float:
    return float(statistics.median(step["seconds"] for step in runs.of_kind(events, "step")[-TIMED_STEPS:]))


def efficiency(folder: Path) -> float:
    """The speed of two ranks, over that of two lone ranks that run the same job at the same time."""
    everywhere = os.sched_getaffinity(0)
    cores = sorted(everywhere)[:2]
    lone = {}
    for core in cores:
        os.sched_setaffinity(0, {core})
        lone[core] = runs.start(WORKLOAD, 1, folder / str(core), SETTINGS)
    os.sched_setaffinity(0, cores)
    if any(process.wait() != 0 for process in lone.values()):
        raise SystemExit("a lone run failed")
    apart = sum(1 / step_seconds(runs.read_events(folder / str(core))) for core in cores)
    return 1 / step_seconds(runs.train(WORKLOAD, 2, folder, SETTINGS)) / apart


def hidden_share(folder: Path) -> float:
    """For plain data parallelism between two nodes, whose link makes the transfers take half a step."""
    model = tomllib.loads(runs.job_file(WORKLOAD).read_text())["model"]
    width = model["hidden"]
    embedding = (model["vocab"] + model["sequence"]) * width
    rest = model["layers"] * (12 * width + 13) * width + (model["vocab"] + 2) * width
    settings = SETTINGS | {"parallel.data": 2, "parallel.zero": 0, "parallel.micro_batch": 8}
    compute = step_seconds(runs.train(WORKLOAD, 2, folder, settings, link="100gbit"))
    transfer = compute / 2
    # Each of two ranks sends as many bytes as its fp32 gradient has.
    bits_a_second = 32 * (embedding + rest) * FRAMING / transfer
    slowed = step_seconds(runs.train(WORKLOAD, 2, folder, settings, link=f"{bits_a_second:.0f}bit"))
    # The embedding's gradient comes last, with nothing left to hide it.
    could_overlap: float = transfer * rest / (embedding + rest)
    return (compute + transfer - slowed) / could_overlap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    measures = {
        "Two ranks, of two lone runs": efficiency,
        "Hidden, of the transfers that can overlap": hidden_share,
    }
    for title, measure in measures.items():
        shares = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                shares.append(measure(Path(folder)))
        print(
            f"{title}: {statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})", flush=True
        )


if __name__ == "__main__":
    main()
