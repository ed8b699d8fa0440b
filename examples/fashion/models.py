from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

FEATURES = 96 * 3 * 3


def layer(inputs: int, outputs: int, pool: bool = True) -> nn.Module:
    # Pooling comes first, so that the norm and the activation have a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def encoder() -> nn.Module:
    layers = layer(1, 32), layer(32, 48, pool=False), layer(48, 64), layer(64, 96)
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


def classifier() -> nn.Module:
    return nn.Sequential(OrderedDict(body=encoder(), head=nn.Linear(FEATURES, 10)))


def projector() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 64))


def prepare(pixels: Tensor, training: bool) -> Tensor:
    """Normalises levels [B, 28, 28], and in training mirrors about half of the pictures."""
    x = (pixels.unsqueeze(1) - 73) / 90
    if not training:
        return x
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(-1), x)


def view(pixels: Tensor) -> Tensor:
    """Gives each picture a random zoom, shift, mirroring, brightness and contrast."""

    def draw(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(pixels), *shape, device=pixels.device).uniform_(low, high)

    x = 255 * draw(0.5, 1.2, 1, 1) * (pixels / 255) ** draw(-0.7, 0.7, 1, 1).exp()
    x = prepare(x, training=True)
    affine = torch.cat([torch.diag_embed(draw(0.65, 1.05, 2)), draw(-0.15, 0.15, 2, 1)], 2)
    grid = functional.affine_grid(affine, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
