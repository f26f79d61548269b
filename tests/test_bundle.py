"""The bundle in BRAID_BUNDLE, moved to another folder of a machine with no network, compiler or GPU."""

import json
import os
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, put_stand_ins, run
from gpu_check.runner import Runner
from gpu_check.schedule import PARTS
from gpu_check.speed import FEWEST_CORES

pytestmark = pytest.mark.skipif(
    "BRAID_BUNDLE" not in os.environ, reason="needs BRAID_BUNDLE, as .ci/run sets it"
)


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(os.environ["BRAID_BUNDLE"], tmp_path / "another place")


@pytest.fixture
def bare(tmp_path):
    """What to put before a command, so that it has only a shell and the wheel's Python."""
    tools = tmp_path / "tools"
    wheel = run([ROOT / "scripts/wheel"]).stdout.strip()
    put_stand_ins(tools, {"python3": f'exec {wheel}/bin/python "$@"'})
    for name in ("bash", "dirname", "realpath"):
        (tools / name).symlink_to(shutil.which(name))
    variables = [f"PATH={tools}", f"HOME={tmp_path}", "CUDA_VISIBLE_DEVICES="]
    return ["unshare", "--user", "--map-root-user", "--net", "env", "--ignore-environment", *variables]


def test_it_trains_and_resumes_on_real_text_and_reports_its_gpu_parts_as_not_run(bundle, bare, tmp_path):
    before = sorted(bundle.rglob("*"))
    output = tmp_path / "output"
    printed = run([*bare, bundle / "check", "--output", output, "--minutes", "9"]).stdout
    print(printed)
    parts = json.loads((output / "report.json").read_text())["parts"]
    expected = {part.name: "not run" if part.gpus else "passed" for part in PARTS}
    if len(os.sched_getaffinity(0)) < FEWEST_CORES:
        expected["threads"] = "not run"
    assert {part["part"]: part["status"] for part in parts} == expected
    assert "Nothing ran on a GPU." in printed
    assert "Resuming after step 10" in (output / "check.log").read_text()
    assert len(list(output.rglob("*"))) <= 8
    assert sorted(bundle.rglob("*")) == before


def test_it_loads_no_library_from_where_it_was_built(bundle, bare, tmp_path):
    assert (bundle / "bin/braid").exists()
    runner = Runner(bundle / "bin", bundle / "data", tmp_path, tmp_path, gpus=0, has_bf16=False)
    unpacked = [runner.program(name) for name in ("rank_tests", "kernel_times")]
    for program in [*(bundle / "bin").iterdir(), *unpacked]:
        listed = run([*bare, bundle / "env", "/usr/bin/ldd", program]).stdout
        assert "not found" not in listed
        assert str(ROOT) not in listed
        assert os.environ["CONDA_PREFIX"] + "/" not in listed


def test_it_refuses_another_pytorch(bundle):
    python = Path(os.environ["CONDA_PREFIX"]) / "bin/python"
    errors = run([bundle / "check"], status=2, env={"PYTHON": str(python)}).stderr
    assert "this bundle was built for PyTorch 2.11.0+cu130" in errors
