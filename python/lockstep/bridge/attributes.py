"""Lists what a module or a function holds on to, to find state that no checkpoint has."""

import contextlib
import functools
import inspect
import itertools
import random
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.bridge.importer import is_own_file

_DEPTH = 4
_MOST_ITEMS = 64
_MODULE_KEYS = frozenset(vars(nn.Module())) | {"forward", "_compiled_call_impl"}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (bool, int, float, str, np.generic, np.ndarray, Tensor, itertools.count, *_GENERATORS)


def _parts(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple | deque | dict):
        yield f"len({name})", len(value)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (
            (f"{name}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS)
        )
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, FunctionType):
        code = value.__code__
        if value.__module__ == "__main__" or is_own_file(Path(code.co_filename)):
            scope = value.__globals__
            yield from ((key, scope[key]) for key in code.co_names if key in scope)
            yield f"{name}.__defaults__", value.__defaults__
            for key, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # The cell may be empty.
                    yield key, cell.cell_contents
    elif not isinstance(value, ModuleType | type) and hasattr(value, "__dict__"):
        own = dict(vars(value))
        if isinstance(value, nn.Module):
            own = {key: item for key, item in own.items() if key not in _MODULE_KEYS}
            own |= {**value._parameters, **value._buffers}
        yield from ((f"{name}.{key}", item) for key, item in own.items())
        for method in ("forward", "__call__"):
            yield name, inspect.getattr_static(type(value), method, None)


def attributes(name: str, root: object) -> Iterator[tuple[str, Any]]:
    """Yields the numbers, arrays and generators within a few steps of `root` or its submodules."""
    seen = {id(torch.default_generator), id(np.random.mtrand._rand), id(vars(random)["_inst"])}
    queue: deque[tuple[str, object, int]] = deque([(name, root, _DEPTH)])
    while queue:
        name, value, depth = queue.popleft()
        if isinstance(value, bool | int | float | str):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, _LEAVES):
                yield name, value
            elif depth > 0:
                queue.extend((*part, depth - 1) for part in _parts(name, value))
                if isinstance(value, nn.Module):
                    queue.extend((f"{name}.{k}", m, depth) for k, m in value.named_children())


def fingerprint(value: Any) -> object:
    """Returns something that is equal for equal contents. For a tensor it waits for the device."""
    if isinstance(value, list | dict):
        return [
            fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)
        ]
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        if value.is_meta or value.is_quantized or value.is_nested:
            return None
        dense = value.detach().cpu().to_dense().resolve_conj()
        value = (
            dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        )
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, np.random.Generator):
        return fingerprint(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return fingerprint(list(value.get_state()))
    return hash(value.getstate()) if type(value) is random.Random else repr(value)
