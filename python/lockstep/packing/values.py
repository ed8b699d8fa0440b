"""Reads the plain values of an item or an argument, as data sets give them."""

import datetime
import decimal
import json
import numbers
import os
import uuid
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from lockstep.errors import InputError

_MOST_FIELD_NUMBERS = 65_536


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


def _plain(value: Any) -> Any:
    """The value in the types that JSON has."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray):
        if value.size > _MOST_FIELD_NUMBERS:
            raise InputError(f"an array of {value.size} numbers belongs in a store of its own")
        return _plain(value[()]) if value.ndim == 0 else [_plain(element) for element in value]
    if isinstance(value, np.floating):
        return float(str(value))  # A float32's shortest digits, which `float` would lengthen.
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike | np.datetime64):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(element) for element in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"a field holds text, numbers or lists of them, but this is {a_kind(value)}")


def field_text(value: Any) -> str:
    """The value as a row of JSON Lines would give it. None and NaN leave the field empty."""
    value = _plain(value)
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    text = str.__str__(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if "\0" in text:
        raise InputError("its text has a NUL character")
    return text
