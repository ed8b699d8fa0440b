"""DiT-S on 30x30 arrays, one micro-batch of 32 a rank, with Adam and the EMA. Needs no data."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from benchkit.ddp import Workload, compare_with_ddp, rank_device
from benchkit.measure import Context, Result, Steps, Training
from benchkit.recipes import random_maps
from lockstep.models.diffusion import Denoiser, DiT, vp_loss, vp_sigma
from torch import Tensor, nn

FLAGS = ("--device", "--compile", "--blas")


def build_model(recipe: dict[str, Any]) -> Denoiser:
    known = {*inspect.signature(Denoiser).parameters, *inspect.signature(DiT).parameters}
    options = recipe["networks"]["denoiser"]
    return Denoiser(**{name: value for name, value in options.items() if name in known})


def noisy_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    (x,) = batch
    return vp_loss(model, x, vp_sigma(x.new_empty(len(x)).uniform_(1e-5, 1)), torch.randn_like(x))


def build_workload(file: Path, recipe: dict[str, Any]) -> Workload:
    maps = torch.from_numpy(numpy.load(file)).unsqueeze(1)
    model = build_model(recipe).to(rank_device())  # The averages must be made on the device too.
    phase, batch = recipe["phases"][0], recipe["run"]["batch"]
    lr, betas = phase["optimizer"]["lr"], phase["optimizer"]["betas"]
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, betas=tuple(betas), fused=True)
    weights = [parameter.detach() for parameter in model.parameters()]
    averages = [weight.clone() for weight in weights]
    seen = 0

    def average(*_: object) -> None:
        nonlocal seen
        half_life = min(recipe["networks"]["denoiser"]["ema"]["half_life"], 0.05 * seen)
        torch._foreach_lerp_(averages, weights, 1 - 0.5 ** (batch / max(half_life, 1e-8)))
        seen += batch

    def draw(count: int) -> list[Tensor]:
        return [maps[torch.randint(len(maps), (count,))]]

    optimizer.register_step_post_hook(average)
    return Workload(model, optimizer, draw, noisy_loss)


def run(context: Context) -> Result:
    file, settings = random_maps(context)  # The arithmetic is the same whatever they hold.
    settings.append("run.batch=64")
    # The layers that start at zero let a gradient reach all others only in the third step.
    ours = Training(context, "diffusion", settings, Steps(warm_up=3, timed=4))
    return compare_with_ddp(context, ours, functools.partial(build_workload, file), rounds=3)
