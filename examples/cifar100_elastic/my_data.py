"""CIFAR-100's binary files as a PyTorch dataset, with a random crop and flip."""

import random
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

FOLDER = Path(__file__).parent / "cifar-100-binary"
MEAN = torch.tensor([129.3, 124.1, 112.4]).view(3, 1, 1)
DEVIATION = torch.tensor([68.2, 65.4, 70.4]).view(3, 1, 1)


class Cifar100(torch.utils.data.Dataset):
    def __init__(self, file, transform=None):
        # A record is a coarse label, a fine label and the pixels.
        self.records = np.memmap(FOLDER / file, np.uint8, "r").reshape(-1, 2 + 3 * 32 * 32)
        self.transform = transform

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        image = torch.tensor(record[2:]).view(3, 32, 32)
        if self.transform:
            image = self.transform(image)
        return (image - MEAN) / DEVIATION, int(record[1])


def crop_and_flip(image):
    """Braid seeds the generators for each sample, so no plan or lost node changes what this draws."""
    top, left = random.randint(0, 8), random.randint(0, 8)
    image = functional.pad(image, (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
    return image.flip(2) if random.random() < 0.5 else image


def train_set():
    return Cifar100("train.bin", crop_and_flip)


def test_set():
    return Cifar100("test.bin")
