"""Trains, evaluates and packs from Python, and reads what lockstep writes."""

from importlib import import_module
from typing import TYPE_CHECKING

from lockstep.errors import InputError, Stopped, TrainingError

__version__ = "0.1.0"
__all__ = [
    "ExportInfo",
    "InputError",
    "PackResult",
    "Stopped",
    "StoreDataset",
    "TrainResult",
    "TrainingError",
    "convert_checkpoint",
    "evaluate",
    "load_export",
    "load_optimizer",
    "pack",
    "read_checkpoint",
    "read_export_info",
    "save_optimizer",
    "script",
    "train",
]

if TYPE_CHECKING:
    from lockstep import script
    from lockstep.convert import convert_checkpoint, read_checkpoint
    from lockstep.evaluation import evaluate
    from lockstep.exports import ExportInfo, load_export, read_export_info
    from lockstep.hand_over import load_optimizer, save_optimizer
    from lockstep.packing import PackResult, pack
    from lockstep.store import StoreDataset
    from lockstep.training import TrainResult, train
else:
    # The names are imported on first use, so that `--help` does not wait for PyTorch.
    _HOMES = {
        "ExportInfo": "exports",
        "PackResult": "packing",
        "StoreDataset": "store",
        "TrainResult": "training",
        "convert_checkpoint": "convert",
        "evaluate": "evaluation",
        "load_export": "exports",
        "load_optimizer": "hand_over",
        "pack": "packing",
        "read_checkpoint": "convert",
        "read_export_info": "exports",
        "save_optimizer": "hand_over",
        "train": "training",
    }

    def __getattr__(name: str) -> object:
        if name == "script":
            return import_module("lockstep.script")
        if name not in _HOMES:
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        return getattr(import_module(f"lockstep.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
