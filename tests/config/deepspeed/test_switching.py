"""DeepSpeed's users' files and command lines, as they are."""

import json
import re
import subprocess

import pytest
from conftest import BRAID, ROOT, long_test, run

REFUSED = {
    "dlrover_nanogpt": "start ranks for 16 replicas",
    "dsex_bert_lamb": "sparse attention",
    "dsex_bert_onebit_adam": "1-bit",
    "dsex_tensor_parallel": "parallel.tensor is 4, but the model has 3 heads",
    "dsex_tensor_parallel_template": "unfilled template",
}


def train(job, config, *flags, status=0, more=(), env=None, **settings):
    file = job.folder / "ds.json"
    file.write_text(config if isinstance(config, str) else json.dumps(config))
    launch = ["launch", *flags] if flags else []
    words = [*job.words("train", job.file, settings), "--deepspeed_config", file, *more]
    return run([BRAID, *launch, *words], status, env)


def test_a_batch_from_the_devices_is_fixed_once_and_printed(job):
    config = dict(train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=3, checkpoint={})
    first = train(job, config, "--num_gpus=2", "--master_port=29501", train__steps=2)
    assert "the global batch is 12" in first.stdout
    assert "ds.json:1 overrides" in first.stdout
    assert "stays 12" in train(job, config, train__steps=4).stdout
    assert [(step["samples"], step["world"]) for step in job.events("step")] == [(12, 2)] * 2 + [(12, 1)] * 2


def test_the_printed_job_trains_alike(job):
    config = (ROOT / "examples/cifar100_elastic/ds_config.json").read_text().replace("1024", "256")
    printed = train(job, config, more=["--print-job"], train__steps=3).stdout
    assert not (job.folder / "out").exists()
    train(job, config, train__steps=3)
    job.file.write_text(printed)
    job.run(output__dir="again")
    assert job.losses("again") == job.losses()


def test_steps_and_their_parts_are_printed_as_often_as_asked(job):
    printed = train(job, dict(steps_per_print=3, wall_clock_breakdown=True), "--include=localhost:0,3").stdout
    assert re.findall(r"^step (\d+)/", printed, re.MULTILINE) == ["1", "3", "6", "8"]
    assert "Time in step 6: forward" in printed
    assert job.steps("breakdown") == [3, 6]
    assert all(value > 0 for key, value in job.events("breakdown")[0].items() if key.endswith("seconds"))


def test_offloading_changes_nothing_on_a_cpu(job):
    pins = dict(parallel__micro_batch=7, parallel__recompute=0)
    train(job, dict(zero_optimization=dict(stage=2, offload_optimizer=dict(device="cpu"))), **pins)
    job.run(output__dir="plain", parallel__zero=2, **pins)
    assert job.losses() == job.losses("plain")


def test_deepspeed_env_reaches_the_workers(job, monkeypatch):
    (job.folder / "home").mkdir()
    (job.folder / "home/.deepspeed_env").write_text("OMP_NUM_THREADS=5\n")
    (job.folder / ".deepspeed_env").write_text("# Ours\r\nOMP_NUM_THREADS=3\r\n")
    monkeypatch.chdir(job.folder)
    result = train(job, {}, "--num_nodes=1", env=dict(HOME=str(job.folder / "home")), train__steps=1)
    assert "with 3 threads each" in result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--num_gpus=2", "--num_nodes=2"], "--num-nodes needs --hostfile"),
        (["--include=localhost:0", "--exclude=localhost:1"], "excludes"),
        (["--elastic_training"], "--elastic-training needs --hostfile"),
    ],
)
def test_flags_that_cannot_be_kept(job, flags, cause):
    assert cause in train(job, {}, *flags, status=2).stderr


def test_each_public_config_trains_or_is_truly_refused(job, shared_data):
    configs = sorted((shared_data / "deepspeed/configs").iterdir())
    assert len(configs) == 20
    for config in configs:
        settings = dict(train__steps=2, output__dir=config.stem, model__layers=1, data__validation=0)
        status = 2 if config.stem in REFUSED else 0
        result = train(job, config.read_bytes().decode(), status=status, **settings)
        assert REFUSED.get(config.stem, "") in result.stderr
        assert status == 2 or len(job.events("step", config.stem)) == 2
        assert status == 2 or ("unknown key" in result.stderr) == (config.stem == "dsex_imagenet_fp16_z1")


def test_each_public_hostfile_is_read_or_refused_with_its_line(job, shared_data):
    """A minimum that no file reaches stops the launcher before it contacts any host."""
    hostfiles = sorted((shared_data / "deepspeed/hostfiles").iterdir())
    assert hostfiles
    for hostfile in hostfiles:
        command = [BRAID, "launch", "--hostfile", hostfile, "--min_elastic_nodes=99", "train", job.file]
        errors = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        hosts = hostfile.read_text().count("slots=")
        assert (f"{hostfile}:1:" if "placeholder" in hostfile.name else f"only {hosts} host") in errors


@long_test
def test_wrn_10_2_reaches_the_reference_accuracy(job, shared_data):
    images = shared_data / "cifar-100-sample"
    job.file.write_text((ROOT / "examples/cifar100_elastic/job.toml").read_text())
    config = json.loads((shared_data / "deepspeed/configs/cifar100_elastic.json").read_text())
    del config["scheduler"]
    data = dict(data__train=images / "train.bin", data__validation=images / "test.bin", data__augment=False)
    train(job, config, **data, train__steps=60, output__dir="out")
    assert job.events("eval")[-1]["accuracy"] >= 0.11


def test_a_peak_that_falls_back_on_deepspeeds_default_gets_a_warning(job):
    scheduler = dict(type="WarmupDecayLR", params=dict(warmup_num_steps=2, total_num_steps=8))
    errors = train(job, dict(optimizer=dict(type="AdamW", params=dict(lr=2e-6)), scheduler=scheduler)).stderr
    assert all(words in errors for words in ("Warning", "warmup_max_lr", "0.001", "2e-06"))
    assert max(step["lr"] for step in job.events("step")) == pytest.approx(1e-3)
