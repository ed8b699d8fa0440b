"""Turns a `torch.optim.Optimizer`'s state into the named tensors that a file holds, and back.

A parameter's tensors are named NETWORK.PARAMETER.KEY. All else, such as plain numbers and the
nesting, is JSON in the bytes of the tensor `python/structure`, which native optimisers do without.
"""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lockstep.errors import InputError

STRUCTURE = "python/structure"
Names = Mapping[Tensor, str]


def _group_state(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Some optimisers count their steps, or keep estimates, among a group's options."""
    options = {"params", "param_names", "lr", "initial_lr", "weight_decay"}
    options |= {
        name
        for base in type(optimizer).__mro__
        if issubclass(base, Optimizer)
        for name in inspect.signature(base.__init__).parameters
    }
    return {
        key: value
        for key, value in group.items()
        if key not in options
        and (key not in optimizer.defaults or value is not optimizer.defaults[key])
    }


def flatten(optimizer: Optimizer, names: Names) -> dict[str, Tensor]:
    """Returns the optimiser's own tensors, not copies."""
    tensors: dict[str, Tensor] = {}
    device = next(iter(names)).device

    def describe(value: object, name: str) -> list[Any]:
        if isinstance(value, Tensor):
            tensors[name] = value.detach()
            return ["tensor" if value.device == device else "host", name]
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            if name.endswith(".step") and isinstance(value, int | float):
                tensors[name] = torch.tensor(float(value))  # A native optimiser reads this one.
            return ["value", value]
        if isinstance(value, list | tuple):
            items = [describe(item, f"{name}.{index}") for index, item in enumerate(value)]
            return ["list" if isinstance(value, list) else "tuple", items]
        if isinstance(value, dict):
            return ["dict", [[key, describe(v, f"{name}.{key}")] for key, v in value.items()]]
        raise InputError(
            f"the optimiser keeps a {type(value).__name__} as {name}, which no file can hold"
        )

    structure = {
        "class": type(optimizer).__qualname__,
        "state": {
            name: describe(optimizer.state[parameter], name)
            for parameter, name in names.items()
            if optimizer.state.get(parameter)
        },
        "other": describe(
            {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)}, "python/other"
        ),
        "groups": [
            {
                "parameters": [names[parameter] for parameter in group["params"]],
                "state": describe(_group_state(optimizer, group), f"python/groups.{index}"),
            }
            for index, group in enumerate(optimizer.param_groups)
        ],
    }
    tensors[STRUCTURE] = torch.frombuffer(
        bytearray(json.dumps(structure), "ascii"), dtype=torch.uint8
    )
    return tensors


def structure_of(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Returns None for the state of a native optimiser."""
    return json.loads(tensors[STRUCTURE].numpy().tobytes()) if STRUCTURE in tensors else None


def _native_structure(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    state: dict[str, list[Any]] = {}
    for name in tensors:
        parameter, _, key = name.rpartition(".")
        if name.startswith(("tower/", "loss_scale")) or key in ("previous", "last_factor"):
            continue
        if tensors.get(f"{parameter}.step") != 0:  # PyTorch has no state before a first update.
            state.setdefault(parameter, ["dict", []])[1].append([key, ["tensor", name]])
    return {"state": state, "other": ["dict", []], "groups": []}


def restore(
    optimizer: Optimizer, names: Names, tensors: Mapping[str, Tensor], strict: bool
) -> None:
    """A parameter with no saved state starts afresh. With `strict`, all the state must find one."""
    structure = structure_of(tensors) or _native_structure(tensors)
    device = next(iter(names)).device
    if strict:
        if not structure["state"] and STRUCTURE not in tensors:
            raise InputError("the file holds no optimiser's state")
        if strays := sorted(structure["state"].keys() - set(names.values())):
            raise InputError(
                f"the file has the state of {strays[0]}, which this optimiser does not update; its "
                f"parameters have such names as {next(iter(names.values()))}"
            )

    def build(kind: str, content: Any) -> Any:
        if kind in ("tensor", "host"):
            return tensors[content].to(device if kind == "tensor" else "cpu", copy=True)
        if kind == "dict":
            return {key: build(*item) for key, item in content}
        if kind == "value":
            return content
        items = [build(*item) for item in content]
        return items if kind == "list" else tuple(items)

    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (saved := structure["state"].get(names[parameter])) is None:
                continue
            state = optimizer.state[parameter] = build(*saved)
            if isinstance(step := state.get("step"), Tensor):
                on_device = group.get("fused") or group.get("capturable")
                state["step"] = step.to(device if on_device else "cpu")
        own = {names[parameter] for parameter in group["params"]}
        for saved in structure["groups"]:
            if own.intersection(saved["parameters"]):
                group.update(build(*saved["state"]))
                break
    optimizer.state.update(build(*structure["other"]))
