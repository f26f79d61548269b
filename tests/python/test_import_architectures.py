"""Imported transformers models, in the engine: their gradients, their splits, and every plan."""

import functools
import json
import math
import re
import shutil

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, IMAGE_SIZE, save_model
from braid.__main__ import main
from conftest import fail_or_skip_download, long_case, long_test
from huggingface_hub import snapshot_download
from models.hub import ONE_RANK, assert_close, export, first_samples

SEQUENCE, BATCH = 21, 3
ALWAYS = ["gpt_neox", "falcon", "bloom", "olmo2", "starcoder2", "distilbert", "vit"]
CASES = [name if name in ALWAYS else long_case(name) for name in ARCHITECTURES]
# These loop over positions.
FIXED_LENGTH = ["mamba"]
# These have layers that stay replicated: shared keys or weights, experts, scans, convolutions and the like.
PARTLY_SPLIT = {"falcon-multi-query", "mamba", "mixtral", "gpt_oss", "albert", "deberta_v2"}
PARTLY_SPLIT |= {"swin", "convnext", "resnet"}


def run_import(source, folder, *flags):
    assert main(["import", str(source), str(folder), *flags]) == 0
    return folder


def graph_of(folder):
    return json.loads((folder / "graph.json").read_text())


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """Gives the folders of a tiny model and of its import, which tests share."""

    @functools.cache
    def folders(name, dropout=0.0):
        source = save_model(name, tmp_path_factory.mktemp(name), dropout)
        flags = ["--sequence", str(SEQUENCE)] if name in FIXED_LENGTH else []
        return source, run_import(source, source / "imported", *flags)

    return folders


def write_data(job, task, count, letters=(40, 9, 14)):
    """Texts of several lengths, so that batches have padding, or CIFAR's kind of images. Returns [data]."""
    if task == "image_classification":
        shape = (count, 1 + 3 * IMAGE_SIZE**2)
        records = torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))
        records[:, 0] %= 10
        (job.folder / "images.bin").write_bytes(records.numpy().tobytes())
        return "{format='cifar10', train='images.bin', shuffle=false}"
    corpus = " ".join(job.corpus.read_text().split())
    texts = [corpus[50 * index :][: letters[index % 3]] for index in range(count)]
    record = {
        "causal_lm": lambda index, text: dict(prompt=text[:4], completion=text[4:]),
        "masked_lm": lambda index, text: dict(text=text),
        "sequence_classification": lambda index, text: dict(text=text, label=index % 3),
    }[task]
    lines = [json.dumps(record(index, text)) + "\n" for index, text in enumerate(texts)]
    (job.folder / "records.jsonl").write_text("".join(lines))
    packing = ", pack=false" if task == "masked_lm" else ""
    return f"{{format='jsonl', train='records.jsonl', shuffle=false{packing}}}"


def model_table(folder, norm_group):
    graph = graph_of(folder)
    keys = [f"from='{folder}'"]
    if graph["task"] != "image_classification":
        keys.append(f"sequence={SEQUENCE}")
    if any(parameter.get("role") == "statistic" for parameter in graph["parameters"]):
        keys.append(f"norm_group={norm_group}")
    return f"{{{', '.join(keys)}}}"


def load(folder, precision):
    """With no tensor missing or left over. Only transformers' eager attention applies a soft cap."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        folder,
        dtype={"fp32": torch.float32, "fp64": torch.float64}[precision],
        attn_implementation="eager" if getattr(config, "attn_logit_softcapping", None) else None,
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.train()


def loss_of(model, batch):
    """From the inputs that transformers' users give. The softmax is in fp64, as in `hub.loss_of`."""
    if "images" in batch:
        logits = model(pixel_values=batch["images"].float()).logits
    elif "length" in batch:
        mask = torch.arange(batch["tokens"].size(1)) < batch["length"][:, None]
        logits = model(input_ids=batch["tokens"], attention_mask=mask.long()).logits
    else:
        logits = model(input_ids=batch["tokens"]).logits
    labels = (
        batch["labels"] if "labels" in batch else batch["targets"].masked_fill(batch["targets"] < 0, -100)
    )
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).double(), labels.flatten())


def gradients_of(model, batch):
    """And the loss."""
    loss = loss_of(model, batch)
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return dict(zip(names, gradients, strict=True)), loss.item()


