"""How long a save of the full FloWaveNet stalls training, against `torch.save` and a sync.

lockstep trains on one rank, so that its writer has a core to itself as it would beside a GPU. A
step is one sample of the published crop. The stall is how much longer the steps that overlap a save
take than the others, or the time that the training thread itself spent on the save, if more.
"""

import os
import shutil
import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch
from benchkit.measure import Context, Result, lockstep, metric_lines, ratio_of, say, significant
from benchkit.recipes import packed
from safetensors.torch import load_file

EVERY = 3


def train(context: Context, run: Path, saves: int) -> list[float]:
    """The stall of each save that training went on through."""
    settings = [
        f"data.speech.store={packed(context, 'audio', 'speech')}",
        f"run={{steps={EVERY * saves + 2},batch=1,micro_batch=1,threads=1,device='cpu'}}",
        f"checkpoint={{every={EVERY},keep=1}}",
        "validation.every=0",
        "log.every=1",
    ]
    lockstep("train", "flowavenet", "--run", run, *(f"--set={text}" for text in settings))
    lines = metric_lines(run)
    steps = [line for line in lines if line["kind"] == "train"]
    seconds = {b["step"]: b["time"] - a["time"] for a, b in pairwise(steps)}
    events = [line for line in lines if line.get("event") == "checkpoint"][:saves]
    overlaps = [range(event["of_step"] + 1, event["step"] + 1) for event in events]
    quiet = statistics.median(
        time for step, time in seconds.items() if not any(step in span for span in overlaps)
    )
    return [
        max(event["stall_seconds"], sum(seconds[step] - quiet for step in span))
        for event, span in zip(events, overlaps, strict=True)
    ]


def torch_save_seconds(state: dict[str, dict[str, torch.Tensor]], file: Path) -> float:
    start = time.perf_counter()
    torch.save(state, file)
    with file.open("rb") as written:
        os.fsync(written.fileno())
    seconds = time.perf_counter() - start
    file.unlink()
    return seconds


def run(context: Context) -> Result:
    rounds = context.rounds or 3
    folder = context.work / "run"
    ours = train(context, folder, rounds)
    state = {
        file.name: {name: tensor.clone() for name, tensor in load_file(file).items()}
        for file in folder.glob("checkpoints/step-*/*.safetensors")
    }
    shutil.rmtree(folder)
    theirs = [torch_save_seconds(state, context.work / "state.pt") for _ in range(rounds)]
    for mine, peer in zip(ours, theirs, strict=True):
        say(f"lockstep stalled for {mine:.3f} s, and torch.save for {peer:.3f} s")
    ratios = [peer / mine for mine, peer in zip(ours, theirs, strict=True)]
    return {
        **ratio_of(ratios),
        "rounds": rounds,
        "unit": "seconds stalled",
        "bytes": sum(tensor.nbytes for file in state.values() for tensor in file.values()),
        "lockstep": {"seconds": significant(statistics.median(ours))},
        "peer": {"name": "torch.save and fsync", "seconds": significant(statistics.median(theirs))},
    }
