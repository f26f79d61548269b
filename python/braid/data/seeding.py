"""Seeds the global generators, so that what a dataset draws depends on a key alone."""

import random

import numpy as np
import torch

# A dataset is the same whatever the job's seed. All are constructed with one key, so that two functions which
# each call `random_split` agree on the split.
IMPORT_KEY = 0
CONSTRUCTION_KEY = 1


def seed_generators(key: int) -> None:
    """Takes 64 bits. All three are Mersenne Twisters, and equal seeds would give two of them one stream."""
    low, high = key & 0xFFFFFFFF, key >> 32
    random.seed(key)
    np.random.seed([low, high, 1])
    torch.default_generator.manual_seed(key)
