"""Converts between what the user's code takes and returns, and the values that the engine holds."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.errors import InputError

_MISSING = object()


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [map_tensors(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value


def own_copy(value: Any, with_graphs: bool = False) -> Any:
    """Code may change its arguments in place, but the engine may pass the same data again."""
    return map_tensors(value, lambda x: x if x.requires_grad and not with_graphs else x.clone())


def _named_items(value: object) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


def _items(value: object) -> dict[str, Any]:
    if (named := _named_items(value)) is not None:
        return named
    return {str(i): x for i, x in enumerate(value)} if isinstance(value, list | tuple) else {}


def to_engine(value: object, what: str) -> Any:
    """Returns only tensors, numbers, strings, None, lists and dicts. `what` names the value."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return to_engine(value.tolist(), what)
        return torch.from_numpy(value.copy())
    if isinstance(value, list | tuple):
        return [to_engine(item, what) for item in value]
    if (named := _named_items(value)) is not None:
        return {key: to_engine(item, what) for key, item in named.items()}
    raise InputError(
        f"{what} holds a {type(value).__name__}, but a value must be a tensor, number, string, "
        "list or dict; let 'out' name only the results that are needed"
    )


def _find(value: object, path: str) -> object:
    """A key may hold dots itself, as a layer's name does, so a whole match comes first.

    Any other object, such as a distribution, offers its attributes.
    """
    if path == "*":
        return value
    items = _items(value)
    if path in items:
        return items[path]
    for name, item in items.items():
        found = _find(item, path[len(name) + 1 :]) if path.startswith(f"{name}.") else _MISSING
        if found is not _MISSING:
            return found
    name, dot, rest = path.partition(".")
    if items or isinstance(value, Tensor | list | tuple | dict) or not hasattr(value, name):
        return _MISSING
    return _find(getattr(value, name), rest) if dot else getattr(value, name)


def _names(value: object, prefix: str = "") -> Iterator[str]:
    for name, item in _items(value).items():
        yield prefix + name
        if _named_items(item) is not None:
            yield from _names(item, f"{prefix}{name}.")


def choose(returned: object, names: Sequence[str], always_by_name: bool, what: str) -> list[Any]:
    """Picks the results that `out` asks for: see src/core/tensor/result_choice.h."""
    if not names or not (always_by_name or _named_items(returned) is not None):
        # A list for one key stays a list, even where a batch of one gives it a single item.
        is_one = isinstance(returned, list) and len(names) == 1
        items = [returned] if is_one else list(_items(returned).values()) or [returned]
        return [to_engine(item, f"the result of {what}") for item in items]
    results = []
    for name in names:
        if (found := _find(returned, name)) is _MISSING:
            offered = list(_names(returned))
            raise InputError(
                f"'out' asks for the result '{name}', but {what} returns "
                f"{', '.join(map(repr, offered)) or f'a {type(returned).__name__}'}; name those, "
                f'rename one with out = {{ KEY = "NAME" }}, or take the whole with "*" as the name'
            )
        results.append(to_engine(found, f"the result '{name}' of {what}"))
    return results
