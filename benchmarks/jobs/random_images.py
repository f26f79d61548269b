"""The images that PyTorch's side of a benchmark draws too. Braid's synthetic ones take longer to compute."""

import torch
from torch import Tensor


class RandomImages:
    def __len__(self) -> int:
        return 1 << 16

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.rand(3, 224, 224), index % 1000
