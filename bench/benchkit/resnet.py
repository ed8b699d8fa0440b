"""torchvision's ResNet-18 on 224x224 crops, 8 a rank, with SGD and momentum.

lockstep decodes and crops JPEGs as it goes. The peer runs the eager module on crops that are ready
in memory, in the faster of the two memory layouts.
"""

import functools
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from benchkit.ddp import Peer, Workload
from benchkit.measure import (
    Context,
    Measurement,
    Result,
    Steps,
    Training,
    add_compiled,
    compare,
    lockstep,
    say,
)

CLASSES = ("paintings", "photos")


def classification_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def build_workload(channels_last: bool, recipe: dict[str, Any]) -> Workload:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = resnet18().to(memory_format=layout)
    options = {
        key: value for key, value in recipe["phases"][0]["optimizer"].items() if key != "type"
    }
    optimizer = torch.optim.SGD(model.parameters(), **options, fused=True)
    side = recipe["data"]["image"]["crop"]
    # The arithmetic is the same whatever the pictures show.
    images = torch.randn(64, 3, side, side).contiguous(memory_format=layout)
    labels = torch.randint(len(CLASSES), (len(images),))

    def draw(count: int) -> list[Tensor]:
        start = int(torch.randint(len(images) - count + 1, ()))
        return [images[start : start + count], labels[start : start + count]]

    return Workload(model, optimizer, draw, classification_loss)


def compare_resnet(context: Context, network: str) -> Result:
    """`network` is the recipe's table for it, in TOML."""
    pictures, store = context.work / "pictures", context.work / "store"
    for name in CLASSES:
        shutil.copytree(context.folder(name), pictures / name)
    lockstep("pack", "images", pictures, store, "--labels", "folders", "--short-side", 256)
    settings = [f"data.image.store={store}", f"networks.classifier={network}"]
    settings += ["run.batch=16", "run.micro_batch=8", "data.image.validation=0"]
    # At the recipe's rate, so small a batch can saturate the softmax, and time subnormal numbers.
    settings += ["phases.classify.optimizer.lr=1e-4"]
    ours = Training(context, "../examples/resnet/recipe", settings, Steps(warm_up=3, timed=6))
    peers = {
        name: Peer(functools.partial(build_workload, name == "channels-last"), ours)
        for name in ("channels-first", "channels-last")
    }

    def peer() -> Measurement:
        found = {name: side() for name, side in peers.items()}
        best = max(found, key=lambda name: found[name].rate)
        if len(found) > 1:
            tried = ", ".join(f"{name}: {result.rate:.4g}" for name, result in found.items())
            say(f"the peer's samples/s by layout: {tried}")
        for name in found.keys() - {best}:
            del peers[name]
        return found[best]

    result = compare(ours, peer, context.rounds or 3)
    if limit := context.compile_limit:
        (faster,) = peers.values()
        add_compiled(result, ours, lambda: faster.compiled(limit))
    return result
