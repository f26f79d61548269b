"""Users' own modules in the engine: they train as in PyTorch, under any plan."""

import braid
import pytest
import torch
from conftest import IS_LONG, long_case
from job_modules import PLAIN_SGD, assert_same_state, export_run, take_sgd_step, use_model
from safetensors.torch import load_file
from torch import nn
from user_modules import Encoder, LanguageModel, Matcher, PlainEncoder, Recurrent, ResNet, Translator, UNet

DATASET = """\
import pathlib, torch
data = torch.load(pathlib.Path(__file__).with_name("samples.pt"))
samples = torch.utils.data.TensorDataset(*data.values())
"""


def use_module(job, module, samples):
    """Returns the samples."""
    data = {name: x.double() if x.is_floating_point() else x for name, x in module.data(samples).items()}
    braid.export(module, data, job.folder / "model")
    torch.save(data, job.folder / "samples.pt")
    (job.folder / "own_data.py").write_text(DATASET)
    has_groups = any(isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) for each in module.modules())
    table = 'format = "python"\ntrain = "own_data:samples"\nworkers = 1'
    use_model(job, "model", data=table, model="norm_group = 4" if has_groups else "")
    return data


def without_dropout(module):
    for each in module.modules():
        if isinstance(each, nn.Dropout | nn.Dropout2d):
            each.p = 0
        elif isinstance(each, nn.MultiheadAttention):
            each.dropout = 0
    return module


@pytest.mark.parametrize(
    "kind", [Recurrent, *map(long_case, [ResNet, UNet, Encoder, PlainEncoder, Translator, Matcher])]
)
def test_a_step_is_pytorchs(job, kind):
    torch.manual_seed(0)
    module = without_dropout(kind().double())
    data = use_module(job, module, 4)
    job.run(**PLAIN_SGD)

    loss = module(**data).mean()
    take_sgd_step(module, loss)
    assert job.losses()[0] == pytest.approx(loss.item(), rel=1e-9)
    expected = {name: x * ("num_batches" not in name) for name, x in module.state_dict().items()}
    assert_same_state(load_file(export_run(job) / "model.safetensors"), expected)


QUICK = [(ResNet, 2), (Encoder, 3)]
KINDS = [ResNet, UNet, Encoder, PlainEncoder, Translator, Recurrent, Matcher]
REST = [(kind, ranks) for kind in KINDS for ranks in range(1, 7) if (kind, ranks) not in QUICK]


@pytest.mark.parametrize("kind, ranks", [*QUICK, *(long_case(*case) for case in REST)])
def test_the_result_does_not_depend_on_the_plan(job, kind, ranks):
    torch.manual_seed(0)
    use_module(job, kind(), 40)
    printed = job.run(f"verify -n {ranks} --trials {4 if IS_LONG else 2}", train__batch=12).stdout
    assert "Verified" in printed


@pytest.mark.parametrize("ranks", [long_case(ranks) for ranks in range(1, 7)])
def test_a_written_out_language_model_does_not_either(job, ranks):
    braid.export(LanguageModel(), {"ids": torch.randint(260, (2, 9))}, job.folder / "model", task="causal_lm")
    use_model(job, "model")
    assert "Verified" in job.run(f"verify -n {ranks}", train__batch=7).stdout
