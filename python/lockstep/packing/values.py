"""Reads the plain values of an item or an argument, as data sets give them."""

import numbers
import os
from typing import Any, cast

import numpy as np
import torch

from lockstep.errors import InputError


def a_kind(value: object) -> str:
    return f"of type {type(value).__name__}"


def _scalar(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0
    return value.item() if is_scalar else value


def whole_number(name: str, value: Any) -> int | None:
    value = _scalar(value)
    if value is None:
        return None
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and float(value).is_integer()
    ):
        return int(cast(float, value))
    raise InputError(f"{name} must be a whole number, but is {value!r}")


def name_text(name: Any) -> str:
    name = _scalar(name)
    if not isinstance(name, str | int | os.PathLike) or not str(name) or "\0" in str(name):
        raise InputError(f"a name is a whole number or some text, but this is {name!r:.80}")
    return os.fsdecode(name) if isinstance(name, os.PathLike) else str(name)


def label_text(label: Any) -> str:
    """The label as a table's cell would hold it. None and NaN leave the cell empty."""
    label = _scalar(label)
    if label is None or (isinstance(label, float) and np.isnan(label)):
        return ""
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    if isinstance(label, str) and "\0" not in label:
        return str.__str__(label)  # An enum of strings counts by its value.
    raise InputError(f"a label is one whole number or one word, but this is {label!r:.80}")
