"""Runs a function as a metric of the whole set: see src/pipeline/metrics/python.cpp."""

import math
import numbers
import warnings
from typing import Any

import torch
from torch import Tensor

from lockstep.bridge import session
from lockstep.bridge.code import Code
from lockstep.bridge.randomness import seed_all
from lockstep.bridge.values import map_tensors
from lockstep.errors import InputError


def _joined(samples: list[Any]) -> Tensor | list[Any]:
    """Stacks tensors of one shape, and leaves anything else a list."""
    if all(isinstance(x, Tensor) and x.shape == samples[0].shape for x in samples):
        return torch.stack(samples)
    return samples


class Metric:
    def __init__(self, text: str, items: list[list[list[Any]]]) -> None:
        """Each of `items` has a prediction and a target for each of its crops."""
        code, current = Code.parse(text), session.current()
        self._name, self._function = code.name, current.function(code)
        self._crops = torch.tensor([len(item) for item in items])
        self._sides = [_joined([pair[side] for item in items for pair in item]) for side in (0, 1)]

    def compute(self, counts: Tensor) -> float:
        """Gives the value of the set that holds each item as often as `counts` says."""
        rows = torch.repeat_interleave(counts.repeat_interleave(self._crops))
        if bool((counts == 1).all()):
            return self._call(rows)
        # A resample may lack a class, on which many functions warn or raise.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return self._call(rows)
            except (ValueError, ArithmeticError):
                return math.nan

    def _call(self, rows: Tensor) -> float:
        # The function gets copies, which it may change.
        arguments = [
            side[rows]
            if isinstance(side, Tensor)
            else map_tensors([side[row] for row in rows.tolist()], torch.clone)
            for side in self._sides
        ]
        seed_all(0)
        value = self._function(*arguments)
        if hasattr(value, "shape") and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise InputError(
                f"{self._name} must return one number, but returns a {type(value).__name__}"
            )
        return float(value)
