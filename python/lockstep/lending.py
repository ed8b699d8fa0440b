"""Lends a script's process, modules and functions to the engine for one call."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.bridge import session
from lockstep.errors import InputError
from lockstep.recipe_text import RecipeWriter

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def lending(
    recipe: PathLike | Mapping[str, Any],
    modules: Mapping[str, nn.Module],
    changes: Mapping[str, Any] | None,
) -> Iterator[tuple[str, str | None, list[str]]]:
    """Yields the recipe as the engine takes it: a path, or else a text, and lines for --set."""
    writer = RecipeWriter()
    text = writer.document(recipe) if isinstance(recipe, Mapping) else None
    overrides = [
        line for key, value in (changes or {}).items() for line in writer.override(key, value)
    ]
    for name, module in modules.items():
        if not isinstance(module, nn.Module):
            raise InputError(
                f"networks[{name!r}] must be an nn.Module, not {type(module).__name__}"
            )
        overrides += [f"networks.{name}.type=python", f"networks.{name}.given=true"]
    with session.providing(modules, writer.callables), _keeping_settings():
        yield "" if isinstance(recipe, Mapping) else os.fspath(recipe), text, overrides


@contextlib.contextmanager
def _keeping_settings() -> Iterator[None]:
    """Puts back those of PyTorch's settings and generators that a run changes."""
    cudnn = torch.backends.cudnn

    def attribute(name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
        return lambda: getattr(cudnn, name), lambda value: setattr(cudnn, name, value)

    def autocast(device: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
        return (
            lambda: torch.get_autocast_dtype(device),
            lambda dtype: torch.set_autocast_dtype(device, dtype),
        )

    settings: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch._C._get_deterministic_algorithms, torch._C._set_deterministic_algorithms),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        *map(attribute, ("allow_tf32", "benchmark", "deterministic")),
        *map(autocast, ("cpu", "cuda")),
        (torch.get_rng_state, torch.set_rng_state),
        (np.random.get_state, np.random.set_state),
        (random.getstate, random.setstate),
    ]
    with contextlib.ExitStack() as stack:
        for read, write in settings:
            with contextlib.suppress(RuntimeError):  # TF32 has two interfaces, which may disagree.
                stack.callback(write, read())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield
