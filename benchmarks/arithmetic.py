"""The matrix arithmetic of a benchmark job's model. A causal mask halves that of attention."""

from collections.abc import Callable, Mapping
from typing import Any

Model = Mapping[str, Any]


def gpt2(model: Model) -> float:
    width, length = model["hidden"], model["sequence"]
    return float(length * width * (model["layers"] * (12 * width + length) + model["vocab"]))


def llama(model: Model) -> float:
    width, length = model["hidden"], model["sequence"]
    layer = 2 * width * (1 + model["kv_heads"] / model["heads"]) + 3 * model["mlp"] + length
    return float(length * width * (model["layers"] * layer + model["vocab"]))


def mixtral(model: Model) -> float:
    """Only the experts that a token goes to count."""
    router = model["sequence"] * model["hidden"] * model["layers"] * model["experts"]
    return float(router + llama({**model, "mlp": model["active_experts"] * model["mlp"]}))


def bert(model: Model) -> float:
    width, length = model["hidden"], model["sequence"]
    head = 0.15 * (width + model["vocab"])  # Only the masked positions need it.
    return float(length * width * (model["layers"] * (12 * width + 2 * length) + head))


def t5(model: Model) -> float:
    width, source, target = model["hidden"], model["sequence"], model["target_sequence"]
    encoder = source * (12 * width + 2 * source)
    across = 2 * width * (source + target) + 2 * source * target
    decoder = target * (12 * width + target) + across
    return float(width * (model["layers"] * (encoder + decoder) + target * model["vocab"]))


def wideresnet(model: Model) -> float:
    inputs, total = 16, 32 * 32 * 9 * 3 * 16
    for stage in range(3):
        pixels, outputs = (32 >> stage) ** 2, 16 * model["width"] << stage
        for _ in range((model["depth"] - 4) // 6):
            total += pixels * outputs * (9 * inputs + 9 * outputs + (inputs if inputs != outputs else 0))
            inputs = outputs
    return float(total + inputs * model["classes"])


def vit(model: Model) -> float:
    width, patches = model["hidden"], (model["side"] // model["patch"]) ** 2
    length = patches + 1
    embedding = patches * 3 * model["patch"] ** 2 * 2 / 3  # The images need no gradient.
    return float(width * (embedding + length * model["layers"] * (12 * width + 2 * length) + 1000))


def resnet18(model: Model) -> float:
    inputs, total = 64, (model["side"] // 2) ** 2 * 49 * 3 * 64 * 2 / 3  # The images need no gradient.
    for stage in range(4):
        pixels, outputs = (model["side"] // 4 >> stage) ** 2, 64 << stage
        total += pixels * outputs * (9 * inputs + 27 * outputs + (inputs if inputs != outputs else 0))
        inputs = outputs
    return float(total + inputs * 1000)


# Each gives the multiplications in one sample's forward pass.
FAMILIES: dict[str, Callable[[Model], float]] = {
    family.__name__: family for family in (gpt2, llama, mixtral, bert, t5, wideresnet, vit, resnet18)
}


def sample_flops(model: Model, is_frozen: bool = False) -> float:
    """Each multiplication has its addition. Backward repeats each product twice, or once if it is frozen."""
    return (4 if is_frozen else 6) * FAMILIES[model["family"]](model)


def attention_flops(model: Model) -> float:
    """Attention's part of `sample_flops`, which alone grows as the square of the lengths."""
    doubled = {**model, **{key: 2 * model[key] for key in ("sequence", "target_sequence") if key in model}}
    return (sample_flops(doubled) - 2 * sample_flops(model)) / 2 if "sequence" in model else 0
