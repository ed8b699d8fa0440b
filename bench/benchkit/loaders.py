"""Compares lockstep's loader with PyTorch DataLoaders on the same files and cores."""

import functools
import itertools
import json
import multiprocessing
import os
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchkit.measure import Context, Measurement, Result, compare, lockstep, own_peak_memory, say

SECONDS = 3.0
TRIAL_SECONDS = 1.0
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Pipeline:
    """One way to write the peer. Both functions must pickle."""

    load: Callable[[Path], Tensor]  # A sample, in a worker.
    finish: Callable[[Tensor], Tensor] | None = None  # A batch, in the main process.


class _Files(Dataset[Tensor]):
    def __init__(self, files: Sequence[Path], load: Callable[[Path], Tensor]) -> None:
        self.files = files
        self.load = load

    def __getitem__(self, index: int) -> Tensor:
        return self.load(self.files[index])


def _endless_order(count: int) -> Iterator[int]:
    """Epoch after epoch, so that the peer does not pause between them either."""
    while True:
        yield from random.sample(range(count), count)


def _draw(
    files: Sequence[Path], batch: int, pipeline: Pipeline, workers: int, seconds: float
) -> Measurement:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = DataLoader(
        _Files(files, pipeline.load),
        batch,
        sampler=_endless_order(len(files)),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    batches = map(pipeline.finish, loader) if pipeline.finish else iter(loader)

    def rate_over(span: float) -> float:
        start = time.perf_counter()
        drawn = 0
        # Workers deliver in turn, so only whole turns give a true rate.
        while (elapsed := time.perf_counter() - start) < span:
            drawn += sum(len(found) for found in itertools.islice(batches, max(workers, 1)))
        return drawn / elapsed

    next(batches)
    rate_over(seconds / 4)
    return Measurement(rate_over(seconds), own_peak_memory())


def _measure_peer(
    files: Sequence[Path], batch: int, pipeline: Pipeline, workers: int, seconds: float
) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_draw, files, batch, pipeline, workers, seconds).result()


def _best_peer(
    name: str, files: Sequence[Path], batch: int, pipelines: Sequence[Pipeline]
) -> tuple[Callable[[], Measurement], int]:
    """The fastest of the pipelines at its best number of workers, and that number."""
    counts = sorted({0, CORES - 1, CORES, CORES + 1, 2 * CORES})
    rates = {
        (pipeline, workers): _draw(files, batch, pipeline, workers, TRIAL_SECONDS).rate
        for pipeline in pipelines
        for workers in counts
    }
    pipeline, workers = max(rates, key=lambda choice: rates[choice])
    tried = ", ".join(f"{count}: {rates[pipeline, count]:.4g}" for count in counts)
    say(f"{name}: samples/s by the number of workers: {tried}")
    return functools.partial(_measure_peer, files, batch, pipeline, workers, SECONDS), workers


def _measure_lockstep(store: Path, settings: Sequence[str], batch: int) -> Measurement:
    options = [word for setting in settings for word in ("--set", setting)]
    trial = ["--batch", batch, "--threads", CORES, "--seconds", SECONDS]
    speed = json.loads(lockstep("inspect", store, "--speed", "--json", *trial, *options))
    return Measurement(speed["samples_per_second"], speed["peak_memory"])


def compare_loaders(
    context: Context,
    store: Path,
    settings: Sequence[str],
    files: Sequence[Path],
    batch: int,
    peers: Mapping[str, Sequence[Pipeline]],
) -> Result:
    """`ratio` is against the first of `peers`; the rest are reported under `other_peers`."""
    ours = functools.partial(_measure_lockstep, store, settings, batch)
    results: list[Result] = []
    for name, pipelines in peers.items():
        peer, workers = _best_peer(name, files, batch, pipelines)
        results.append(compare(ours, peer, context.rounds or (3 if results else 5), name))
        results[-1]["peer"]["workers"] = workers
    others = [{key: other[key] for key in ("ratio", "spread", "peer")} for other in results[1:]]
    return {**results[0], "batch": batch, "other_peers": others}
