"""`braid.fit`, called as a script or a notebook does."""

import copy
import json
import os
import signal
import subprocess
import sys

import braid
import pytest
import torch
from braid import engine
from braid.training import read_losses
from cluster import braid_processes, wait_until
from conftest import BRAID, ROOT, long_test, put_stand_ins, read_until, run
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

#: Each step then subtracts a tenth of the gradient on the next samples.
PLAIN_SGD = {"optimizer": {"type": "sgd", "lr": 0.1}, "train.clip": 0, "data.shuffle": False}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def forward(self, x, target):
        return (self.layers(x).squeeze(1) - target) ** 2


class Unnamed(Regression):
    def forward(self, *batch):
        return super().forward(*batch)


class Transformed:
    """It cannot be pickled."""

    def __init__(self, samples, transform):
        self.samples = samples
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(*self.samples[index])


@pytest.fixture(autouse=True)
def environment(job, monkeypatch):
    monkeypatch.setenv("BRAID", BRAID)
    torch.manual_seed(0)


@pytest.fixture
def points():
    return TensorDataset(torch.randn(12, 3, dtype=torch.float64), torch.randn(12, dtype=torch.float64))


def sgd_losses(module, loss_of, dataset, batch):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    losses = []
    for samples in torch.utils.data.DataLoader(dataset, batch):
        optimizer.zero_grad()
        loss = loss_of(*samples)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_a_run_on_two_ranks_that_resumes_on_one_is_pytorchs(job, points, capsys):
    module = Regression()
    twin = copy.deepcopy(module)
    expected = sgd_losses(twin, lambda *batch: twin(*batch).mean(), points, 4)
    named = Transformed(points, lambda x, y: {"target": float(y), "x": x.numpy(), "note": "unused"})
    options = dict(batch=4, validation=[named[0], named[1]], output=job.folder / "run", settings=PLAIN_SGD)
    braid.fit(module, named, steps=2, ranks=2, **options)
    assert "2 ranks" in capsys.readouterr().out
    result = braid.fit(module, named, steps=3, **options)
    assert result.losses == pytest.approx(expected, rel=1e-12)
    assert list(result.validation_losses) == [0, 2, 3]
    assert result.validation_losses[3] == pytest.approx(twin(*points[:2]).mean().item(), rel=1e-12)
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=1e-12, atol=1e-14)
    assert result.output == job.folder / "run"

    module.layers[1] = nn.ReLU()
    with pytest.raises(ValueError, match="holds a run of another module"):
        braid.fit(module, named, steps=4, **options)


@pytest.mark.parametrize("key", ["checkpoint.dir", "checkpoint.shared_dir"])
def test_a_run_in_a_bucket_resumes_without_its_output_folder(points, bucket, key):
    module = Regression()
    module.layers[0].bias.requires_grad = False
    twin = copy.deepcopy(module)
    starts = [copy.deepcopy(module) for _ in range(3)]
    expected = sgd_losses(twin, lambda *batch: twin(*batch).mean(), points, 4)
    for module, steps in zip(starts, [2, 3, 3], strict=True):
        result = braid.fit(
            module, points, batch=4, steps=steps, settings=PLAIN_SGD | {key: bucket.url("run")}
        )
        assert result.losses == pytest.approx(expected[:steps], rel=1e-12)
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=1e-12, atol=1e-14)
    with pytest.raises(braid.EngineError, match="missing or has changed"):
        braid.fit(twin, points, batch=4, steps=4, settings=PLAIN_SGD | {key: bucket.url("run")})


def test_losses_are_those_of_the_machine_that_trained_each_step_last(tmp_path):
    for name, times in dict(history=[3, 4], metrics=[1, 5]).items():
        events = [dict(event="step", step=step, time=time, loss=time) for step, time in enumerate(times, 1)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, events)))
    assert read_losses(tmp_path)["step"] == {1: 3, 2: 5}


def test_a_url_is_not_taken_for_a_local_folder(job, points, monkeypatch):
    monkeypatch.chdir(job.folder)
    for url in ("s3://bucket/run", "s3:bucket", "S3//bucket"):
        with pytest.raises(ValueError, match="must be local"):
            braid.fit(Regression(), points, batch=4, steps=1, output=url)
    with pytest.raises(ValueError, match="must be local"):
        braid.export(Regression(), dict(zip(["x", "target"], points[:2], strict=True)), "gs://bucket/model")


