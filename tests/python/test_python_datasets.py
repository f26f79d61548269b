"""Python datasets. Most cases fork their servers as `braid.fit` does, and so import PyTorch only once."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from braid.data.channel import Refusal
from braid.data.forked import serving
from braid.data.lookup import find_dataset
from braid.data.samples import ModelInputs, read_sample
from cluster import python_processes, signal_all, wait_until
from conftest import count_errors, long_case, long_test, read_until, run

IMAGE_JOB = """\
model = {family = "wideresnet", stages = [1], width = 2, classes = 5, image_size = 8, norm_group = 2}
data = {format = "python", train = "my_data:train_set"}
train = {steps = 3, batch = 6, precision = "fp64"}
output = {dir = "out"}
"""

MODULE = """\
import os, random, time
import numpy, torch

print("a line at import")
assert not [name for name in os.environ if name.startswith(("OMPI_", "PMIX_", "BRAID_RANK", "BRAID_CHANNEL"))]

class Noise(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.randn(20, 3, 8, 8) + random.random() + numpy.random.rand()
        self.classes = list({"cat", "dog", "ant", "bee", "elk"})

    def __len__(self):
        return 20

    def __getitem__(self, index):
        os.write(1, b"a line for each sample\\n" * (index == 0))
        return self.images[index] + torch.rand(()), self.classes.index(sorted(self.classes)[index % 5])

def train_set():
    time.sleep(float(os.environ.get("SECONDS_TO_OPEN", 0)))
    return Noise()
"""


class Samples:
    def __init__(self, load, count=24):
        self.load = load
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def noisy_image(index):
    noise = random.random() + np.random.rand() + torch.rand(3, 8, 8)
    return {"pixel_values": (noise + index).numpy(), "label": index % 5, "file": f"{index}.png"}


@pytest.fixture
def images(job):
    job.file.write_text(IMAGE_JOB)
    (job.folder / "my_data.py").write_text(MODULE)
    return job


def run_with(job, datasets, *arguments, status=0, more=(), **settings):
    """`datasets` are by their names in the module my_data."""
    with serving({f"my_data:{name}": each for name, each in datasets.items()}) as socket:
        result = subprocess.run(
            [*job.command(*arguments, **settings), *more],
            capture_output=True,
            text=True,
            timeout=600,
            env=os.environ | {"BRAID_FIT_SOCKET": str(socket)},
            pass_fds=[socket],
        )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def shown_samples(job, datasets, count, **settings):
    printed = run_with(job, datasets, "prepare", more=["--show", str(count)], **settings).stdout
    return [json.loads(line) for line in printed.splitlines()]


def test_random_transforms_depend_on_neither_the_plan_nor_the_workers(images):
    datasets = {"train_set": Samples(noisy_image), "other": Samples(noisy_image, 7)}
    mix = "{format='python', mix=[{train='my_data:train_set', validation=0.25}, "
    mix += "{train='my_data:other', samples=5}]}"
    printed = run_with(images, datasets, data=mix, data__workers=1).stdout
    assert "does not read these keys of my_data:train_set: file" in printed
    plan = "{data=2, tensor=1, pipeline=1, zero=1, micro_batch=2}"
    run_with(
        images, datasets, via="launch", ranks=2, data=mix, data__workers=3, parallel=plan, output__dir="two"
    )
    assert len(images.losses()) == 4
    assert images.losses("two") == pytest.approx(images.losses(), rel=1e-12)
    assert images.events("eval")[0]["samples"] == 6


def test_each_use_of_a_sample_draws_anew_from_three_separate_generators(images):
    def draws(_):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(())]).view(3, 1, 1).expand(
            3, 8, 8
        ), 0

    def drawn(**settings):
        samples = shown_samples(images, {"train_set": Samples(draws, 2)}, 4, **settings)
        return {channel[0][0] for sample in samples for channel in sample["images"]}

    assert len(drawn() | drawn(train__seed=1)) == 2 * 4 * 3


def test_workers_load_at_the_same_time(images):
    """Each waits for the other, from the first sample on that is not the check's."""
    calls = []

    def meet(index):
        calls.append(index)
        is_checking = len(calls) <= 16 and not (images.folder / "checked").exists()
        if is_checking and len(calls) == 16:
            (images.folder / "checked").touch()
        elif not is_checking:
            (images.folder / f"worker-{os.getpid()}").touch()
            wait_until(lambda: len(list(images.folder.glob("worker-*"))) == 2, "the other worker", 30)
        return noisy_image(index)

    run_with(images, {"train_set": Samples(meet)}, train__steps=1)


def test_a_resume_refuses_other_samples_but_not_other_workers(images):
    run_with(images, {"train_set": Samples(noisy_image)}, train__steps=1)
    changed = Samples(lambda index: noisy_image(index + (index == 13)))
    assert "--allow-change data" in run_with(images, {"train_set": changed}, status=2).stderr
    assert "Resuming" in run_with(images, {"train_set": Samples(noisy_image)}, data__workers=1).stdout


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            divide_by_zero,
            ["raised an exception:\nTraceback", "in divide_by_zero\n    return 1 / 0", "ZeroDivisionError"],
        ),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["the worker that was loading", "killed by signal 9"]),
        long_case(lambda: (torch.zeros(3, 8, 9), 0), ["of shape [3, 8, 8], but", "of shape [3, 8, 9]"]),
        long_case(lambda: os._exit(0), ["exited with status 0"]),
        long_case(lambda: sys.exit(3), ["SystemExit: 3"]),
        long_case(lambda: (np.zeros((3, 8, 8), np.uint8), 0), ["as real numbers", "has integers"]),
        long_case(lambda: (torch.zeros(3, 8, 8), 5), ["go from 0 to 4"]),
    ],
)
def test_one_ranks_bad_sample_stops_all_with_one_message_after_a_save(images, fault, words):
    """The fingerprint does not read it, and the second rank takes it in the second step."""
    dataset = Samples(lambda index: fault() if index == 11 else noisy_image(index), 10**7)
    settings = dict(data__shuffle=False, parallel="{data=2, tensor=1, pipeline=1, zero=0, micro_batch=2}")
    errors = run_with(images, {"train_set": dataset}, via="launch", ranks=2, status=2, **settings).stderr
    assert count_errors(errors) == 1
    assert "on rank 1" in errors and errors.count("sample 11 of my_data:train_set") == 1
    assert [each for each in words if each not in errors] == []
    assert "braid/data" not in errors
    assert images.kept() == [1]


