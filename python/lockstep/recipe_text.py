"""Writes a recipe that a script holds as a dict in TOML, which is what a run records."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.bridge.importer import is_own_file
from lockstep.errors import InputError

CODE_KEYS = {"factory", "function", "transform", "validation_transform"}


class RecipeWriter:
    """Gives each callable a reference, under which `callables` then holds it."""

    def __init__(self) -> None:
        self.callables: dict[str, Callable[..., Any]] = {}

    def document(self, recipe: Mapping[str, Any]) -> str:
        return "\n".join(self._entries(recipe, "", in_args=False))

    def override(self, key: str, value: object) -> list[str]:
        """Returns the arguments of --set that make this change."""
        table, _, last = key.rpartition(".")
        if callable(value) and last in CODE_KEYS:
            return [f"{table}.{k}={_string(v)}" for k, v in self._name(last, value).items()]
        return [f"{key}={self._value(value, key, 'args' in key.split('.'))}"]

    def _entries(self, table: Mapping[str, Any], path: str, in_args: bool) -> list[str]:
        entries = dict(table)
        for key, value in table.items():
            if key in CODE_KEYS and callable(value) and not in_args:
                entries |= self._name(key, value)
        return [
            f"{_string(str(key))} = {self._value(value, f'{path}{key}', in_args or key == 'args')}"
            for key, value in entries.items()
            if value is not None or in_args
        ]

    def _value(self, value: object, path: str, in_args: bool) -> str:
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, int | float):
            return repr(value)
        if isinstance(value, str | os.PathLike):
            return _string(os.fspath(value))
        if value is None and in_args:
            return '"None"'
        if isinstance(value, Mapping):
            return f"{{ {', '.join(self._entries(value, f'{path}.', in_args))} }}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._value(item, path, in_args) for item in value)}]"
        raise InputError(
            f"{path} is a {type(value).__name__}, which a run cannot record. A recipe holds "
            "numbers, strings, lists and dicts; bind anything else with functools.partial"
        )

    def _name(self, key: str, function: Callable[..., Any]) -> dict[str, str]:
        """Returns the keys that name the callable, by which a command may import it later."""
        is_named = hasattr(function, "__qualname__")
        named: Any = function if is_named else getattr(function, "func", type(function))
        name = getattr(named, "__qualname__", type(named).__qualname__)
        owner = getattr(function, "__self__", None)
        if isinstance(owner, type):
            named, name = owner, f"{owner.__qualname__}.{named.__name__}"
        elif not is_named or not isinstance(owner, type(None) | type(sys)):
            name += ".<object>"
        module = named.__module__ or "builtins"
        file = getattr(sys.modules.get(module), "__file__", None)
        keys = {}
        if file is not None and is_own_file(path := Path(file).resolve()):
            depth = module.count(".") + (path.stem == "__init__")
            keys["code_folder"] = str(path.parents[min(depth, len(path.parents) - 1)])
            module = path.name if module == "__main__" else module
        reference = f"{module}:{name}"
        while self.callables.setdefault(reference, function) != function:
            reference += ".<other>"
        return {key: reference, **keys}


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
