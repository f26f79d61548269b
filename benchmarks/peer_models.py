"""PyTorch's side of the benchmark jobs that are not GPT-2: transformers' models, and two ResNets."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from resnet import ResNet18
from torch import Tensor, nn
from torch.nn import functional

Table = Mapping[str, Any]


class TextModel(nn.Module):
    """Gives the loss of that many random samples."""

    def __init__(self, model: Table, experts: str = "grouped_mm") -> None:
        super().__init__()
        self.sizes = model
        library = importlib.import_module("transformers")
        hidden, heads, layers = model["hidden"], model["heads"], model["layers"]
        common = {"vocab_size": model["vocab"], "use_cache": False}
        stack = {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": layers, **common}
        if model["family"] == "llama":
            config = library.LlamaConfig(
                **stack, num_key_value_heads=model["kv_heads"], intermediate_size=model["mlp"]
            )
            self.model = library.LlamaForCausalLM(config)
        elif model["family"] == "mixtral":
            config = library.MixtralConfig(
                **stack,
                num_key_value_heads=model["kv_heads"],
                intermediate_size=model["mlp"],
                num_local_experts=model["experts"],
                num_experts_per_tok=model["active_experts"],
            )
            self.model = library.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
        elif model["family"] == "bert":
            rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], model["dropout"])
            config = library.BertConfig(**stack, **rates, intermediate_size=4 * hidden)
            self.model = library.BertForMaskedLM(config)
        else:
            widths = {"d_model": hidden, "d_kv": hidden // heads, "d_ff": 4 * hidden}
            config = library.T5Config(
                **common,
                **widths,
                num_layers=layers,
                num_heads=heads,
                dropout_rate=0.0,
                decoder_start_token_id=0,
            )
            self.model = library.T5ForConditionalGeneration(config)

    def forward(self, samples: int) -> Any:
        vocab, sequence = self.sizes["vocab"], self.sizes["sequence"]
        labels = torch.randint(vocab, (samples, self.sizes.get("target_sequence", sequence)))
        return self.model(input_ids=torch.randint(vocab, (samples, sequence)), labels=labels).loss


class PretrainedTextModel(nn.Module):
    """The same for a causal language model from the Hub."""

    def __init__(self, name: str, sequence: int) -> None:
        super().__init__()
        library = importlib.import_module("transformers")
        self.model = library.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        self.sequence = sequence

    def forward(self, samples: int) -> Any:
        tokens = torch.randint(self.model.config.vocab_size, (samples, self.sequence))
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.norm(x).relu_()
        return torch.add(self.branch(active), x if self.shortcut is None else self.shortcut(active))


def wideresnet(model: Table) -> nn.Module:
    """Its CIFAR form."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, 1, 1, bias=False)]
    inputs = 16
    for stage in range(3):
        for index in range((model["depth"] - 4) // 6):
            outputs = 16 * model["width"] << stage
            layers.append(BasicBlock(inputs, outputs, 2 if stage > 0 and index == 0 else 1))
            inputs = outputs
    layers += [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(inputs, model["classes"]))


class ImageModel(nn.Module):
    """Gives a classifier's loss on that many random images, channels-last."""

    def __init__(self, model: nn.Module, side: int, classes: int) -> None:
        super().__init__()
        self.model, self.side, self.classes = model, side, classes
        for weight in self.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, samples: int) -> Tensor:
        result = self.model(torch.rand(samples, self.side, self.side, 3).permute(0, 3, 1, 2))
        logits = result if isinstance(result, Tensor) else result.logits
        return functional.cross_entropy(logits.float(), torch.randint(self.classes, (samples,)))


def model_to_import(model: Table) -> ImageModel | PretrainedTextModel:
    """The original of what a job names in model.from."""
    if model["from"] == "resnet18":
        return ImageModel(ResNet18(), 224, 1000)
    if "sequence" in model:
        return PretrainedTextModel(model["from"], model["sequence"])
    library = importlib.import_module("transformers")
    network = library.AutoModelForImageClassification.from_pretrained(model["from"], dtype=torch.float32)
    return ImageModel(network.train(), network.config.image_size, network.config.num_labels)


def make_model(model: Table, compiled: bool, experts: str) -> nn.Module:
    """`experts` names transformers' implementation of them."""
    made: ImageModel | PretrainedTextModel | TextModel
    if "from" in model:
        made = model_to_import(model)
    elif model["family"] == "wideresnet":
        made = ImageModel(wideresnet(model), 32, model["classes"])
    else:
        made = TextModel(model, experts)
    if compiled:
        made.model.compile()
    return made
