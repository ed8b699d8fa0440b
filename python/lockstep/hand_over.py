"""Moves an optimiser's state between PyTorch and lockstep."""

import os
from collections.abc import Mapping, Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from lockstep.bridge.module_state import named_state
from lockstep.bridge.optimizer_state import STRUCTURE, flatten, restore
from lockstep.errors import InputError


def save_optimizer(
    optimizer: Optimizer | Sequence[Optimizer],
    networks: Mapping[str, nn.Module],
    path: str | os.PathLike[str],
) -> None:
    """Writes the file that a phase's `optimizer_state` names.

    `networks` holds the modules that the optimiser updates, under their names in the recipe. A
    `muon` phase takes the list of a Muon and an AdamW.
    """
    parts = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
    tensors: dict[str, Tensor] = {}
    for part in parts:
        tensors |= flatten(part, _names(part, networks))
    if len(parts) > 1:
        del tensors[STRUCTURE]
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(copies, path, {"format": "pt"})


def load_optimizer(
    optimizer: Optimizer | Sequence[Optimizer],
    networks: Mapping[str, nn.Module],
    path: str | os.PathLike[str],
) -> None:
    """Gives the optimiser the state that `lockstep export --optimizer` wrote. Its rates stay."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read an optimiser's state from {path}: {error}") from None
    *others, last = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
    for part in others:
        names = _names(part, networks)
        keys = [key for key in tensors if key.rpartition(".")[0] in names.values()]
        restore(part, names, {key: tensors.pop(key) for key in keys}, strict=True)
    restore(last, _names(last, networks), tensors, strict=True)


def _names(optimizer: Optimizer, networks: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    known = {
        tensor: f"{network}.{key}"
        for network, module in networks.items()
        for key, tensor in named_state(module).items()
    }
    updated = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in updated:
        if parameter not in known:
            raise InputError(
                f"the optimiser updates a tensor of shape {list(parameter.shape)} that is in none "
                f"of the networks {list(networks)}"
            )
    return {parameter: known[parameter] for parameter in updated}
