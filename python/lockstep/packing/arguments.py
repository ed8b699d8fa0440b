"""Checks the arguments of `pack`."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError
from lockstep.packing.values import a_kind, label_text, whole_number

# Each kind, as a manifest names it, is also the key of an item's media.
_KINDS = {
    "audio": "audio",
    "image": "image",
    "images": "image",
    "mask": "mask",
    "masks": "mask",
    "array": "array",
    "arrays": "array",
}
_OPTIONS_OF_KIND = {
    "audio": ("sample_rate", "channels", "layout"),
    "image": ("short_side", "quality", "max_megapixels", "layout", "pixel_range"),
    "mask": ("short_side", "max_megapixels"),
    "array": ("key",),
}
SPOOL = ".lockstep-spool"


def checked_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in plain types. The engine checks their ranges, as for the command."""
    options = dict(arguments)
    if (kind := _KINDS.get(options["kind"])) is None:
        raise InputError(
            f"kind must be 'audio', 'images', 'masks' or 'arrays', but is {options['kind']!r}"
        )
    for name in itertools.chain(*_OPTIONS_OF_KIND.values()):
        if options[name] is not None and name not in _OPTIONS_OF_KIND[kind]:
            raise InputError(f"{name} does not apply to kind={options['kind']!r}")
    if not os.fspath(options["store"]):
        raise InputError("store is empty text; name the folder to make")
    folder = Path(options["store"]).absolute()
    for name in ("sample_rate", "channels", "short_side", "quality", "max_rejects", "threads"):
        options[name] = whole_number(name, options[name])
    for name, convert in (("shard_size", str), ("max_item_size", str), ("max_megapixels", float)):
        options[name] = None if options[name] is None else convert(options[name])
    return options | {
        "kind": kind,
        "store": str(folder),
        "spool": str(folder / SPOOL),
        "ignore": _listed(options["ignore"]),
        "missing_labels": [label_text(label) for label in _listed(options["missing_labels"])],
        "empty_label": label_text(options["empty_label"]),
        "verbatim_labels": bool(options["verbatim_labels"]),
        "overwrite": bool(options["overwrite"]),
        "append": bool(options["append"]),
    }


def check_data(data: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike):
        raise InputError("data is a path, but must give dicts; `lockstep pack` packs a folder")
    if isinstance(data, Mapping):
        raise InputError(
            f"data is a dict with the keys {list(data)[:10]}, but must give a dict for each item; "
            "if those are splits, choose one"
        )
    if not (is_indexed(data) or isinstance(data, Iterable)):
        raise InputError(
            f"data must be iterable, or have __len__ and __getitem__, but is {a_kind(data)}"
        )


def is_indexed(data: Any) -> bool:
    return (
        isinstance(data, Sized)
        and hasattr(data, "__getitem__")
        and not isinstance(data, torch.utils.data.IterableDataset)
    )


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else sorted(values, key=str)
