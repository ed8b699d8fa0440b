"""The peer's side: plain PyTorch under DistributedDataParallel on Gloo or NCCL."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchkit.arithmetic import clock, count_flops, sgemm_rate
from benchkit.blas import using_blas
from benchkit.measure import (
    Arithmetic,
    BenchError,
    Context,
    Measurement,
    Result,
    Steps,
    Training,
    add_compiled,
    compare,
    say,
)
from benchkit.processes import peak_memory, run_processes


@dataclass(frozen=True)
class Workload:
    """One rank's model and data. Every parameter that requires a gradient must get one."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    draw: Callable[[int], Sequence[Tensor]]  # A batch of this many samples, on any device.
    loss: Callable[[nn.Module, Sequence[Tensor]], Tensor]  # The model's loss on a batch.
    clip_norm: float | None = None


type Build = Callable[[dict[str, Any]], Workload]
"""Makes a workload from lockstep's resolved recipe. It runs in each rank, so it must pickle."""


def rank_device() -> torch.device:
    """In a rank of the peer, the device that its model will be moved to."""
    if not dist.is_initialized() or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device("cuda" if dist.get_backend() == "nccl" else "standin", dist.get_rank())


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

    def compiled(self, limit: int) -> Measurement:
        """Repeats the last call under torch.compile, if that ends within `limit` seconds."""
        assert self.pass_size is not None
        return self._measure(self.pass_size, limit)

    def _measure(self, pass_size: int, compile_limit: int | None = None) -> Measurement:
        ours = self.ours
        compiled = compile_limit is not None
        # It compiles in the first step, and may do so again in the second.
        steps = Steps(max(ours.steps.warm_up, 3), ours.steps.timed) if compiled else ours.steps
        with tempfile.TemporaryDirectory() as name:
            job = _Job(
                self.build,
                ours.recipe,
                steps,
                ours.ranks,
                pass_size,
                Path(name),
                ours.device,
                compiled,
            )
            with using_blas(ours.peer_blas):
                reports = run_processes(_rank, job, ours.ranks, compile_limit)
        if not all(report["finite"] for report in reports):
            raise BenchError("the peer's loss is not finite, so its steps cannot be timed", code=1)
        flops, sgemm = (sum(report[key] for report in reports) for key in ("flops", "sgemm"))
        batch = ours.recipe["run"]["batch"]
        return Measurement(
            steps.timed * batch / max(report["seconds"] for report in reports),
            max(report["peak_memory"] for report in reports),
            Arithmetic(flops / batch, sgemm) if flops else None,
        )


def compare_with_ddp(context: Context, ours: Training, build: Build, rounds: int) -> Result:
    """`rounds` is the default. With --compile, as many rounds follow with the peer compiled."""
    peer = Peer(build, ours)
    result = compare(ours, peer, context.rounds or rounds)
    if limit := context.compile_limit:
        add_compiled(result, ours, lambda: peer.compiled(limit))
    return {**result, "ranks": ours.ranks}


@dataclass(frozen=True)
class _Job:
    build: Build
    recipe: dict[str, Any]
    steps: Steps
    ranks: int
    pass_size: int
    folder: Path
    device: str = "cpu"
    compiled: bool = False


def _rank(rank: int, job: _Job) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if job.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if job.device == "cuda" else "gloo"
    meeting = (job.folder / "store").as_uri()
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=job.ranks)
    device = rank_device()
    work = job.build(job.recipe)
    model = DistributedDataParallel(work.model.to(device), gradient_as_bucket_view=True)
    if job.compiled:
        model.compile()
    passes = job.recipe["run"]["batch"] // (job.ranks * job.pass_size)
    step = functools.partial(train_step, model, work, passes, job.pass_size)
    # Counting is slow, so it is part of the warm-up; and it would keep a model from compiling.
    flops = 0 if job.compiled else count_flops(step)
    for _ in range(0 if job.compiled else 1, job.steps.warm_up):
        step()
    dist.barrier()
    start = clock(device)
    for _ in range(job.steps.timed):
        loss = step()
    report = {"seconds": clock(device) - start, "peak_memory": peak_memory(device), "flops": flops}
    report |= {"finite": bool(loss.isfinite()), "sgemm": sgemm_rate(device)}
    dist.destroy_process_group()
    return report


def _on_device(batch: Sequence[Tensor]) -> Sequence[Tensor]:
    device = rank_device()
    return [
        x if x.device == device else x.pin_memory().to(device, non_blocking=True) for x in batch
    ]


def train_step(
    model: DistributedDataParallel, work: Workload, passes: int, pass_size: int
) -> Tensor:
    work.optimizer.zero_grad()
    for remaining in reversed(range(passes)):
        with model.no_sync() if remaining else contextlib.nullcontext():
            loss = work.loss(model, _on_device(work.draw(pass_size))) / passes
            loss.backward()
    if work.clip_norm is not None:
        nn.utils.clip_grad_norm_(model.parameters(), work.clip_norm, foreach=True)
    work.optimizer.step()
    return loss.detach()
