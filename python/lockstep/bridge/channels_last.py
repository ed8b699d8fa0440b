"""Keeps the effect of `module.to(memory_format=torch.channels_last)` during a run.

The engine needs contiguous weights. A convolution's result is channels-last if its weight or its
input is, so the input takes the weight's part.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _convert_input(convolution: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    x = arguments[0] if arguments else None
    if not isinstance(x, Tensor) or x.dim() != len(convolution.kernel_size) + 2:
        return arguments
    # Unlike `contiguous(memory_format=...)`, this also works under vmap.
    return x.movedim(1, -1).contiguous().movedim(-1, 1), *arguments[1:]


def _restore(weight: Tensor) -> None:
    weight.data = weight.data.contiguous(memory_format=_FORMATS[weight.dim()])


def keep_channels_last(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Call this before the weights are made contiguous. `undo` gives them their layout back."""
    for part in module.modules():
        weight = part._parameters.get("weight") if isinstance(part, _ConvNd) else None
        if weight is None or weight.is_contiguous() or weight.dim() not in _FORMATS:
            continue
        if weight.is_contiguous(memory_format=_FORMATS[weight.dim()]):
            undo.enter_context(part.register_forward_pre_hook(_convert_input))
            undo.callback(_restore, weight)
