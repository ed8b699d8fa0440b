"""torchrun's script in `goodput`: trains FloWaveNet, saves now and then, and resumes by itself.

It imports only what such a script must, and its clips and features were prepared ahead.

    restartable.py PREPARED FOLDER STEPS_BETWEEN_SAVES
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lockstep.models.flowavenet import FloWaveNet
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

HOP = 256


def draw(clips: list[tuple[Tensor, Tensor]], frames: int, count: int) -> list[Tensor]:
    crops = []
    for index in torch.randint(len(clips), (count,)).tolist():
        audio, mel = clips[index]
        start = int(torch.randint(mel.shape[1] - frames, ()))
        crops.append((audio.narrow(1, start * HOP, frames * HOP), mel.narrow(1, start, frames)))
    return [torch.stack(parts) for parts in zip(*crops, strict=True)]


def save(state: dict[str, Any], file: Path) -> None:
    """A kill or a power cut leaves the old checkpoint or the new one, as with lockstep."""
    with file.with_suffix(".part").open("wb") as part:
        torch.save(state, part)
        part.flush()
        os.fsync(part.fileno())
    file.with_suffix(".part").replace(file)


def main(prepared_file: str, folder: Path, steps_between_saves: int) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    prepared, checkpoint = torch.load(prepared_file), folder / "checkpoint.pt"
    clips, frames, count = prepared["clips"], prepared["crop"] // HOP, prepared["batch"] // ranks
    network = FloWaveNet(**prepared["options"])
    for parameter in network.unused_parameters():
        parameter.requires_grad_(False)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=prepared["lr"], fused=True)
    state: dict[str, Any] = torch.load(checkpoint) if checkpoint.exists() else {"step": 0}
    if state["step"]:
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
    else:
        network.initialize(*draw(clips, frames, count))
    model = DistributedDataParallel(network, gradient_as_bucket_view=True)

    for step in itertools.count(state["step"] + 1):
        torch.manual_seed(step * ranks + rank)
        optimizer.zero_grad()
        log_p, logdet = model(*draw(clips, frames, count))
        (-(log_p + logdet)).backward()
        torch.nn.utils.clip_grad_norm_(trained, prepared["clip_norm"], foreach=True)
        optimizer.step()
        if rank > 0:
            continue
        line: dict[str, Any] = {"kind": "train", "step": step, "time": time.time()}
        if step % steps_between_saves == 0:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"step": step}, checkpoint)
            line["save_seconds"] = time.time() - line["time"]
        with (folder / "metrics.jsonl").open("a") as log:
            log.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
