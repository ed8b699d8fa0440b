"""Checks a saved module against the eager one: results, gradients and buffers, in both modes."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.script.capture import Calls
from lockstep.script.errors import ExportError
from lockstep.script.norms import clone

Observed = dict[str, Tensor | None]
"""By a phrase that names each for the user."""


def compare(
    module: nn.Module, archive: bytes, calls: Calls, tolerance: float, traced: bool
) -> float:
    """Returns the largest relative difference. One above `tolerance` is an `ExportError`."""
    loaded = torch.jit.load(io.BytesIO(archive))
    if lost := sorted(module.state_dict().keys() - loaded.state_dict().keys()):
        raise ExportError(f"TorchScript does not keep these keys of the state_dict: {lost}")
    eager = clone(module)
    gaps = [
        _compare_call(eager, loaded, method, arguments, label, tolerance)
        for method, example in calls.items()
        for label, arguments in _variants(example)
    ]
    if traced:  # A trace takes what the code reads through `.data` for a constant.
        _nudge_weights(eager, loaded)
        for method, example in calls.items():
            other = tree_map_only(
                Tensor, lambda x: x * 0.9 if x.is_floating_point() else x, example
            )
            label = " with other inputs and weights"
            gaps.append(_compare_call(eager, loaded, method, other, label, tolerance))
    return max(gaps)


def _compare_call(
    eager: nn.Module, loaded: nn.Module, method: str, arguments: Any, label: str, tolerance: float
) -> float:
    """`label` says how the arguments differ from the user's, and is "" if they do not."""
    worst = 0.0
    for training in (True, False):
        try:
            expected = observe(eager, method, arguments, training)
        except Exception:
            if not label:
                raise
            eager.load_state_dict(loaded.state_dict(), strict=False)
            continue  # The module refuses this input, as batch norm does one value.
        found = observe(loaded, method, arguments, training)
        for what, value in expected.items():
            if what not in found and what.startswith("the result"):
                raise ExportError(
                    f"TorchScript loses the name of {what} of {method}, which a recipe's `out` "
                    "is matched to; return a dict"
                )
            gap = _difference(value, found.get(what))
            if gap > tolerance:
                mode = "training" if training else "eval"
                raise ExportError(
                    f"in {mode} mode, {method}{label} differs from the eager module's in "
                    f"{what}, by {gap:.2g} of its size"
                )
            worst = max(worst, gap)
    return worst


def _nudge_weights(eager: nn.Module, loaded: nn.Module) -> None:
    twins = dict(loaded.named_parameters(remove_duplicate=False))
    for name, parameter in eager.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            # The data is not changed in place, since a constant of the trace may share the memory.
            parameter.data = parameter.data * (1 + 0.1 * torch.rand_like(parameter))
            twins[name].data = parameter.data.clone()


def _variants(example: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """A trace can fix the batch's size, which differs in validation and inference."""
    yield "", example
    sizes = {leaf.size(0) for leaf in tree_leaves(example) if torch.is_tensor(leaf) and leaf.dim()}
    if len(sizes) == 1:
        longer = tree_map_only(Tensor, lambda x: torch.cat([x, x[:1]]) if x.dim() else x, example)
        yield " on one more sample", longer


def observe(module: nn.Module, method: str, example: tuple[Any, ...], training: bool) -> Observed:
    """One forward and backward pass, with the same random draws whatever the module."""
    module.train(training)
    arguments = tree_map_only(Tensor, lambda x: x.detach().clone(), example)
    inputs = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    leaves = {
        f"input {i}": x.requires_grad_() for i, x in enumerate(inputs) if x.is_floating_point()
    }
    # The module may overwrite its inputs.
    arguments = tree_map_only(Tensor, torch.clone, arguments)
    named = dict(module.named_parameters(remove_duplicate=False))
    leaves |= {f"'{name}'": value for name, value in named.items() if value.requires_grad}

    torch.manual_seed(0)
    with torch.enable_grad(), optimized_execution(False):
        returned = (module if method == "forward" else getattr(module, method))(*arguments)
        results = [None if x is None else _as_tensor(x) for x in tree_leaves(returned)]
        torch.manual_seed(1)
        terms = [
            (x * torch.randn(x.shape, dtype=x.dtype, device=x.device)).real.sum()
            for x in results
            if x is not None and x.requires_grad
        ]
        gradients: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if terms and leaves:
            gradients = torch.autograd.grad(terms, list(leaves.values()), allow_unused=True)

    observed: Observed = {f"result {i}": x for i, x in enumerate(results)}
    # Recipes choose among these by name, so each must keep its name, and its place under it.
    names = returned if isinstance(returned, Mapping) else getattr(returned, "_fields", ())
    observed |= {f"the result {name!r}": torch.tensor(i) for i, name in enumerate(names)}
    observed |= {f"the gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
    buffers = module.named_buffers(remove_duplicate=False)
    return observed | {f"the buffer '{name}'": x.clone() for name, x in buffers}


def _as_tensor(result: object) -> Tensor:
    if isinstance(result, str):
        return torch.tensor([*result.encode(), 0])
    if not isinstance(result, Tensor | int | float):
        raise ExportError(
            f"a method returns a {type(result).__name__}, but may return only tensors, numbers, "
            "strings and None, and tuples, lists and dicts of those"
        )
    return torch.as_tensor(result)


def _difference(expected: Tensor | None, found: Tensor | None) -> float:
    if expected is None or found is None:
        return 0.0 if expected is found else 1.0
    if expected.shape != found.shape:
        return 1.0
    expected, found = (x.detach().to_dense().cpu().to(torch.complex128) for x in (expected, found))
    finite = expected.isfinite()
    if not torch.equal(finite, found.isfinite()):
        return 1.0
    gap, size = (expected - found)[finite].norm().item(), expected[finite].norm().item()
    # A gradient that is zero in theory, such as of a bias before batch norm, is only rounding.
    return gap / max(size, 1e-3)
