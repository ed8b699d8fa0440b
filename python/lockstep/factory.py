"""Builds the module and the example that `lockstep-py script` is given on its command line."""

import importlib
import re
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import InputError


def _argument(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals:
        raise InputError(f"--set {setting} must be written KEY=VALUE")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text


def build_module(source: str, settings: Sequence[str]) -> nn.Module:
    """Calls `FILE.py:NAME` or `MODULE:NAME`. An error inside the user's code keeps its trace."""
    place, _, name = source.rpartition(":")
    if not place or not name:
        raise InputError(f"{source} must be written FILE.py:NAME or MODULE:NAME")
    file = Path(place)
    if file.suffix == ".py" and not file.is_file():
        raise InputError(f"there is no file {file}")
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), place)
    sys.path.insert(0, str(folder.absolute()))
    try:
        make = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {place}: {error}") from None
    if not callable(make):
        raise InputError(f"{place} has no class or function {name}")
    model = make if isinstance(make, nn.Module) else make(**dict(map(_argument, settings)))
    if not isinstance(model, nn.Module):
        raise InputError(f"{source} must give an nn.Module, but gives {type(model).__name__}")
    return model


def example_tensor(text: str) -> Tensor:
    """`2x3x8x8` is floats in [0, 1); `2x8:10` is int64 from 0 to 9."""
    found = re.fullmatch(r"([1-9]\d*(?:x[1-9]\d*)*)(?::([1-9]\d*))?", text)
    if found is None:
        raise InputError(f"--input {text} must be a shape such as 2x3x32x32, or 2:10 for integers")
    shape = [int(size) for size in found[1].split("x")]
    return torch.randint(int(found[2]), shape) if found[2] else torch.rand(shape)
