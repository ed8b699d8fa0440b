"""Evaluates from a script or a notebook."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import nn

from lockstep import engine
from lockstep.errors import InputError
from lockstep.lending import PathLike, lending


def evaluate(
    source: PathLike | Mapping[str, Any],
    *,
    data: Mapping[str, PathLike | Sequence[PathLike]] | None = None,
    networks: Mapping[str, nn.Module] | None = None,
    set: Mapping[str, Any] | None = None,
    weights: Literal["ema", "raw"] | None = None,
    predictions: PathLike | None = None,
    resamples: int | None = None,
) -> dict[str, Any]:
    """Evaluates a run or a recipe, and returns what `lockstep eval --json` prints.

    Under `lockstep-run` or `srun` every rank makes this call, and gets the same results.

    Args:
        source: A run, RUN@best, RUN@STEP or a checkpoint. Or a recipe whose networks have their
            weights, as a file or a dict.
        data: The store, or stores, to evaluate for each data table. By default the validation data.
        networks: Modules by their names in the recipe. Each is moved to the device. A run's
            weights are loaded into it, and with a recipe it is evaluated as it is.
        set: Changes to the recipe by dotted key, such as a further metric.
        weights: A run's averaged or raw weights. By default those that it validated.
        predictions: A .csv, .tsv or .jsonl file for each item's prediction, target and score.
        resamples: How many the bootstrap takes; 0 for no intervals.

    Raises:
        InputError: The recipe, the data or the code is wrong. On several ranks the error is
            printed once instead, and each raises `SystemExit` with the command's exit code.
        TrainingError: It failed for another cause.
    """
    if weights not in (None, "ema", "raw"):
        raise InputError(f'weights must be "ema" or "raw", but is {weights!r}')
    if data is not None and not isinstance(data, Mapping):
        raise InputError('data must name each store\'s table, as in data={"image": "stores/test"}')
    stores = [
        f"{key}={os.fspath(store)}"
        for key, given in (data or {}).items()
        for store in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
    with lending(source, dict(networks or {}), set) as recipe:
        code, text, values = engine.call(
            "evaluate",
            *recipe,
            stores,
            os.fspath(predictions or ""),
            weights == "ema",
            weights == "raw",
            resamples,
        )
    if code != 0:
        raise SystemExit(code)
    return {**json.loads(text), **values}
