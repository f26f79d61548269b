"""A ResNet in plain PyTorch. `python my_model.py` exports it for pytorch.toml."""

from pathlib import Path

import braid
import torch
from torch import nn


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, width=32, classes=100):
        super().__init__()
        self.stem = convolution(3, width, 3)
        self.blocks = nn.Sequential(
            Block(width, width, 1), Block(width, 2 * width, 2), Block(2 * width, 4 * width, 2)
        )
        self.head = nn.Linear(4 * width, classes)

    def forward(self, images):
        return self.head(self.blocks(torch.relu(self.stem(images))).mean((2, 3)))


def export(network, folder):
    return braid.export(network, {"images": torch.randn(2, 3, 32, 32)}, folder, task="image_classification")


if __name__ == "__main__":
    torch.manual_seed(0)  # Every node must start from the same weights.
    print(export(ResNet(), Path(__file__).parent / "exported"))
