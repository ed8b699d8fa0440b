"""The share of all-reduce time that a DiT hides behind its backward pass, between two hosts.

One run's steps differ less than two runs do, so the link's limit comes and goes from step to step.
The limit lengthens the all-reduce alone by some time, and whatever of that a limited step does not
take longer than its two neighbours was hidden. Needs root, and no data.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from benchkit.hosts import ADDRESSES, Hosts, why_no_hosts
from benchkit.measure import (
    BenchError,
    Context,
    Result,
    Steps,
    Training,
    say,
    significant,
    trained_steps,
)
from benchkit.recipes import random_maps
from benchkit.step_model import Link, buckets_of, exposed_seconds
from benchkit.watch import reductions
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.diffusion import build_workload

# DiT-S at half its width has a quarter of its weights, and so gets a quarter of the 25 MiB bucket
# that is both sides' default. Its steps have the same shape, and many more fit into the time.
MODEL = ["networks.denoiser.width=192", "networks.denoiser.heads=3", "run.bucket_mb=6.25"]
SLOTS = dict.fromkeys(ADDRESSES, 1)
UNLIMITED = 1e11  # Bytes a second, far beyond what the cores can copy.
PAYLOAD = 1448 / 1514  # TCP's share of an Ethernet frame.
WARM_UP = 3  # A gradient reaches every layer only in the third step.
CALIBRATION = 3  # These steps time the backward pass, and the last is the first neighbour.
# What the all-reduce alone is to take, in backward passes; 0 is the link without a limit.
FREE, HALF, DOUBLE = 0.0, 0.5, 2.0


@dataclass(frozen=True)
class Timings:
    size: int  # Bytes of the gradient.
    backward: float
    alone: tuple[float, float]  # An all-reduce with nothing beside it, FREE and HALF.
    steps: list[float]  # By the plan.


def plan_steps(limited: Sequence[float]) -> list[float]:
    """Puts each limited step between two free ones."""
    return [FREE] * (WARM_UP + CALIBRATION) + [it for share in limited for it in (share, FREE)]


def rate_for(share: float, size: int, backward: float) -> float:
    """Of two ranks, each sends as many bytes as the gradient has."""
    return size / PAYLOAD / (share * backward) if share else UNLIMITED


def delays(plan: Sequence[float], steps: Sequence[float], share: float) -> list[float]:
    """How much longer each step with this limit took than the mean of its neighbours."""
    chosen = [i for i, planned in enumerate(plan) if planned == share]
    return [steps[i] - (steps[i - 1] + steps[i + 1]) / 2 for i in chosen]


def free_step(plan: Sequence[float], steps: Sequence[float]) -> float:
    return statistics.median(steps[i] for i in range(WARM_UP, len(plan)) if plan[i] == FREE)


def summarize(plan: Sequence[float], found: Timings) -> Result:
    added = found.alone[1] - found.alone[0]
    if added < 0.25 * found.alone[1]:
        raise BenchError(
            f"the all-reduce takes {found.alone[0]:.3g} s without the limit and "
            f"{found.alone[1]:.3g} s with it, which is too alike; use a quieter machine",
            code=1,
        )
    hidden = [1 - delay / added for delay in delays(plan, found.steps, HALF)]
    quartiles = statistics.quantiles(hidden, method="inclusive") if len(hidden) > 1 else hidden * 3
    return {
        "hidden": significant(quartiles[1]),
        "spread": [significant(quartiles[0]), significant(quartiles[2])],
        "link_bytes_a_second": significant(rate_for(HALF, found.size, found.backward)),
        "step_seconds": significant(free_step(plan, found.steps)),
        "backward_seconds": significant(found.backward),
        "all_reduce_seconds": significant(found.alone[1]),
        "unlimited_all_reduce_seconds": significant(found.alone[0]),
    }


def time_all_reduce(hosts: Hosts, size: int, rate: float) -> float:
    hosts.limit(rate)
    megabytes = round(size / 1e6)
    command = hosts.launcher(SLOTS, "doctor", "--device", "cpu", "--megabytes", megabytes)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not (found := re.search(r"^all-reduce .* in ([0-9.]+) ms", done.stdout, re.MULTILINE)):
        raise BenchError(f"`lockstep doctor` timed no all-reduce:\n{done.stderr}".rstrip(), code=1)
    return float(found[1]) / 1e3 * size / (megabytes * 1e6)


def measure_ours(
    hosts: Hosts, ours: Training, plan: Sequence[float]
) -> tuple[Timings, list[dict[str, Any]]]:
    """Also returns the bucket log's lines for the steps of calibration."""
    lines, calibration = [], []
    size, backward = 0, 0.0
    hosts.limit(UNLIMITED)
    with reductions(hosts.launcher(SLOTS, *ours.arguments), hosts.folder) as log:
        # A line comes when a step's gradients have arrived, so the link is idle for a while.
        for share, line in zip([*plan[1:], FREE], log, strict=True):
            lines.append(line)
            if len(lines) == WARM_UP + CALIBRATION:
                calibration = lines[WARM_UP:]
                size = sum(bucket["bytes"] for bucket in line["buckets"])
                backward = statistics.median(step["backward"] for step in calibration)
            hosts.limit(rate_for(share, size, backward))
    trained = trained_steps(ours.collect()).values()
    steps = [ours.recipe["run"]["batch"] / line["samples_per_second"] for line in trained]
    free, half = (time_all_reduce(hosts, size, rate_for(it, size, backward)) for it in (FREE, HALF))
    return Timings(size, backward, (free, half), steps), calibration


