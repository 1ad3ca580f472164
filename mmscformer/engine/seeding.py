"""Randomness as a function of (seed, rank, step), so that a checkpoint need not store any."""

import random
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """Keeps the streams apart. The values are part of the checkpoint format."""

    SAMPLER = 0
    BATCH = 1
    STEP = 2


def reseed(seed: int, purpose: Purpose, rank: int, step: int, piece: int = 0) -> None:
    """Seed Python's, NumPy's and PyTorch's global generators."""
    place = [seed, int(purpose), rank, step, *([piece] if piece else [])]
    words = np.random.SeedSequence(place).generate_state(6)
    python_seed, _, torch_seed = words.view(np.uint64).tolist()
    random.seed(python_seed)
    np.random.seed(words[2:4])
    torch.default_generator.manual_seed(torch_seed)
    if purpose is Purpose.STEP and torch.cuda.is_initialized():
        torch.cuda.manual_seed(torch_seed)
