"""A vocoder after HiFi-GAN (Kong, Kim and Bae, 2020), in ordinary PyTorch.

`python hifigan.py` saves the two networks beside recipe.toml, which trains them.
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

BANDS = 80
HOP = 256


def same_length(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Module:
    padding = dilation * (kernel // 2)
    return weight_norm(nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=padding))


class Residual(nn.Module):
    def __init__(self, channels: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.wide = same_length(channels, channels, kernel, dilation)
        self.narrow = same_length(channels, channels, kernel)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.narrow(F.leaky_relu(self.wide(F.leaky_relu(x, 0.1)), 0.1))


class Stage(nn.Module):
    """Lengthens by `rate`, halves the channels, and averages stacks of three receptive fields."""

    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        half = channels // 2
        self.lengthen = weight_norm(nn.ConvTranspose1d(channels, half, 2 * rate, rate, rate // 2))
        self.stacks = nn.ModuleList(
            nn.Sequential(*(Residual(half, kernel, dilation) for dilation in (1, 3, 5)))
            for kernel in (3, 7, 11)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.lengthen(F.leaky_relu(x, 0.1))
        total = torch.zeros_like(x)
        for stack in self.stacks:
            total = total + stack(x)
        return total / len(self.stacks)


class Generator(nn.Module):
    """From a mel spectrogram [B, 80, frames] to audio [B, 1, 256 frames]."""

    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        self.first = same_length(BANDS, channels, 7)
        self.stages = nn.Sequential(
            *(Stage(channels >> i, rate) for i, rate in enumerate((8, 8, 2, 2)))
        )
        self.last = same_length(channels >> 4, 1, 7)

    def forward(self, mel: Tensor) -> Tensor:
        return self.last(F.leaky_relu(self.stages(self.first(mel)))).tanh()


class Critic(nn.Module):
    """Gives the output of each layer, of which the last is the scores."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers[:-1])
        self.score = layers[-1]

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for layer in self.layers:
            x = F.leaky_relu(layer(x), 0.1)
            maps.append(x)
        maps.append(self.score(x))
        return maps


class Fold(nn.Module):
    """Lays audio out in rows of `period` samples."""

    def __init__(self, period: int) -> None:
        super().__init__()
        self.period = period

    def forward(self, audio: Tensor) -> Tensor:
        # This reflects the end as F.pad would, but has a deterministic gradient on a GPU.
        missing = -audio.size(2) % self.period
        audio = torch.cat([audio, audio[..., -1 - missing : -1].flip(2)], 2)
        return audio.view(audio.size(0), 1, -1, self.period)


def period_critic(period: int, width: int) -> nn.Module:
    channels = itertools.pairwise((1, width, 4 * width, 16 * width, 32 * width, 32 * width))
    layers = [
        nn.Conv2d(inputs, outputs, (5, 1), (stride, 1), (2, 0))
        for (inputs, outputs), stride in zip(channels, (3, 3, 3, 3, 1), strict=True)
    ]
    layers.append(nn.Conv2d(32 * width, 1, (3, 1), padding=(1, 0)))
    return nn.Sequential(Fold(period), Critic([weight_norm(layer) for layer in layers]))


def scale_critic(halvings: int, width: int) -> nn.Module:
    channels = itertools.pairwise((1, *(n * width for n in (4, 4, 8, 16, 32, 32, 32)), 1))
    kernels = (15, 41, 41, 41, 41, 41, 5, 3)
    strides = (1, 2, 2, 4, 4, 1, 1, 1)
    groups = (1, 4, 16, 16, 16, 16, 1, 1)
    norm = weight_norm if halvings else spectral_norm
    layers: list[nn.Module] = [
        norm(nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2, groups=group))
        for (inputs, outputs), kernel, stride, group in zip(
            channels, kernels, strides, groups, strict=True
        )
    ]
    return nn.Sequential(*(nn.AvgPool1d(4, 2, 2) for _ in range(halvings)), Critic(layers))


class Discriminator(nn.Module):
    """From audio to the scores of five periods and three scales, and all their feature maps."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        periods = [period_critic(period, width) for period in (2, 3, 5, 7, 11)]
        self.critics = nn.ModuleList(periods + [scale_critic(n, width) for n in range(3)])

    def forward(self, audio: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        scores: list[Tensor] = []
        features: list[Tensor] = []
        for critic in self.critics:
            maps = critic(audio)
            scores.append(maps[-1])
            features += maps
        return scores, features


def build(small: bool = False) -> tuple[Generator, Discriminator]:
    return (Generator(64), Discriminator(4)) if small else (Generator(), Discriminator())


def main() -> None:
    from lockstep.script import export

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="an eighth as wide, for a CPU")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, metavar="FOLDER")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    generator, discriminator = build(arguments.small)
    print(export(generator, arguments.out / "generator.pt", torch.randn(2, BANDS, 4)))
    print(export(discriminator, arguments.out / "discriminator.pt", torch.randn(2, 1, 4 * HOP)))


if __name__ == "__main__":
    main()
