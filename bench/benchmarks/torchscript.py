"""torchvision's ResNet-18 as a scripted module: 224x224 crops, 8 a rank, SGD with momentum.

lockstep decodes and crops JPEGs as it goes. The peer runs the eager module on crops that are ready
in memory, in the faster of the two memory layouts. The recipe has `convolutions = "winograd"`;
`convolutions` in the result has the ratios with the option's other values.
"""

import functools
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import torch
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
    ratio_of,
    say,
)
from torch import Tensor, nn
from torchvision.models import resnet18

FLAGS = ("--compile", "--blas")
CLASSES = ("paintings", "photos")
CONVOLUTIONS = ("winograd", "channels_last", "pytorch")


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


def run(context: Context) -> Result:
    pictures, store, file = (context.work / name for name in ("pictures", "store", "resnet18.pt"))
    for name in CLASSES:
        shutil.copytree(context.folder(name), pictures / name)
    lockstep("pack", "images", pictures, store, "--labels", "folders", "--short-side", 256)
    with warnings.catch_warnings(action="ignore"):  # TorchScript warns that it is deprecated.
        torch.jit.script(resnet18()).save(file)

    settings = [f"data.image.store={store}", f"networks.classifier.file={file}"]
    settings += ["run.batch=16", "run.micro_batch=8", "data.image.validation=0"]
    # At the recipe's rate, so small a batch can saturate the softmax, and time subnormal numbers.
    settings += ["phases.classify.optimizer.lr=1e-4"]
    ours, *others = (
        Training(
            context,
            "../examples/resnet/recipe",
            [*settings, f"networks.classifier.convolutions={choice}"],
            Steps(warm_up=2, timed=6),
        )
        for choice in CONVOLUTIONS
    )
    ratios: dict[str, list[float]] = {choice: [] for choice in CONVOLUTIONS[1:]}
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
        for choice, other in zip(ratios, others, strict=True):
            ratios[choice].append(other().rate / found[best].rate)
        return found[best]

    result = compare(ours, peer, context.rounds or 3)
    if limit := context.compile_limit:
        (faster,) = peers.values()
        add_compiled(result, ours, lambda: faster.compiled(limit))
    return {**result, "convolutions": {key: ratio_of(found) for key, found in ratios.items()}}
