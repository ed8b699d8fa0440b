"""Counts device operators on the tests' stand-in accelerator, for lockstep and for PyTorch."""

import contextlib
import json
import os
import types
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from benchkit.measure import ROOT, BenchError

LIBRARY = ROOT / "build" / "tests" / "libstandin.so"
DEVICE = "standin:0"
# By then every layer has a gradient, and DDP and lockstep have both rearranged their buckets.
STEADY_STEP = 4


@contextlib.contextmanager
def preloaded(report: Path) -> Iterator[None]:
    """Programs that start meanwhile have the stand-in as their GPU, and write to `report`."""
    if not LIBRARY.exists():
        raise BenchError(f"{LIBRARY} is missing; launch/setup --tests builds it")
    before = dict(os.environ)
    os.environ.update(LD_PRELOAD=str(LIBRARY), STANDIN_REPORT=str(report))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def steady_operators(report: Path) -> Counter[str]:
    """How often each operator ran in the steady step."""
    lines = map(json.loads, report.read_text().splitlines())
    return next(Counter(line["operators"]) for line in lines if line.get("step") == STEADY_STEP)


class GroupOfOne(dist.ProcessGroup):
    """The collectives that DDP needs. Each costs one operator, as a launch of NCCL does."""

    def allreduce(self, tensors: list[Tensor], *_: object) -> dist.Work:  # type: ignore[override]
        tensors[0].mul_(1)
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    broadcast = allreduce  # type: ignore[assignment]

    def allgather(  # type: ignore[override]
        self, gathered: list[list[Tensor]], tensors: list[Tensor], *_: object
    ) -> dist.Work:
        return self.allreduce([gathered[0][0].copy_(tensors[0])])

    def getBackendName(self) -> str:
        return "alone"


def join_standin(report: Path) -> None:
    """Gives this process the stand-in, and a process group of one."""
    os.environ.update(STANDIN_REPORT=str(report), STANDIN_WARM_UP=str(STEADY_STEP))
    torch.ops.load_library(str(LIBRARY))
    module = types.ModuleType("torch.standin")
    module.__dict__.update(
        is_available=lambda: True, current_device=lambda: 0, device_count=lambda: 1
    )
    torch._register_device_module("standin", module)

    group = GroupOfOne(0, 1)  # type: ignore[arg-type, call-arg]
    dist.Backend.register_backend("alone", lambda *_: group, devices=["standin"])
    store = torch._C._distributed_c10d.HashStore()
    dist.init_process_group("alone", store=store, rank=0, world_size=1)


def run_steps(step: Callable[[], object]) -> None:
    """Calls `step` up to the steady one, in the scopes by which the stand-in knows a step."""
    for number in range(1, STEADY_STEP + 1):
        with torch.profiler.record_function(f"step {number}"):
            step()
