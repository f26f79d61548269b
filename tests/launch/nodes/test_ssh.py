"""One command starts all nodes, through a real sshd that listens on their loopback addresses."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cluster import (
    ELASTIC,
    ENDLESS,
    TOKEN,
    Launcher,
    braid_processes,
    free_port,
    is_listening,
    require,
    signal_all,
    wait_until,
)
from conftest import BRAID, ROOT, count_errors, long_test, run


class Hosts:
    """An sshd for each, so that they can be down one at a time. They share the job's folder."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.sshd, _, keygen = require("sshd", "ssh", "ssh-keygen")
        self.port = free_port()
        self.folder = cluster.job.folder / "ssh"
        self.folder.mkdir()
        self.daemons = []
        run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "key"])
        public_key = (self.folder / "key.pub").read_text()
        (self.folder / "known").write_text(f"* {public_key}")
        (self.folder / "client").write_text(
            f"Host alias\n  HostName {cluster.address(1)}\n"
            f"Host *\n  Port {self.port}\n  IdentityFile {self.folder}/key\n  IdentitiesOnly yes\n"
            f"  IdentityAgent none\n  UserKnownHostsFile {self.folder}/known\n"
        )
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        cluster.settings = ENDLESS | dict(checkpoint__every=20)

    def bring_up(self, *indices, before=()):
        for address in map(self.cluster.address, indices):
            options = dict(
                ListenAddress=f"{address}:{self.port}",
                HostKey=self.folder / "key",
                AuthorizedKeysFile=self.folder / "key.pub",
                StrictModes="no",
                PidFile="none",
                SetEnv=f"HOME={self.folder} BRAID_PROFILE_CACHE=off OMP_NUM_THREADS=1",
            )
            words = [f"-o{key}={value}" for key, value in options.items()]
            self.daemons.append(subprocess.Popen([*before, self.sshd, "-D", "-e", "-f", "/dev/null", *words]))
            wait_until(lambda address=address: is_listening(address, self.port), "sshd")

    def launch(self, *flags, **options):
        cluster = self.cluster
        ssh = ["--hostfile", cluster.hostfile, "--ssh-command", f"ssh -F {self.folder}/client"]
        return cluster.launch([*ssh, *flags], cluster.job.folder, **options)

    def processes(self, name):
        """Their variables, by id."""
        found = {}
        for process, its_name in braid_processes(self.cluster.job.folder).items():
            if name in its_name:
                with contextlib.suppress(OSError):  # It may have ended since.
                    text = os.fsdecode(Path(f"/proc/{process}/environ").read_bytes())
                    found[process] = dict(each.split("=", 1) for each in text.split("\0") if each)
        return found

    def agent_on(self, index):
        address = self.cluster.address(index)
        processes = self.processes("braid")
        agents = processes.keys() - self.processes("braid ").keys()
        return next(id for id in agents if f" {address} " in processes[id].get("SSH_CONNECTION", ""))

    def close(self):
        for daemon in self.daemons:
            daemon.kill()
            daemon.wait()


@pytest.fixture
def hosts(cluster):
    with contextlib.closing(Hosts(cluster)) as started:
        yield started


