"""Plans could all agree on a wrong model, so one rank is compared with transformers and with torch.optim."""

import json

import pytest
import torch
import transformers
from conftest import long_case
from hub import assert_close
from safetensors.torch import load_file

LAYERS, HIDDEN, HEADS, SEQUENCE, BATCH = 2, 48, 6, 37, 3
SETTINGS = dict(
    model__layers=LAYERS,
    model__hidden=HIDDEN,
    model__heads=HEADS,
    model__sequence=SEQUENCE,
    model__mlp=70,
    model__dropout=0,
    data__shuffle=False,
    train__batch=BATCH,
    train__precision="fp32",
    checkpoint__keep=9,
)
FAMILIES = {
    "gpt2": dict(model__family="gpt2"),
    "llama": dict(model__family="llama", model__kv_heads=2, model__rope_theta=500),
}


def read_checkpoint(job, step, field):
    """Assembles whole tensors as docs/checkpoint-format.md describes."""
    folder = job.folder / f"out/checkpoints/step-{step:08}"
    manifest = json.loads((folder / "manifest.json").read_text())
    (shard,) = manifest["shards"]
    stored = load_file(folder / shard["file"])
    return {name: stored[f"{field}/{name}@0,0"].view(shape) for name, shape in manifest["shapes"].items()}


def gpt2_names(ours):
    theirs = {"wte.weight": ours["embedding.tokens.weight"], "wpe.weight": ours["embedding.positions.weight"]}
    parts = {
        "ln_1": ["attention_norm"],
        "attn.c_attn": ["attention.q", "attention.k", "attention.v"],
        "attn.c_proj": ["attention.out"],
        "ln_2": ["mlp_norm"],
        "mlp.c_fc": ["mlp.up"],
        "mlp.c_proj": ["mlp.down"],
    }
    for kind in ("weight", "bias"):
        theirs[f"ln_f.{kind}"] = ours[f"head.norm.{kind}"]
        for layer in range(LAYERS):
            for name, pieces in parts.items():
                stacked = torch.cat([ours[f"layer.{layer}.{piece}.{kind}"] for piece in pieces])
                theirs[f"h.{layer}.{name}.{kind}"] = stacked.t()
    return {f"transformer.{name}": tensor for name, tensor in theirs.items()}


def llama_names(ours):
    theirs = {"embed_tokens": "embedding.tokens", "norm": "head.norm"}
    parts = {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "self_attn.o_proj": "attention.out",
    }
    parts |= {f"self_attn.{part}_proj": f"attention.{part}" for part in "qkv"}
    parts |= {f"mlp.{part}_proj": f"mlp.{part}" for part in ("gate", "up", "down")}
    for layer in range(LAYERS):
        theirs |= {f"layers.{layer}.{name}": f"layer.{layer}.{part}" for name, part in parts.items()}
    return {f"model.{name}.weight": ours[f"{part}.weight"] for name, part in theirs.items()}


def renamed(family, ours):
    theirs = gpt2_names(ours) if family == "gpt2" else llama_names(ours)
    if "head.output.weight" in ours:
        theirs["lm_head.weight"] = ours["head.output.weight"]
    assert sum(t.numel() for t in theirs.values()) == sum(t.numel() for t in ours.values())
    return theirs


def reference_model(family, ours):
    common = dict(
        vocab_size=256, tie_word_embeddings="head.output.weight" not in ours, bos_token_id=0, eos_token_id=0
    )
    if family == "gpt2":
        shape = dict(n_layer=LAYERS, n_embd=HIDDEN, n_head=HEADS, n_positions=SEQUENCE, n_inner=70)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **common))
    else:
        shape = dict(
            num_hidden_layers=LAYERS, hidden_size=HIDDEN, num_attention_heads=HEADS, intermediate_size=70
        )
        rope = {"rope_type": "default", "rope_theta": 500.0}
        extras = dict(num_key_value_heads=2, rms_norm_eps=1e-5, rope_parameters=rope)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **extras, **common))
    weights = renamed(family, ours)
    assert weights.keys() == dict(model.named_parameters()).keys()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])
    return model.eval()


