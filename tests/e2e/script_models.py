"""Modules for the tests of TorchScript networks, and training in PyTorch to compare with."""

import copy
import warnings
from typing import NamedTuple

import numpy as np
import torch
from harness import lockstep
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

CLASSES = 4
PIXELS = np.random.default_rng(0).integers(0, 256, (96, 28, 28), dtype=np.uint8)
LABELS = np.arange(len(PIXELS)) % CLASSES


def pack_digits(folder):
    np.save(folder / "pixels.npy", PIXELS)
    np.save(folder / "labels.npy", LABELS)
    labels = ("--labels", folder / "labels.npy")
    lockstep("pack", "arrays", folder / "pixels.npy", folder / "store", *labels)
    return folder / "store"


def digits(start, count):
    chosen = slice(start, start + count)
    return torch.from_numpy(PIXELS[chosen]).unsqueeze(1) / 255, torch.from_numpy(LABELS[chosen])


def save_plainly(module, file):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(module).save(file)
    return file


def exported(run, network, *flags):
    file = run.with_name(f"{run.name}-{network}.safetensors")
    lockstep("export", run, "--network", network, "--out", file, *flags)
    return load_file(file)


def backward_over(model, micro_batches, loss_of):
    """As DDP with a rank a micro-batch: the mean gradient, and the first one's buffers."""
    losses, before = [], copy.deepcopy(dict(model.named_buffers()))
    for batch in reversed(micro_batches):
        for name, buffer in model.named_buffers():
            buffer.copy_(before[name])
        losses.append(loss_of(*batch))
        (losses[-1] / len(micro_batches)).backward()
    return sum(loss.item() for loss in losses) / len(losses)


def assert_moved_alike(start, expected, found, tolerance):
    """Compares how far training moved the weights, which is much less than their size."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        moved = (value - start[name]).double().norm()
        error = (found[name] - value).double().norm()
        assert error <= tolerance * moved + 1e-6 * value.double().norm(), (name, error, moved)


def convnet(channels=4):
    return nn.Sequential(
        nn.Conv2d(1, channels, 3, stride=3),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(81 * channels, CLASSES),
    )


class Everything(nn.Module):
    """Every kind of state. Each piece bears on the scores, so that a stale one would show."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.frozen = nn.Linear(28, 6).requires_grad_(False)
        self.rows = nn.LSTM(6, 6, batch_first=True)
        self.norm = nn.BatchNorm1d(6)
        self.first = nn.Linear(6, 6)
        self.second = nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(6, CLASSES)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("level", torch.ones(6))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.seen = 0

    def forward(self, image: Tensor) -> Tensor:
        x = self.norm(self.rows(self.frozen(image[:, 0, ::7]))[0][:, -1])
        x = self.second(self.dropout(self.first(x).tanh())) * self.level
        x = x * (1 + self.drift + self.calls / 10 + self.seen / 100)
        self.calls += 1  # In eval mode too.
        if self.training:
            self.level = 0.9 * self.level + 0.1 * x.detach().abs().mean(0)
            self.drift.add_(x.detach().mean() / 10)
            self.seen += x.size(0)
        return self.head(x)

    def losses(self, image: Tensor, label: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
        scores = self.forward(image)
        return {"loss": F.cross_entropy(scores, label, label_smoothing=smoothing), "scores": scores}


class Pair(NamedTuple):
    value: Tensor
    times: int


class Signatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("history", torch.zeros(1))
        self.tally = torch.zeros(1, 1)

    def forward(
        self, x: Tensor, shift: Tensor | None = None, scale: float = 3.0, negate: bool = False
    ) -> Tensor:
        x = self.weight * (x if shift is None else x + shift) * scale
        return -x if negate else x

    @torch.jit.export
    def gather(self, items: list[Tensor], pair: Pair, named: dict[str, Tensor], plain):
        product = pair.value * pair.times
        return {"z": torch.stack(items).sum(0), "a": product, "m": named["b"] - named["a"] + plain}

    @torch.jit.export
    def halve(self, x: Tensor) -> Tensor:
        x /= 2
        return x

    @torch.jit.export
    def nest(self, x: Tensor) -> tuple[list[Tensor], int, float, Tensor | None]:
        return [x, x + 1], x.size(1), 0.5, None

    @torch.jit.export
    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, x.new_ones(5, 5))

    @torch.jit.export
    def refuse(self, x: Tensor) -> Tensor:
        if x.numel() > 1:
            raise ValueError("one value: no more")
        return x

    @torch.jit.export
    def grow(self, x: Tensor) -> Tensor:
        self.history = torch.cat([self.history, x.detach().flatten()])
        return x * self.weight

    @torch.jit.export
    def count(self) -> Tensor:
        self.tally += 1
        return self.tally.clone()

    @torch.jit.export
    def clip(self, x: Tensor) -> Tensor:
        self.weight.detach().clamp_(0, 1)
        return x * self.weight


class Layouts(nn.Module):
    """Convolutions that Winograd's method does and does not take, then a view."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.Conv2d(16, 20, 3, padding=1),
            nn.Tanh(),
            nn.Conv2d(20, 16, 3, padding=1, bias=False),
            nn.Conv2d(16, 16, 3, padding=1, groups=2),
            nn.Conv2d(16, 16, 3, padding="same"),
            nn.ConvTranspose2d(16, 2, 2),
        )
        self.head = nn.Linear(2 * 15 * 15, CLASSES)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.body(image).view(image.size(0), -1))


class MakesTensors(nn.Module):
    """Traced, it names the CPU in every way that a trace can. It classifies `digits`."""

    def __init__(self):
        super().__init__()
        self.table = torch.linspace(0.5, 1.5, 28)  # No buffer, so a constant of the trace.
        self.rows = nn.Linear(28, 3)
        self.head = nn.Linear(29 * 3, CLASSES)

    def forward(self, image):
        batch, _, height, _ = image.shape
        x = image[:, 0] * self.table + torch.arange(height, device=image.device).unsqueeze(1) / 28
        x = torch.cat([torch.zeros(batch, 1, 28), x], 1) * torch.tensor(0.5, device=image.device)
        x = self.rows(x) + torch.tensor([0.1, 0.2, 0.3]).to(image.device)
        return self.head(x.tanh().reshape(batch * 2 // 2, -1) * 2)


def save_traced(module, file, example=None):
    with warnings.catch_warnings(action="ignore"):
        example = digits(0, 2)[0] if example is None else example
        torch.jit.trace(module, example, check_trace=False, strict=False).save(file)
    return file