def test_a_network_that_gives_logits_gets_its_weights_and_statistics_back():
    layers = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 36, 3)]
    module = nn.Sequential(*layers).double()
    twin = copy.deepcopy(module)
    pairs = [(torch.randn(1, 6, 6, dtype=torch.float64), index % 3) for index in range(8)]
    expected = sgd_losses(
        twin, lambda images, labels: functional.cross_entropy(twin(images), labels), pairs, 4
    )
    result = braid.fit(module, pairs, batch=4, epochs=1, task="image_classification", settings=PLAIN_SGD)
    assert result.losses == pytest.approx(expected, rel=1e-12)
    twin[1].num_batches_tracked.zero_()  # The engine does not count them.
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=1e-12, atol=1e-14)
    assert result.output is None


def test_a_language_model_trains_on_texts_of_unequal_lengths():
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
    texts = [torch.randint(9, [length]) for length in (3, 7, 4)]
    logits = torch.cat([module(text[:-1]) for text in texts])
    expected = functional.cross_entropy(logits, torch.cat([text[1:] for text in texts])).item()
    result = braid.fit(module, [{"input_ids": text} for text in texts], batch=3, steps=1, task="causal_lm")
    assert result.losses == pytest.approx([expected], rel=1e-12)


def test_a_failure_is_raised_once_with_the_engines_message_and_leaves_the_module_alone(points, capsys):
    module = Unnamed()
    before = copy.deepcopy(module.state_dict())
    broken = Transformed([(index,) for index in range(12)], lambda index: points[index + 20 * (index == 7)])
    with pytest.raises(
        braid.EngineError, match=r"(?s)^sample 7 of .*Traceback.*<lambda>.*IndexError"
    ) as raised:
        braid.fit(module, broken, batch=4, steps=3, ranks=2)
    assert raised.value.status == 2
    assert "IndexError" not in "".join(capsys.readouterr())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_an_interrupt_leaves_the_weights_so_far_in_the_module(job, points, monkeypatch):
    def interrupt_once(text, **_):
        if "step 1/" in text:
            raise KeyboardInterrupt

    monkeypatch.setattr(engine, "print", interrupt_once, raising=False)
    module = Unnamed()
    before = module(*points[:]).mean()
    with pytest.raises(KeyboardInterrupt):
        braid.fit(module, points, batch=12, steps=10**9)
    assert module(*points[:]).mean() < before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(dataset=iter([])), "`dataset` is of the type list_iterator, which is not map-style"),
        (dict(dataset=[]), "has no samples"),
        (dict(dataset=[(1.0,)]), 'pass task="image_classification"'),
        (dict(dataset=[{"x": 1.0, "y": 1.0}]), "forward takes target, but sample 0 has the keys x, y"),
        (dict(dataset=[([1.0], 1.0), ([1.0, 2.0], 1.0)]), "all must have one shape"),
        (dict(steps=None), "either `steps` or `epochs`"),
        (dict(ranks=0), "ranks is 0"),
        (dict(settings={"output": {"dir": "elsewhere"}}), "output.dir, which braid.fit sets"),
    ],
)
def test_bad_arguments_are_refused_before_the_export(points, changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        braid.fit(Regression(), **dict(dataset=points, batch=4, steps=1) | changes)


def test_a_missing_program_or_one_of_another_version_is_explained(job, monkeypatch):
    put_stand_ins(job.folder, {"bin/braid": "echo braid 9.9.0"})
    monkeypatch.delenv("BRAID")
    monkeypatch.setattr(engine, "checkouts", list)
    monkeypatch.setenv("PATH", str(job.folder))
    with pytest.raises(braid.EngineError, match=r"nor on the PATH.*scripts/build"):
        engine.find_program()
    monkeypatch.setenv("PATH", str(job.folder / "bin"))
    with pytest.raises(braid.EngineError, match=r"says 'braid 9\.9\.0'"):
        engine.find_program()


def test_importing_the_package_imports_no_pytorch():
    code = "import sys, braid, braid.data.__main__; assert 'torch' not in sys.modules and 'fit' in dir(braid)"
    run([sys.executable, "-c", code], env={"PYTHONPATH": str(ROOT / "python")})


@long_test
def test_the_engine_saves_and_ends_when_the_script_is_killed(job):
    script = f"""\
import braid, torch
class Square(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().sum(1)
braid.fit(Square(2, 2), torch.randn(8, 2), batch=4, steps=10**9, ranks=2, output={str(job.folder / "out")!r})
"""
    options = dict(cwd=job.folder, env=os.environ | {"PYTHONPATH": str(ROOT / "python")}, text=True)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **options) as process:
        try:
            read_until(process, "step 1/")
        finally:
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not braid_processes(job.folder), "the engine to end")
    assert job.kept()[-1] == job.steps("step")[-1]
