"""Reads what `torch.save` wrote, without importing or calling anything that the file names.

PyTorch's restricted unpickler does the reading. It refuses a whole file for one object of a class
that it does not know, such as the run's `argparse.Namespace`, so each such class gets a stand-in.
"""

import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError

MOST_CLASSES = 1000
TUPLE_STATES = ("numpy.", "functools.")  # Their objects' state is a tuple, which no mapping takes.


class _Opaque:
    """Swallows any arguments and state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Record:
    """Makes a plain `OrderedDict`, which keeps a mapping's items and an object's attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _explain(path: Path, error: Exception) -> str:
    text = str(error)
    if "TorchScript archives" in text:
        return f'{path} is a TorchScript file; train it as a network of type = "torchscript"'
    if found := re.search(r"GLOBAL (\S+) whose module", text):
        return f"{path} would call {found[1]}, which no checkpoint needs; do not load it"
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return f"{path} is a safetensors file already; name it as a network's weights"
    lines = text.partition("WeightsUnpickler error:")[2].strip() or text
    cause = lines.partition("\n")[0].partition(". ")[0] or "it ends too early"
    return (
        f"{path} is damaged, or no checkpoint that can be read safely ({cause}); if you trust it, "
        "load it in your own code and torch.save its state_dict with the default pickle protocol"
    )


def load_pickled(path: Path) -> tuple[object, list[str]]:
    """The file's contents, with tensors on the CPU, and the names that got a stand-in."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\3\4"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    stand_ins: dict[str, type] = {}
    while True:
        allowed: list[Any] = [
            (stand_in, name if "." in name else f"builtins.{name}")  # The message omits that.
            for name, stand_in in stand_ins.items()
        ]
        try:
            with (
                torch.serialization.safe_globals(allowed),
                warnings.catch_warnings(action="ignore"),
            ):
                # The file is mapped, so that an optimiser's state is never read.
                return torch.load(path, "cpu", weights_only=True, mmap=is_zip), list(stand_ins)
        except Exception as error:  # A damaged pickle can raise any kind of error.
            found = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            refused = found[1] if found and isinstance(error, pickle.UnpicklingError) else None
            if refused is None or refused in stand_ins or len(stand_ins) > MOST_CLASSES:
                raise InputError(_explain(path, error)) from None
            stand_ins[refused] = _Opaque if refused.startswith(TUPLE_STATES) else _Record
