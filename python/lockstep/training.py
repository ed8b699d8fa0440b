"""Trains from a script or a notebook."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from lockstep import engine
from lockstep.bridge.module_state import named_state
from lockstep.errors import InputError, Stopped
from lockstep.lending import PathLike, lending


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands when `train` returns."""

    step: int
    checkpoint: Path | None
    """The newest one. There is none only if `stop_at` was 0."""
    finished: bool
    """False if the run ended at `stop_at`."""
    validation: dict[str, float]
    """The metrics of this step, if it was validated."""
    rank: int
    """This process's rank, so that a script can leave its own output to rank 0."""


def train(
    recipe: PathLike | Mapping[str, Any],
    run: PathLike,
    *,
    networks: Mapping[str, nn.Module] | None = None,
    set: Mapping[str, Any] | None = None,
    stop_at: int | None = None,
    start_from: PathLike | None = None,
    accept_changes: bool = False,
) -> TrainResult:
    """Trains a recipe, as `lockstep train` does. The same call again resumes the run.

    Under `lockstep-run` or `srun` every rank makes this call, with the same arguments.

    Args:
        recipe: A TOML file, a shipped recipe's name, or a dict of the same tables. In a dict,
            `factory`, `function` and `transform` may be the callables themselves.
        run: The run's folder.
        networks: Modules to train in place, by their names in the recipe. Each is moved to the
            run's device, and is left with the weights that the run delivers.
        set: Changes to the recipe by dotted key, such as `{"run.steps": 500}`.
        stop_at: Saves and returns once this many steps are done.
        start_from: Starts a new run from the whole state of this run or checkpoint.
        accept_changes: Resumes with changed rates, code and the like.

    Raises:
        InputError: The recipe, the data or the code is wrong. On several ranks the error is
            printed once instead, and each raises `SystemExit` with the command's exit code.
        TrainingError: The run failed for another cause, or diverged.
        Stopped: A signal or the time limit came first, and the run has saved.
    """
    modules = dict(networks or {})
    if not os.fspath(run):
        raise InputError("run is empty, but must be a path")

    with lending(recipe, modules, set) as source:
        code, outcome = engine.call(
            "train",
            *source,
            os.fspath(run),
            os.fspath(start_from or ""),
            stop_at,
            bool(accept_changes),
        )
    if code not in (0, 75):
        raise SystemExit(code)
    for name, file in outcome.get("weights", {}).items():
        if name in modules:
            _load(modules[name], file)
    step = outcome.get("step", 0)
    if code == 75 and (stop_at is None or step < stop_at):
        raise Stopped
    checkpoint = Path(outcome["checkpoint"]) if "checkpoint" in outcome else None
    return TrainResult(step, checkpoint, code == 0, outcome.get("validation", {}), outcome["rank"])


@torch.no_grad()
def _load(module: nn.Module, file: str) -> None:
    """A finished run has not touched the module, and one with an EMA leaves it the raw weights."""
    state = named_state(module)
    for key, tensor in load_file(file).items():
        if key not in state or state[key].shape != tensor.shape:
            raise InputError(
                f"the module has no {key} of shape {list(tensor.shape)}, as {file} has"
            )
        state[key].copy_(tensor)
