"""How much arithmetic a model has, and how fast this machine multiplies matrices."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

type Shape = Sequence[int]


def _convolution_backward(output: Shape, x: Shape, weight: Shape, *rest: Any, **_: Any) -> int:
    """Each gradient costs one forward pass. PyTorch's own formula overlooks groups."""
    transposed, wanted = rest[4], rest[7]
    return 2 * math.prod(x if transposed else output) * math.prod(weight[1:]) * sum(wanted[:2])


def _attention(query: Shape, key: Shape, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]


def _attention_backward(_output: Shape, query: Shape, key: Shape, *_: Any, **__: Any) -> int:
    return 2 * _attention(query, key)


def count_flops(work: Callable[[], object]) -> int:
    """Calls `work`, and counts its products and convolutions, as if all were done directly."""
    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: _convolution_backward,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


def clock(device: torch.device) -> float:
    """The time in seconds, once `device` has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def sgemm_rate(device: torch.device) -> float:
    """The median FLOP/s of this process's threads, or its GPU, on a large square product."""
    side = 8192 if device.type == "cuda" else 1536
    a, b, product = torch.rand(3, side, side, device=device)
    seconds = []
    for _ in range(9):
        start = clock(device)
        torch.mm(a, b, out=product)
        seconds.append(clock(device) - start)
    return 2 * side**3 / statistics.median(seconds)
