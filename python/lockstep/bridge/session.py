"""What the components of one command share: see src/recipe/python_session.h."""

import contextlib
import difflib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from lockstep.bridge.code import Code
from lockstep.bridge.importer import Importer
from lockstep.bridge.module_state import Modes
from lockstep.bridge.randomness import seed_all
from lockstep.bridge.record import Record
from lockstep.errors import InputError


@dataclass
class _Process:
    """The engine runs one job at a time in a process, as MPI and the signals demand."""

    session: "Session | None" = None
    in_train: bool = False
    modules: Mapping[str, nn.Module] = field(default_factory=dict)
    callables: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


_process = _Process()


@contextlib.contextmanager
def providing(
    modules: Mapping[str, nn.Module], callables: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    """Offers a script's modules by name, and its callables by reference, to one run."""
    if _process.in_train or _process.session is not None:
        raise InputError(
            "lockstep.train or evaluate was called while lockstep was running. If a recipe imports "
            'the script, put the call under `if __name__ == "__main__":`'
        )
    _process.in_train, _process.modules, _process.callables = True, modules, callables
    try:
        yield
    finally:
        _process.in_train, _process.modules, _process.callables = False, {}, {}


def current() -> "Session":
    if _process.session is None:
        raise InputError(
            "the weights were trained with a Python transform; name it in a data table"
        )
    return _process.session


class Session:
    def __init__(
        self,
        uses: list[list[str]],
        checkpoint: str | None,
        take_new_code: bool,
        exact: bool,
        in_float64: bool,
        seed: int,
    ) -> None:
        self.exact = exact
        self.dtype = torch.float64 if in_float64 else torch.float32
        self.modules = _process.modules
        self.owners: dict[torch.Tensor, str] = {}
        """The network that each parameter belongs to."""
        self._seed = seed
        self._functions: dict[str, Callable[..., Any]] = {}
        self._modes: dict[str, Modes] = {}
        self._uses = [(where, key, Code.parse(text)) for where, key, text in uses]
        folders = [code.file.parent if code.file else code.folder for _, _, code in self._uses]
        named = [code.place for _, _, code in self._uses if code.file is None]
        named += [type(module).__module__ for module in self.modules.values()]
        self._importer = Importer(list(dict.fromkeys(folders)), named)
        try:
            self._record = Record(
                self._importer, Path(checkpoint) if checkpoint else None, take_new_code
            )
            # Large packages take seconds to import, which all ranks can spend at once.
            for where, _, code in self._uses:
                top = code.place.partition(".")[0]
                if code.file is None and self._importer.read(top) is None:
                    with _at(where):
                        self.resolve(code)
        except BaseException:
            self._importer.close()
            raise
        _process.session = self

    def close(self) -> None:
        _process.session = None
        for modes in self._modes.values():
            modes.set(training=True)
        self._importer.close()

    def load(self) -> None:
        for where, key, code in self._uses:
            with _at(where):
                (self.resolve if key == "factory" else self.function)(code)

    def changes(self) -> list[str]:
        return self._record.changes()

    def record(self) -> dict[str, bytes]:
        return self._record.files()

    def function(self, code: Code) -> Callable[..., Any]:
        """Returns the function with its `args`, or a class's instance that is made with them."""
        if (key := repr(code)) not in self._functions:
            found = self.resolve(code)
            if inspect.isclass(found):
                found = found(**code.arguments)
                if not callable(found):
                    raise InputError(f"{code.reference} is a class whose objects cannot be called")
            elif code.arguments:
                found = functools.partial(found, **code.arguments)
            self._functions[key] = found
            self._modes[key] = Modes(found)
        return self._functions[key]

    def modes(self, code: Code) -> Modes:
        return self._modes[repr(code)]

    def resolve(self, code: Code) -> Callable[..., Any]:
        """Imports what the reference names. A module always draws the same as it loads."""
        seed_all(self._seed)
        if code.reference in _process.callables:
            return _process.callables[code.reference]
        if "<" in code.name or code.place == "__main__":
            raise InputError(
                f"{code.reference} was given to lockstep.train as an object, which cannot be "
                "imported. Run that script again, or define it at the top level of a file"
            )
        found: Any = self._import(code)
        for part in code.name.split("."):
            if not hasattr(found, part):
                near = difflib.get_close_matches(part, dir(found), 1)
                hint = f"; did you mean '{near[0]}'?" if near else ""
                raise InputError(f"{code.place} has no '{code.name}'{hint}")
            found = getattr(found, part)
        if not callable(found):
            raise InputError(f"{code.reference} is a {type(found).__name__}, and cannot be called")
        return found

    def _import(self, code: Code) -> ModuleType:
        if code.file is not None:
            if (module := self._importer.import_file(code.file)) is None:
                raise InputError(f"there is no file {code.file}")
            return module
        try:
            return importlib.import_module(code.place)
        except ModuleNotFoundError as error:
            if not f"{code.place}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"there is no module '{error.name}' in {code.folder}, nor among this Python's "
                "packages; install it, or put its folder on PYTHONPATH"
            ) from None


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
