"""Small modules as users write them, with the kinds of tensor that a job must carry there and back."""

import json

import torch
from braid.exporter.details import Details
from braid.exporter.export import export
from conftest import BRAID, run
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

POSITIONS = 24
#: One step of these settings subtracts half of each gradient.
PLAIN_SGD = dict(optimizer="{type='sgd', lr=0.5}", train__clip=0, train__steps=1)


class Transposed(nn.Module):
    """A linear layer as transformers' Conv1D stores it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 4)
        self.bias = nn.Parameter(torch.randn(outputs) / 4)

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)


class DecoderLayer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.qkv = Transposed(12, 36)
        self.out = nn.Linear(12, 12)
        self.up = nn.Linear(12, 20)
        self.down = nn.Linear(20, 12)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (3, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).split(12, -1)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.down(functional.gelu(self.up(x)))


class Decoder(nn.Module):
    """Of bytes. If it `sums`, it cannot be packed, and its logits are not a linear layer's."""

    def __init__(self, dropout=0.0, sums=False):
        super().__init__()
        torch.manual_seed(0)
        self.sums = sums
        self.embedding = nn.Embedding(256, 12)
        self.positions = nn.Embedding(POSITIONS, 12)
        self.layers = nn.ModuleList(DecoderLayer(dropout) for _ in range(2))
        self.head = nn.Linear(12, 256, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions(torch.arange(tokens.size(1)))
        if self.sums:
            x = x.cumsum(1) / 4
        for layer in self.layers:
            x = layer(x)
        return self.head(x).clamp(max=9) if self.sums else self.head(x)

    def export(self, folder):
        sample = {"tokens": torch.randint(256, (2, 9))}
        export(self, sample, folder, task="causal_lm", details=Details(max_positions=POSITIONS))
        return folder

    def loss(self, batch):
        return functional.cross_entropy(self(batch["tokens"]).flatten(0, 1), batch["targets"].flatten())


class Classifier(nn.Module):
    """Of images that are neither square nor in colour."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(2, 9, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(9, momentum=0.3)
        self.second = nn.Conv2d(9, 4, 3, padding=1, bias=False)
        self.offset = nn.Parameter(torch.randn(1, 1, 4))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.fixed = nn.Parameter(torch.randn(4), requires_grad=False)
        self.unused = nn.Linear(2, 3)
        self.register_buffer("table", torch.arange(3) % 2 == 0)
        self.register_buffer("scale", torch.rand(4))
        self.hidden = nn.Linear(4, 11)
        self.fc = nn.Linear(11, 5)

    def forward(self, images):
        x = self.second(functional.relu(self.norm(self.first(images)))).flatten(2).transpose(1, 2)
        x = (x + self.offset).mean(1) * self.scale + self.fixed
        return self.fc(torch.tanh(self.hidden(x * self.gain)))

    def export(self, folder):
        images = torch.randn(4, 2, 5, 7, dtype=self.gain.dtype)
        export(self, {"images": images}, folder, task="image_classification")
        return folder

    def loss(self, batch):
        return functional.cross_entropy(self(batch["images"].view(-1, 2, 5, 7)), batch["labels"].flatten())


def use_model(job, folder, data='format = "text"\ntrain = "corpus.txt"', model="sequence = 10"):
    """Rewrites the job file. A step has four samples."""
    job.file.write_text(
        f'[model]\nfrom = "{folder}"\n{model}\n[data]\n{data}\n'
        '[train]\nsteps = 2\nbatch = 4\nprecision = "fp64"\n[output]\ndir = "out"\n'
    )


def use_classifier(job, folder):
    use_model(job, folder, data='format = "synthetic"\nsamples = 16', model="norm_group = 4")


def first_batch(job, **settings):
    """Real numbers are fp32 in the data, and fp64 in the job."""
    samples = job.samples(4, **settings)
    batch = {name: torch.tensor([sample[name] for sample in samples]) for name in samples[0]}
    return {name: field.double() if field.is_floating_point() else field for name, field in batch.items()}


def take_sgd_step(module, loss):
    loss.backward()
    torch.optim.SGD([weight for weight in module.parameters() if weight.grad is not None], lr=0.5).step()


def export_run(job, name="export", *flags):
    run([BRAID, "checkpoint", "export", job.folder / "out", job.folder / name, *flags])
    return job.folder / name


def load_export(module, folder):
    module.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    return module


def assert_same_state(ours, theirs, tolerance=1e-9):
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        torch.testing.assert_close(ours[name], wanted, rtol=tolerance, atol=tolerance, msg=name)


def evaluate(job, *flags, **settings):
    return json.loads(run([*job.command("eval", **settings), "--json", *flags]).stdout)["loss"]
