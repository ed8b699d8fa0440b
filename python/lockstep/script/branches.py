"""Finds the branches and numbers that a trace would fix as the example happened to have them."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.script.capture import Calls, record, users_line

_TORCH = Path(torch.__file__).parent
_TO_PYTHON = frozenset(
    ("__bool__", "__int__", "__index__", "__float__", "__complex__", "__len__", "__contains__")
    + ("__array__", "item", "tolist", "numpy", "equal", "allclose", "is_nonzero")
)
_FROM_LISTS = frozenset(("tensor", "as_tensor", "new_tensor"))
_DRAWS = re.compile(r"aten::(rand|bernoulli|uniform|normal|multinomial|poisson|exponential|empty)")
_SIZED_BY_DATA = re.compile(r"aten::(nonzero|argwhere|masked_select|_?unique|bincount)")


@dataclass(frozen=True)
class _Conversion:
    """A place where the user's code turns a tensor into a Python value."""

    place: str
    sizes: tuple[int, ...] | None  # The sizes that decide the value; None if data does too.


def lost_branches(module: nn.Module, calls: Calls) -> list[str]:
    """Returns a sentence for each thing that a trace would lose."""
    problems, operators = [], []
    for method, example in calls.items():
        for training in (True, False):
            conversions, graph = _probe(module, method, example, training)
            operators.append([node for node in graph.nodes() if node.kind().startswith("aten::")])
            problems += [
                f"{found.place} turns data or a random draw into a Python value, so a trace keeps "
                "the example's branch for good; use torch.where, or multiply by a mask"
                for found in conversions
                if found.sizes is None
            ]
            if place := _varying_size(module, method, example, training, conversions):
                problems.append(
                    f"{place} turns a size that can vary into a Python value, so a trace keeps "
                    "the example's branch or number for good; compute with x.size(...) as it is"
                )
            if not training and (place := _first_difference(*operators[-2:])):
                problems.append(f"{method} takes another branch in eval mode, at {place}")
    return list(dict.fromkeys(problems))


def _first_difference(training: list[Any], evaluation: list[Any]) -> str:
    for first, second in zip_longest(training, evaluation):
        if first is None or second is None or first.kind() != second.kind():
            node = second if first is None else first
            return users_line(node) or node.kind()
    return ""


def _varying_size(
    module: nn.Module, method: str, example: Any, training: bool, conversions: list[_Conversion]
) -> str:
    """A size that no input can change, such as a width, is harmless in a trace."""
    expected = [found for found in conversions if found.sizes]
    for larger in _enlarged(example) if expected else ():
        try:
            others = [found for found in _probe(module, method, larger, training)[0] if found.sizes]
        except Exception:  # The module takes no input of that size.
            continue
        for first, second in zip_longest(expected, others):
            if first != second:
                return (first or second).place
    return ""


def _enlarged(example: Any) -> Iterator[Any]:
    """The example with one length changed: along one axis, or wherever that length occurs."""

    def enlarge(x: Tensor, axis: int | None, size: int, new: int) -> Tensor:
        for dim, length in enumerate(x.shape):
            if length == size and axis in (dim, None):
                x = x.index_select(dim, torch.arange(new, device=x.device) % size)
        return x

    tensors = [leaf for leaf in tree_leaves(example) if torch.is_tensor(leaf)]
    lengths = {(axis, size) for x in tensors for axis, size in enumerate(x.shape) if size}
    seen = set()
    for axis, size in sorted(lengths):
        for where in (axis, None):
            for new in (size + 1, 2 * size):
                change = functools.partial(enlarge, axis=where, size=size, new=new)
                larger = tree_map_only(Tensor, change, example)
                shapes = tuple(x.shape for x in tree_leaves(larger) if torch.is_tensor(x))
                if shapes not in seen:
                    seen.add(shapes)
                    yield larger


def _probe(
    module: nn.Module, method: str, example: Any, training: bool
) -> tuple[list[_Conversion], Any]:
    with _Conversions() as conversions:
        traced = record(module, {method: example}, training)
    return conversions.found, getattr(traced, method).inlined_graph


class _Conversions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[_Conversion] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, read = getattr(func, "__name__", ""), []
        if name in _TO_PYTHON:
            read = [x for x in args if torch.is_tensor(x)]
        elif name in _FROM_LISTS:
            lists = [x for x in args if isinstance(x, list | tuple)]
            read = [x for x in tree_leaves(lists) if torch.is_tensor(x)]
        if read and torch._C._is_tracing() and (place := _users_place(sys._getframe(1))):
            for tensor in read:
                source = tensor.size(0) if name == "__len__" and tensor.dim() else tensor
                value = torch._C._get_value_trace(source)  # type: ignore[attr-defined]
                self.found.append(_Conversion(place, _sizes_behind(value)))
        return func(*args, **(kwargs or {}))


def _sizes_behind(value: Any) -> tuple[int, ...] | None:
    """The sizes from which a value of the graph is computed, or None if data or draws enter it."""
    node = value.node()
    kind, inputs = node.kind(), list(node.inputs())
    if kind == "prim::Constant":
        return ()
    if kind in ("aten::size", "aten::numel"):
        sizes = inputs[0].type().sizes()
        if sizes is None or _is_sized_by_data(inputs[0]):
            return None
        return (sizes[inputs[1].toIValue()],) if kind == "aten::size" else tuple(sizes)
    computes = kind.startswith("aten::") or kind in ("prim::NumToTensor", "prim::ListConstruct")
    is_array = value.type().kind() == "TensorType" and value.type().dim() != 0
    if not computes or is_array or _DRAWS.match(kind):
        return None
    parts = [_sizes_behind(each) for each in inputs]
    return None if None in parts else tuple(size for part in parts for size in part or ())


def _is_sized_by_data(value: Any) -> bool:
    """Whether a selection by a mask, or the like, comes before it."""
    waiting, seen = [value], set[int]()
    while waiting:
        node = waiting.pop().node()
        inputs = list(node.inputs())
        if _SIZED_BY_DATA.match(node.kind()) or (node.kind() == "aten::where" and len(inputs) == 1):
            return True
        if node.kind() == "aten::index":
            indices = [each.type() for each in inputs[1].node().inputs()]
            if any(i.kind() == "TensorType" and i.scalarType() == "Bool" for i in indices):
                return True
        waiting += [each for each in inputs if each.unique() not in seen]
        seen.update(each.unique() for each in inputs)
    return False


def _users_place(frame: FrameType | None) -> str:
    """The line that asked for a conversion; "" if it is PyTorch's own, or only checks an input."""
    while frame and Path(frame.f_code.co_filename) in (
        _TORCH / "_tensor.py",
        _TORCH / "overrides.py",
    ):
        frame = frame.f_back
    if frame is None or Path(frame.f_code.co_filename).is_relative_to(_TORCH):
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return "" if line in _checking_lines("".join(linecache.getlines(file))) else f"{file}:{line}"


@functools.cache
def _checking_lines(source: str) -> set[int]:
    """The lines of conditions whose other branch only raises."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook's cell with a magic command does not parse.
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (
            isinstance(node, ast.If)
            and any(side and isinstance(side[-1], ast.Raise) for side in (node.body, node.orelse))
        ):
            lines.update(range(node.test.lineno, (node.test.end_lineno or 0) + 1))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("torch._assert", "_assert"):
            # An assert's message counts too.
            lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    return lines