def test_arguments_and_variables_arrive_intact_and_ctrl_c_saves_everywhere(cluster, hosts):
    awkward = "a b  'c' \"d\" $HOME `e` \\ ; & * \n\t é=="
    folder = "out 'of' $the; *way"
    hosts.bring_up(0, 1)
    cluster.hostfile.write_text(f"{cluster.address(0)} slots=3\nalias\n{cluster.address(2)} slots=2\n")
    console = hosts.launch(
        *[
            "--exclude",
            f"{cluster.address(0)}:1@{cluster.address(2)}",
            "--env",
            "KEPT",
            "--env",
            f"SET={awkward}",
        ],
        env=dict(KEPT=awkward, NCCL_NOTE=awkward, PRIVATE="1", AWS_ENDPOINT_URL="http://127.0.0.1:9"),
        output__dir=folder,
    )
    console.await_words("step 1/")
    ranks = list(hosts.processes("braid rank").values())
    assert sorted(each["BRAID_NODE"] for each in ranks) == [*2 * [cluster.address(0)], "alias"]
    assert {each.get("CUDA_VISIBLE_DEVICES") for each in ranks} == {"0,2", None}
    for variables in ranks:
        assert variables["KEPT"] == variables["SET"] == variables["NCCL_NOTE"] == awkward
        assert (variables["UCX_TLS"], variables["NCCL_SOCKET_IFNAME"]) == ("tcp,self", "=lo")
        assert variables["AWS_ENDPOINT_URL"] == "http://127.0.0.1:9"
        assert "PRIVATE" not in variables
    assert TOKEN not in run(["ps", "-eww", "-o", "args"]).stdout

    console.signal_machine(signal.SIGINT)
    output = console.await_end(128 + signal.SIGINT)
    cluster.assert_nothing_is_left()
    assert (
        output.count("Training gpt2") == output.count("generation 1:") == output.count("which is saved") == 1
    )
    assert cluster.job.kept(f"{folder}/checkpoints")[-1] == cluster.job.events("step", folder)[-1]["step"]


def test_bad_input_is_reported_though_another_host_is_down(cluster, hosts):
    hosts.bring_up(0)
    cluster.list_hosts([1, 1])
    hosts.launch(*ELASTIC, model__layres=2).await_words("did you mean model.layers?")


def test_hosts_are_tried_again_and_the_hostfile_is_read_again(cluster, hosts):
    hosts.bring_up(0, 2)
    cluster.list_hosts([1, 1])
    console = hosts.launch(*ELASTIC)
    console.await_words(f"cannot start an agent on {cluster.address(1)}: ssh: connect to host")
    hosts.bring_up(1)
    cluster.await_saved(world=2)

    signal_all([hosts.agent_on(0)], signal.SIGKILL)
    console.await_words(f"lost node {cluster.address(0)}")
    cluster.await_saved(world=2)

    cluster.hostfile.write_text("what slots=many\n")
    console.await_words("The hosts stay as they were")
    cluster.list_hosts([0, 1, 2])
    console.await_words(f"{cluster.address(0)} left")
    cluster.await_event("step", world=3)
    console.signal(signal.SIGUSR1)
    console.await_end(128 + signal.SIGUSR1)
    cluster.assert_nothing_is_left()
    cluster.assert_equals_unbroken()


@long_test
def test_a_spare_whose_agent_outlives_its_ssh_is_started_again_later(cluster, hosts):
    hosts.bring_up(0, 1)
    cluster.list_hosts([1, 1, 1])
    console = hosts.launch("--min-nodes", "1", "--max-nodes", "2")
    cluster.await_saved(world=2)
    hosts.bring_up(2)
    spare = cluster.address(2)
    console.await_words(f"{spare} waits as a spare")
    agent = hosts.agent_on(2)
    run(["pkill", "-KILL", "--parent", str(console.process.pid), "--full", f" {spare} "])
    console.await_words("in use")
    signal_all([agent], signal.SIGKILL)
    console.await_words(f"{spare} waits as a spare", times=2)


@pytest.mark.parametrize("most", ["1", "2"])
def test_every_host_can_be_replaced_at_once(cluster, hosts, most):
    hosts.bring_up(0, 1)
    cluster.list_hosts([1])
    console = hosts.launch("--max-nodes", most)
    cluster.await_event("step")
    cluster.list_hosts([0, 2])
    console.await_words(f"{cluster.address(0)} left")
    cluster.await_event("step", world=2)
    console.signal(signal.SIGUSR1)
    console.await_end(128 + signal.SIGUSR1)
    cluster.assert_nothing_is_left()
    cluster.assert_no_step_was_lost()


