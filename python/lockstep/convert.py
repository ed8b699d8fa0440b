"""Converts PyTorch checkpoints to safetensors, without running pickled code."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lockstep.errors import InputError
from lockstep.unpickle import load_pickled

WeightNorm = Literal["keep", "hook", "parametrized"]
Tensors = dict[str, Tensor]

MAIN_ENTRIES = ("state_dict", "model_state_dict")
WRAPPERS = ("module.", "_orig_mod.")  # DataParallel, DDP and torch.compile add these to keys.


@dataclass
class Weights:
    tensors: Tensors = field(repr=False)
    notes: list[str]
    """What was chosen, renamed and left out, a sentence each."""


def _join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _few(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _is_module(value: object) -> bool:
    return isinstance(value, Mapping) and hasattr(value, "_parameters")


def _entries(value: Any) -> Mapping[Any, Any]:
    if _is_module(value):
        passing = getattr(value, "_non_persistent_buffers_set", ())
        buffers = {name: buffer for name, buffer in value._buffers.items() if name not in passing}
        return {**value._parameters, **buffers, **value._modules}
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _flatten(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    for name, entry in _entries(value).items():
        yield from _flatten(entry, _join(path, name))


def _state_dicts(value: object, path: str = "") -> dict[str, object]:
    """The innermost mappings of tensors, by path, other than an optimiser's."""
    if _is_module(value):
        return {path: value}
    entries = _entries(value)
    if "param_groups" in entries:
        return {}
    inner: dict[str, object] = {}
    for name, entry in entries.items():
        if not str(name).endswith("_extra_state"):
            inner |= _state_dicts(entry, _join(path, name))
    if inner or not isinstance(value, Mapping):
        return inner
    return {path: value} if any(isinstance(entry, Tensor) for entry in entries.values()) else {}


def _entry_at(value: object, key: str) -> object:
    """The entry at a dotted path, where a name may itself hold dots."""
    entries = {str(name): entry for name, entry in _entries(value).items()}
    if key in entries:
        return entries[key]
    for name, entry in entries.items():
        if key.startswith(name + "."):
            return _entry_at(entry, key[len(name) + 1 :])
    return None


