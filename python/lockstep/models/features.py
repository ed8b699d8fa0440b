"""lockstep's `features` network in plain PyTorch: VGG-19 (Simonyan and Zisserman, 2015) or
ResNet-18 (He et al., 2016), cut off after its deepest tap.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lockstep.models.aesfa import DEVIATION, MEAN

Step = tuple[str, dict[str, nn.Module]]
"""A tap's name, and the layers that lead to it, by key."""


class ImageNetScale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - MEAN.to(x)) / DEVIATION.to(x)


class Pool(nn.Module):
    def __init__(self, kernel: int, round_up: bool = False) -> None:
        super().__init__()
        self.kernel, self.round_up = kernel, round_up

    def forward(self, x: Tensor) -> Tensor:
        # Rounding down would leave nothing of a single row or column.
        round_up = self.round_up or min(x.shape[2:]) == 1
        return F.max_pool2d(x, self.kernel, 2, (self.kernel - 1) // 2, ceil_mode=round_up)


class StoredNorm(nn.Module):
    """Batch norm that always uses its stored statistics."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class ResidualBlock(nn.Module):
    """ResNet's basic block, without its last ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = StoredNorm(outputs), StoredNorm(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, 2, bias=False))
            self.downsample.append(StoredNorm(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)


def _vgg(normalised: bool) -> Iterator[Step]:
    """Keys are places in a Sequential, where AdaIN's reflected padding takes a place too."""
    yield "input", {"0": nn.Conv2d(3, 3, 1)} if normalised else {"scale": ImageNetScale()}
    prefix, place, inputs = ("", 2, 3) if normalised else ("features.", 0, 3)
    for stage, layers in enumerate((2, 2, 4, 4, 4), 1):
        width = min(32 << stage, 512)
        for layer in range(1, layers + 1):
            conv = nn.Conv2d(
                inputs, width, 3, padding=1, padding_mode="reflect" if normalised else "zeros"
            )
            yield f"conv{stage}_{layer}", {f"{prefix}{place}": conv}
            yield f"relu{stage}_{layer}", {f"relu{stage}_{layer}": nn.ReLU()}
            place, inputs = place + (3 if normalised else 2), width
        yield f"pool{stage}", {f"pool{stage}": Pool(2, round_up=normalised)}
        place += 1


def _resnet() -> Iterator[Step]:
    yield "input", {"scale": ImageNetScale()}
    yield "bn1", {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": StoredNorm(64)}
    yield "relu", {"relu": nn.ReLU()}
    yield "maxpool", {"maxpool": Pool(3)}
    inputs = 64
    for layer in range(1, 5):
        for block, tap in enumerate((f"layer{layer}.0", f"layer{layer}")):
            yield f"{tap}.sum", {f"layer{layer}.{block}": ResidualBlock(inputs, 32 << layer)}
            yield tap, {f"relu{layer}_{block}": nn.ReLU()}
            inputs = 32 << layer


class Features(nn.Module):
    """Gives a map for each tap, from RGB pictures [B, 3, H, W] in [0, 1]."""

    def __init__(self, model: str, taps: Sequence[str] | None = None) -> None:
        super().__init__()
        if model == "resnet18":
            steps, usual = _resnet(), ["bn1", "layer1", "layer2", "layer3"]
        elif model in ("vgg19", "vgg19_normalised"):
            steps, usual = _vgg(model != "vgg19"), [f"conv{stage}_1" for stage in range(1, 5)]
        else:
            raise ValueError(f"model must be vgg19, vgg19_normalised or resnet18, not {model!r}")
        self.taps = list(taps or usual)
        self.steps: dict[str, list[str]] = {}
        for tap, layers in steps:
            self.steps[tap] = list(layers)
            for key, layer in layers.items():
                self._add(key, layer)
            if self.steps.keys() >= set(self.taps):
                return
        raise ValueError(f"{model} has the taps {list(self.steps)}, but not all of {self.taps}")

    def forward(self, image: Tensor) -> list[Tensor]:
        x, maps = image, {}
        for tap, keys in self.steps.items():
            for key in keys:
                x = self.get_submodule(key)(x)
            if tap in self.taps:
                maps[tap] = x
        return [maps[tap] for tap in self.taps]

    def _add(self, key: str, layer: nn.Module) -> None:
        parent, _, name = key.rpartition(".")
        if parent and not hasattr(self, parent):
            self.add_module(parent, nn.Module())
        self.get_submodule(parent).add_module(name, layer)
