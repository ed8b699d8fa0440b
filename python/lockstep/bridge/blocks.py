"""Recomputes or compiles a module block by block, in a way that can be undone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.bridge.randomness import plain_state, set_plain_state

Forward = Callable[..., Any]


def _has_own_switch(module: nn.Module) -> bool:
    """A model of transformers must also turn its cache off, so it checkpoints its layers itself."""
    return getattr(type(module), "supports_gradient_checkpointing", False) is True


def _blocks(module: nn.Module, is_whole: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if is_whole(module):
        yield module
        return
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    # A lone layer would save no memory, and may work in place.
    composite = [child for child in module.children() if next(child.children(), None) is not None]
    if isinstance(module, nn.Sequential) and not composite:
        yield module
    for child in composite:
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child, is_whole)


def blocks(
    module: nn.Module, is_whole: Callable[[nn.Module], bool] = lambda _: False
) -> list[nn.Module]:
    """Returns the outermost items of its lists that have parts of their own, or else the module."""
    found = dict.fromkeys(_blocks(module, is_whole)) or [module]
    return [block for block in found if not isinstance(block, torch.jit.ScriptModule)]


def wrap_forward(
    module: nn.Module, wrap: Callable[[Forward], Forward], undo: contextlib.ExitStack
) -> None:
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = wrap(module.forward)


def _replay(root: nn.Module, block: nn.Module) -> tuple[Any, Any]:
    """Returns a checkpoint's two contexts. The second call then sees the first one's buffers, draws
    and mode, and leaves no trace."""
    training, draws = root.training, plain_state()
    buffers = [
        (owner._buffers, name, tensor.clone())
        for owner in block.modules()
        for name, tensor in owner._buffers.items()
        if tensor is not None and name not in owner._non_persistent_buffers_set
    ]

    class Again(contextlib.ExitStack):
        def __enter__(self) -> "Again":
            self.callback(set_plain_state, plain_state())
            set_plain_state(draws)
            for table, name, tensor in buffers:
                self.callback(table.__setitem__, name, table[name])
                table[name] = tensor.clone()
            if root.training != training:
                self.callback(root.train, root.training)
                root.train(training)
            return self

    return contextlib.nullcontext(), Again()


def recompute(root: nn.Module, compiled: bool, undo: contextlib.ExitStack) -> None:
    """With `compiled`, the compiler sees the checkpoints, and keeps their state itself."""
    for block in blocks(root, _has_own_switch):
        options: dict[str, Any] = {"use_reentrant": False}
        if not compiled:
            options["context_fn"] = functools.partial(_replay, root, block)
        model: Any = block
        if not _has_own_switch(block):
            wrap_forward(block, functools.partial(_checkpointed, options), undo)
        elif not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable(options)
            undo.callback(model.gradient_checkpointing_disable)


def _checkpointed(options: dict[str, Any], forward: Forward) -> Forward:
    def run(*args: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **keywords)
        return checkpoint(functools.partial(forward, **keywords), *args, **options)

    return run
