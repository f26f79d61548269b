"""Both forms of WideResNet against PyTorch's own layers."""

import copy

import pytest
import torch
from hub import assert_close, export, first_samples
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, max_pool2d, relu

GROUP, BATCH, STEPS = 3, 8, 3


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1):
        super().__init__()
        self.conv, self.norm = convolution(inputs, outputs, size, stride), nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


class Basic(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.first, self.second = ConvNorm(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x):
        active = relu(self.norm(x))
        return self.second(relu(self.first(active))) + (self.shortcut(active) if self.shortcut else x)


class Bottleneck(nn.Module):
    def __init__(self, inputs, inner, outputs, stride):
        super().__init__()
        self.first, self.second = ConvNorm(inputs, inner, 1), ConvNorm(inner, inner, 3, stride)
        self.third = ConvNorm(inner, outputs, 1)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return relu(self.third(relu(self.second(relu(self.first(x))))) + self.shortcut(x))


class CifarForm(nn.Module):
    keys = "depth=16, width=2"

    def __init__(self):
        super().__init__()
        self.stem = nn.ModuleDict(dict(conv=convolution(3, 16, 3)))
        shapes = [(16, 32, 1), (32, 64, 2), (64, 128, 2)]
        self.stage = nn.Sequential(
            *(nn.Sequential(Basic(a, b, stride), Basic(b, b, 1)) for a, b, stride in shapes)
        )
        self.head = nn.ModuleDict(dict(norm=nn.BatchNorm2d(128), output=nn.Linear(128, 10)))

    def forward(self, x):
        return self.head.output(relu(self.head.norm(self.stage(self.stem.conv(x)))).mean((2, 3)))


class LargeForm(nn.Module):
    keys = "stages=[2, 1], width=7, image_size=32"

    def __init__(self):
        super().__init__()
        self.stem = ConvNorm(3, 64, 7, 2)
        first = nn.Sequential(Bottleneck(64, 7, 256, 1), Bottleneck(256, 7, 256, 1))
        self.stage = nn.Sequential(first, nn.Sequential(Bottleneck(256, 14, 512, 2)))
        self.head = nn.ModuleDict(dict(output=nn.Linear(512, 10)))

    def forward(self, x):
        return self.head.output(self.stage(max_pool2d(relu(self.stem(x)), 3, 2, 1)).mean((2, 3)))


def train_step(model, images, labels):
    """Each group runs by itself from the same running statistics, which then take the groups' mean."""
    start = {name: buffer for name, buffer in model.named_buffers() if "running" in name}
    moved = [copy.deepcopy(start) for _ in images.split(GROUP)]
    logits = [
        torch.func.functional_call(model, own, group)
        for own, group in zip(moved, images.split(GROUP), strict=True)
    ]
    loss = cross_entropy(torch.cat(logits), labels)
    model.zero_grad()
    loss.backward()
    for name, buffer in start.items():
        buffer.copy_(torch.stack([own[name] for own in moved]).mean(0))
    return loss.item()


@pytest.mark.parametrize(
    ("form", "precision", "tolerance"),
    [(CifarForm, "fp64", 1e-9), (LargeForm, "fp64", 1e-9), (CifarForm, "fp32", 1e-4)],
)
def test_training_statistics_and_accuracy_equal_pytorch(job, form, precision, tolerance):
    records = torch.randint(256, (40, 3073), dtype=torch.uint8, generator=torch.manual_seed(0))
    records[:, 0] %= 10
    (job.folder / "images.bin").write_bytes(records.numpy().tobytes())
    settings = dict(
        model=f"{{family='wideresnet', {form.keys}, classes=10, norm_group={GROUP}}}",
        data="{format='cifar10', train='images.bin', validation='images.bin'}",
        train=f"{{steps={STEPS}, batch={BATCH}, precision='{precision}', clip=0}}",
        optimizer="{type='sgd', lr=0}",
        checkpoint="{}",
    )
    job.run(**settings, train__steps=1)
    initial = load_file(export(job, "initial", "--precision", "fp64") / "model.safetensors")
    (job.folder / "out").rename(job.folder / "first")
    rate = 0.02 if precision == "fp64" else 1e-4  # In fp32, a ReLU near zero soon goes either way.
    job.run(**settings, optimizer__lr=rate)

    model = form().double()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(initial[name])
    samples = first_samples(job, STEPS * BATCH, **settings)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    batches = zip(samples["images"].double().split(BATCH), samples["labels"].split(BATCH), strict=True)
    for event, batch in zip(job.events("step"), batches, strict=True):
        assert event["loss"] == pytest.approx(train_step(model, *batch), rel=tolerance)
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        assert event["grad_norm"] == pytest.approx(norm.item(), rel=tolerance)
        optimizer.step()
    ours = load_file(export(job, "final", "--precision", "fp64") / "model.safetensors")
    theirs = {name: value for name, value in model.state_dict().items() if "num_batches" not in name}
    assert ours.keys() == theirs.keys()
    assert_close(ours, theirs, tolerance)

    held_out = first_samples(job, 40, **settings, data__augment=False, data__shuffle=False)
    logits = model.eval()(held_out["images"].double())
    (evaluation,) = job.events("eval")
    assert evaluation["loss"] == pytest.approx(
        cross_entropy(logits, held_out["labels"]).item(), rel=tolerance
    )
    hits = (logits.argmax(1) == held_out["labels"]).sum().item()
    assert 0 < hits < 40, "the comparison needs both right and wrong predictions"
    assert evaluation["accuracy"] == hits / 40
