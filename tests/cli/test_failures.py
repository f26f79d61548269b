"""Each way in which a rank can be struck down gets one message, with the host, the rank and the cause."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import ENDLESS, wait_until
from conftest import (
    BRAID,
    LAUNCHERS,
    after_mounting,
    count_errors,
    read_until,
    run,
    with_shared_memory,
    without_waits,
)

HOST = socket.gethostname()
# It takes memory until the process that it is given has ended, but never more than 2 GiB.
HOG = """import os, sys
held = []
while os.path.exists(sys.argv[1] + "/exe") and len(held) < 512:
    held.append(b"x" * 2**22)
"""


def test_too_little_shared_memory_is_named(job, own_crashes):
    """It is filled first, as ranks that happened to start in turn could make do with its one page."""
    filling = ["sh", "-c", 'echo >/dev/shm/full && exec "$@"', "sh"]
    result = subprocess.run(
        with_shared_memory("4k", [*filling, *job.command(via="launch", ranks=2)]),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 1
    assert re.fullmatch(
        rf"braid: rank \d was killed by signal 7 \(Bus error\); /dev/shm has only .* --shm-size=.*\n"
        rf"  It ran on {HOST}, .*\n  Its log is .*\n",
        without_waits(result.stderr),
    )


@pytest.mark.parametrize("size", ["18m", "20m", "24m"])
def test_ranks_that_would_fill_shared_memory_as_they_start_still_connect(job, size):
    output = run(with_shared_memory(size, [*LAUNCHERS["launch"](6), "doctor"])).stdout
    assert "a sum over 6 ranks on CPUs is right" in output


def test_no_file_is_left_in_shared_memory_after_an_exit_or_a_kill(job):
    """The shell lists what is there when the command has ended."""
    listing = with_shared_memory("64m", ["sh", "-c", '"$@"; echo left: $(ls -A /dev/shm).', "sh"])
    with job.start(via="launch", ranks=2, before=listing, **ENDLESS, checkpoint__every=2) as process:
        wait_until(job.kept, "a checkpoint")
        job.kill_ranks()
        assert process.stdout.read().endswith("left: .\n")
    sample = [BRAID, "sample", job.folder / "out/checkpoints", "--tokens", "2"]
    result = run([*listing, *sample])
    assert result.stdout.endswith("left: .\n")
    assert "braid:" not in result.stderr


def test_too_little_shared_memory_is_named_before_open_mpi_trips_over_it(job, own_crashes):
    command = with_shared_memory("4m", job.command(via="mpirun", ranks=2))
    errors = subprocess.run(command, capture_output=True, text=True, timeout=600).stderr
    assert errors.count(f"rank 0 on {HOST} may fail to reach its neighbours: /dev/shm has only") == 1


@pytest.mark.parametrize("via", ["launch", "mpirun"])
def test_a_crash_is_told_once_with_what_the_rank_was_doing(job, via, own_crashes):
    with job.start(via=via, ranks=3, output__print_every=100, **ENDLESS) as process:
        read_until(process, "step 100/")
        os.kill(job.ranks()[1], signal.SIGSEGV)
        rest = process.stdout.read()
        assert process.wait() != 0
    assert count_errors(rest) == 1
    assert "braid: rank 1 was killed by signal 11 (Segmentation fault); that is a fault in" in rest
    assert re.search(
        rf"It ran on {HOST}, and was last seen at ((planning|checkpointing) after )?step \d+", rest
    )


@pytest.mark.parametrize("kernel_kills", [0, 1])
def test_a_kill_is_put_down_to_memory_only_if_the_cgroup_has_counted_it(job, kernel_kills):
    # Plain files stand in for the cgroup, in the places of both versions, so no memory has to run out.
    folders = [job.folder / "cgroup", job.folder / "cgroup/memory"]
    for folder in folders:
        folder.mkdir()
        (folder / "memory.max").write_text(str(2**30))
        (folder / "memory.events").write_text("oom 5\noom_kill 5\n")
    inside = after_mounting("--bind", folders[0], "/sys/fs/cgroup")
    with job.start(via="launch", ranks=2, before=inside, **ENDLESS) as process:
        read_until(process, "step 1/")
        for folder in folders:
            (folder / "next").write_text(f"oom 6\noom_kill {5 + kernel_kills}\n")
            (folder / "next").replace(folder / "memory.events")
        os.kill(job.ranks()[1], signal.SIGKILL)
        rest = process.stdout.read()
        assert process.wait() == 1
    cause = "the kernel, as memory ran out. The ranks there have 1.00 GiB" if kernel_kills else "signal 9"
    assert count_errors(rest) == 1
    assert f"rank 1 was killed by {cause}" in rest
    assert f"It ran on {HOST}" in rest


@pytest.fixture
def small_cgroup():
    """The file that admits a process to a new cgroup of 1 GiB, within the test's own."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller = "memory" if "memory" in groups else ""
    folder = Path(f"/sys/fs/cgroup/{controller}{groups[controller]}/braid-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / ("memory.limit_in_bytes" if controller else "memory.max")).write_text(str(2**30))
    except OSError:
        if folder.exists():
            folder.rmdir()
        pytest.skip("needs to make a cgroup with a memory limit")
    yield folder / "cgroup.procs"
    wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
    folder.rmdir()


@pytest.mark.skipif(
    "BRAID_OOM_TESTS" not in os.environ,
    reason="a container's supervisor may stop it when the kernel kills for memory; set BRAID_OOM_TESTS",
)
def test_the_kernels_kill_for_memory_is_told_apart_from_a_persons(job, small_cgroup):
    inside = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', small_cgroup]
    with job.start(via="launch", ranks=2, before=inside, **ENDLESS) as process:
        read_until(process, "step 1/")
        victim = Path(f"/proc/{job.ranks()[1]}")
        (victim / "oom_score_adj").write_text("1000")
        subprocess.run([*inside, sys.executable, "-c", HOG, victim], timeout=600)
        rest = process.stdout.read()
        assert process.wait() == 1
    assert count_errors(rest) == 1
    assert "rank 1 was killed by the kernel, as memory ran out. The ranks there have 1.00 GiB" in rest
    assert f"It ran on {HOST}" in rest


def test_a_hang_shows_each_ranks_action_and_whom_the_others_wait_for(job):
    with job.start(via="launch", ranks=3, **ENDLESS) as process:
        read_until(process, "A step takes")
        os.kill(job.ranks()[2], signal.SIGSTOP)
        rest = process.stdout.read()
        assert process.wait() == 1
    assert "rank 2 has been frozen" in rest
    assert "The others wait for rank 2:" in rest
    places = dict(re.findall(rf"    rank (\d) on {HOST}: (.*step \d+.*)", rest))
    assert sorted(places) == ["0", "1", "2"]
    assert ["waiting for rank" in places[rank] for rank in "012"] == [True, True, False]
