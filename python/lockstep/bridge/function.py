"""Runs a function as an injector or a loss: see src/pipeline/python_function.h."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.bridge import session
from lockstep.bridge.code import Code
from lockstep.bridge.module_state import move
from lockstep.bridge.randomness import seed_all
from lockstep.bridge.values import choose, map_tensors, own_copy, to_engine
from lockstep.bridge.watcher import Watcher
from lockstep.errors import InputError


def parameter_places(function: Callable[..., Any]) -> dict[str, float]:
    """Returns the position of each parameter that a keyword can fill."""
    with contextlib.suppress(TypeError, ValueError):  # A built-in function has no signature.
        called = function.forward if isinstance(function, nn.Module) else function
        return {
            name: place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else float("inf")
            for place, (name, parameter) in enumerate(inspect.signature(called).parameters.items())
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
    return {}


class Function:
    def __init__(self, text: str, device: str) -> None:
        code, current = Code.parse(text), session.current()
        self._name, self._device, self._dtype = code.name, torch.device(device), current.dtype
        self._function = current.function(code)
        if isinstance(self._function, nn.Module):
            move(self._function, self._device, self._dtype)
        self._modes = current.modes(code)
        places = parameter_places(self._function)
        self._places = {name: places[name] for name in places.keys() - code.arguments.keys()}
        self._watcher = Watcher(self._name, self._function, current.exact)

    def _call(
        self,
        convert: Callable[[object], list[Any]],
        positional: list[Any],
        keywords: dict[str, Any],
        step: int,
        training: bool,
        seed: int,
    ) -> list[Any]:
        for name, value in (("step", step), ("training", training)):
            if self._places.get(name, -1) >= len(positional):
                keywords.setdefault(name, value)
        self._modes.set(training)

        def run(is_probe: bool = False) -> list[Any]:
            given, named = own_copy([positional, keywords], with_graphs=is_probe)
            seed_all(seed, self._device)
            return map_tensors(convert(self._function(*given, **named)), self._to_device)

        self._watcher.probe(training, lambda: run(is_probe=True))
        results = run()
        if training:
            self._watcher.note_call()
        return results

    def _to_device(self, tensor: Tensor) -> Tensor:
        # NumPy computes in float64 unasked, which no network would take.
        dtype = self._dtype if tensor.dtype == torch.float64 else None
        return tensor.to(self._device, dtype, non_blocking=self._device.type != "cpu")

    def inject(self, *arguments: Any) -> list[Any]:
        *call, names, always_by_name = arguments
        return self._call(
            lambda returned: choose(returned, names, always_by_name, self._name), *call
        )

    def loss(self, *call: Any) -> list[Any]:
        """Returns a tensor to average, or a sum and its count."""
        return self._call(self._terms, *call)

    def _terms(self, returned: object) -> list[Any]:
        value = to_engine(returned, f"the result of {self._name}")
        terms = value if isinstance(value, list) and len(value) == 2 else [value]
        if not all(isinstance(term, Tensor | int | float) for term in terms):
            raise InputError(
                f"{self._name} must return a mean or (sum, count), but returns a "
                f"{type(returned).__name__}; for several losses, make it an injector and add a "
                "`direct` loss for each"
            )
        if len(terms) == 2 and isinstance(terms[1], Tensor) and terms[1].requires_grad:
            raise InputError(
                f"{self._name} returns two values, which are read as (sum, count), but the second "
                "has a gradient; return one loss, or detach the count"
            )
        total = torch.as_tensor(terms[0])
        return [total if total.is_floating_point() else total.to(self._dtype), *terms[1:]]
