"""Python companions of the lockstep trainer. Training needs none of them."""

from importlib import import_module
from typing import TYPE_CHECKING

from lockstep.errors import InputError

__version__ = "0.1.0"
__all__ = [
    "ExportInfo",
    "InputError",
    "StoreDataset",
    "convert_checkpoint",
    "load_export",
    "read_checkpoint",
    "read_export_info",
    "script",
]

if TYPE_CHECKING:
    from lockstep import script
    from lockstep.convert import convert_checkpoint, read_checkpoint
    from lockstep.exports import ExportInfo, load_export, read_export_info
    from lockstep.store import StoreDataset
else:
    # The names are imported on first use, so that `--help` does not wait for PyTorch.
    _HOMES = {
        "ExportInfo": "exports",
        "StoreDataset": "store",
        "convert_checkpoint": "convert",
        "load_export": "exports",
        "read_checkpoint": "convert",
        "read_export_info": "exports",
    }

    def __getattr__(name: str) -> object:
        if name == "script":
            return import_module("lockstep.script")
        if name not in _HOMES:
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        return getattr(import_module(f"lockstep.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
