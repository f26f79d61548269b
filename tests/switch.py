"""A network that can be partitioned: each node is a network namespace, with a cable to one switch."""

import os
import subprocess

import pytest
from cluster import SERVER, require
from conftest import run

# UCX finds its devices in /sys, which shows the namespace that has mounted it.
SETTLE_IN = 'mount -t sysfs sysfs /sys && mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'


class Switch:
    """All of it vanishes with this process. Node 3 is called n3."""

    def __init__(self, folder):
        (self.ip,) = require("ip")
        self.needs_user = os.getuid() != 0
        as_root = ["--user", "--map-root-user"] if self.needs_user else []
        if subprocess.run(["unshare", *as_root, "--net", "true"]).returncode and not os.environ.get("CI"):
            pytest.skip("needs network namespaces")
        self.holders = []
        self.hub = self.hold(["unshare", *as_root, "--net"])
        self.nodes = [self.hold([*self.inside(self.hub), "unshare", "--net"]) for _ in range(SERVER + 1)]
        self.configure(self.hub, [f"link add {name} up type bridge" for name in ("main", "island")])
        self.hosts = folder / "etc-hosts"
        names = [f"{self.address(index)} n{index}\n" for index in range(len(self.nodes))]
        self.hosts.write_text("".join(["127.0.0.1 localhost\n", *names]))
        for index, node in enumerate(self.nodes):
            cable = f"link add port{index} up master main type veth peer name cable netns {node}"
            self.configure(self.hub, [cable])
            address = f"address add {self.address(index)}/24 dev cable"
            self.configure(node, [address, "link set cable up", "link set lo up"])

    def hold(self, command):
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo; read x"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert holder.stdout.readline()
        self.holders.append(holder)
        return holder.pid

    def inside(self, holder):
        user = ["--user", "--preserve-credentials"] if self.needs_user else []
        return ["nsenter", "--target", str(holder), *user, "--net"]

    def as_root(self):
        return self.inside(self.hub)

    def configure(self, holder, lines):
        for line in lines:
            run([*self.inside(holder), self.ip, *line.split()])

    def address(self, index):
        return f"192.0.2.{index + 1}"

    def enter(self, index):
        own_view = ["unshare", "--mount", "--uts", "sh", "-c", SETTLE_IN, str(self.hosts), f"n{index}"]
        return [*self.inside(self.nodes[index]), *own_view]

    def cut_off(self, indices):
        """These still reach each other. What they send to the rest is silently dropped."""
        self.configure(self.hub, [f"link set port{index} master island" for index in indices])

    def reconnect(self, indices):
        self.configure(self.hub, [f"link set port{index} master main" for index in indices])

    def close(self):
        for holder in self.holders:
            holder.communicate()
