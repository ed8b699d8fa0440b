"""The two ways from an eager module to TorchScript. Each works on a copy."""

import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lockstep.script.errors import ExportError
from lockstep.script.norms import clone, rewrite_norms

Calls = Mapping[str, tuple[Any, ...]]
"""Example arguments, by method."""


def script(module: nn.Module, calls: Calls) -> torch.jit.ScriptModule:
    module = clone(module).eval()  # Scripting reads every property, and must not advance a norm.
    rewrite_norms(module)
    marked = {}
    for name in calls.keys() - {"forward"}:
        own = getattr(type(module), name)
        # The mark goes on a twin of the function, since the class is still the user's.
        twin = types.FunctionType(
            own.__code__, own.__globals__, name, own.__defaults__, own.__closure__
        )
        twin.__annotations__, twin.__kwdefaults__ = own.__annotations__, own.__kwdefaults__
        vars(twin).update(vars(own))
        marked[name] = torch.jit.export(twin)
    if marked:
        base = type(module)
        module.__class__ = type(base.__name__, (base,), {**marked, "__module__": base.__module__})
    return torch.jit.script(module)


def trace(module: nn.Module, calls: Calls) -> torch.jit.ScriptModule:
    _refuse([f"'{path}' ({kind})" for path, kind in _layers_with_modes(module)])
    traced = record(module, calls, training=True)
    _refuse(sorted({found for name in calls for found in _calls_with_modes(getattr(traced, name))}))
    start = dict(module.named_buffers(remove_duplicate=False))
    for name, buffer in traced.named_buffers():  # Tracing has run the module.
        buffer.detach().copy_(start[name])
    return traced


def record(module: nn.Module, calls: Calls, training: bool) -> torch.jit.ScriptModule:
    """A trace in one mode, with no checks."""
    module = clone(module).eval()
    # Scripted, these keep their branch on the mode within the trace.
    scripted = {layer: torch.jit.script(layer) for layer in rewrite_norms(module)}
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if child in scripted:
                parent._modules[name] = scripted[child]
    # The module may change its arguments.
    examples = tree_map_only(torch.Tensor, torch.clone, dict(calls))
    return torch.jit.trace_module(module.train(training), examples, check_trace=False, strict=False)


def users_line(node: Any) -> str:
    """The innermost "FILE:LINE" outside PyTorch and the exporter that a traced node came from."""
    frames = re.findall(r"^(.*)\((\d+)\): ", node.sourceRange(), re.MULTILINE)
    own = (f for f in frames if "/torch/" not in f[0] and "/lockstep/script/" not in f[0])
    return ":".join(next(own, ()))


def _refuse(names: list[str]) -> None:
    if names:
        shown = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise ExportError(
            f"a trace would keep this dropout or batch norm in one mode for good: {shown}"
        )


def _layers_with_modes(module: nn.Module) -> Iterator[tuple[str, str]]:
    for path, layer in module.named_modules():
        if (
            (isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0)
            or (isinstance(layer, nn.modules.batchnorm._NormBase) and layer.track_running_stats)
            or (isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and layer.dropout > 0)
        ):
            yield path, type(layer).__name__


def _calls_with_modes(method: Any) -> Iterator[str]:
    """The calls with a fixed mode, such as a traced `F.dropout`, each with its line."""
    graph = method.inlined_graph
    for node in graph.nodes():
        kind, inputs = node.kind().removeprefix("aten::"), list(node.inputs())
        if "dropout" in kind and len(inputs) == 3:
            fixed = bool(inputs[1].toIValue()) and inputs[2].toIValue() is True
        else:
            fixed = (
                kind == "batch_norm"
                and inputs[5].toIValue() is True
                and inputs[3].type().kind() != "NoneType"
            )
        if fixed:
            yield f"{kind} at {place}" if (place := users_line(node)) else kind
