"""Nodes for the launcher's tests: real agents, each with an address and a disk of its own."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BRAID, Job, checkpoint_files
from disks import SmallDisk

TOKEN = "a-token-that-must-never-be-shown"
SERVER = 7  # The node that has etcd or Slurm's controller.
ELASTIC = ["--min-nodes", "1", "--max-nodes", "8"]
# With such a small learning rate, rounding errors do not grow however long a test takes.
ENDLESS = dict(train__steps=10**9, optimizer__lr=1e-5)
PRIVATE_DISKS = dict(checkpoint__storage="node-local", checkpoint__every=20)


def wait_until(condition, what, seconds=120):
    """Returns the condition's first true value. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    """Below those that the system hands out, so that no outgoing connection takes it.

    A test listens on it only later, so an abstract socket reserves it among all suites until this one exits.
    """
    while True:
        port = random.SystemRandom().randrange(10000, 20000)
        with socket.socket() as probe, socket.socket(socket.AF_UNIX) as lock, contextlib.suppress(OSError):
            lock.bind(f"\0braid-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            lock.detach()
            return port


def is_listening(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def require(*programs):
    """Returns their paths. Only CI insists on having them."""
    paths = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in programs]
    if not all(paths) and not os.environ.get("CI"):
        pytest.skip(f"needs {', '.join(programs)}")
    assert all(paths), f"needs {', '.join(programs)}"
    return paths


def braid_processes(folder):
    """The name of each living process of Braid's that works in or below this folder, by id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "exe").readlink().name.startswith("braid"):
                place = str((process / "cwd").readlink()).removesuffix(" (deleted)")
                if Path(place).is_relative_to(folder):
                    found[int(process.name)] = (process / "comm").read_text().strip()
    return found


def python_processes(folder):
    """The ids of the living servers and workers of Python datasets that work in or below this folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_server = b"\0braid.data\0" in (process / "cmdline").read_bytes()
            if is_server and Path(
                str((process / "cwd").readlink()).removesuffix(" (deleted)")
            ).is_relative_to(folder):
                found.append(int(process.name))
    return found


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


class Launcher:
    """A running `braid launch`, whose output goes to a file."""

    def __init__(self, command, folder, log, env):
        self.folder = folder
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={name: value for name, value in (os.environ | env).items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Linux would give a new session as much of the cores as all the other suites together.
                process_group=0,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def await_words(self, words, times=1):
        def has_come():
            has_ended = self.process.poll() is not None
            is_there = self.output.count(words) >= times
            assert is_there or not has_ended, f"it ended without saying {words!r}"
            return is_there

        wait_until(has_come, repr(words))

    def await_end(self, status=0):
        assert self.process.wait(timeout=120) == status
        return self.output

    def workers(self, kind="rank"):
        return sorted(id for id, name in braid_processes(self.folder).items() if f"braid {kind}" in name)

    def signal(self, number):
        self.process.send_signal(number)

    def signal_machine(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Loopback:
    def address(self, index):
        return f"127.0.0.{index + 2}"

    def enter(self, index):
        """The prefix for a command that is to run on that node."""
        return []

    def as_root(self):
        """The command prefix that enters the network's user namespace, if it has one."""
        return None


