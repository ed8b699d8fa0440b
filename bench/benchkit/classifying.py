"""The peer of `time-to-accuracy`: a DDP script, for torchrun, that trains examples/fashion.

Its one argument is a JSON object of `Plan`'s fields. Rank 0 prints the held-out accuracy.
"""

import json
import math
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR


@dataclass(frozen=True)
class Plan:
    models: str  # The example's Python file.
    data: str  # An .npz file of x, y, held_x and held_y.
    optimizer: str
    rate: float
    epochs: float
    seed: int
    batch: int
    smoothing: float
    warm_up: float  # These two are shares of the run, in Muon's schedule.
    cooldown: float


def one_cycle(model: nn.Module, plan: Plan, steps: int) -> Callable[[], None]:
    parameters = model.parameters()
    optimizer = (
        torch.optim.AdamW(parameters, plan.rate, weight_decay=0.1, fused=True)
        if plan.optimizer == "adamw"
        else torch.optim.SGD(
            parameters, plan.rate, 0.9, weight_decay=5e-4, nesterov=True, fused=True
        )
    )
    schedule = OneCycleLR(optimizer, plan.rate, total_steps=steps)

    def update() -> None:
        optimizer.step()
        schedule.step()

    return update


def muon(model: nn.Module, plan: Plan, steps: int) -> Callable[[], None]:
    """PyTorch's Muon takes only matrices, so it is given a view of each channels-last kernel."""

    def flat(kernel: Tensor) -> Tensor:
        return kernel.permute(0, 2, 3, 1).reshape(len(kernel), -1)

    def share(step: int) -> float:
        fallen = max(0, (step / steps - 1) / plan.cooldown + 1)
        return min(1, step / (plan.warm_up * steps)) * (1 - math.sqrt(fallen))

    views = {p: flat(p.detach()) for p in model.parameters() if p.dim() == 4}
    others = [p for p in model.parameters() if p not in views]
    optimizers = (
        torch.optim.Muon(list(views.values()), plan.rate, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, plan.rate, weight_decay=0.1, fused=True),
    )
    schedules = [LambdaLR(optimizer, share) for optimizer in optimizers]

    def update() -> None:
        for kernel, matrix in views.items():
            assert kernel.grad is not None
            matrix.grad = flat(kernel.grad)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()

    return update


def main(plan: Plan) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    example = runpy.run_path(plan.models)
    data = {key: torch.from_numpy(array) for key, array in numpy.load(plan.data).items()}
    torch.manual_seed(plan.seed * ranks + rank)
    model = example["classifier"]()
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    items = len(data["y"])
    steps = math.ceil(plan.epochs * items / plan.batch)
    update = (muon if plan.optimizer == "muon" else one_cycle)(model, plan, steps)
    shuffler = torch.Generator().manual_seed(plan.seed)
    epochs = [torch.randperm(items, generator=shuffler) for _ in range(int(plan.epochs) + 2)]
    for batch in torch.cat(epochs).split(plan.batch)[:steps]:
        own = batch[rank::ranks]
        model.zero_grad()
        logits = parallel(example["prepare"](data["x"][own].float(), training=True))
        nn.functional.cross_entropy(
            logits, data["y"][own], label_smoothing=plan.smoothing
        ).backward()
        update()

    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    model.eval()
    hits = torch.zeros(())
    with torch.inference_mode():
        for own in torch.arange(len(data["held_y"])).split(plan.batch // ranks)[rank::ranks]:
            logits = model(example["prepare"](data["held_x"][own].float(), training=False))
            hits += (logits.argmax(1) == data["held_y"][own]).sum()
    dist.all_reduce(hits)
    if rank == 0:
        print(hits.item() / len(data["held_y"]), flush=True)
    dist.destroy_process_group()
    os._exit(0)  # A thread of Gloo's that frees a tensor while Python shuts down would abort.


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])))
