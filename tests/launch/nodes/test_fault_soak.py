"""Seeded faults of every kind. BRAID_SOAK_FAULTS and BRAID_SOAK_SEED make it longer, or another."""

import collections
import os
import random
import shutil
import signal
import time

import pytest
from cluster import ELASTIC
from conftest import Job, assert_intact, checkpoint_files

NODES = 4
FAULTS = int(os.environ.get("BRAID_SOAK_FAULTS", "6"))
KINDS = ("kill", "leave", "freeze", "partition", "fill", "bring_foreign")


def train_other_runs(folder):
    """One has the job's model and the steps that it saves, and the other has a smaller model."""
    runs = {"newer": dict(optimizer__lr=0.01, train__steps=400, checkpoint__every=20, checkpoint__keep=8)}
    runs["older"] = dict(model__layers=1, train__steps=3, checkpoint__every=1)
    for name, settings in runs.items():
        (folder / name).mkdir()
        Job(folder / name).run(**settings)
    return [folder / name / "out/checkpoints" for name in runs]


class Soak:
    """Injects faults on at most two nodes between recoveries, which three replicas survive."""

    def __init__(self, cluster, switch, seed):
        self.cluster = cluster
        self.switch = switch
        self.random = random.Random(seed)
        self.tally = collections.Counter()
        self.deck = []
        self.foreign = {}
        self.full = set()
        self.other_runs = train_other_runs(cluster.job.folder)

    def check_foreign(self, index):
        if index in self.foreign:
            assert_intact(self.foreign.pop(index))

    def kill(self, index):
        self.check_foreign(index)
        self.cluster.kill(index)
        return lambda: self.join(index)

    def bring_foreign(self, index):
        """A node is replaced by one whose disk has another run's checkpoints, from before and after now."""
        self.kill(index)
        return lambda: self.join(index, self.random.choice(self.other_runs))

    def fill(self, index):
        disk = self.cluster.small_disks[index]
        disk.fill()
        self.full.add(index)

        def make_room():
            disk.free()
            self.full.remove(index)

        return make_room

    def leave(self, index):
        def come_back():
            self.cluster.nodes[index].await_end(128 + signal.SIGTERM)
            self.check_foreign(index)
            self.cluster.wipe(index)
            self.join(index)

        self.cluster.nodes[index].signal(signal.SIGTERM)
        return come_back

    def freeze(self, index):
        self.cluster.nodes[index].signal_machine(signal.SIGSTOP)
        return lambda: self.cluster.nodes[index].signal_machine(signal.SIGCONT)

    def partition(self, index):
        self.switch.cut_off([index])
        return lambda: self.switch.reconnect([index])

    def join(self, index, other_run=None):
        self.tally["of joins"] += 1
        disk = self.cluster.shrink_disk(index)
        if other_run:
            shutil.copytree(other_run, disk.outside, dirs_exist_ok=True)
            self.foreign[index] = checkpoint_files(disk.outside)
        self.cluster.start_node(index)

    def strike(self, index):
        self.deck = self.deck or self.random.sample([getattr(self, kind) for kind in KINDS], len(KINDS))
        fault = self.deck.pop()
        self.tally[fault.__name__] += 1
        print(f"{time.time():.2f}: {fault.__name__} {index}", flush=True)
        return fault(index)

    def struck(self):
        return sum(self.tally[kind] for kind in KINDS)

    def pause(self, longest):
        """Randomises when the next fault happens. It does not wait for any event."""
        time.sleep(self.random.uniform(0, longest))

    def play_round(self):
        first, second = self.random.sample(range(NODES), 2)
        manner = self.random.choice(
            ["one", "two at once", "one during recovery", "one during a join", "brief"]
        )
        self.tally[manner] += 1
        cures = [self.strike(first)]
        if manner == "one during recovery":
            self.pause(4)
        if manner in ("two at once", "one during recovery"):
            cures.append(self.strike(second))
        if manner == "brief":
            self.pause(4)
        else:
            self.cluster.await_saved(world=NODES - len(cures) + len(self.full))
        if manner == "one during a join":
            cures.pop()()
            self.pause(2)
            cures.append(self.strike(second))
            self.pause(4)
        for cure in cures:
            cure()
        self.cluster.await_saved(world=NODES)


@pytest.mark.parametrize("rendezvous", os.environ.get("BRAID_SOAK_RENDEZVOUS", "embedded").split())
def test_faults_leave_the_losses_of_an_unbroken_run(cluster, switch, rendezvous):
    if rendezvous == "etcd":
        cluster.use_etcd()
    soak = Soak(cluster, switch, int(os.environ.get("BRAID_SOAK_SEED", "1")))
    for index in range(NODES):
        cluster.shrink_disk(index)
    cluster.start(NODES * [1], [*ELASTIC, "--max-restarts", "0"], checkpoint__replicas=3)
    cluster.await_saved(world=NODES)
    while soak.struck() < FAULTS:
        soak.play_round()
    cluster.stop()
    for index in range(NODES):
        soak.check_foreign(index)
    worst = cluster.assert_equals_unbroken()
    print(f"{dict(soak.tally)}; {len(cluster.of_kind('step'))} steps, which differ by at most {worst:.1e}")
