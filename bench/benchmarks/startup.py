"""From the launch of two ranks to the end of `flowavenet-small`'s first step, against torchrun."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from benchkit.measure import (
    BenchError,
    Context,
    Measurement,
    Result,
    Steps,
    Training,
    compare,
    lockstep,
    significant,
    trained_steps,
)
from benchkit.recipes import packed

from benchmarks.flowavenet import build_workload

RANKS = 2


def start_ours(ours: Training) -> Measurement:
    launched = time.time()
    lockstep(*ours.arguments, ranks=RANKS)
    first = trained_steps(ours.collect())[1]
    return Measurement(1 / (first["time"] - launched), first["peak_memory"])


def prepare_peer(files: list[Path], recipe: dict[str, Any], file: Path) -> None:
    phase, network = recipe["phases"][0], recipe["networks"]["vocoder"]
    prepared = {
        "batch": build_workload(files, recipe).draw(recipe["run"]["batch"]),
        "options": {name: value for name, value in network.items() if name != "type"},
        "lr": phase["optimizer"]["lr"],
        "clip_norm": phase["clip_norm"],
    }
    torch.save(prepared, file)


def start_peer(prepared: Path) -> Measurement:
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS)]
    launched = time.time()
    done = subprocess.run(
        [*torchrun, *options, "-m", "benchkit.first_step", prepared],
        cwd=prepared.parent,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        raise BenchError(f"torchrun ended with code {done.returncode}:\n{done.stderr}", code=1)
    finished, memory = done.stdout.split()[-2:]
    return Measurement(1 / (float(finished) - launched), int(memory))


def run(context: Context) -> Result:
    settings = [f"data.speech.store={packed(context, 'audio', 'speech')}"]
    ours = Training(context, "flowavenet-small", settings, Steps(warm_up=0, timed=1))
    prepared = context.work / "prepared.pt"
    # A first start of each side brings its files into memory.
    start_ours(ours)
    prepare_peer(sorted(context.folder("speech").rglob("*.wav"))[:8], ours.recipe, prepared)
    start_peer(prepared)
    result = compare(
        lambda: start_ours(ours),
        lambda: start_peer(prepared),
        context.rounds or 7,
        peer_name="torchrun",
        unit="starts/s",
    )
    for side in ("lockstep", "peer"):
        result[side]["seconds"] = significant(1 / result[side]["rate"])
    return result
