"""What the exporter refuses, and what it makes of a module.

Each export also checks its own loss and gradients.
"""

import copy
import inspect
import json
import math
import random
import re

import braid
import numpy
import pytest
import torch
from braid.exporter.details import Details
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from user_modules import Encoder, LanguageModel, Matcher, PlainEncoder, Recurrent, ResNet, UNet


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


class Around(nn.Module):
    """Two layers, with a function of the test's between them."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), Step(function), nn.Linear(8, 1))
        # Zeros must not hide from the checks what comes before them.
        nn.init.zeros_(self.body[2].weight)

    def forward(self, x):
        return self.body(x).square().flatten(1).sum(1)


def export_around(function, folder):
    return braid.export(Around(function), {"x": torch.randn(1, 6, 4)}, folder / "model")


def operators(report, block):
    (found,) = (each for each in report.graph["blocks"] if each["name"] == block)
    return [node["op"] for node in found["nodes"] if node["op"] != "braid.item"]


def arguments(report, op):
    return [node["args"] for block in report.graph["blocks"] for node in block["nodes"] if node["op"] == op]


def branch_on_value(self, x):
    return x if x.sum() > 0 else -x


def select_by_value(self, x):
    return x * x[x > 0].numel()


def scale_by_item(self, x):
    return x * x[0, 0, 0].item()


def transform(self, x):
    return torch.fft.rfft(x, 14).abs()


def gamma_function(self, x):
    return torch.special.gammainc(x.abs(), x.abs().detach())


def center_on_batch(self, x):
    return x - 1e-4 * x.mean(0)


def pair_with_neighbour(self, x):
    return x + x.roll(1, 0)


def divide_by_batch(self, x):
    return x / x.shape[0]


def loop_over_samples(self, x):
    return torch.stack([row.tanh() for row in x])


def branch_on_batch(self, x):
    return x.tanh() if x.shape[0] < 16 else x


def add_noise(self, x):
    return x + torch.randn_like(x)


def drop_path(self, x):
    return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.9)


def scale_by_python(self, x):
    return x * random.random()


def scale_by_numpy(self, x):
    return x * numpy.random.rand() if self.training else x


def count_calls(self, x):
    return x * self.seen.add_(1)


def count_in_python(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def scale_by_largest(self, x):
    return x / x.abs().max().clamp_min(1000)


def map_rows(self, x):
    return torch.vmap(torch.sin)(x)


CONTROL_FLOW = "depends on the values in a tensor", "torch.where"
MIXING = "depends on the other samples", 'reduction="none"'
RANDOMNESS = "not keyed by the sample", "Use dropout"
BATCH_SIZE = "depends on the number of samples", "x.shape[0]"


@pytest.mark.parametrize(
    "function, words",
    [
        (branch_on_value, CONTROL_FLOW),
        (select_by_value, CONTROL_FLOW),
        (scale_by_item, CONTROL_FLOW),
        (transform, ("aten.fft_rfft", "operators.txt")),
        (gamma_function, ("aten.special_gammainc", "operators.txt")),
        (center_on_batch, MIXING),
        (pair_with_neighbour, MIXING),
        (divide_by_batch, MIXING),
        (loop_over_samples, BATCH_SIZE),
        (branch_on_batch, BATCH_SIZE),
        (add_noise, RANDOMNESS),
        (drop_path, RANDOMNESS),
        (scale_by_python, RANDOMNESS),
        (scale_by_numpy, RANDOMNESS),
        (count_calls, ("changes a buffer", "local tensor")),
        (count_in_python, ("changes an attribute", "local tensor")),
        (scale_by_largest, MIXING),
        (map_rows, ("torch.vmap", "broadcasting")),
    ],
)
def test_a_refusal_has_the_cause_the_submodule_the_line_and_a_way_forward(function, words, tmp_path):
    with pytest.raises(braid.ExportError) as refusal:
        export_around(function, tmp_path)
    lines, first = inspect.getsourcelines(function)
    for text in (*words, "the submodule body.1,", f"{__file__}:{first + 1}\n", lines[1].strip()):
        assert text in str(refusal.value)
    assert not (tmp_path / "model").exists()


def test_a_mean_over_the_batch_is_refused_at_its_line(tmp_path):
    class Mean(nn.Linear):
        def forward(self, x, y):
            return functional.cross_entropy(super().forward(x), y)

    sample = {"x": torch.randn(2, 4), "y": torch.tensor([0, 2])}
    with pytest.raises(braid.ExportError, match=r"(?s)other samples.*own forward.*functional.cross_entropy"):
        braid.export(Mean(4, 3), sample, tmp_path)


def test_a_refused_module_keeps_its_weights_and_attributes(tmp_path):
    class Clamped(nn.Linear):
        def forward(self, x):
            self.last = self.weight.data.clamp_(0)
            return super().forward(x).sum(1)

    module = Clamped(4, 30)
    before = module.weight.clone()
    with pytest.raises(braid.ExportError, match="changes the parameter weight"):
        braid.export(module, {"x": torch.randn(2, 4)}, tmp_path)
    assert torch.equal(module.weight, before) and not hasattr(module, "last")


class Denoiser(nn.Linear):
    def forward(self, noisy, clean, step):
        return (super().forward(noisy) + step[:, None] * self.bias - clean) ** 2


def test_fields_are_in_the_order_of_forward_and_integers_are_not_rounded(tmp_path):
    sample = {"step": torch.tensor([3, 999]), "clean": torch.randn(2, 1), "noisy": torch.randn(2, 4)}
    report = braid.export(Denoiser(4, 1), sample, tmp_path)
    assert [each["name"] for each in report.graph["fields"]] == ["noisy", "clean", "step"]
    nodes = report.graph["blocks"][0]["nodes"]
    (product,) = arguments(report, "aten.mul.Tensor")
    assert nodes[product["other"]["value"]]["args"]["dtype"] == {"dtype": "wide"}


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_model_that_bf16_would_change_needs_fp32(offset, tmp_path):
    module = OneAttention(lambda ahead: hidden_unless(ahead <= 0))
    module.output.bias.data = torch.linspace(0, 3, 20) + offset
    assert export_attention(module, tmp_path).graph["needs_fp32"] == (offset > 0)


@pytest.mark.parametrize("pools_padding", [False, True])
def test_a_causal_mask_stands_for_one_with_padding_only_if_the_padding_is_ignored(pools_padding, tmp_path):
    class Classifier(OneAttention):
        def forward(self, ids, length):
            is_real = torch.arange(ids.shape[1]) < length[:, None]
            self.offsets = lambda ahead: hidden_unless((ahead <= 0) & is_real[:, None, None])
            logits = super().forward(ids)
            return logits.mean(1) if pools_padding else logits[:, 0]

    sample = {"ids": torch.randint(20, (1, 6)), "length": torch.tensor([6])}
    details = Details(max_positions=20)
    report = braid.export(Classifier(None), sample, tmp_path, task="sequence_classification", details=details)
    assert bool(arguments(report, "braid.attention")) != pools_padding


def test_a_graph_that_differs_from_its_module_is_refused(tmp_path):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: -gradient)

    with pytest.raises(braid.ExportError, match=r"gives body\.0\.bias another gradient"):
        export_around(lambda self, x: Reversed.apply(x), tmp_path)
    with pytest.raises(braid.ExportError, match="the module in eval mode"):
        export_around(lambda self, x: 2 * x if self.training else x, tmp_path)


@pytest.mark.parametrize(
    "sample, task, words",
    [
        (torch.ones(2, 4), "custom", "Pass a dict of tensors"),
        ({"input": [1.0]}, "custom", "the sample's 'input' is [1.0]"),
        ({"input": torch.ones(2, 4), "y": torch.ones(3)}, "custom", "differ in their first dimension"),
        ({"x": torch.ones(2, 4)}, "custom", "unexpected keyword argument 'x'"),
        ({"input": torch.ones(2, 4)}, "custom", "returns [samples, 3]"),
        ({"input": torch.ones(2, 4)}, "regression", "no task 'regression'"),
        ({"x": torch.ones(2, 4), "y": torch.ones(2)}, "image_classification", "Leave the targets out"),
    ],
)
def test_a_sample_that_does_not_suit_the_module_is_refused(sample, task, words, tmp_path):
    with pytest.raises(braid.ExportError, match=re.escape(words)):
        braid.export(nn.Linear(4, 3), sample, tmp_path, task=task)


def test_an_export_keeps_another_models_weights(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("trained for a month")
    with pytest.raises(braid.ExportError, match="another model's"):
        export_around(lambda self, x: x, tmp_path)
    assert (tmp_path / "model/model.safetensors").read_text() == "trained for a month"


def test_an_export_leaves_the_module_as_it_was_and_stores_its_values(tmp_path):
    module, sample = ResNet().bfloat16().eval(), ResNet.data(2)
    module.stem[0].weight.grad = gradient = torch.ones_like(module.stem[0].weight)
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    report = braid.export(module, sample, tmp_path)

    stored = load_file(tmp_path / "model.safetensors") | load_file(tmp_path / "constants.safetensors")
    for state in (module.state_dict(), stored):
        torch.testing.assert_close(dict(state), dict(before), rtol=0, atol=0)
    assert module.stem[0].weight.grad is gradient and module.head[4].weight.grad is None
    assert not any(each.training for each in module.modules())
    assert torch.equal(torch.get_rng_state(), generator)
    assert json.loads((tmp_path / "graph.json").read_text())["name"] == "ResNet"
    layers = ["convolution", "batch_norm", "convolution", "batch_norm", "add", "activation"]
    assert operators(report, "stage1.1") == [f"braid.{name}" for name in layers]


def test_a_written_out_transformer_becomes_the_fused_layers(tmp_path):
    report = braid.export(LanguageModel(), {"ids": torch.randint(260, (2, 9))}, tmp_path, task="causal_lm")
    assert [block["name"] for block in report.graph["blocks"]] == [
        "embedding",
        "layers.0",
        "layers.1",
        "head",
    ]
    layers = [
        "add_norm",
        "linear",
        "attention",
        "linear",
        "add_norm",
        "linear",
        "activation",
        "linear",
        "dropout",
    ]
    assert operators(report, "layers.1") == [f"braid.{name}" for name in layers]
    assert operators(report, "head") == ["braid.predict_tokens"]
    assert report.graph["packs"] and report.positions == (1, 32) and report.split_share == 1
    assert "is split by head" in str(report) and "are packed" in str(report)


@pytest.mark.parametrize("module", [Encoder, PlainEncoder])
def test_all_of_pytorchs_transformer_layer_is_split(module, tmp_path):
    report = braid.export(module(), module.data(2), tmp_path)
    assert [each["name"] for each in report.graph["replicated"]] == ["head"]
    assert len({block["kind"] for block in report.graph["blocks"][1:3]}) == 1
    assert bool(arguments(report, "braid.attention")) == (module is PlainEncoder)


def test_attention_is_found_in_einsum(tmp_path):
    report = braid.export(Matcher(), Matcher.data(1), tmp_path)
    (attention,) = arguments(report, "braid.attention")
    assert (attention["heads"], attention["scale"], attention["rate"]) == (3, 0.5, 0.1)
    assert [each["blank"] for each in report.graph["fields"]] == [1, 1]


def test_the_report_says_why_a_layer_is_replicated(tmp_path):
    report = str(braid.export(UNet(), UNet.data(1), tmp_path))
    assert "middle is split by channel" in report
    assert "enlarge is replicated, because Braid has no parallel form of this conv_transpose2d" in report
    report = braid.export(Recurrent(), Recurrent.data(1), tmp_path)
    roles = {each["name"]: each["role"] for each in report.graph["parameters"]}
    assert (roles["teacher.0.weight"], roles["mlp.0.weight"]) == ("frozen", "trained")
    assert "frozen is replicated, because slice_scatter needs all of its features" in str(report)


class OneAttention(nn.Module):
    def __init__(self, offsets, after=lambda x: x):
        super().__init__()
        self.offsets, self.after = offsets, after
        self.tokens, self.qkv, self.output = nn.Embedding(20, 8), nn.Linear(8, 24), nn.Linear(8, 20)

    def forward(self, ids):
        q, k, v = self.qkv(self.tokens(ids)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        places = torch.arange(ids.shape[1])
        weights = (q @ k.mT / 2 + self.offsets(places - places[:, None])).softmax(-1)
        return self.output(self.after((weights @ v).transpose(1, 2).flatten(2)))


def hidden_unless(is_visible):
    return torch.where(is_visible, 0.0, -math.inf)


def export_attention(module, folder):
    sample = {"ids": torch.randint(20, (2, 5))}
    return braid.export(module, sample, folder, task="causal_lm", details=Details(max_positions=300))


@pytest.mark.parametrize(
    "offsets, expected",
    [
        # Each of these differs from a causal mask only beyond the sample's length.
        (lambda ahead: hidden_unless((ahead <= 0) & (ahead > -200)), {"window": 200, "slopes": []}),
        (lambda ahead: hidden_unless((ahead <= 0) & (ahead != -150)), None),
        (lambda ahead: hidden_unless(ahead <= 0) + (ahead < -100), None),
        (
            lambda ahead: hidden_unless(ahead <= 0) + ahead * torch.tensor([0.5, 0.25])[:, None, None],
            {"window": 0, "slopes": [0.5, 0.25]},
        ),
    ],
)
def test_a_mask_is_recognised_at_the_longest_length(offsets, expected, tmp_path):
    report = export_attention(OneAttention(offsets), tmp_path)
    found = [
        {key: each[key] for key in ("window", "slopes")} for each in arguments(report, "braid.attention")
    ]
    assert found == ([expected] if expected else [])
    assert report.graph["packs"] == bool(expected)


@pytest.mark.parametrize(
    "after",
    [
        lambda x: x.cumsum(1),
        lambda x: x * functional.dropout(torch.ones(len(x), 1, 1), 0.1),
        lambda x: x * (x.shape[1] // 100 + 1),
    ],
)
def test_samples_are_not_packed_if_tokens_meet_outside_attention(after, tmp_path):
    report = export_attention(OneAttention(lambda ahead: hidden_unless(ahead <= 0), after), tmp_path)
    assert arguments(report, "braid.attention") and not report.graph["packs"]


def test_a_length_is_limited_to_those_that_take_the_traced_path(tmp_path):
    module = OneAttention(lambda ahead: hidden_unless(ahead <= 0), lambda x: x if x.shape[1] < 40 else -x)
    assert export_attention(module, tmp_path).positions == (1, 39)


@pytest.mark.parametrize(
    "function, kinds",
    [
        (lambda self, x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), ["gelu"]),
        (lambda self, x: x.clamp_min(1e-12), []),
        (lambda self, x: x.clamp(0, 1000), []),
        (lambda self, x: x * torch.sigmoid(1.702 * x), []),
    ],
)
def test_an_activation_is_recognised_by_its_values(function, kinds, tmp_path):
    assert [
        each["kind"] for each in arguments(export_around(function, tmp_path), "braid.activation")
    ] == kinds


VIEWS = [
    lambda x: x[:, 1:],
    lambda x: x[..., ::2],
    lambda x: x.transpose(1, -1),
    lambda x: x.unsqueeze(1),
    lambda x: x.narrow(-1, 0, (x.shape[-1] + 1) // 2),
    lambda x: x.movedim(1, -1),
    lambda x: x.select(-1, -1).unsqueeze(-1),
]
WRITES = [
    lambda x, y: x.mul_(1.5),
    lambda x, y: x.add_(y.view(-1, *[1] * (x.dim() - 1))),
    lambda x, y: x.zero_(),
    lambda x, y: x.copy_(y.view(-1, *[1] * (x.dim() - 1))),
    lambda x, y: x.masked_fill_(x > 0, 0.25),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_through_views_give_the_modules_loss_and_gradients(seed, tmp_path):
    choices = random.Random(seed)
    steps = [(choices.sample(VIEWS, 2), choices.choice(WRITES)) for _ in range(3)]

    def function(self, x):
        other, x, views = x.sum((1, 2)).sin(), x.clone(), []
        for (first, second), write in steps:
            views.append(second(first(x)))
            write(views[-1], other)
        return x + sum(view.flatten(1).sum(1) for view in views).view(-1, 1, 1)

    ops = {
        node["op"] for block in export_around(function, tmp_path).graph["blocks"] for node in block["nodes"]
    }
    assert not any(op.split(".")[1].endswith("_") for op in ops)
