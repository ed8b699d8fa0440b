"""A module's parameters and buffers, as the engine needs them: named once, and never moving."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lockstep.errors import InputError


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module within a compiled or a DDP one, whose names have no prefix."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return (
        unwrapped(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module
    )


def named_state(module: nn.Module) -> dict[str, Tensor]:
    """Returns the `state_dict`'s own tensors, a tied one under its first name only."""
    module = unwrapped(module)
    names: dict[Tensor, str] = {}
    for key, value in itertools.chain(
        module.state_dict(keep_vars=True).items(), module.named_parameters()
    ):
        if isinstance(value, Tensor):
            names.setdefault(value, key)
    return {key: tensor for tensor, key in names.items()}


def move(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this leaves a float64 or complex buffer in its type."""

    def moved(tensor: Tensor) -> Tensor:
        casts = tensor.is_floating_point() and (
            isinstance(tensor, nn.Parameter) or tensor.element_size() < dtype.itemsize
        )
        return tensor.to(device, dtype if casts else None).contiguous()

    # `_apply` would give each holder of a shared buffer a copy of its own.
    done: dict[Tensor, Tensor] = {}
    module._apply(
        lambda x: moved(x) if isinstance(x, nn.Parameter) else done.setdefault(x, moved(x))
    )


class Modes:
    """Switches a function that is a module to eval mode, and back to the modes that it was made in.

    A loss often holds a frozen model in eval mode, which `train()` would undo.
    """

    def __init__(self, function: object) -> None:
        parts = function.modules() if isinstance(function, nn.Module) else ()
        self._training = [part for part in parts if part.training]

    def set(self, training: bool) -> None:
        for part in self._training:
            part.training = training


def refuse_unfit(module: nn.Module) -> None:
    """Throws for what lockstep could not train or save as PyTorch would."""
    for name, part in module.named_modules():
        if isinstance(part, nn.SyncBatchNorm):
            raise InputError(
                f"{name} is a SyncBatchNorm, but statistics are those of one micro-batch, on any "
                "number of ranks; use BatchNorm, with a run.micro_batch that is large enough"
            )
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} has no shape yet; call the module once in the factory")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{name} must be a dense tensor with values")
    own = {*module.parameters(), *module.buffers()}
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or value not in own:
            raise InputError(
                f"the state_dict's {name} is neither a parameter nor a buffer, so a checkpoint "
                "could not hold it; make it a buffer"
            )
        if value.is_complex():
            raise InputError(f"{name} is complex; keep it as torch.view_as_real gives it")
    places: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        if parameter.numel() > 0 and places.setdefault(parameter.data_ptr(), name) != name:
            raise InputError(
                f"{places[parameter.data_ptr()]} and {name} are two parameters in one memory; tie "
                "them by assigning the parameter itself"
            )


@dataclass
class _Buffer:
    key: str
    holders: list[tuple[nn.Module, str]]
    kept: Tensor
    """The engine's tensor. It shares its memory with the one that the module holds."""

    def take(self, values: Tensor) -> None:
        # The memory is replaced and not written, since a graph may have saved the old values.
        self.kept.data = values
        shared = self.kept.data
        for owner, name in self.holders:
            owner._buffers[name] = shared


class ModuleState:
    """Follows the tensors that a call assigns, so that the engine's stay the module's."""

    def __init__(self, module: nn.Module) -> None:
        state = named_state(module)
        parameters = set(module.parameters())
        self.parameters = {key: tensor for key, tensor in state.items() if tensor in parameters}
        self._memory = [(key, tensor, tensor.data) for key, tensor in self.parameters.items()]
        buffers = {
            tensor: _Buffer(key, [], tensor.data)
            for key, tensor in state.items()
            if tensor not in parameters
        }
        for owner in module.modules():
            for name, tensor in owner._buffers.items():
                if tensor in buffers:
                    buffers[tensor].holders.append((owner, name))
        self._buffers = list(buffers.values())
        keys = {tensor: key for key, tensor in state.items()}
        self.state_dict = {
            name: keys[tensor] for name, tensor in module.state_dict(keep_vars=True).items()
        }
        """Each key of the `state_dict`, with the name under which the engine has its tensor."""

    def buffers(self) -> dict[str, Tensor]:
        return {buffer.key: buffer.kept for buffer in self._buffers}

    def held_buffers(self) -> list[Tensor]:
        """Returns the tensors that the module holds for them now."""
        held = (getattr(owner, name, None) for b in self._buffers for owner, name in b.holders)
        return [tensor for tensor in held if tensor is not None]

    def copy_buffers(self) -> list[Tensor]:
        return [buffer.kept.clone() for buffer in self._buffers]

    def set_buffers(self, values: list[Tensor]) -> None:
        for buffer, tensor in zip(self._buffers, values, strict=True):
            buffer.take(tensor)

    def settle(self) -> bool:
        """Takes over what the last call assigned, and returns whether that was any buffer."""
        settle_parameters(self._memory)
        assigned = False
        for buffer in self._buffers:
            for owner, name in buffer.holders:
                now, kept = getattr(owner, name, None), buffer.kept
                if now is None or now.shape != kept.shape:
                    raise InputError(
                        f"the module changes the shape of its buffer {buffer.key}, which ranks and "
                        "checkpoints cannot share. If it is a cache, give it persistent=False; if "
                        "the first call sizes it, make that call in the factory"
                    )
                if now.data_ptr() == kept.data_ptr() and now.is_contiguous():
                    continue
                if now.is_floating_point() and not kept.is_floating_point():
                    raise InputError(f"the module makes its integer buffer {buffer.key} a float")
                buffer.take(torch.empty_like(kept).copy_(now.detach()))
                assigned = True
        return assigned


def settle_parameters(memory: list[tuple[str, Tensor, Tensor]]) -> None:
    """Code that assigns a parameter's `.data` would part it from the memory that is trained.

    Each item is a name, the parameter, and a tensor in that memory.
    """
    for key, parameter, kept in memory:
        if parameter.data_ptr() != kept.data_ptr():
            if parameter.shape != kept.shape:
                raise InputError(f"the code changes the shape of the parameter {key}")
            parameter.data = kept.copy_(parameter.detach())
