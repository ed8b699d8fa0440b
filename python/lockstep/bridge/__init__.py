"""The Python half of each component that runs the user's code.

The engine calls the functions here, and through `dispatch` the objects that it holds by number.
See src/core/tensor/python.h.
"""

import itertools
import sys
from typing import Any

from lockstep.bridge.failures import describe
from lockstep.bridge.function import Function
from lockstep.bridge.metric import Metric
from lockstep.bridge.network import Network
from lockstep.bridge.optimizer import Optimizer
from lockstep.bridge.session import Session
from lockstep.bridge.transforms import Transforms
from lockstep.bridge.watcher import refuse_stray_parameters

__all__ = ["describe", "dispatch", "hold", "make", "refuse_stray_parameters", "release"]

_CLASSES = {
    kind.__name__: kind for kind in (Function, Metric, Network, Optimizer, Session, Transforms)
}
_held: dict[int, object] = {0: sys.modules[__name__]}
_numbers = itertools.count(1)


def hold(value: object) -> int:
    """Keeps an object until the engine releases the number."""
    _held[number := next(_numbers)] = value
    return number


def make(kind: str, arguments: list[Any]) -> int:
    return hold(_CLASSES[kind](*arguments))


def release(number: int) -> None:
    value = _held.pop(number)
    if isinstance(value, Network | Session | Transforms):
        value.close()


def dispatch(number: int, method: str, arguments: list[Any]) -> object:
    return getattr(_held[number], method)(*arguments)