def _unique(pairs: Iterator[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for key, tensor in pairs:
        if key in tensors:
            raise InputError(f"two tensors would be called {key}; take one part with --key")
        tensors[key] = tensor
    return tensors


def _unwrapped(value: object, lone_name: str) -> Tensors:
    tensors = _unique(_flatten(value, lone_name if isinstance(value, Tensor) else ""))
    for wrapper in WRAPPERS:
        if tensors and all(key.startswith(wrapper) for key in tensors):
            return _unwrapped({key[len(wrapper) :]: t for key, t in tensors.items()}, lone_name)
    return _unique((key.replace("._orig_mod.", "."), tensor) for key, tensor in tensors.items())


def _choose(contents: object, key: str | None, source: Path) -> Weights:
    found = _state_dicts(contents)
    if key is None:
        main = [name for name in MAIN_ENTRIES if name in found]
        chosen = {name: found[name] for name in main[:1] or found}
    else:
        chosen = {"": contents} if key == "." else {key: _entry_at(contents, key)}
    parts = {name: _unwrapped(part, name or "tensor") for name, part in chosen.items()}
    if not any(parts.values()):
        names = _few([name for name in found if name])
        cure = f"--key may be {names}" if names else "--key . takes every tensor that it has"
        raise InputError(f"{source} has no {f'tensors at {key}' if key else 'state dict'}; {cure}")

    if len(parts) == 1:
        ((name, tensors),) = parts.items()
        notes = [f"Took the entry {name}."] if name else []
    else:
        tensors = _unique(_flatten(parts))
        notes = [
            f"Took the entries {_few(list(parts))}. Each key starts with its entry's name, so a "
            f'recipe says weights = {{ from = FILE, prefix = "{next(iter(parts))}." }}.'
        ]
    taken = {id(tensor) for tensor in tensors.values()}
    rest = [
        str(name)
        for name, entry in _entries(contents).items()
        if any(id(tensor) not in taken for _, tensor in _flatten(entry))
    ]
    return Weights(tensors, notes + ([f"Left out tensors of {_few(rest)}."] if rest else []))


def _weight_norm_keys(tensors: Tensors, form: WeightNorm) -> dict[str, str]:
    """The new name of each key of weight norm that is in the other form."""
    names: dict[str, str] = {}
    for key in tensors:
        if form == "hook":
            found = re.fullmatch(r"(.*\.|)parametrizations\.([^.]+)\.original0", key)
        else:
            found = re.fullmatch(r"(.*\.|)([^.]+)_g", key)
        if found is None:
            continue
        hook = [f"{found[1]}{found[2]}_{part}" for part in "gv"]
        parametrized = [f"{found[1]}parametrizations.{found[2]}.original{n}" for n in "01"]
        old, new = (parametrized, hook) if form == "hook" else (hook, parametrized)
        if old[1] in tensors:
            names.update(zip(old, new, strict=True))
    return names


def read_checkpoint(
    source: str | os.PathLike[str],
    *,
    key: str | None = None,
    prefix: str = "",
    weight_norm: WeightNorm = "keep",
) -> Weights:
    """The weights in a file that `torch.save` wrote, less any `module.` prefix.

    `key` names an entry, with dots between levels, or is "." for the whole file. Without it, the
    entry `state_dict` is taken, or else every state dict, under its name if there are several.
    `prefix` then selects keys and is stripped. `weight_norm` renames to `weight_g` and `weight_v`
    ("hook"), or to `parametrizations.weight.original0` and `original1`.
    """
    if weight_norm not in ("keep", "hook", "parametrized"):
        raise InputError(f"weight_norm must be keep, hook or parametrized, not {weight_norm!r}")
    source = Path(source)
    contents, foreign = load_pickled(source)
    try:
        weights = _choose(contents, key, source)
    except RecursionError:
        raise InputError(f"{source} contains itself; torch.save its state_dict alone") from None
    if foreign:
        weights.notes.append(f"Did not import or run {_few(foreign)}; only tensors were taken.")
    tensors = {k[len(prefix) :]: t for k, t in weights.tensors.items() if k.startswith(prefix)}
    if not tensors:
        raise InputError(f"no key starts with '{prefix}'; they are {_few(list(weights.tensors))}")
    if len(tensors) < len(weights.tensors):
        weights.notes.append(f"Left out {len(weights.tensors) - len(tensors)} keys by --prefix.")

    if weight_norm != "keep":
        names = _weight_norm_keys(tensors, weight_norm)
        tensors = _unique((names.get(name, name), tensor) for name, tensor in tensors.items())
        weights.notes.append(f"Renamed the keys of {len(names) // 2} weight-normed layers.")
    elif _weight_norm_keys(tensors, "hook"):
        weights.notes.append("For a native network, add --weight-norm hook.")
    return Weights(tensors, weights.notes)


def _storable(tensors: Tensors) -> Tensors:
    """The format has no strides or sharing, so each key of a tied tensor gets its own copy."""
    storages = set()
    plain = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise InputError(f"{name} is sparse, quantised or without values; save it as dense")
        tensor = tensor.detach().contiguous()
        storage = tensor.untyped_storage()
        is_own = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes
        storages.add(storage.data_ptr())
        plain[name] = tensor if is_own else tensor.clone()
    return plain


def convert_checkpoint(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    key: str | None = None,
    prefix: str = "",
    weight_norm: WeightNorm = "keep",
) -> Weights:
    """Writes `read_checkpoint`'s result to `out` as safetensors, whole or not at all."""
    out = Path(out)
    if out.is_dir():
        raise InputError(f"{out} is a folder; name a file, such as weights.safetensors")
    weights = read_checkpoint(source, key=key, prefix=prefix, weight_norm=weight_norm)
    if out.exists() and out.samefile(source):
        raise InputError(f"{out} is the checkpoint itself; name another file")
    tensors = _storable(weights.tensors)
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, {"format": "pt"})
            partial.chmod(mode)  # safetensors may leave it readable by its owner alone.
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    except KeyError as error:
        raise InputError(f"safetensors cannot hold {error}; cast it in the checkpoint") from None
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {out}: {error}") from None
    return weights
