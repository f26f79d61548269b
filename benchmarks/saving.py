"""What the default checkpoint settings cost: with nodes that come and go, and with none.

Run it after `scripts/build`.
"""

import argparse
import os
import random
import secrets
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import runs

NODES = 3
PERIOD_SECONDS = 60
ABSENCE_SECONDS = 20
WARM_UP_STEPS = 10


class SpotNodes:
    """One job on loopback addresses, each with a folder of its own."""

    def __init__(self, folder: Path, workload: str) -> None:
        self.folder = folder
        self.workload = workload
        self.port = 10000 + secrets.randbelow(10000)
        self.token = secrets.token_hex()
        self.agents: dict[int, subprocess.Popen[bytes]] = {}
        self.events: list[runs.Event] = []
        (folder / "hosts").write_text("".join(f"127.0.0.{node + 2}\n" for node in range(NODES)))

    def start(self, node: int) -> None:
        launch = (
            f"launch --min-nodes 1 --max-nodes {NODES} --master-port {self.port} --no-ssh --node-rank {node}"
        )
        settings = {
            "train.steps": 10**9,
            "output.dir": self.folder / str(node),
            "checkpoint.storage": "node-local",
        }
        train = ["train", str(runs.job_file(self.workload)), *runs.assignments(runs.SAVING | settings)]
        command = [str(runs.BRAID), *launch.split(), "--hostfile", str(self.folder / "hosts"), *train]
        variables = {
            "BRAID_JOB_TOKEN": self.token,
            "BRAID_PROFILE_CACHE": str(self.folder / "profiles"),
            "OMP_NUM_THREADS": "1",
        }
        with (self.folder / f"{node}.log").open("a") as log:
            self.agents[node] = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | variables, process_group=0
            )

    def lose(self, node: int) -> None:
        """At once, and with its disk."""
        agent = self.agents.pop(node)
        os.killpg(agent.pid, signal.SIGKILL)
        agent.wait()
        self.events += runs.read_events(self.folder / str(node))
        shutil.rmtree(self.folder / str(node), ignore_errors=True)

    def await_first_step(self) -> None:
        while not runs.of_kind(runs.read_events(self.folder / "0"), "step"):
            if self.agents[0].poll() is not None:
                raise RuntimeError((self.folder / "0.log").read_text())
            time.sleep(0.1)


def goodput(workload: str, minutes: int, seed: int) -> None:
    """Each minute, at a random moment, one node after the other is lost, and comes back empty."""
    moments = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        nodes = SpotNodes(Path(folder), workload)
        try:
            for node in range(NODES):
                nodes.start(node)
            nodes.await_first_step()
            start = time.time()
            for minute in range(minutes):
                loss = start + minute * PERIOD_SECONDS + moments.uniform(0, PERIOD_SECONDS - ABSENCE_SECONDS)
                time.sleep(max(0, loss - time.time()))
                nodes.lose(minute % NODES)
                time.sleep(ABSENCE_SECONDS)
                nodes.start(minute % NODES)
            time.sleep(max(0, start + minutes * PERIOD_SECONDS - time.time()))
        finally:
            end = time.time()
            for node in list(nodes.agents):
                nodes.lose(node)

    steps = sorted(runs.of_kind(nodes.events, "step"), key=lambda step: step["time"])
    steps = [step for step in steps if step["time"] - step["seconds"] >= start]
    kept = sum({step["step"]: step["seconds"] for step in steps}.values()) / (end - start)
    redone = sum(step["seconds"] for step in steps) / (end - start) - kept
    generations = len(runs.of_kind(nodes.events, "generation"))
    print(f"{workload}, {minutes} losses and {generations} generations in {end - start:.0f} s:")
    print(f"  {kept:.1%} on kept steps, {redone:.1%} on lost ones, {1 - kept - redone:.1%} on the rest")


def saving_cost(workload: str, steps: int) -> float:
    """The share of the time that saves add to the steps that they overlap, beyond those steps' neighbours.

    Two runs of one job differ by far more than that. Times are by the clock, so that pauses count.
    """
    with tempfile.TemporaryDirectory() as folder:
        events = runs.train(workload, 2, Path(folder), {"train.steps": steps, **runs.SAVING})
    ends = {step["step"]: step["time"] for step in runs.of_kind(events, "step")}
    seconds = {step: ends[step] - ends[step - 1] for step in range(WARM_UP_STEPS, steps + 1)}
    saves = [save for save in runs.of_kind(events, "checkpoint") if WARM_UP_STEPS < save["step"] < steps - 9]
    extra = 0.0
    for save in saves:
        # The step after the last that it overlaps has the pruning.
        first = save["step"] + 1
        last = min(step for step in seconds if ends[step] >= save["time"]) + 1
        neighbours = [*range(first - 2, first), *range(last + 1, last + 3)]
        usual = statistics.mean(seconds[step] for step in neighbours)
        extra += sum(seconds[step] - usual for step in range(first, last + 1))
    period = (saves[-1]["time"] - saves[0]["time"]) / (len(saves) - 1)
    print(f"  {len(saves)} saves, {period:.1f} s apart, added {extra / len(saves):.3f} s each")
    return float(extra / len(saves) / period)


def overhead(workload: str, steps: int, rounds: int) -> None:
    costs = [saving_cost(workload, steps) for _ in range(rounds)]
    spread = f"{min(costs):.1%} to {max(costs):.1%}"
    print(f"{workload}: default saving takes {statistics.mean(costs):.1%} ({spread}) of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["goodput", "overhead"])
    parser.add_argument("--workload", default="small")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.part == "goodput":
        goodput(options.workload, options.minutes, options.seed)
    else:
        overhead(options.workload, options.steps, options.rounds)


if __name__ == "__main__":
    main()
