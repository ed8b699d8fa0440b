"""Scripts or traces a module, checks the result, and only then writes it."""

import contextlib
import io
import json
import os
import random
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.jit._trace import TracerWarning

from lockstep.script import capture
from lockstep.script.branches import lost_branches
from lockstep.script.compare import compare, observe
from lockstep.script.errors import ExportError, describe
from lockstep.script.norms import clone
from lockstep.script.python_effects import python_effects


@dataclass(frozen=True)
class Exported:
    file: Path
    traced: bool
    methods: tuple[str, ...]
    difference: float  # The largest relative difference between the file and the eager module.

    def __str__(self) -> str:
        how = "traced" if self.traced else "scripted"
        near = f"are within {self.difference:.1g} of" if self.difference else "equal"
        return (
            f"{self.file}: {how} {', '.join(self.methods)}; results, gradients and buffers {near} "
            "the eager module's"
        )


def export(
    module: nn.Module,
    file: str | os.PathLike[str],
    example: Any = None,
    *,
    methods: Mapping[str, Any] | None = None,
    trace: bool | None = None,
    tolerance: float = 1e-4,
) -> Exported:
    """Saves `module` for lockstep, and leaves it and the random generators as they were.

    Args:
        module: Its weights become the run's first weights.
        file: Written only if the checks pass. It replaces nothing but a TorchScript file.
        example: The argument of `forward`, or a tuple of them, for a batch of two or more.
        methods: The same for each other method that recipes call. They need no decorator.
        trace: By default the module is scripted, and traced only if that fails. True and False
            allow just one way. A trace that would lose a branch, a draw or state is refused.
        tolerance: The relative difference from the eager module that a result, a gradient or a
            buffer may show, in training mode and in eval mode.

    Raises:
        ExportError: With the reason for which each way failed.
    """
    module = _unwrapped(module)
    given = {**({} if example is None else {"forward": example}), **(methods or {})}
    calls = {name: value if type(value) is tuple else (value,) for name, value in given.items()}
    if not calls:
        raise ExportError("give an example of forward's arguments, with which the file is checked")
    _refuse_gradient_hooks(module)
    ways = {"script": _scripted, "trace": _traced}
    if trace is not None:
        del ways["script" if trace else "trace"]

    failures: list[str] = []
    with _generators_kept(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
        warnings.simplefilter("ignore", TracerWarning)  # `_traced` looks into each cause.
        _try_examples(module, calls)
        for name, way in ways.items():
            try:
                archive, difference = way(module, calls, tolerance)
                break
            except Exception as error:  # TorchScript raises many kinds of error.
                failures.append(f"{name}: {describe(error)}")
        else:
            reasons = "\n  ".join(failures)
            raise ExportError(f"{type(module).__name__} cannot be exported.\n  {reasons}")
    if failures:
        warnings.warn(
            f"{type(module).__name__} was traced, because it would not {failures[0]}",
            stacklevel=2,
        )
    _write(Path(file), archive)
    return Exported(Path(file), name == "trace", tuple(calls), difference)


def _scripted(module: nn.Module, calls: capture.Calls, tolerance: float) -> tuple[bytes, float]:
    archive = _archive(capture.script(module, calls), module)
    return archive, compare(module, archive, calls, tolerance, traced=False)


def _traced(module: nn.Module, calls: capture.Calls, tolerance: float) -> tuple[bytes, float]:
    """A comparison passes whenever it happens to take the same branches, so it is not enough."""
    archive = _archive(capture.trace(module, calls), module)
    problems = python_effects(module, calls) or lost_branches(module, calls)
    try:
        difference = compare(module, archive, calls, tolerance, traced=True)
    except Exception as error:
        problems.append(describe(error))
    if problems:
        raise ExportError("\n    ".join(problems))
    return archive, difference


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    used_gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(used_gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if isinstance(module, torch.jit.ScriptModule):
        raise ExportError("this module is TorchScript already; save it with torch.jit.save")
    compiled = getattr(module, "_orig_mod", None)  # torch.compile wraps a module so.
    return module if compiled is None else _unwrapped(compiled)


def _refuse_gradient_hooks(module: nn.Module) -> None:
    """Copies of the module lose gradient hooks too, so no comparison would notice the loss."""
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise ExportError(
                f"'{name}' has a gradient hook, which TorchScript does not keep; remove it, and "
                "get its effect in forward"
            )


def _try_examples(module: nn.Module, calls: capture.Calls) -> None:
    """Runs the eager module first, so that a wrong example is not blamed on TorchScript."""
    for name, example in calls.items():
        if not callable(getattr(type(module), name, None)):
            raise ExportError(f"{type(module).__name__} has no method '{name}'")
        try:
            observe(clone(module), name, example, training=True)
        except Exception as error:
            raise ExportError(
                f"the eager module's {name} fails on its example: {describe(error)}"
            ) from error


def _archive(captured: torch.jit.ScriptModule, module: nn.Module) -> bytes:
    # TorchScript forgets which buffers are not persistent. src/models/torchscript reads this.
    unsaved = sorted(captured.state_dict().keys() - module.state_dict().keys())
    notes = json.dumps({"version": 1, "unsaved": unsaved})
    archive = io.BytesIO()
    torch.jit.save(captured, archive, _extra_files={"lockstep.json": notes})
    return archive.getvalue()


def _is_torchscript(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _write(file: Path, archive: bytes) -> None:
    """Writes a temporary file and renames it, since a job may be reading the old file."""
    if file.exists() and file.stat().st_size > 0 and not _is_torchscript(file):
        raise ExportError(f"{file} exists and is no TorchScript file; choose another name")
    file.parent.mkdir(parents=True, exist_ok=True)
    aside = file.with_name(f".writing-{os.getpid()}-{file.name}")
    try:
        with aside.open("wb") as stream:
            stream.write(archive)
            stream.flush()
            os.fsync(stream.fileno())
        aside.replace(file)
    finally:
        aside.unlink(missing_ok=True)