def peer_rank(
    rank: int, hosts: Hosts, maps: Path, recipe: dict[str, Any], plan: Sequence[float]
) -> None:
    hosts.enter(list(ADDRESSES)[rank])
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    meeting = (hosts.folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=len(ADDRESSES))
    work = build_workload(maps, recipe)
    model = DistributedDataParallel(
        work.model, gradient_as_bucket_view=True, bucket_cap_mb=recipe["run"]["bucket_mb"]
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    size = sum(parameter.nbytes for parameter in trained)
    passes: list[list[float]] = []  # When each backward pass began, and when its gradients came.
    for parameter in trained:
        parameter.register_post_accumulate_grad_hook(
            lambda _: passes[-1].append(time.perf_counter())
        )

    def step() -> None:
        work.optimizer.zero_grad()
        loss = work.loss(model, work.draw(recipe["run"]["micro_batch"]))
        passes.append([time.perf_counter()])
        loss.backward()
        work.optimizer.step()

    def backward() -> float:
        seconds = [it[-1] - it[0] for it in passes[WARM_UP : WARM_UP + CALIBRATION]]
        return statistics.median(seconds or [0])

    def timed(share: float, action: Callable[[], object]) -> float:
        if rank == 0:
            hosts.limit(rate_for(share, size, backward()))
        dist.barrier()
        start = time.perf_counter()
        action()
        dist.barrier()
        return time.perf_counter() - start

    steps = [timed(share, step) for share in plan]
    flat = torch.zeros(size // 4)
    free, half = (
        statistics.median(timed(share, lambda: dist.all_reduce(flat)) for _ in range(5))
        for share in (FREE, HALF)
    )
    if rank == 0:
        found = Timings(size, backward(), (free, half), steps)
        (hosts.folder / "peer.json").write_text(json.dumps(asdict(found)))
    dist.destroy_process_group()


def check_model(
    plan: Sequence[float], found: Timings, calibration: Sequence[dict[str, Any]]
) -> list[Result]:
    """Predicts the limited steps from the free ones, by the formula of bench/project."""
    buckets, free = buckets_of(calibration), free_step(plan, found.steps)

    def exposed(rate: float) -> float:
        return exposed_seconds(buckets, found.backward, len(SLOTS), Link(rate))

    compute = free - exposed(found.size / found.alone[0])
    checks = []
    for share in (HALF, DOUBLE):
        rate = rate_for(share, found.size, found.backward)
        predicted = compute + exposed(rate * PAYLOAD)
        measured = free + statistics.median(delays(plan, found.steps, share))
        say(f"a step at {rate / 1e6:.0f} MB/s: {predicted:.3f} s predicted, {measured:.3f} s taken")
        checks.append(
            {
                "link_bytes_a_second": significant(rate),
                "predicted_seconds": significant(predicted),
                "measured_seconds": significant(measured),
            }
        )
    return checks


def run(context: Context) -> Result:
    if obstacle := why_no_hosts():
        raise BenchError(f"overlap {obstacle}; run it as root on a machine that allows them")
    rounds = context.rounds or 21
    maps, settings = random_maps(context)
    plan, peer_plan = (
        plan_steps([HALF] * rounds + [DOUBLE] * min(rounds, 4)),
        plan_steps([HALF] * rounds),
    )
    ours = Training(context, "diffusion", [*settings, *MODEL, "run.batch=64"], Steps(0, len(plan)))
    with contextlib.ExitStack() as stack:
        hosts = Hosts(context.work, stack)
        found, calibration = measure_ours(hosts, ours, plan)
        mine = summarize(plan, found)
        say(f"lockstep hides {mine['hidden']:.2f} of {mine['all_reduce_seconds']:.3f} s")
        checks = check_model(plan, found, calibration)
        spawn(peer_rank, args=(hosts, maps, ours.recipe, peer_plan), nprocs=len(ADDRESSES))
    theirs = summarize(peer_plan, Timings(**json.loads((context.work / "peer.json").read_text())))
    say(f"PyTorch DDP hides {theirs['hidden']:.2f} of {theirs['all_reduce_seconds']:.3f} s")
    return {
        "ratio": mine["hidden"],
        "spread": mine["spread"],
        "rounds": rounds,
        "lockstep": mine,
        "peer": {"name": "PyTorch DDP", **theirs},
        "model": checks,
    }
