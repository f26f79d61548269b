"""How much of two ranks' transfers hides behind the arithmetic on a slow link."""

import argparse
import tempfile
import tomllib
from pathlib import Path

import runs

WORKLOAD = "small"
TIMED_STEPS = 5
SETTINGS: dict[str, object] = {"train.steps": runs.SETTLING_STEPS + TIMED_STEPS}

# A full Ethernet frame, over the bytes of TCP that it carries.
FRAMING = 1514 / 1448


def hidden_share(folder: Path) -> float:
    """For plain data parallelism between two nodes, whose link makes the transfers take half a step."""
    model = tomllib.loads(runs.job_file(WORKLOAD).read_text())["model"]
    width = model["hidden"]
    embedding = (model["vocab"] + model["sequence"]) * width
    rest = model["layers"] * (12 * width + 13) * width + (model["vocab"] + 2) * width
    settings = SETTINGS | {"parallel.data": 2, "parallel.zero": 0, "parallel.micro_batch": 8}
    compute = runs.timed_seconds(runs.train(WORKLOAD, 2, folder, settings, link="100gbit"), TIMED_STEPS)
    transfer = compute / 2
    # Each of two ranks sends as many bytes as its fp32 gradient has.
    bits_a_second = 32 * (embedding + rest) * FRAMING / transfer
    slowed = runs.timed_seconds(
        runs.train(WORKLOAD, 2, folder, settings, link=f"{bits_a_second:.0f}bit"), TIMED_STEPS
    )
    # The embedding's gradient comes last, with nothing left to hide it.
    could_overlap: float = transfer * rest / (embedding + rest)
    return (compute + transfer - slowed) / could_overlap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    shares = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            shares.append(hidden_share(Path(folder)))
    print(f"Hidden, of the transfers that can overlap: {runs.median_and_range(shares, '.0%')}")


if __name__ == "__main__":
    main()