def test_a_wrong_shape_is_refused_at_the_start(images):
    errors = run_with(images, {"train_set": [(torch.zeros(8, 8, 3), 0)]}, status=2).stderr
    assert "[3, 8, 8], but sample 0 of my_data:train_set has real numbers of shape [8, 8, 3]" in errors


def test_a_dataset_with_a_generator_of_its_own_is_refused(images):
    own = np.random.default_rng(0)
    errors = run_with(images, {"train_set": Samples(lambda _: (own.random((3, 8, 8)), 0))}, status=2).stderr
    assert "differs when it is loaded twice" in errors


def test_text_under_transformers_names_trains_as_the_same_records_do(job):
    """One is padded on the left, and the other on the right."""
    pairs = [("Say yes: ", "yes"), ("No: ", "no, never"), ("2+2=", "4")]
    (job.folder / "pairs.jsonl").write_text(
        "".join(json.dumps(dict(prompt=prompt, completion=answer)) + "\n" for prompt, answer in pairs)
    )
    end = 3  # The byte tokenizer's.
    settings = dict(train__steps=2, train__batch=3, data="{train='pairs.jsonl', shuffle=false}")
    job.run(**settings, output__dir="records")

    def sample(index):
        prompt, answer = list(pairs[index][0].encode()), [*pairs[index][1].encode(), end]
        left, right = [0] * index, [0] * (2 - index)
        return dict(
            input_ids=left + prompt + answer + right,
            attention_mask=left + [1] * len(prompt + answer) + right,
            labels=[-100] * len(left + prompt) + answer + [-100] * len(right),
        )

    settings["data"] = "{format='python', train='my_data:pairs', shuffle=false}"
    run_with(job, {"pairs": Samples(sample, 3)}, via="launch", ranks=2, **settings)
    counts = [
        [(step["tokens"], step["input_tokens"]) for step in job.events("step", each)]
        for each in ("out", "records")
    ]
    assert counts[0] == counts[1]
    assert job.losses() == pytest.approx(job.losses("records"), rel=1e-12)


