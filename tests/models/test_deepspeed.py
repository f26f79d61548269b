"""From the same weights, data and config, Braid and DeepSpeed itself take the same steps."""

import json
import os
import subprocess

import pytest
import torch
from conftest import IS_LONG, ROOT, run
from hub import export, first_samples

STEPS, RANKS = 20, 2
WITH_REFERENCES = ROOT / "scripts/with-references"
# DeepSpeed takes minutes to compile its fused Adam, so only a long run compares with that one.
KERNEL = dict(torch_adam=not IS_LONG)
ADAM = dict(type="Adam", params=KERNEL | dict(lr=3e-3, betas=[0.8, 0.99], weight_decay=0.3))
WARMUP = dict(type="WarmupLR", params=dict(warmup_max_lr=4e-3, warmup_num_steps=6))
CYCLE = dict(cycle_min_lr=5e-4, cycle_max_lr=5e-3, cycle_first_step_size=6, cycle_second_step_size=7)
CYCLE |= dict(cycle_first_stair_count=3, decay_step_size=2, decay_lr_rate=0.5, decay_mom_rate=0.02)
COSINE = dict(total_num_steps=17, warmup_num_steps=4, warmup_min_ratio=0.2, warmup_type="linear")
CONFIGS = {
    **{
        f"stage-{stage}": dict(zero_optimization=dict(stage=stage))
        for stage in (range(4) if IS_LONG else (1, 3))
    },
    "cycle": dict(scheduler=dict(type="OneCycle", params=CYCLE), gradient_clipping=0.3),
    "coupled": dict(
        optimizer=dict(type="Adam", params=KERNEL | dict(lr=3e-3, weight_decay=0.01, adam_w_mode=False)),
        scheduler=dict(type="WarmupCosineLR", params=COSINE),
    ),
    "nesterov": dict(
        optimizer=dict(type="SGD", params=dict(momentum=0.9, nesterov=True, weight_decay=0.01)),
        scheduler=dict(
            type="WarmupDecayLR", params=dict(warmup_max_lr=0.1, warmup_num_steps=3, total_num_steps=15)
        ),
    ),
}


def train_in_deepspeed(folder, configs):
    variables = dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", WORLD_SIZE=str(RANKS))
    ranks = [
        subprocess.Popen(
            [
                WITH_REFERENCES,
                "python",
                ROOT / "tests/models/real_deepspeed.py",
                folder,
                str(rank),
                str(RANKS),
                *configs,
            ],
            env=os.environ | variables | dict(RANK=str(rank), LOCAL_RANK=str(rank)),
        )
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


def test_rates_and_losses_equal_deepspeeds(job):
    if subprocess.run([WITH_REFERENCES, "true"]).returncode != 0 and not os.environ.get("CI"):
        pytest.skip("DeepSpeed cannot be installed here")
    job.file.write_text(job.file.read_text().replace("batch = 7\n", "").replace('precision = "fp64"\n', ""))
    settings = dict(model__dropout=0, data__validation=0, train__steps=STEPS)
    job.run(
        **settings | dict(train__steps=1),
        train__batch=8,
        train__precision="fp32",
        optimizer__lr=0,
        checkpoint="{}",
    )
    export(job, "initial")
    torch.save(first_samples(job, STEPS * 8, **settings, train__batch=8), job.folder / "samples.pt")
    configs = [job.folder / f"{name}.json" for name in CONFIGS]
    common = dict(
        train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=2, optimizer=ADAM, scheduler=WARMUP
    )
    for config in configs:
        config.write_text(json.dumps(common | CONFIGS[config.stem]))
    train_in_deepspeed(job.folder, configs)

    for config in configs:
        command = job.command(
            via="launch", ranks=RANKS, **settings, parallel__data=RANKS, output__dir=config.stem
        )
        run([*command, "--deepspeed_config", config])
        ours, theirs = job.events("step", config.stem), json.loads(config.with_suffix(".steps").read_text())
        assert len(ours) == len(theirs) == STEPS
        assert [step["lr"] for step in ours] == pytest.approx([step["lr"] for step in theirs], rel=1e-12)
        worst = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs, strict=True))
        print(
            f"{config.stem}: {theirs[0]['loss']:.2f} to {theirs[-1]['loss']:.2f}, at most {worst:.1e} apart"
        )
        assert worst <= 1e-4, config.stem
        if config.stem.startswith("stage"):
            assert {step["plan"]["zero"] for step in ours} == {int(config.stem[-1])}
