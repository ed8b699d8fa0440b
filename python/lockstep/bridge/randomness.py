"""The three global generators that ordinary code draws from."""

import random
from typing import Any

import numpy as np
import torch


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seeds them from 64 bits, and also the generator of a GPU if `device` is one."""
    seed %= 2**64
    torch.default_generator.manual_seed(seed)
    # NumPy and `random` are one algorithm, so under one seed they would draw the same numbers.
    np.random.seed([seed % 2**32, seed >> 32, 1])
    random.seed(seed + (2 << 64))
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def plain_state() -> tuple[Any, Any]:
    """Returns the state of NumPy's and `random`'s, which torch's checkpointing does not keep."""
    return np.random.get_state(), random.getstate()


def set_plain_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


def next_draws() -> tuple[float, float, float]:
    """Draws once from each, which shows whether any has been used since it was seeded."""
    return torch.rand(()).item(), np.random.random(), random.random()