def test_an_encoder_decoders_labels_are_also_its_shifted_input(job):
    model = "{family='t5', layers=1, hidden=8, heads=2, vocab=32, sequence=4, target_sequence=3}"
    datasets = {"pairs": [dict(input_ids=[5, 6, 7], labels=[8, 9, -100, -100])]}
    settings = dict(model=model, data="{format='python', train='my_data:pairs'}")
    assert shown_samples(job, datasets, 1, **settings) == [
        dict(tokens=[5, 6, 7, 0], length=3, target_tokens=[0, 8, 9], targets=[8, 9, -1])
    ]
    run_with(job, datasets, train__steps=1, **settings)
    assert job.events("step")[0]["tokens"] == 2 * 7


def fields_of(sample, task, fields=()):
    found, _ = read_sample(sample, ModelInputs(task, fields, sequence=4, target_sequence=4))
    return {name: values.tolist() for name, values in found.items()}


@pytest.mark.parametrize(
    ("task", "sample", "expected"),
    [
        ("causal_lm", torch.arange(5), dict(tokens=[0, 1, 2, 3], targets=[1, 2, 3, 4])),
        ("causal_lm", [7, 8], dict(tokens=[7], targets=[8])),
        ("causal_lm", ([1, 2], [2, -100]), dict(tokens=[1, 2], targets=[2, -1])),
        ("causal_lm", dict(input_ids=[], text=""), dict(tokens=[0], targets=[-1])),
        (
            "masked_lm",
            dict(
                input_ids=[1, 2, 0],
                attention_mask=[1, 1, 0],
                token_type_ids=[0, 0, 0],
                labels=[-100, 9, -100],
            ),
            dict(tokens=[1, 2], targets=[-1, 9]),
        ),
        ("sequence_classification", ([1, 2, 0], 2, np.int32(1)), dict(tokens=[1, 2], labels=1)),
        ("custom", (torch.ones(1, dtype=torch.bfloat16), True), dict(y=[1.0], x=1)),
    ],
)
def test_samples_are_read_by_name_or_by_position(task, sample, expected):
    assert fields_of(sample, task, ["y", "x"]) == expected


