"""Seeded faults of every kind. BRAID_SOAK_FAULTS and BRAID_SOAK_SEED make it longer, or another."""

import collections
import os
import random
import signal
import time

import pytest
from cluster import ELASTIC

NODES = 4
FAULTS = int(os.environ.get("BRAID_SOAK_FAULTS", "4"))


class Soak:
    """Strikes at most two nodes before all is well again, which three replicas outlast."""

    def __init__(self, cluster, switch, seed):
        self.cluster = cluster
        self.switch = switch
        self.random = random.Random(seed)
        self.tally = collections.Counter()
        self.deck = []

    def kill(self, index):
        self.cluster.kill(index)
        return lambda: self.join(index)

    def leave(self, index):
        def come_back():
            self.cluster.nodes[index].await_end(128 + signal.SIGTERM)
            self.cluster.wipe(index)
            self.join(index)

        self.cluster.nodes[index].signal(signal.SIGTERM)
        return come_back

    def freeze(self, index):
        self.cluster.nodes[index].signal_machine(signal.SIGSTOP)
        return lambda: self.cluster.nodes[index].signal_machine(signal.SIGCONT)

    def partition(self, index):
        self.switch.cut_off([index])
        return lambda: self.switch.mend([index])

    def join(self, index):
        self.tally["of joins"] += 1
        self.cluster.start_node(index)

    def strike(self, index):
        self.deck = self.deck or self.random.sample([self.kill, self.leave, self.freeze, self.partition], 4)
        fault = self.deck.pop()
        self.tally[fault.__name__] += 1
        print(f"{time.time():.2f}: {fault.__name__} {index}", flush=True)
        return fault(index)

    def struck(self):
        return sum(self.tally[kind] for kind in ("kill", "leave", "freeze", "partition"))

    def pause(self, longest):
        """Chooses the moment of the next blow. Nothing is awaited by it."""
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
            self.cluster.await_event("step", world=NODES - len(cures))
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
    cluster.start(NODES * [1], [*ELASTIC, "--max-restarts", "0"], checkpoint__replicas=3)
    cluster.await_saved(world=NODES)
    soak = Soak(cluster, switch, int(os.environ.get("BRAID_SOAK_SEED", "1")))
    while soak.struck() < FAULTS:
        soak.play_round()
    cluster.stop()
    worst = cluster.assert_equals_unbroken()
    print(f"{dict(soak.tally)}; {len(cluster.of_kind('step'))} steps, which differ by at most {worst:.1e}")
