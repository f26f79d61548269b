"""The examples run as their comments say."""

import math
import os
import shutil
from pathlib import Path

import pytest
from conftest import BRAID, ROOT, run


def train(job, example, *assignments):
    words = [
        word
        for each in (
            f"output.dir={job.folder}/out",
            "train.steps=2",
            "train.batch=4",
            "train.eval_samples=4",
            *assignments,
        )
        for word in ("--set", each)
    ]
    run([BRAID, "train", ROOT / "examples" / example / "job.toml", *words])
    assert job.steps("eval") == [2]


@pytest.mark.parametrize(("example", "prompt"), [("bert", "the r[MASK]pe"), ("t5", "the rope")])
def test_small_models_pre_train_and_answer(job, example, prompt):
    train(job, example)
    written = run(
        [BRAID, "sample", job.folder / "out/checkpoints", "--prompt", prompt, "--tokens", "4"]
    ).stdout
    assert written.endswith("\n")
    assert example != "bert" or written.startswith("the r")


def test_cifar_100_trains(job, shared_data):
    images = shared_data / "cifar-100-sample"
    train(job, "cifar100", f"data.train={images}/train.bin", f"data.validation={images}/test.bin")
    # Two steps leave the model near a uniform guess among the 100 classes.
    assert job.events("step")[0]["loss"] == pytest.approx(math.log(100), abs=0.3)
    assert job.events("eval")[0]["accuracy"] < 0.15


def test_a_model_built_outside_the_tree_passes_verify_on_three_ranks(job, monkeypatch):
    source = shutil.copytree(
        ROOT / "examples/custom_model", job.folder / "source", ignore=shutil.ignore_patterns("build", "runs")
    )
    prefix, build = job.folder / "prefix", job.folder / "build"
    monkeypatch.setenv("CCACHE_BASEDIR", str(job.folder))
    cache = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if "CCACHE_DIR" in os.environ else []
    run(["cmake", "--install", Path(BRAID).parent.parent, "--prefix", prefix])
    run(["cmake", "-G", "Ninja", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", *cache])
    run(["cmake", "--build", build])

    program, file = build / "sorter", source / "job.toml"
    assert "Verified" in run([program, "verify", file, "-n", "3", "--trials", "3"]).stdout
    run(
        [
            program,
            "launch",
            "-n",
            "2",
            "train",
            file,
            "--set",
            f"output.dir={job.folder}/out",
            "--set",
            "train.steps=60",
        ]
    )
    assert job.events("eval")[-1]["accuracy"] > 0.4
    assert (
        "did you mean model.width?"
        in run([program, "train", file, "--set", "model.widht=1"], status=2).stderr
    )
    run([program, "checkpoint", "export", job.folder / "out/checkpoints", job.folder / "export"])
    assert (job.folder / "export/model.safetensors").exists()
