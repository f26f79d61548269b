"""Hugging Face folders for the tests, and transformers' side of a comparison."""

import json

import torch
import transformers
from conftest import BRAID, fail_or_skip_download, run
from huggingface_hub import snapshot_download

transformers.logging.disable_progress_bar()

ONE_RANK = dict(parallel="{data=1, tensor=1, pipeline=1, zero=0, micro_batch=2, recompute=0}")
FILES = ["*config.json", "model.safetensors", "tokenizer.json", "special*", "spiece.model"]


def download(name):
    try:
        return snapshot_download(name, allow_patterns=FILES, ignore_patterns=["*/*"])
    except Exception as error:
        fail_or_skip_download(f"the weights of {name}", error)


def load(folder):
    """In fp32, and with every tensor of the folder in its place."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    loader = {"bert": "MaskedLM", "roberta": "MaskedLM", "t5": "Seq2SeqLM"}.get(kind, "CausalLM")
    model, report = getattr(transformers, f"AutoModelFor{loader}").from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model.eval(), set(report["unexpected_keys"])


def export(job, name="export", *flags):
    run([BRAID, "checkpoint", "export", job.folder / "out/checkpoints", job.folder / name, *flags])
    return job.folder / name


def first_samples(job, count, **settings):
    samples = job.samples(count, **settings)
    return {name: torch.tensor([sample[name] for sample in samples]) for name in samples[0]}


def loss_of(model, batch):
    """From labels and masks as transformers' users give them.

    Only the softmax is in fp64. PyTorch's in fp32 drops the least likely tokens from its sum, which puts
    a real model's gradients up to 8e-4 away from transformers' own in fp64.
    """
    tokens, targets = batch["tokens"], batch["targets"]
    labels = targets.masked_fill(targets < 0, -100)
    places = torch.arange(tokens.size(1))
    if "length" in batch:
        logits = model(
            input_ids=tokens, attention_mask=places < batch["length"][:, None], labels=labels
        ).logits
    else:
        seen = places <= (places * (targets >= 0)).amax(1, keepdim=True)
        logits = model(input_ids=tokens, attention_mask=seen.long()).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), labels.flatten())


def assert_close(ours, theirs, tolerance):
    floor = torch.stack([tensor.norm() for tensor in theirs.values()]).norm() / 1000
    errors = {
        name: ((ours[name] - wanted).norm() / max(wanted.norm(), floor)).item()
        for name, wanted in theirs.items()
    }
    worst = max(errors, key=errors.get)
    assert all(error <= tolerance for error in errors.values()), f"{worst}: {errors[worst]}"
    return errors[worst]
