"""The commands in the comments of the LoRA and DPO examples, in order and as they are written."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BRAID, ROOT, long_case
from hub import download, load
from test_readme import make_chat_model


@pytest.mark.parametrize("is_real", [False, long_case(True)])
def test_lora_goes_from_a_hub_name_to_an_export_and_dpo_goes_on_from_that(job, monkeypatch, is_real):
    (job.folder / "build").symlink_to(Path(BRAID).parent.parent)
    for example in ("lora", "dpo"):
        source, copy = ROOT / "examples" / example, job.folder / "examples" / example
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("runs"))
    name = re.search(r'from = "(.*)"', (job.folder / "examples/lora/job.toml").read_text())[1]
    if is_real:
        monkeypatch.setenv("HF_HUB_CACHE", str(Path(download(name)).parents[2]))
    else:
        make_chat_model(job.folder / "examples/lora" / name)

    for example in ("lora", "dpo"):
        commands = re.findall(
            r"(?m)^#   (build/.*)", (job.folder / "examples" / example / "job.toml").read_text()
        )
        for command in commands:
            result = subprocess.run(command, shell=True, cwd=job.folder, capture_output=True, text=True)
            assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        before, after = job.events("eval", f"examples/{example}/runs/job")
        assert after["loss"] < before["loss"]
        load(job.folder / "examples" / example / "runs/merged")
    assert before["loss"] == pytest.approx(math.log(2))
    saved = (job.folder / "examples/lora/runs/job/checkpoints").glob("step-*")
    assert max(sum(file.stat().st_size for file in folder.iterdir()) for folder in saved) < 100e6
