"""`braid netbench`, `braid doctor`, and what the program says of itself."""

import json
import re

import pytest
from conftest import BRAID, LAUNCHERS, ROOT, netbench_rows, run, with_shared_memory

BUS_FACTORS = {
    "all_reduce": 4 / 3,
    "all-gather": 2 / 3,
    "reduce_scatter_perf": 2 / 3,
    "broadcast": 1,
    "sendrecv": 1,
}


@pytest.mark.parametrize(("name", "via"), list(zip(BUS_FACTORS, ["launch", "mpirun"] * 3, strict=False)))
def test_netbench_prints_the_columns_of_nccl_tests(job, name, via):
    flags = ["-b", "3K", "-e", "3M", "-f", "32", "-g", "1", "-n", "2", "-w", "1", "-d", "bfloat16"]
    output = run([*LAUNCHERS[via](3), "netbench", name, *flags]).stdout
    rows = netbench_rows(output)
    assert [row["size"] for row in rows] == [3 << 10, 96 << 10, 3 << 20]
    for row in rows:
        assert row["count"] == row["size"] / 2 / (3 if BUS_FACTORS[name] < 1 else 1)
        assert row["wrong"] == row["wrong_apart"] == 0
    last = rows[-1]
    assert last["algbw"] == pytest.approx(last["size"] / last["time"] / 1e3, rel=0.02)
    assert last["busbw"] == pytest.approx(last["algbw"] * BUS_FACTORS[name], rel=0.02)
    assert output.splitlines()[-1].startswith("# Avg bus bandwidth")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-b 1G -e 1M", "-b is 1.00 GiB, which is more than -e"),
        ("-e lots", "lots is not a size"),
        ("-e 1000G", "a rank's memory allows at most"),
        ("alreduce", "no collective called alreduce; choose from all_reduce, "),
        ("broadcast -r 1", "-r is 1, but the ranks are 0 to 0"),
        ("--pairs", "--pairs needs two ranks"),
        ("--pairs -e 3", "--pairs needs at least 8 bytes"),
        ("--pairs all_gather", "excludes"),
        ("-o max", "-o is max, but netbench takes only nccl-tests' default, sum"),
        ("--hostfile hosts", "braid launch --hostfile FILE netbench"),
        ("--device cuda", "--device is cuda, but there is no GPU"),
    ],
)
def test_netbench_refuses_what_it_cannot_measure(job, flags, cause):
    assert cause in run([BRAID, "netbench", *flags.split()], status=2).stderr


def test_netbench_says_that_one_rank_measures_no_link(job):
    assert "# One rank transfers nothing" in run([BRAID, "netbench", "-b", "8", "-e", "8"]).stdout


def test_the_planner_takes_a_measured_rate(job):
    measured = job.folder / "netbench.txt"
    text = run([BRAID, "netbench", "-g", "2", "-b", "64K", "-e", "64K"]).stdout
    plan = [BRAID, "plan", ROOT / "examples/plan/job.toml", "--cluster", ROOT / "examples/plan/cluster.toml"]
    plan += ["--top", "1", "--json", "--netbench", measured]
    measured.write_text(text)
    within = json.loads(run(plan).stdout)
    assert any("within a node run at the measured" in note for note in within["notes"])
    for doubt in ("too little to fill a link", "measured between CPUs"):
        assert any(doubt in note for note in within["notes"])
    assert "two tables measured within a node" in run([*plan, "--netbench", measured], status=2).stderr
    measured.write_text(text.replace(" OK", " FAILED"))
    assert "has wrong values" in run(plan).stdout
    measured.write_text(text * 2)
    assert "more than one table" in run(plan, status=2).stderr

    seconds = []
    for rate in ("0.01", "50.00"):
        row = f"1024 256 float sum -1 1.0 {rate} {rate} 0 1.0 {rate} {rate} 0\n"
        measured.write_text("#  Rank 0 on a\n#  Rank 1 on b\n" + row)
        seconds.append(json.loads(run(plan).stdout)["plans"][0]["step_seconds"])
    assert seconds[0] > 1.2 * seconds[1]
    measured.write_text("srun: error: out of time\n")
    assert "has no bandwidth between two ranks" in run(plan, status=2).stderr


def test_the_doctor_says_how_to_mend_each_finding_and_warnings_are_no_failure(job):
    limited = ["prlimit", "--nofile=100", *LAUNCHERS["launch"](2), "doctor", "--dir", job.file / "below"]
    output = run(with_shared_memory("20m", limited), env=dict(NCCL_SOCKET_IFNAME="=absent0")).stdout
    warnings = dict(re.findall(r"  warning  (.*?): .*\n {11}(.*)\n", output))
    for subject, remedy in {
        "shared memory": "--shm-size",
        "open files": "ulimit -n",
        "disk": "output.dir",
        "folder": "mount",
        "NCCL_SOCKET_IFNAME": "choose from",
    }.items():
        assert remedy in warnings[subject]
    assert "ok       all-reduce: a sum over 2 ranks on CPUs is right" in output
    assert output.endswith(f"0 problems and {len(warnings)} warnings.\n")


@pytest.mark.parametrize(
    ("variable", "value", "is_found"),
    [("NCCL_SOCKET_IFNAME", "l", True), ("NCCL_SOCKET_IFNAME", "=l", False), ("UCX_NET_DEVICES", "l", False)],
)
def test_the_doctor_takes_only_nccls_plain_names_as_prefixes(job, variable, value, is_found):
    output = run([BRAID, "doctor"], env={variable: value}).stdout
    assert (f"{value} names no interface" not in output) == is_found


def test_the_doctor_refuses_flags_for_hosts_without_any(job):
    assert "requires --hostfile" in run([BRAID, "doctor", "--ssh-port", "2222"], status=2).stderr


def test_a_rank_raises_its_own_limit_on_open_files(job):
    assert "ok       open files" in run(["prlimit", "--nofile=100:", BRAID, "doctor"]).stdout


def test_the_quick_checks_warn_once_before_training(job):
    errors = run(["prlimit", "--nofile=100", *job.command(via="launch", ranks=2)]).stderr
    assert len(re.findall(r"Warning: open files on \S+: at most 100\. .*ulimit -n", errors)) == 1
    assert job.steps("step")[-1] == 8


def test_the_quick_checks_find_a_small_disk_under_the_checkpoints(job):
    command = job.command(checkpoint__dir="/dev/shm/saves")
    assert re.search(
        r"Warning: disk on \S+: /dev/shm\S* has", run(with_shared_memory("256m", command)).stderr
    )


def test_every_command_has_an_example_and_the_version_has_the_back_ends(job):
    pending = [[]]
    for words in pending:
        text = run([BRAID, *words, "--help"]).stdout
        assert re.search(r"Examples?: braid", text), words
        pending += [
            [*words, name] for name in re.findall(r"^  (\w+)", text.partition("SUBCOMMANDS:")[2], re.M)
        ]
    assert ["checkpoint", "export"] in pending
    assert re.match(
        r"braid \S+\nLibTorch: 2.*\nDevices: CPU\nTransports: MPI, UCX\n", run([BRAID, "--version"]).stdout
    )
