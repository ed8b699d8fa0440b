"""The peer's side: plain PyTorch under DistributedDataParallel on Gloo, set up for speed."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

from benchkit.measure import BenchError, Measurement, Steps, Training, own_peak_memory, say


@dataclass(frozen=True)
class Workload:
    """One rank's model and data. Every parameter that requires a gradient must get one."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    draw: Callable[[int], Sequence[Tensor]]  # A batch of this many samples.
    loss: Callable[[nn.Module, Sequence[Tensor]], Tensor]  # Of the wrapped model, on a batch.
    clip_norm: float | None = None


type Build = Callable[[dict[str, Any]], Workload]
"""Makes a workload from lockstep's resolved recipe. It runs in each rank, so it must pickle."""


class Peer:
    """Each call trains what `ours` last trained, for as many steps, on as many ranks.

    The first call tries a rank's share of the batch both in one pass and accumulated over
    lockstep's micro-batches. It and the later calls report the faster.
    """

    def __init__(self, build: Build, ours: Training) -> None:
        self.build = build
        self.ours = ours
        self.pass_size: int | None = None

    def __call__(self) -> Measurement:
        run = self.ours.recipe["run"]
        share = run["batch"] // self.ours.ranks
        sizes = {self.pass_size} if self.pass_size else {share, run["micro_batch"]}
        found = {size: self._measure(size) for size in sizes}
        self.pass_size = max(found, key=lambda size: found[size].rate)
        if len(found) > 1:
            tried = ", ".join(f"{size}: {found[size].rate:.4g}" for size in sorted(found))
            say(f"the peer's samples/s by the size of a pass: {tried}")
        return found[self.pass_size]

    def _measure(self, pass_size: int) -> Measurement:
        ours = self.ours
        with tempfile.TemporaryDirectory() as name:
            job = _Job(self.build, ours.recipe, ours.steps, ours.ranks, pass_size, Path(name))
            spawn(_rank, args=(job,), nprocs=ours.ranks)
            reports = [json.loads(path.read_text()) for path in job.folder.glob("*.json")]
        if not all(report["finite"] for report in reports):
            raise BenchError("the peer's loss is not finite, so its steps cannot be timed", code=1)
        samples = ours.steps.timed * ours.recipe["run"]["batch"]
        return Measurement(
            samples / max(report["seconds"] for report in reports),
            max(report["peak_memory"] for report in reports),
        )


@dataclass(frozen=True)
class _Job:
    build: Build
    recipe: dict[str, Any]
    steps: Steps
    ranks: int
    pass_size: int
    folder: Path


def _rank(rank: int, job: _Job) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = (job.folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=job.ranks)
    work = job.build(job.recipe)
    model = DistributedDataParallel(work.model, gradient_as_bucket_view=True)
    passes = job.recipe["run"]["batch"] // (job.ranks * job.pass_size)
    for _ in range(job.steps.warm_up):
        _step(model, work, passes, job.pass_size)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(job.steps.timed):
        loss = _step(model, work, passes, job.pass_size)
    seconds = time.perf_counter() - start
    report = {"seconds": seconds, "peak_memory": own_peak_memory(), "finite": bool(loss.isfinite())}
    (job.folder / f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


def _step(model: DistributedDataParallel, work: Workload, passes: int, pass_size: int) -> Tensor:
    work.optimizer.zero_grad()
    for remaining in reversed(range(passes)):
        with model.no_sync() if remaining else contextlib.nullcontext():
            loss = work.loss(model, work.draw(pass_size)) / passes
            loss.backward()
    if work.clip_norm is not None:
        nn.utils.clip_grad_norm_(model.parameters(), work.clip_norm, foreach=True)
    work.optimizer.step()
    return loss.detach()