def test_a_job_of_a_fixed_size_fails_at_once_without_one_of_its_hosts(cluster, hosts):
    hosts.bring_up(0)
    cluster.list_hosts([1, 1])
    assert f"cannot start an agent on {cluster.address(1)}" in hosts.launch().await_end(1)
    cluster.assert_nothing_is_left()


def test_a_mistake_that_all_nodes_make_is_reported_once(cluster, hosts):
    hosts.bring_up(0, 1)
    cluster.list_hosts([1, 1])
    assert count_errors(hosts.launch(*ELASTIC, train__stepz=3).await_end(2)) == 1


def test_a_host_that_is_added_does_not_disturb_a_job_without_checkpoints(cluster, hosts):
    hosts.bring_up(0, 1)
    cluster.list_hosts([1])
    cluster.settings = ENDLESS | dict(checkpoint__enabled=False)
    console = hosts.launch()
    cluster.await_event("step")
    cluster.list_hosts([1, 1])
    wait_until(lambda: hosts.processes("braid standby") or console.process.poll(), "the new host")
    cluster.await_event("step", world=1)
    console.signal(signal.SIGINT)
    assert "stopped by SIGINT, with nothing saved" in console.await_end(128 + signal.SIGINT)
    cluster.assert_nothing_is_left()


def test_when_all_hosts_are_lost_the_launcher_starts_them_again(cluster, hosts):
    """One host leaving cleanly does not make this a stop."""
    hosts.bring_up(0, 1)
    cluster.list_hosts([1, 1])
    console = hosts.launch(*ELASTIC)
    cluster.await_saved(world=2)
    signal_all([hosts.agent_on(1)], signal.SIGTERM)
    cluster.await_saved(world=1)
    before = time.time()
    signal_all([hosts.agent_on(0)], signal.SIGKILL)
    cluster.await_since(before, "resume", world=1)
    console.signal(signal.SIGUSR1)
    console.await_end(128 + signal.SIGUSR1)


def test_a_job_of_a_fixed_size_saves_and_ends_with_its_launcher(cluster, hosts):
    hosts.bring_up(0, 1)
    cluster.list_hosts([1, 1])
    console = hosts.launch()
    cluster.await_event("step")
    console.signal(signal.SIGKILL)
    cluster.assert_nothing_is_left()
    assert cluster.job.kept()[-1] == cluster.of_kind("step")[-1]["step"]


def test_an_elastic_job_outlives_its_launcher(cluster, hosts):
    hosts.bring_up(0, 1)
    cluster.list_hosts([1, 1])
    console = hosts.launch(*ELASTIC, env=dict(BRAID_JOB_TOKEN=None))
    cluster.await_event("step", world=2)
    console.signal(signal.SIGKILL)
    token = (cluster.job.folder / ".config/braid/token").read_text().strip()
    flags = ["--master-addr", cluster.address(0), "--address", cluster.address(4)]
    cluster.nodes[4] = cluster.launch(flags, cluster.job.folder, env=dict(BRAID_JOB_TOKEN=token))
    cluster.await_event("step", world=3)
    cluster.stop()
    cluster.assert_no_step_was_lost()


def test_the_token_file_follows_xdg_and_must_be_private(cluster, hosts):
    hosts.bring_up(0)
    cluster.list_hosts([1])
    token = cluster.job.folder / "config/braid/token"
    token.parent.mkdir(parents=True)
    token.write_text("a-secret\n")
    token.chmod(0o644)
    options = dict(env=dict(BRAID_JOB_TOKEN=None, XDG_CONFIG_HOME=str(token.parents[1])), train__steps=1)
    assert f"chmod 600 {token}" in hosts.launch(*ELASTIC, **options).await_end(2)
    token.chmod(0o600)
    hosts.launch(*ELASTIC, **options).await_end()
    assert not (cluster.job.folder / ".config/braid").exists()