class Cluster:
    """Each node has a copy of the job in a folder that is its disk."""

    def __init__(self, job, network=None):
        self.job = job
        self.network = network or Loopback()
        self.hostfile = job.folder / "hosts"
        self.port = free_port()
        self.flags = []
        self.settings = ENDLESS | PRIVATE_DISKS
        self.nodes = {}
        self.launchers = []
        self.events = []
        self.read_up_to = {}
        self.rendezvous = "embedded"
        self.servers = []
        self.small_disks = {}

    def address(self, index):
        return self.network.address(index)

    def serve(self, command, index=SERVER):
        """Runs a daemon until the test is over."""
        name = Path(command[0]).name
        log = self.job.folder / f"{name}-{index}.log"
        self.servers.append(Launcher([*self.network.enter(index), *command], self.job.folder, log, {}))
        return self.servers[-1]

    def use_etcd(self):
        url = f"http://{self.address(SERVER)}:{free_port()}"
        flags = ["--listen-client-urls", url, "--advertise-client-urls", url, "--election-timeout", "100"]
        flags += ["--heartbeat-interval", "10", "--listen-peer-urls", f"http://127.0.0.1:{free_port()}"]
        self.rendezvous = url.replace("http", "etcd") + "/test"
        etcd = self.serve([*require("etcd"), *flags])
        etcd.await_words("ready to serve client requests")
        return etcd

    def list_hosts(self, slots):
        lines = [f"{self.address(index)} slots={count}\n" for index, count in enumerate(slots) if count]
        self.hostfile.write_text("".join(lines))

    def disk(self, index):
        folder = self.job.folder / f"node-{index}"
        if not folder.exists():
            folder.mkdir()
            Job(folder).file.write_text(self.job.file.read_text())
        return folder

    def shrink_disk(self, index):
        """Gives the node a disk for its checkpoints that can be filled, until it is wiped."""
        folder = self.disk(index) / "out/checkpoints"
        self.small_disks[index] = SmallDisk(folder, "32m", self.network.as_root())
        return self.small_disks[index]

    def launch(self, flags, folder, before=(), env=None, program=BRAID, **settings):
        train = Job.words("train", "job.toml", self.settings | settings)
        command = [*before, program, "launch", "--master-port", str(self.port), *flags]
        command += ["--rendezvous", self.rendezvous, *train]
        log = self.job.folder / f"{len(self.launchers)}-{folder.name}.log"
        variables = dict(BRAID_JOB_TOKEN=TOKEN, UCX_TLS="tcp,self", OMP_NUM_THREADS="1") | (env or {})
        self.launchers.append(Launcher(command, folder, log, variables))
        return self.launchers[-1]

    def start_node(self, index, flags=None, **options):
        """Starts a node from the hostfile, unless it is given flags of its own."""
        flags = flags or ["--hostfile", self.hostfile, "--no-ssh", "--node-rank", str(index), *self.flags]
        before = self.network.enter(index)
        if index in self.small_disks:
            before = [*self.small_disks[index].enter, "env", "--chdir", self.disk(index), *before]
        self.nodes[index] = self.launch(flags, self.disk(index), before, **options)
        return self.nodes[index]

    def start_guest(self, index, host=0, **options):
        flags = ["--master-addr", self.address(host), "--address", self.address(index)]
        return self.start_node(index, flags, **options)

    def start(self, slots, flags=ELASTIC, **settings):
        self.list_hosts(slots)
        self.flags = flags
        self.settings |= settings
        return [self.start_node(index) for index in range(len(slots))]

    def train_another_run(self, index, verb="train", **settings):
        """Leaves the output of an unrelated job on a node's disk, and returns its checkpoints' files."""
        Job(self.disk(index)).run(verb, **self.settings | settings)
        self.forget_metrics(index)
        return checkpoint_files(self.disk(index) / "out/checkpoints")

    def wipe(self, index):
        self.gather()
        if index in self.small_disks:
            self.small_disks.pop(index).close()
        folder = self.disk(index)
        shutil.rmtree(folder)
        self.read_up_to.pop(folder / "out/metrics.jsonl", None)

    def kill(self, index):
        """Removes a node as a preemption does: immediately, and with its disk."""
        node = self.nodes.pop(index)
        node.signal_machine(signal.SIGKILL)
        node.process.wait()
        wait_until(lambda: not braid_processes(node.folder), "the node's workers to die")
        self.wipe(index)

    def gather(self):
        """The metrics of all nodes, as any may have had rank 0."""
        for path in [
            self.job.folder / "out/metrics.jsonl",
            *self.job.folder.glob("node-*/out/metrics.jsonl"),
        ]:
            if not path.is_file():
                continue
            with path.open("rb") as metrics:
                start = metrics.seek(self.read_up_to.get(path, 0))
                text = metrics.read()
            text = text[: text.rfind(b"\n") + 1]
            self.read_up_to[path] = start + len(text)
            self.events += map(json.loads, text.splitlines())
        return self.events

    def forget_metrics(self, index):
        """Skips the metrics that are already on a node's disk, as they belong to another job."""
        path = self.disk(index) / "out/metrics.jsonl"
        self.read_up_to[path] = path.stat().st_size

    def of_kind(self, kind):
        return sorted(
            (each for each in self.gather() if each["event"] == kind), key=lambda each: each["time"]
        )

    def await_event(self, kind, **fields):
        """Returns the first matching event from now on. It suits events that keep coming, such as steps."""
        return self.await_since(time.time(), kind, **fields)

    def await_first(self, kind, **fields):
        """Returns the first matching event of all. One that comes only once may be there before the call."""
        return self.await_since(0, kind, **fields)

    def await_since(self, since, kind, **fields):
        seen = 0

        def find():
            nonlocal seen
            has_ended = all(launcher.process.poll() is not None for launcher in self.launchers)
            news, seen = self.gather()[seen:], len(self.events)
            for event in news:
                if event["event"] == kind and event["time"] > since and fields.items() <= event.items():
                    return event
            assert not has_ended, f"the job ended before a {kind} with {fields}"

        return wait_until(find, f"a {kind} with {fields}")

    def await_saved(self, world):
        """Waits until `world` ranks are training, and have a checkpoint."""
        self.await_event("step", world=world)
        self.await_event("checkpoint")

    def stop(self):
        next(iter(self.nodes.values())).signal(signal.SIGUSR1)
        for node in self.nodes.values():
            node.await_end(128 + signal.SIGUSR1)
        self.assert_nothing_is_left()

    def assert_nothing_is_left(self):
        try:
            wait_until(lambda: not braid_processes(self.job.folder), "all processes to end", 30)
        finally:
            for process in braid_processes(self.job.folder):
                subprocess.run(["ps", "-L", "-o", "pid,ppid,stat,wchan:30,args", str(process)])

    def assert_no_step_was_lost(self):
        steps = [event["step"] for event in self.of_kind("step")]
        assert steps == list(range(1, len(steps) + 1))

    def assert_equals_unbroken(self):
        """Every step has been trained, some perhaps twice, and each time with the loss of a plain run."""
        steps = self.of_kind("step")
        last = max(event["step"] for event in steps)
        plain = {key: value for key, value in self.settings.items() if key.startswith(("optimizer", "model"))}
        self.job.run(output__dir="unbroken", train__steps=last, env=dict(OMP_NUM_THREADS="1"), **plain)
        expected = self.job.losses("unbroken")
        assert {event["step"] for event in steps} == set(range(1, last + 1))
        worst = max(abs(event["loss"] / expected[event["step"] - 1] - 1) for event in steps)
        assert worst <= 1e-7
        return worst

    def close(self):
        for launcher in self.launchers + self.servers:
            launcher.signal_machine(signal.SIGKILL)
            launcher.process.wait()
        signal_all(braid_processes(self.job.folder), signal.SIGKILL)
        for disk in self.small_disks.values():
            disk.close()
        for launcher in self.launchers + self.servers:
            print(f"--- {launcher.log.name}\n{launcher.output[-6000:]}")
        assert not any(TOKEN in launcher.output for launcher in self.launchers)