def compare_with_transformers(job, source, folder, data, precision="fp32", tolerance=1e-4, batch=None):
    """One step of plain SGD, at so large a rate that each exported weight shows its gradient alone."""
    rate = 2**16
    settings = ONE_RANK | dict(
        model=model_table(folder, BATCH),
        data=data,
        train=f"{{steps=1, batch={BATCH}, precision='{precision}', clip=0}}",
        parallel__micro_batch=BATCH,
        checkpoint="{}",
    )
    batch = batch or first_samples(job, BATCH, **settings)
    job.run(**settings, optimizer=f"{{type='sgd', lr={rate}}}")
    after = load(export(job, "export", "--precision", precision), precision)

    model = load(source, precision)
    theirs, loss = gradients_of(model, batch)
    assert job.events("step")[0]["loss"] == pytest.approx(loss, rel=1e-4)
    with torch.no_grad():
        ours = {
            name: (weight - after.get_parameter(name)) / rate for name, weight in model.named_parameters()
        }
        worst = assert_close(ours, theirs, tolerance)
        # With the same weights, the export's config must describe the same model.
        after.load_state_dict(model.state_dict())
        assert loss_of(after, batch).item() == pytest.approx(loss, rel=1e-6)
    for large in ("out", "export"):
        shutil.rmtree(job.folder / large)
    return worst


def split_share(graph):
    """Of the weights in numbered submodules, which are the layers."""
    layers = [each for each in graph["parameters"] if re.search(r"\.\d+\.", each["name"])]
    split = [each for each in layers if each.get("split") is not None]
    return sum(math.prod(each["shape"]) for each in split) / sum(math.prod(each["shape"]) for each in layers)


@pytest.mark.parametrize("name", CASES)
def test_loss_and_every_gradient_equal_transformers(job, imported, name):
    source, folder = imported(name)
    compare_with_transformers(job, source, folder, write_data(job, graph_of(folder)["task"], BATCH))


@pytest.mark.parametrize(
    "name",
    [name if name in ALWAYS else long_case(name) for name in ARCHITECTURES if name not in PARTLY_SPLIT],
)
def test_tensor_ranks_split_nine_tenths_of_the_layers_weights(imported, name):
    _, folder = imported(name)
    assert split_share(graph_of(folder)) >= 0.9


def verify_cases():
    """By default three models, each on one number of ranks. The long tests give the seven named ones all."""
    quick = [("gpt_neox", 4), ("distilbert", 3), ("vit", 2)]
    every_size = [(name, ranks) for name in ALWAYS for ranks in range(1, 7)]
    one_size = [(name, 2 + index % 5) for index, name in enumerate(ARCHITECTURES) if name not in ALWAYS]
    return [case if case in quick else long_case(*case) for case in every_size + one_size]


@pytest.mark.parametrize(("name", "ranks"), verify_cases())
def test_every_plan_gives_one_ranks_result_with_dropout(job, imported, name, ranks):
    _, folder = imported(name, 0.1)
    graph = graph_of(folder)
    settings = dict(
        model=model_table(folder, 2),
        data=write_data(job, graph["task"], 30),
        train="{steps=4, batch=8, precision='fp64'}",
    )
    job.run(f"verify -n {ranks} --trials 2", **settings)


def download(name, folder):
    try:
        source = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        fail_or_skip_download(f"the weights of {name}", error)
    return source, run_import(name, folder)


@long_test
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-4), ("fp32", 2e-2)])
def test_pythia_70m_equals_transformers(job, real_weights, precision, tolerance):
    """Its attention scores are so large that in fp32, transformers' own two ways to attend are 2e-2 apart."""
    source, folder = download("EleutherAI/pythia-70m", job.folder / "imported")
    data = write_data(job, "causal_lm", BATCH, (200, 30, 50))
    worst = compare_with_transformers(job, source, folder, data, precision, tolerance)
    real_weights(f"EleutherAI/pythia-70m, imported: gradients within {worst:.0e} in {precision}")


@long_test
def test_vit_base_equals_transformers(job, real_weights):
    source, folder = download("google/vit-base-patch16-224", job.folder / "imported")
    images = torch.rand(BATCH, 3, 224, 224, generator=torch.manual_seed(0)) * 2 - 1
    batch = dict(images=images, labels=torch.tensor([1, 281, 999]))
    torch.save(batch, job.folder / "batch.pt")
    (job.folder / "pictures.py").write_text(
        "import torch\n"
        f"batch = torch.load({str(job.folder / 'batch.pt')!r})\n"
        "train = torch.utils.data.StackDataset(**batch)\n"
    )
    data = "{format='python', train='pictures:train', shuffle=false}"
    worst = compare_with_transformers(job, source, folder, data, batch=batch)
    real_weights(f"google/vit-base-patch16-224, imported: gradients within {worst:.0e}")