@long_test
def test_deepspeeds_elastic_recipe_grows_and_loses_its_first_node(cluster, hosts, shared_data):
    """Each sshd has a folder of its own mounted on the working folder."""
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("needs the right to mount")
    images, work = shared_data / "cifar-100-sample", cluster.job.folder / "work"
    work.mkdir()
    shutil.copy(shared_data / "deepspeed/configs/cifar100_elastic.json", work / "ds_config.json")
    shutil.copy(ROOT / "examples/cifar100_elastic/job.toml", work)
    (work / "hostfile").write_text("".join(f"{cluster.address(index)} slots=1\n" for index in (0, 1)))
    settings = dict(
        model="{family='wideresnet', stages=[1], width=2, classes=100, image_size=32, norm_group=64}",
        data=f"{{format='cifar100', train='{images}/train.bin'}}",
        train__precision="fp64",
        output__dir="out",
    )

    def train(steps, **changes):
        words = cluster.job.words("train", "job.toml", settings | changes | dict(train__steps=steps))
        return [*words, "--deepspeed_config", "ds_config.json"]

    def launch(steps):
        command = [BRAID, "launch", f"--master_addr={cluster.address(0)}", "--elastic_training"]
        command += ["--min_elastic_nodes=1", "--max_elastic_nodes=2", "--hostfile=hostfile"]
        command += [f"--master_port={cluster.port}", f"--ssh_port={hosts.port}"]
        client = (hosts.folder / "client").read_text().replace(f"Port {hosts.port}", "Port 1")
        (hosts.folder / "portless").write_text(client)
        command += ["--ssh-command", f"ssh -F {hosts.folder}/portless", *train(steps)]
        log = cluster.job.folder / f"console-{steps}.log"
        cluster.launchers.append(Launcher(command, work, log, dict(UCX_TLS="tcp,self")))
        return cluster.launchers[-1]

    def bring_up(index):
        disk = shutil.copytree(work, cluster.job.folder / f"node-{index}")
        hosts.bring_up(
            index, before=["unshare", "--mount", "sh", "-c", f'mount --bind {disk} {work} && exec "$@"', "-"]
        )

    bring_up(0)
    console = launch(10**9)
    cluster.await_event("step", world=1)
    bring_up(1)
    cluster.await_event("step", world=2)
    hosts.daemons[0].kill()
    os.killpg(os.getpgid(hosts.agent_on(0)), signal.SIGKILL)
    cluster.wipe(0)
    cluster.await_event("step", world=1)
    console.signal_machine(signal.SIGINT)
    assert console.await_end(128 + signal.SIGINT).count("elasticity makes the global batch 768") == 1
    last = cluster.of_kind("step")[-1]["step"] + 1
    assert "Done in" in launch(last).await_end()

    subprocess.run([BRAID, *train(last, output__dir="unbroken")], cwd=work, check=True)
    lines = map(json.loads, (work / "unbroken/metrics.jsonl").read_text().splitlines())
    expected = {event["step"]: event["loss"] for event in lines if event["event"] == "step"}
    steps = cluster.of_kind("step")
    assert {event["step"] for event in steps} == expected.keys()
    for event in steps:
        assert (event["samples"], event["loss"]) == (768, pytest.approx(expected[event["step"]], rel=1e-9))


def test_the_doctor_visits_each_host_of_a_hostfile_with_the_credentials_that_it_is_given(
    cluster, hosts, bucket
):
    hosts.bring_up(0, 1)
    cluster.list_hosts([2, 1])
    ssh = ["--ssh-command", f"ssh -F {hosts.folder}/client", "--master-port", str(cluster.port)]
    names = ["AWS_EC2_METADATA_DISABLED", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    flags = ["--hostfile", cluster.hostfile, "--dir", bucket.url("run"), *(f"--env={name}" for name in names)]
    output = run([BRAID, "doctor", *flags, *ssh], env=dict(UCX_TLS="tcp,self")).stdout
    assert "with conditional writes" in output
    assert f"{cluster.address(0)} (2 ranks)" in output
    assert f"{cluster.address(1)} (1 rank)" in output
    assert "a sum over 3 ranks on CPUs is right" in output
