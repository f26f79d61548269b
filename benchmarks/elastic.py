"""How long `tiny` stands still when one of two nodes dies, freezes or joins, under Braid and under torchrun.

Braid has its default settings, and torchrun has tuned ones. Run it after `scripts/build --tests`.
"""

import argparse
import contextlib
import json
import math
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import runs

SAVE_EVERY = 10
PATIENCE_SECONDS = 20
# With fewer attempts, a joiner takes a healthy node for dead and trains alone.
TUNING = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"

Command = Callable[[Path, int, int], list[str]]


def braid(folder: Path, port: int, node: int) -> list[str]:
    (folder / "hosts").write_text("127.0.0.1\n127.0.0.2\n")
    launch = f"launch --hostfile {folder}/hosts --min-nodes 1 --max-nodes 2 --master-port {port} --no-ssh"
    settings = {
        "train.steps": 10**9,
        "output.dir": folder,
        **runs.SAVING,
        "checkpoint.every": SAVE_EVERY,
        "checkpoint.storage": "node-local",
        "checkpoint.dir": folder / f"disk-{node}",
    }
    train = ["train", str(runs.job_file("tiny")), *runs.assignments(settings)]
    return [str(runs.BRAID), *launch.split(), f"--node-rank={node}", *train]


def torchrun(folder: Path, port: int, node: int) -> list[str]:
    flags = f"--nnodes=1:2 --max-restarts=100 --monitor-interval=0.1 --local-addr=127.0.0.{node + 1}"
    meeting = (
        f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf={TUNING},is_host={int(node == 0)}"
    )
    worker = [str(runs.HERE / "pytorch_elastic.py"), str(runs.job_file("tiny")), str(folder)]
    return ["torchrun", *flags.split(), *meeting.split(), *worker, f"--save-every={SAVE_EVERY}"]


class Pair:
    """Two nodes of one job."""

    def __init__(self, command: Command, folder: Path) -> None:
        self.command = command
        self.folder = folder
        self.port = 10000 + secrets.randbelow(10000)
        self.token = secrets.token_hex()
        self.agents: list[subprocess.Popen[bytes]] = []

    def start(self, node: int) -> None:
        variables = {
            "BENCHMARK_NODE": f"{self.folder}/{node}",
            "BRAID_JOB_TOKEN": self.token,
            "BRAID_PROFILE_CACHE": str(self.folder / "profiles"),
            "OMP_NUM_THREADS": "1",
            "UCX_NET_DEVICES": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            # With its agent's store, a restarted worker reads its dead peer's address.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        with (self.folder / f"{node}.log").open("a") as log:
            command = self.command(self.folder, self.port, node)
            self.agents.append(subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables))

    def strike(self, node: int, number: int) -> float:
        """Signals all of a node's processes, and returns when."""
        mark = f"BENCHMARK_NODE={self.folder}/{node}\0".encode()
        victims = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes():
                    victims.append(int(process.name))
        moment = time.time()
        for victim in victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, number)
        return moment

    def step_times(self, world: int, since: float, count: int = 1) -> list[float]:
        """Waits for that many steps on `world` ranks. Those that never come are at infinity."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            steps = runs.of_kind(runs.read_events(self.folder), "step")
            times = [step["time"] for step in steps if step["world"] == world and step["time"] > since]
            if len(times) >= count or time.monotonic() > deadline:
                return times + [math.inf] * (count - len(times))
            time.sleep(0.2)

    def settle(self, world: int) -> None:
        if math.inf in self.step_times(world, time.time(), 3 * SAVE_EVERY):
            sys.exit(f"the job does not train on {world} nodes:\n{(self.folder / '0.log').read_text()}")


@contextlib.contextmanager
def pair(command: Command) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder:
        nodes = Pair(command, Path(folder))
        try:
            yield nodes
        finally:
            for node in (0, 1):
                nodes.strike(node, signal.SIGKILL)
            for agent in nodes.agents:
                agent.wait()


def recovery(command: Command, victim: int, number: int) -> float:
    with pair(command) as nodes:
        nodes.start(0)
        nodes.start(1)
        nodes.settle(world=2)
        moment = nodes.strike(victim, number)
        return nodes.step_times(1, moment)[0] - moment


def join_pause(command: Command) -> float:
    with pair(command) as nodes:
        nodes.start(0)
        nodes.settle(world=1)
        nodes.start(1)
        return nodes.step_times(2, 0)[0] - nodes.step_times(1, 0)[-1]


def local_start(command: Command) -> float:
    with pair(command) as nodes:
        words = command(nodes.folder, nodes.port, 0)
        if command is braid:
            words = [words[0], "launch", "-n", "2", *words[words.index("train") :]]
        else:
            words = [words[0], "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *words[-4:]]
        nodes.command = lambda *_: words
        moment = time.time()
        nodes.start(0)
        return nodes.step_times(2, moment)[0] - moment


EVENTS: dict[str, Callable[[Command], float]] = {
    "The second node is killed": lambda command: recovery(command, 1, signal.SIGKILL),
    "The first node is killed": lambda command: recovery(command, 0, signal.SIGKILL),
    "The second node freezes": lambda command: recovery(command, 1, signal.SIGSTOP),
    "The first node freezes": lambda command: recovery(command, 0, signal.SIGSTOP),
    "A node joins": join_pause,
    "A local start": local_start,
}


def rendezvous_alone() -> Iterator[tuple[str, float]]:
    with tempfile.NamedTemporaryFile() as report:
        program = runs.BRAID.parent / "rendezvous_tests"
        flags = ["--gtest_filter=*Hundreds*", f"--gtest_output=json:{report.name}"]
        subprocess.run([program, *flags], check=True, stdout=subprocess.DEVNULL)
        for case in json.load(report)["testsuites"][0]["testsuite"]:
            for phase in ("start", "recovery"):
                yield f"{case['name'].split('/')[1]}, {phase}", float(case.get(f"{phase}_seconds", math.nan))


def summary(seconds: list[float]) -> str:
    if min(seconds) == math.inf:
        return f"no step in {PATIENCE_SECONDS} s"
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-torchrun", action="store_true")
    options = parser.parse_args()
    engines = [braid] if options.without_torchrun else [braid, torchrun]

    for name, measure in EVENTS.items():
        rounds = [[measure(engine) for engine in engines] for _ in range(options.rounds)]
        columns = [list(column) for column in zip(*rounds, strict=True)]
        cells = [
            f"{engine.__name__} {summary(column)}" for engine, column in zip(engines, columns, strict=True)
        ]
        ratio = statistics.median(columns[-1]) / statistics.median(columns[0])
        print(f"{name}: {', '.join(cells)}; ratio {ratio:.1f}", flush=True)

    settling: dict[str, list[float]] = {}
    for _ in range(options.rounds):
        for name, seconds in rendezvous_alone():
            settling.setdefault(name, []).append(seconds)
    for name, times in settling.items():
        print(f"256 simulated agents, {name}: {summary(times)}")


if __name__ == "__main__":
    if os.environ.get("BENCHMARK_NODE") is None:
        # torchrun's store listens on every interface, so all of this runs where there is only loopback.
        private = [
            "unshare",
            "--user",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
        ]
        os.execvpe("unshare", [*private, sys.executable, *sys.argv], os.environ | {"BENCHMARK_NODE": ""})
    main()
