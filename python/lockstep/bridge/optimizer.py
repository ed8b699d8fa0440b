"""Runs a `torch.optim.Optimizer`: see src/optim/python_optimizer.cpp."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lockstep.bridge import optimizer_state, session
from lockstep.bridge.code import Code
from lockstep.bridge.module_state import settle_parameters
from lockstep.bridge.randomness import seed_all
from lockstep.bridge.watcher import Watcher, warn
from lockstep.errors import InputError


class Optimizer:
    def __init__(self, text: str, parameters: list[list[Any]]) -> None:
        """Each has a name, a tensor, a rate and a weight decay or None, and its layer's share."""
        code, current = Code.parse(text), session.current()
        self._reference = code.reference
        self._names: dict[Tensor, str] = {tensor: name for name, tensor, *_ in parameters}
        self._memory = [(name, tensor, tensor.data) for tensor, name in self._names.items()]
        groups: dict[tuple[float | None, float | None, float], dict[str, Any]] = {}
        for _, tensor, rate, decay, share in parameters:
            own = {k: v for k, v in (("lr", rate), ("weight_decay", decay)) if v is not None}
            groups.setdefault((rate, decay, share), {"params": [], **own})["params"].append(tensor)
        given = list(self._names) if list(groups) == [(None, None, 1)] else list(groups.values())
        self._optimizer = current.resolve(code)(given, **code.arguments)
        self._check()
        self._decay_layers({tensor: share for _, tensor, *_, share in parameters})
        self._rates = [group.get("lr") for group in self._optimizer.param_groups]
        self._factor = 1.0
        self._attributes = SimpleNamespace()
        self._watcher = Watcher(code.name, self._attributes, current.exact)

    def _check(self) -> None:
        made = self._optimizer
        if not isinstance(made, torch.optim.Optimizer):
            raise InputError(
                f"{self._reference} must return an Optimizer, not {type(made).__name__}"
            )
        if hasattr(made, "eval"):
            raise InputError(
                f"{self._reference} has an eval(), which changes the weights that are to be "
                "validated and saved; use `ema` with another optimiser"
            )
        updated = {parameter for group in made.param_groups for parameter in group["params"]}
        if left := [name for tensor, name in self._names.items() if tensor not in updated]:
            raise InputError(
                f"{self._reference} leaves out {len(left)} parameter(s), such as {left[0]}, which "
                "would never be trained; `freeze` those that are meant"
            )
        if not updated <= self._names.keys():
            raise InputError(f"{self._reference} updates tensors that it was not given")

    def _decay_layers(self, shares: dict[Tensor, float]) -> None:
        for group in self._optimizer.param_groups:
            found = {shares[parameter] for parameter in group["params"]}
            if found <= {1}:
                continue
            if len(found) > 1 or group.get("lr") is None:
                raise InputError(
                    f"layer_decay needs a rate for each layer, but {self._reference} does not keep "
                    "the groups that it is given, each with an `lr`"
                )
            group["lr"] = group["lr"] * found.pop()

    def step(self, gradients: list[Tensor | None], scale: float, factor: float, seed: int) -> None:
        """`scale` multiplies the gradients, and `factor` the rates."""
        if factor != self._factor:
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
                if rate is None:
                    raise InputError(f"{self._reference} has no rate for a schedule to change")
                group["lr"] = rate * factor
            self._factor = factor
        if scale != 1 and (present := [x for x in gradients if x is not None]):
            torch._foreach_mul_(present, scale)
        try:
            for parameter, gradient in zip(self._names, gradients, strict=True):
                parameter.grad = gradient
            seed_all(seed, parameter.device)
            self._optimizer.step()
        finally:
            for parameter in self._names:
                parameter.grad = None
        settle_parameters(self._memory)
        self._own_kept_gradients(gradients)
        saved = ("state", "param_groups", "defaults")
        vars(self._attributes).update(
            {k: v for k, v in vars(self._optimizer).items() if k not in saved}
        )
        self._watcher.note_call(always=True)

    def _own_kept_gradients(self, gradients: list[Tensor | None]) -> None:
        """An optimiser may keep a gradient as it is, but the next step reuses that memory."""
        for parameter, gradient in zip(self._names, gradients, strict=True):
            if gradient is None:
                continue
            state = self._optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.data_ptr() == gradient.data_ptr():
                    state[key] = value.clone()

    def rate(self) -> float:
        return float(self._optimizer.defaults.get("lr") or 0)

    def state(self) -> dict[str, Tensor]:
        return optimizer_state.flatten(self._optimizer, self._names)

    def load(self, tensors: dict[str, Tensor], handed_over: bool) -> None:
        structure = optimizer_state.structure_of(tensors) or {}
        if handed_over or structure.get("class") == type(self._optimizer).__qualname__:
            optimizer_state.restore(self._optimizer, self._names, tensors, strict=handed_over)
        else:
            warn(f"the checkpoint is another optimiser's, so {self._reference} starts afresh")
