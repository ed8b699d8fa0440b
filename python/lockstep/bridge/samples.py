"""Takes one table's part of a micro-batch apart into samples, and collates them again."""

from typing import Any, TypedDict

import torch
from torch import Tensor

from lockstep.bridge.values import to_engine
from lockstep.errors import InputError

Sample = dict[str, Any]
"""Tensors, and a str for each field of text."""
Lengths = list[list[Any]]
"""Each padded dimension, with each sample's size along it."""


class Batch(TypedDict):
    tensors: dict[str, Tensor]
    """KEY, and KEY_length, KEY_label and the fields where the table has them."""
    texts: dict[str, list[str]]
    lengths: Lengths
    items: list[str]
    time_dim: int
    """The dimension of KEY that KEY_length measures."""


def sample_of(batch: Batch, key: str, index: int) -> Sample:
    """Returns a copy of the sample, without its padding."""
    sample = {name: tensor[index] for name, tensor in batch["tensors"].items()}
    for dim, sizes in batch["lengths"]:
        sample[key] = sample[key].narrow(dim - 1, 0, sizes[index])
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in sample.items()}
    return copies | {name: texts[index] for name, texts in batch["texts"].items()}


def _checked_value(name: str, value: object, before: Tensor | str, is_data: bool) -> Tensor | str:
    if isinstance(before, str):
        if not isinstance(value, str):
            raise InputError(
                f"'{name}' is text, so it must stay a str, but is a {type(value).__name__}; an "
                "injector can turn it into ids"
            )
        return str(value)
    try:
        tensor = torch.as_tensor(to_engine(value, name)).detach()
    except (InputError, TypeError, ValueError, RuntimeError):
        raise InputError(f"'{name}' must be a tensor, but is a {type(value).__name__}") from None
    # A plain 0 is a fine number, and a mask may come back from a picture library as bytes.
    widens = not is_data if before.is_floating_point() else before.dtype == torch.int64
    if widens and not tensor.is_floating_point():
        return tensor.to(before.dtype)
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def checked(returned: object, before: Sample, key: str, time_dim: int) -> Sample:
    """Returns the transform's result with every key of `before`, and with its true length."""
    if not isinstance(returned, dict) or key not in returned:
        found = (
            f"the keys {list(returned)}" if isinstance(returned, dict) else type(returned).__name__
        )
        raise InputError(f"it must return a dict with the key '{key}', but returns {found}")
    if new := [name for name in returned if name not in before]:
        raise InputError(
            f"it returns the key {new[0]!r}, but the table has only {list(before)}; a Python "
            "injector can make further keys"
        )
    sample = dict(before)
    for name, value in returned.items():
        sample[name] = _checked_value(name, value, before[name], is_data=name == key)
    if (length := f"{key}_length") in before and sample[key].dim() > 0:
        size = sample[key].size(_time_axis(before[key], sample[key], time_dim))
        # A length that the transform has set itself says that it has padded the sample.
        stated = int(sample[length])
        sample[length] = torch.tensor(size if stated == before[length] else min(stated, size))
    return sample


def _time_axis(before: Tensor, after: Tensor, time_dim: int) -> int:
    is_last = time_dim in (-1, before.dim())
    return after.dim() - 1 if is_last else min(time_dim - 1, after.dim() - 1)


def collate(
    samples: list[Sample], batch: Batch, key: str, pad_value: float, align: int
) -> tuple[dict[str, Tensor], Lengths]:
    """Pads KEY to the largest sample, or as it was if no sample has changed its size."""
    for name in batch["tensors"]:
        forms = [(s[name].dtype, s[name].dim() if name == key else s[name].shape) for s in samples]
        if (odd := next((i for i, form in enumerate(forms) if form != forms[0]), None)) is not None:
            shown = [f"{samples[i][name].dtype} {list(samples[i][name].shape)}" for i in (0, odd)]
            raise InputError(
                f"'{name}' is {shown[0]} for {batch['items'][0]}, but {shown[1]} for "
                f"{batch['items'][odd]}, so they cannot share a batch"
            )
    others = [name for name in batch["tensors"] if name != key]
    tensors = {name: torch.stack([s[name] for s in samples]) for name in others}
    values, former = [sample[key] for sample in samples], batch["tensors"][key]
    sizes = [list(along) for along in zip(*(value.shape for value in values), strict=True)]
    old_sizes = [[size] * len(values) for size in former.shape[1:]]
    for dim, along in batch["lengths"]:
        old_sizes[dim - 1] = along
    shape = list(former.shape[1:]) if sizes == old_sizes else [max(along) for along in sizes]
    if f"{key}_length" in tensors and sizes:
        axis = _time_axis(former[0], values[0], batch["time_dim"])
        if sizes[axis] != old_sizes[batch["time_dim"] - (batch["time_dim"] > 0)]:
            shape[axis] += -shape[axis] % align
        sizes[axis] = tensors[f"{key}_length"].tolist()
    lengths = [[axis + 1, along] for axis, along in enumerate(sizes) if min(along) < shape[axis]]
    tensors[key] = torch.full([len(values), *shape], pad_value, dtype=values[0].dtype)
    for target, value in zip(tensors[key], values, strict=True):
        target[tuple(map(slice, value.shape))] = value
    return tensors, lengths
