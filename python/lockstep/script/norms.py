"""Rewrites weight norm and spectral norm as maths that TorchScript compiles, under the same keys.

Weight norm is from Salimans and Kingma (2016), and spectral norm from Miyato et al. (2018). PyTorch
has each as a hook and as a parametrization, and TorchScript takes neither. Here a layer gets a
subclass in which the weight is a property, so the layer's own `forward` stays as it is.
"""

import copy
import functools
import linecache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lockstep.script.errors import ExportError


def divide_by_spectral_norm(
    weight: Tensor, u: Tensor, v: Tensor, dim: int, iterations: int, eps: float, u_first: bool
) -> Tensor:
    """Refines `u` and `v` in place. PyTorch's two forms differ in which of them goes first."""
    matrix = weight.movedim(dim, 0).reshape(weight.size(dim), -1)
    fixed = matrix.detach()
    for half in range(2 * iterations):
        if (half % 2 == 0) == u_first:
            u.copy_(nn.functional.normalize(fixed.mv(v), dim=0, eps=eps))
        else:
            v.copy_(nn.functional.normalize(fixed.t().mv(u), dim=0, eps=eps))
    # The vectors are copied, since a second call changes them before this one's backward pass.
    return weight / u.clone().dot(matrix.mv(v.clone()))


class Tensors(nn.Module):
    """Holds another module's parameters, buffers and children, and none of its code."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self._parameters.update(source._parameters)
        self._buffers.update(source._buffers)
        for name, child in source.named_children():
            self.add_module(name, Tensors(child))


def clone(module: nn.Module) -> nn.Module:
    """A deep copy. The hooks leave a computed weight on their layer, which `deepcopy` refuses."""
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


def rewrite_norms(module: nn.Module) -> list[nn.Module]:
    """Changes `module` in place. Returns its layers with spectral norm, which depends on mode."""
    spectral = []
    for path, layer in list(module.named_modules()):
        base = parametrize.type_before_parametrizations(layer)
        formulas = _take_hooks(layer) | _take_parametrizations(layer, path)
        if formulas:
            layer.__class__ = _with_properties(base, tuple(formulas.items()))
        if any("self.training" in formula for formula in formulas.values()):
            spectral.append(layer)
    return spectral


def _spectral(weight: str, u: str, v: str, norm: Any, u_first: bool) -> str:
    iterations = f"{norm.n_power_iterations} if self.training else 0"
    settings = f"{norm.dim}, {iterations}, {float(norm.eps)!r}, {u_first}"
    return f"divide_by_spectral_norm({weight}, {u}, {v}, {settings})"


def _take_hooks(layer: nn.Module) -> dict[str, str]:
    """Removes the norms' hooks, and gives the Python expression of each weight."""
    formulas = {}
    for key, hook in list(layer._forward_pre_hooks.items()):
        if not isinstance(hook, WeightNorm | SpectralNorm):
            continue
        own = f"self.{_plain(hook.name)}"
        if isinstance(hook, WeightNorm):
            formulas[hook.name] = f"torch._weight_norm({own}_v, {own}_g, {hook.dim})"
        else:
            formulas[hook.name] = _spectral(f"{own}_orig", f"{own}_u", f"{own}_v", hook, False)
        del layer._forward_pre_hooks[key]
        delattr(layer, hook.name)
    return formulas


def _take_parametrizations(layer: Any, path: str) -> dict[str, str]:
    if not parametrize.is_parametrized(layer):
        return {}
    formulas = {}
    for name, chain in layer.parametrizations.items():
        own, norm = f"self.parametrizations.{_plain(name)}", chain[0]
        if len(chain) > 1 or not isinstance(norm, _WeightNorm | _SpectralNorm):
            kinds = " and ".join(type(link).__name__ for link in chain)
            raise ExportError(
                f"'{path}.{name}' is parametrized by {kinds}, but only a lone weight_norm or "
                "spectral_norm can be exported; compute the weight in the layer's forward"
            )
        if isinstance(norm, _WeightNorm):
            formulas[name] = f"torch._weight_norm({own}.original1, {own}.original0, {norm.dim})"
        elif chain.original.dim() == 1:
            formulas[name] = f"{own}.original / {own}.original.norm().clamp_min({norm.eps!r})"
        else:
            u, v = (f'getattr({own}, "0").{vector}' for vector in ("_u", "_v"))
            formulas[name] = _spectral(f"{own}.original", u, v, norm, True)
    layer.parametrizations = Tensors(layer.parametrizations)
    return formulas


def _plain(name: str) -> str:
    if not name.isidentifier():
        raise ExportError(f"a normed tensor must be named like a variable, but is {name!r}")
    return name


@functools.cache
def _with_properties(base: type, formulas: tuple[tuple[str, str], ...]) -> type:
    properties = {}
    for name, formula in formulas:
        source = f"def {name}(self) -> torch.Tensor:\n    return {formula}\n"
        # TorchScript compiles from source text, which it finds through the line cache.
        file = f"<lockstep {formula}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        scope: dict[str, Any] = {"torch": torch, "divide_by_spectral_norm": divide_by_spectral_norm}
        exec(compile(source, file, "exec"), scope)
        properties[name] = property(scope[name])
    return type(f"Normed{base.__name__}", (base,), {**properties, "__module__": __name__})