def loss_on(model, text, samples):
    windows = torch.tensor([list(text[i * SEQUENCE : (i + 1) * SEQUENCE + 1]) for i in samples])
    return torch.nn.functional.cross_entropy(model(windows[:, :-1]).logits.transpose(1, 2), windows[:, 1:])


def loss_at(model, job, step):
    return loss_on(model, job.corpus.read_bytes(), range((step - 1) * BATCH, step * BATCH))


@pytest.mark.parametrize(
    ("tied", "precision"),
    [(True, "fp32"), (False, "fp64"), long_case(True, "fp64"), long_case(False, "fp32")],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient_equal_transformers(job, family, tied, precision):
    settings = SETTINGS | FAMILIES[family] | dict(model__tie_embeddings=tied, train__precision=precision)
    # Some training first, so that no bias is zero and attention is far from uniform.
    job.run(**settings, train__steps=12, optimizer__lr=0.01)
    # With no memory and no clipping, Adam's first moment is the gradient itself.
    job.run(**settings, train__steps=13, train__clip=0, optimizer__betas=[0, 0.9])

    model = reference_model(family, read_checkpoint(job, 12, "weights"))
    loss = loss_at(model, job, 13)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    step = job.events("step")[-1]
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert step["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-4
    )
    assert_close(renamed(family, read_checkpoint(job, 13, "first_moment")), gradients, 1e-4)

    text = job.corpus.read_bytes()
    held_out = text[int(len(text) * 0.9) :]
    validation = loss_on(model, held_out, range((len(held_out) - 1) // SEQUENCE))
    assert job.events("eval")[0]["loss"] == pytest.approx(validation.item(), rel=1e-5)


class Lamb(torch.optim.Optimizer):
    """As DeepSpeed defines it. Its own runs only on GPUs."""

    def __init__(self, groups, **options):
        super().__init__(groups, options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                count, first, second = self.state[weight] or (0, 0, 0)
                first = beta1 * first + (1 - beta1) * weight.grad
                second = beta2 * second + (1 - beta2) * weight.grad**2
                self.state[weight] = (count + 1, first, second)
                direction = first / (second.sqrt() + group["eps"]) + group["weight_decay"] * weight
                trust = (weight.norm() / direction.norm()).clamp(*group["trust_bounds"])
                weight -= (
                    group["lr"]
                    * (1 - beta2 ** (count + 1)) ** 0.5
                    / (1 - beta1 ** (count + 1))
                    * trust
                    * direction
                )


@pytest.mark.parametrize(
    ("family", "name", "optimizer", "options"),
    [
        ("gpt2", "adamw", torch.optim.AdamW, dict(lr=3e-3, betas=[0.8, 0.95], eps=1e-6)),
        ("llama", "adamw", torch.optim.AdamW, dict(lr=3e-3, betas=[0.8, 0.95], eps=1e-6)),
        ("gpt2", "adam", torch.optim.Adam, dict(lr=3e-3, betas=[0.8, 0.95], eps=1e-6)),
        ("gpt2", "sgd", torch.optim.SGD, dict(lr=0.1, momentum=0.9)),
        ("llama", "lamb", Lamb, dict(lr=1e-2, betas=[0.8, 0.95], eps=1e-6, trust_bounds=[0.03, 1.2])),
    ],
)
def test_twenty_steps_track_pytorch(job, family, name, optimizer, options):
    settings = SETTINGS | FAMILIES[family] | {f"optimizer__{key}": value for key, value in options.items()}
    settings |= dict(optimizer__type=name, optimizer__weight_decay=0.1, train__clip=0.5)
    job.run(**settings | dict(optimizer__lr=0), train__steps=1)
    initial = {key: tensor.clone() for key, tensor in read_checkpoint(job, 1, "weights").items()}
    (job.folder / "out").rename(job.folder / "initial")
    job.run(**settings, train__steps=20)

    model = reference_model(family, initial)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [dict(params=matrices, weight_decay=0.1), dict(params=vectors, weight_decay=0)]
    stepper = optimizer(groups, **options)
    for event in job.events("step"):
        loss = loss_at(model, job, event["step"])
        stepper.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        stepper.step()
        assert event["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert event["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert event["step"] == 20
    final = {key: parameter.detach() for key, parameter in model.named_parameters()}
    assert_close(renamed(family, read_checkpoint(job, 20, "weights")), final, 1e-4)