@pytest.mark.parametrize(
    ("task", "sample", "words"),
    [
        ("causal_lm", torch.arange(6), "has 5 input tokens, but model.sequence is 4"),
        ("causal_lm", dict(input_ids=[[1, 2]]), "with no batch dimension"),
        ("causal_lm", dict(tokens=[1, 2], labels=[2, 3]), "may or may not be shifted"),
        ("causal_lm", dict(input_ids=[1, 2], labels=[2]), "needs as many of each"),
        ("causal_lm", dict(input_ids=[1, 2, 3], attention_mask=[1, 0, 1]), "not one run of ones"),
        ("causal_lm", dict(input_ids=[1, 2], completion_mask=[0, 1]), 'has "completion_mask", which'),
        ("masked_lm", dict(input_ids=[1, 2]), 'has no "targets" or "labels"'),
        ("sequence_classification", dict(input_ids=[1, 2], token_type_ids=[0, 1], label=0), "token_type_ids"),
        ("image_classification", (torch.ones(1), -1), "classes count from 0"),
        ("image_classification", ("cat.png", 1), 'the type str for "images"'),
        ("image_classification", torch.ones(1), r"the model reads \(images, labels\)"),
        ("custom", dict(x=1, z=2), 'has no "y", which the model reads; its other keys are x, z'),
    ],
)
def test_a_sample_that_would_train_on_something_else_is_refused(task, sample, words):
    with pytest.raises(Refusal, match=words):
        fields_of(sample, task, ["y", "x"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent_module:data", "has no module absent_module"),
        ("lookup_cases:absent", "lookup_cases.py has no 'absent'"),
        ("lookup_cases:Stream", "not map-style"),
        ("lookup_cases:loader", "is a DataLoader"),
        ("random:data", "already has the name random"),
    ],
)
def test_a_name_that_is_no_map_style_dataset_is_refused(tmp_path, monkeypatch, name, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "lookup_cases", raising=False)
    (tmp_path / "random.py").write_text("data = [1]")
    (tmp_path / "lookup_cases.py").write_text(
        "from torch.utils.data import *\nclass Stream(IterableDataset): __iter__ = list\n"
        "loader = DataLoader([1])"
    )
    with pytest.raises(Refusal, match=words):
        find_dataset(name, str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(data__train="my_data.py"), 'it must be "module:name"'),
        (dict(data__train="['a:b', 'a:c']"), "it must name one Python dataset"),
        (dict(data__augment=False), "applies only to formats other than Python datasets"),
        (dict(data__python="./absent"), "absent cannot be run: No such file"),
        (dict(data__python="./bare"), "cannot import torch (No module named 'torch'). Set data.python"),
    ],
)
def test_a_bad_name_or_interpreter_is_bad_input(images, settings, words):
    (images.folder / "bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (images.folder / "bare").chmod(0o755)
    assert words in images.run(status=2, **settings).stderr


@pytest.fixture
def own_processes(images, monkeypatch):
    """The program has to find the package by itself. Afterwards, nothing of the workers may be left."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(images.folder)
    seen = []
    # Process ids are reused, so a file may be that of a process which was killed long ago.
    earlier = set(Path("/dev/shm").iterdir())

    def list_workers():
        seen.extend(python_processes(images.folder))
        return seen

    yield list_workers
    wait_until(lambda: not python_processes(images.folder), "the workers to end", 30)
    assert {file for process in seen for file in Path("/dev/shm").glob(f"*_{process}_*")} <= earlier


def test_workers_open_slowly_print_outlast_a_signal_to_all_and_end_with_their_ranks(images, own_processes):
    """The ranks agree on the data only if both construct the same."""
    command = images.command(via="launch", ranks=2, train__steps=10**9, output__print_every=1)
    command[2:2] = ["--stuck-timeout", "2s"]
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, env=os.environ | {"SECONDS_TO_OPEN": "3"}, **options) as process:
        try:
            printed = read_until(process, "step 1/")
            assert len(own_processes()) == 2 * (2 + 2)
            signal_all(own_processes(), signal.SIGTERM)
            trained = len(images.events("step"))
            read_until(process, f"step {trained + 3}/")
            process.terminate()
            process.communicate()
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert "a line at import" in printed and "a line for each sample" in printed
    assert images.kept()[-1] == images.steps("step")[-1]


def test_a_killed_ranks_server_ends_even_while_it_constructs_a_dataset(images, own_processes, monkeypatch):
    monkeypatch.setenv("SECONDS_TO_OPEN", "1000")
    with images.start(data__python=sys.executable) as process:
        read_until(process, "a line at import")
        assert len(own_processes()) == 2
        process.kill()


@long_test
def test_ranks_under_mpirun_train_as_one_does_and_prints_stay_out_of_shown_samples(images, own_processes):
    images.run(via="mpirun", ranks=2)
    images.assert_equals_unbroken()
    assert len(images.samples(2)) == 2


@long_test
def test_a_job_with_a_python_dataset_passes_verify(images, own_processes):
    run([*images.command("verify"), "-n", "2", "--trials", "1"])
