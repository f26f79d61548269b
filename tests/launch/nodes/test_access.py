"""Unauthenticated and misconfigured nodes get a clear message, and the job goes on undisturbed."""

import contextlib
import re
import socket
from pathlib import Path

import pytest
from cluster import TOKEN, braid_processes, wait_until
from conftest import BRAID, run


@pytest.fixture
def busy(cluster):
    """A job that must still be in its first generation when the test is over."""
    cluster.start([1, 1])
    cluster.await_event("step", world=2)
    yield cluster
    cluster.await_event("step", world=2)
    cluster.nodes = {index: cluster.nodes[index] for index in (0, 1)}
    cluster.stop()
    assert len(cluster.of_kind("generation")) == 1
    cluster.assert_no_step_was_lost()


def listening_sockets(processes):
    owned = set()
    for process in processes:
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with contextlib.suppress(OSError):
                owned.add(str(descriptor.readlink()))
    rows = [
        line.split()
        for table in ("tcp", "tcp6")
        for line in Path("/proc/net", table).read_text().splitlines()
    ]
    places = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned]
    return {(".".join(map(str, bytes.fromhex(host)[::-1])), int(port, 16)) for host, port in places}


def test_unauthenticated_connections_are_rejected(busy):
    host, place = busy.nodes[0], (busy.address(0), busy.port)
    with socket.create_connection(place) as _idle, socket.create_connection(place) as garbage:
        garbage.sendall(b"GET / HTTP/1.1\r\n\r\n")
        host.await_words("as it does not speak Braid's protocol")

        assert "another token" in busy.start_guest(2, env=dict(BRAID_JOB_TOKEN="a guess")).await_end(2)
        host.await_words("as it has another token")
        assert "BRAID_JOB_TOKEN is not set" in busy.start_guest(2, env=dict(BRAID_JOB_TOKEN=None)).await_end(
            2
        )

        host.await_words("as it did not introduce itself")


def test_a_node_with_another_job_data_or_version_is_told_what_differs(busy):
    assert "optimizer.lr is 0.5" in busy.start_guest(2, optimizer__lr=0.5).await_end(2)
    busy.nodes[0].await_words(f"node {busy.address(2)} cannot take part")

    corpus = busy.disk(3) / "corpus.txt"
    corpus.write_bytes(corpus.read_bytes().replace(b"a", b"e", 1))
    assert "the content of data.train is" in busy.start_guest(3).await_end(2)

    version = re.search(r"[\d.]+", run([BRAID, "--version"]).stdout)[0]
    other = busy.job.folder / "braid-other"
    other.write_bytes(Path(BRAID).read_bytes().replace(version.encode(), b"9" + version[1:].encode()))
    other.chmod(0o755)
    output = busy.start_guest(4, program=other).await_end(2)
    other.unlink()
    assert version in output
    assert "9" + version[1:] in output


def test_a_port_in_use_and_a_host_out_of_reach_are_named(busy):
    flags = ["--hostfile", busy.hostfile, "--no-ssh", "--node-rank", "1"]
    assert f"{busy.address(1)}:{busy.port}, as that port is in use" in busy.start_node(2, flags).await_end(2)

    flags = ["--master-addr", busy.address(9), "--address", busy.address(3), "--wait-timeout", "3s"]
    assert f"cannot reach {busy.address(9)}:{busy.port}" in busy.start_node(3, flags).await_end(1)


def test_the_token_stays_out_of_sight_and_only_the_jobs_addresses_listen(busy):
    processes = braid_processes(busy.job.folder)
    for process, name in processes.items():
        assert TOKEN.encode() not in Path(f"/proc/{process}/cmdline").read_bytes()
        assert name == "braid" or TOKEN.encode() not in Path(f"/proc/{process}/environ").read_bytes()
    files = wait_until(lambda: list(busy.job.folder.glob("node-*/out/logs/*")), "the logs")
    assert not any(TOKEN in file.read_text() for file in files)
    agents = [node.process.pid for node in busy.nodes.values()]
    assert listening_sockets(agents) == {(busy.address(index), busy.port) for index in (0, 1)}
    assert all(host.startswith("127.") for host, _ in listening_sockets(processes))


def test_a_local_job_listens_nowhere(job):
    with job.start(via="launch", ranks=2, train__steps=10**9) as launcher:
        assert any(line.startswith("step 1/") for line in launcher.stdout)
        assert not listening_sockets([launcher.pid, *job.ranks().values()])


def test_a_master_whose_own_name_is_a_loopback_address_to_it_can_be_joined(cluster, switch):
    own_view = cluster.job.folder / "debian-hosts"
    own_view.write_text("127.0.1.1 n0\n")
    switch.configure(switch.nodes[0], [f"route add default via {switch.address(6)}"])
    flags = ["--master-addr", "n0", "--min-nodes", "2", "--max-nodes", "2", "--node-rank"]
    guest = cluster.start_node(1, [*flags, "1"], train__steps=2)
    switch.hosts = own_view
    cluster.start_node(0, [*flags, "0"], train__steps=2).await_end()
    guest.await_end()


def test_a_master_whose_name_is_not_known_yet_is_waited_for(cluster, switch):
    guest = cluster.start_node(1, ["--master-addr", "pod-0"], train__steps=2)
    guest.await_words("cannot find the address of pod-0")
    with switch.hosts.open("a") as names:
        names.write(f"{switch.address(0)} pod-0\n")
    flags = ["--master-addr", "pod-0", "--min-nodes", "2", "--max-nodes", "2", "--node-rank", "0"]
    cluster.start_node(0, flags, train__steps=2).await_end()
    guest.await_end()
