"""Runs a `torch.nn.Module` as a network: see src/models/python/python_network.h."""

import contextlib
import copy
import functools
import json
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.bridge import blocks, session
from lockstep.bridge.channels_last import keep_channels_last
from lockstep.bridge.code import Code
from lockstep.bridge.layout import layout
from lockstep.bridge.module_state import ModuleState, move, refuse_unfit, unwrapped
from lockstep.bridge.randomness import seed_all
from lockstep.bridge.values import choose, own_copy
from lockstep.bridge.watcher import Watcher
from lockstep.errors import InputError

_MOST_SHAPES_COMPILED = 64


def _copy_of(module: nn.Module) -> nn.Module:
    # A weight that a hook has computed, as weight norm's is, cannot be copied with its graph.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(unwrapped(module), computed)


@contextlib.contextmanager
def _without_gradients() -> Iterator[None]:
    """A reentrant checkpoint warns of a pass that records no graph, though that is meant here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield


class Network:
    def __init__(
        self, code: str, name: str, seed: int, like: Tensor, is_average: bool, compiled: str
    ) -> None:
        """`like` has the run's device and type. `compiled` is "whole", "blocks" or empty."""
        self._session = session.current()
        self._name, self._compiled, self._device = name, compiled, like.device
        self._is_given = name in self._session.modules
        made = self._make(Code.parse(code), seed, like.device, is_average)
        self._module = module = unwrapped(made)
        # A module that the user has compiled is called as that.
        self._forward: Callable[..., Any] = made if "_orig_mod" in made._modules else module
        refuse_unfit(module)
        with contextlib.ExitStack() as undo:
            keep_channels_last(module, undo)
            self._adopt(module, like, is_average)
            self._undo = undo.pop_all()
        self._training: bool | None = None
        self._changes_in_eval: bool | None = None
        self._undo.callback(module.train, module.training)

    def _adopt(self, module: nn.Module, like: Tensor, is_average: bool) -> None:
        name = self._name
        move(module, like.device, like.dtype)
        module.zero_grad()
        self._state = ModuleState(module)
        self._trainable = {key for key, x in self._state.parameters.items() if x.requires_grad}
        for key, parameter in self._state.parameters.items():
            own = f"{name}.{key}" + (" of the EMA" if is_average else "")
            if (other := self._session.owners.setdefault(parameter, own)) != own:
                raise InputError(
                    f"{own} and {other} are one parameter. A factory must make a new module each "
                    "time, and networks that share weights must be one, with several methods"
                )
        self._watcher = Watcher(name, module, self._session.exact, self._state.held_buffers)

    def _make(self, code: Code, seed: int, device: torch.device, is_average: bool) -> nn.Module:
        if self._is_given:
            given = self._session.modules[self._name]
            return _copy_of(given) if is_average else given
        if not code.reference:
            raise InputError(
                "its module was given to lockstep.train, so only a script can run it. Give it "
                f"again, or add --set networks.{self._name}.factory=FILE.py:NAME"
            )
        factory = self._session.resolve(code)
        if isinstance(factory, nn.Module):
            raise InputError(
                f"{code.reference} is a module; name a function or class that makes it"
            )
        seed_all(seed, device)
        made = factory(**code.arguments)
        if not isinstance(made, nn.Module):
            raise InputError(
                f"{code.reference} must return an nn.Module, not {type(made).__name__}"
            )
        return made

    def close(self) -> None:
        """Leaves the module as it came, but for its weights and its device."""
        self._undo.close()
        for key, parameter in self._state.parameters.items():
            parameter.requires_grad_(key in self._trainable)

    def parameters(self) -> dict[str, Tensor]:
        return self._state.parameters

    def buffers(self) -> dict[str, Tensor]:
        return self._state.buffers()

    def all_tensors(self) -> list[Tensor]:
        tensors = (*self._module.parameters(), *self._module.buffers())
        return [tensor.detach() for tensor in tensors if tensor.numel() > 0]

    def aliases(self) -> dict[str, str]:
        return {name: key for name, key in self._state.state_dict.items() if name != key}

    def layout(self) -> str:
        return json.dumps(layout(self._module, self._state, self._trainable))

    def can_be_rebuilt(self) -> bool:
        return not self._is_given

    def check_method(self, method: str) -> None:
        self._method(method)

    def _method(self, method: str) -> Callable[..., Any]:
        if method == "forward":
            return self._forward
        with contextlib.suppress(AttributeError):
            if callable(found := operator.attrgetter(method)(self._module)):
                return found
        raise InputError(f"the network '{self._name}' has no method or submodule '{method}'")

    def _prepare(self, recompute: bool) -> None:
        """This waits for the first call, so that the EMA's copy is made without the wrappers."""
        # A kernel for any shape is chosen by the first shapes that a rank happens to see.
        compile_ = functools.partial(torch.compile, dynamic=False if self._session.exact else None)
        if self._compiled and self._session.exact:
            config: Any = torch._dynamo.config
            limits = config.patch(
                recompile_limit=_MOST_SHAPES_COMPILED, fail_on_recompile_limit_hit=True
            )
            self._undo.enter_context(limits)
        if self._compiled == "blocks":
            for block in blocks.blocks(self._module):
                blocks.wrap_forward(block, compile_, self._undo)
        if recompute:
            blocks.recompute(self._module, self._compiled == "whole", self._undo)
        if self._compiled == "whole":
            self._forward = compile_(self._module)

    def call(
        self,
        method: str,
        arguments: list[Any],
        names: list[str],
        always_by_name: bool,
        training: bool,
        recompute: bool,
        seed: int,
    ) -> list[Any]:
        """The last of `arguments` is the dict of keywords."""
        if self._training is None:
            self._prepare(recompute)
        if training != self._training:
            self._module.train(training)
            self._training = training
        function, state = self._method(method), self._state

        def run(is_probe: bool = False) -> list[Any]:
            *positional, keywords = own_copy(arguments, with_graphs=is_probe)
            seed_all(seed, self._device)
            dry = training and not torch.is_grad_enabled()
            with _without_gradients() if dry else contextlib.nullcontext():
                returned = function(*positional, **keywords)
            return choose(returned, names, always_by_name, f"{self._name}.{method}")

        def probe() -> list[Any]:
            before = state.copy_buffers()
            # An earlier call's graph may hold the old buffers.
            state.set_buffers(state.copy_buffers())
            results = run(is_probe=True)
            state.settle()
            after = state.copy_buffers()
            state.set_buffers(before)
            return [results, after]

        self._watcher.probe((method, training), probe)
        if not training:
            return self._keeping_buffers(run)
        results = run()
        state.settle()
        self._watcher.note_call()
        return results

    def _keeping_buffers(self, run: Callable[[], list[Any]]) -> list[Any]:
        """Most modules change no buffer in eval mode, and the first call shows which do."""
        state = self._state
        before = None if self._changes_in_eval is False else state.copy_buffers()
        versions = [buffer._version for buffer in state.held_buffers()]
        results = run()
        changed = state.settle() or versions != [x._version for x in state.held_buffers()]
        self._changes_in_eval = self._changes_in_eval or changed
        if changed and before is None:
            raise InputError(
                f"{self._name} changes a buffer in only some of its calls in eval mode"
            )
        if changed and before is not None:
            state.set_buffers(before)
        return results
