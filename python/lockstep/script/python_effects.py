"""Finds what a module does in Python alone, where no trace can follow: draws, and state."""

import collections
import contextlib
import gc
import logging
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.script.capture import Calls
from lockstep.script.compare import observe
from lockstep.script.norms import clone, rewrite_norms

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, logging.Logger)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def python_effects(module: nn.Module, calls: Calls) -> list[str]:
    """Runs a copy in both modes. Returns a sentence for each thing that a trace would lose."""
    module = clone(module)
    rewrite_norms(module)  # The norms' hooks store each weight on its layer.
    read = _watch_reads(module)
    start, changed = _state_of(module), set[str]()
    with _noting_draws() as draws:
        for training in (True, False):
            for method, example in calls.items():
                read.written.clear()
                observe(module, method, example, training)
                now = _state_of(module)
                changed |= {name for name in now | start if now.get(name) != start.get(name)}
    problems = [
        f"it draws from {source}, and a trace keeps one draw for good; draw with torch, and "
        "multiply by the result instead of branching on it"
        for source in sorted(draws)
    ]
    for kind, name in sorted(key.split(" ", 1) for key in changed):
        if kind == "buffer":
            problems.append(f"it assigns to the buffer '{name}'; change it in place, with copy_")
        elif kind == "shared" or name in read.names:
            problems.append(
                f"it keeps state in '{name}', which a trace would fix; keep that in a buffer, and "
                "change it in place"
            )
    return problems


class _Reads:
    """The attributes that a call has read before it assigned to them."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.written: set[str] = set()


def _watch_reads(module: nn.Module) -> _Reads:
    """Gives each layer a subclass that reports to the result."""
    reads = _Reads()

    def watched(base: Any, prefix: str) -> type:
        def get(layer: nn.Module, name: str) -> Any:
            if prefix + name not in reads.written:
                reads.names.add(prefix + name)
            return base.__getattribute__(layer, name)

        def assign(layer: nn.Module, name: str, value: Any) -> None:
            reads.written.add(prefix + name)
            base.__setattr__(layer, name, value)

        members = {"__getattribute__": get, "__setattr__": assign, "__module__": base.__module__}
        return type(base.__name__, (base,), members)

    for prefix, layer in _python_layers(module):
        layer.__class__ = watched(type(layer), prefix)
    return reads


def _python_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in module.named_modules():
        if not isinstance(layer, torch.jit.ScriptModule):
            yield path and f"{path}.", layer


def _state_of(module: nn.Module) -> dict[str, object]:
    """Values to compare, under "attribute NAME", "buffer NAME" and "shared NAME"."""
    state: dict[str, object] = {}
    classes: set[type] = set()
    for prefix, layer in _python_layers(module):
        for name, value in vars(layer).items():
            if name not in _MODULE_INTERNALS:
                state[f"attribute {prefix}{name}"] = _fingerprint(value)
        state |= {f"buffer {prefix}{name}": _Same(x) for name, x in layer._buffers.items()}
        classes.update(type(layer).__mro__)
    spaces: dict[int, tuple[str, Mapping[str, Any]]] = {}
    for own in classes:
        if own.__module__.partition(".")[0] not in ("torch", "builtins"):
            spaces[id(own)] = f"{own.__name__}.", vars(own)
            if (scope := getattr(vars(own).get("forward"), "__globals__", None)) is not None:
                spaces[id(scope)] = "", scope
    for prefix, space in spaces.values():
        for name, value in space.items():
            if not name.startswith("__") and isinstance(value, (*_PLAIN, list, dict, Tensor)):
                state[f"shared {prefix}{name}"] = _fingerprint(value, depth=1)
    return state


class _Same:
    """Compares by identity, and keeps its object alive so that no other takes its place."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _fingerprint(value: Any, depth: int = 4) -> object:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, Tensor):
        flat = value.detach().to_dense().cpu().reshape(-1).contiguous()
        return value.shape, hash(flat.view(torch.uint8).numpy().tobytes())
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if depth == 0 or isinstance(value, _OPAQUE):
        return _Same(value)
    if isinstance(value, Mapping):
        return [(repr(key), _fingerprint(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, _COLLECTIONS):
        return [_fingerprint(item, depth - 1) for item in value]
    return _fingerprint(vars(value), depth) if hasattr(value, "__dict__") else repr(value)


@contextlib.contextmanager
def _noting_draws() -> Iterator[set[str]]:
    """Gives the generators other than torch's that its block drew from, once that has ended."""
    draws: set[str] = set()

    def profile(frame: types.FrameType, event: str, callee: Any) -> None:
        # A new NumPy generator gets its seed through `random` as well.
        if (event == "call" and frame.f_code.co_filename == random.__file__) or (
            event == "c_call" and isinstance(getattr(callee, "__self__", None), random.Random)
        ):
            draws.add("Python's `random`")

    # NumPy's functions are compiled, so only its generators' states show a draw.
    generators = [x for x in gc.get_objects() if issubclass(type(x), np.random.BitGenerator)]
    states = [_fingerprint(generator.state) for generator in generators]
    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield draws
    finally:
        sys.setprofile(before)
    if states != [_fingerprint(generator.state) for generator in generators]:
        draws.add("NumPy's generator")
