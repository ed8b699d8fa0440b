"""The `dit` network in plain PyTorch: DiT (Peebles and Xie, 2023) inside EDM's preconditioning
(Karras et al., 2022), under the keys of DiffuMatch's prior.

model = Denoiser(input_size=28, patch=4, width=64, depth=4, heads=4)  # The recipe's options.
model.load_state_dict(safetensors.torch.load_file("denoiser.safetensors"), strict=True)
clean = model.eval()(noisy, sigma)
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Width, depth and heads.
SIZES = {"S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}
TIME_FEATURES = 256


def _frequencies(count: int) -> Tensor:
    return 10000 ** (torch.arange(count, dtype=torch.float64) / -count)


def _positions(rows: int, columns: int, width: int) -> Tensor:
    index = torch.arange(rows * columns)
    across = (index % columns).unsqueeze(1) * _frequencies(width // 4)
    down = (index // columns).unsqueeze(1) * _frequencies(width // 4)
    table = torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], 1)
    return table.unsqueeze(0).to(torch.get_default_dtype())


def iddpm_levels() -> Tensor:
    """The 1,001 falling noise levels of iDDPM's cosine schedule; the last is 0."""
    signal = [math.sin(math.pi * j / 2016) ** 2 for j in range(1001)]
    levels = [0.0]
    for j in range(1000, 0, -1):
        levels.append(math.sqrt((levels[-1] ** 2 + 1) / max(signal[j - 1] / signal[j], 0.001) - 1))
    return torch.tensor(levels[::-1])


def _linear(inputs: int, outputs: int, deviation: float | None = None) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    if deviation is None:
        nn.init.xavier_uniform_(layer.weight)
    else:
        nn.init.normal_(layer.weight, std=deviation)
    nn.init.zeros_(layer.bias)
    return layer


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _modulated_norm(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = _linear(width, 3 * width)
        self.proj = _linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv.unbind())
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), _linear(width, 6 * width, 0))
        self.attn = Attention(width, heads)
        self.mlp = _named(
            fc1=_linear(width, hidden), act=nn.GELU("tanh"), fc2=_linear(hidden, width)
        )

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        parts = self.adaLN_modulation(embedding).unsqueeze(1).chunk(6, 2)
        tokens = tokens + parts[2] * self.attn(_modulated_norm(tokens, parts[0], parts[1]))
        return tokens + parts[5] * self.mlp(_modulated_norm(tokens, parts[3], parts[4]))


class FinalLayer(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), _linear(width, 2 * width, 0))
        self.linear = _linear(width, outputs, 0)

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(embedding).unsqueeze(1).chunk(2, 2)
        return self.linear(_modulated_norm(tokens, shift, scale))


class LabelEmbedder(nn.Module):
    """The last row, which exists where there is dropout, stands for no class."""

    def __init__(self, classes: int, width: int, dropout: float) -> None:
        super().__init__()
        self.classes, self.dropout = classes, dropout
        self.embedding_table = nn.Embedding(classes + (dropout > 0), width)
        nn.init.normal_(self.embedding_table.weight, std=0.02)

    def forward(self, labels: Tensor) -> Tensor:
        dropped = labels == -1
        if self.training:
            dropped |= torch.rand(labels.shape, device=labels.device) < self.dropout
        return self.embedding_table(labels.masked_fill(dropped, self.classes))


class DiT(nn.Module):
    pos_embed: Tensor
    frequencies: Tensor

    def __init__(
        self,
        input_size: int | Sequence[int] = 28,
        channels: int = 1,
        patch: int = 2,
        size: str = "S",
        width: int | None = None,
        depth: int | None = None,
        heads: int | None = None,
        mlp_ratio: float = 4,
        classes: int = 0,
        label_dropout: float = 0.1,
    ) -> None:
        super().__init__()
        usual = SIZES[size]
        width, depth, heads = width or usual[0], depth or usual[1], heads or usual[2]
        sides = [input_size] if isinstance(input_size, int) else input_size
        if any(side % patch for side in sides):
            raise ValueError(f"patch must divide input_size ({input_size}), but is {patch}")
        self.grid = (sides[0] // patch, sides[-1] // patch, patch, patch, channels)

        patches = nn.Conv2d(channels, width, patch, stride=patch)
        nn.init.xavier_uniform_(patches.weight.view(width, -1))
        nn.init.zeros_(patches.get_parameter("bias"))
        self.x_embedder = _named(proj=patches)
        self.register_buffer("pos_embed", _positions(self.grid[0], self.grid[1], width))
        frequencies = _frequencies(TIME_FEATURES // 2).to(torch.get_default_dtype())
        self.register_buffer("frequencies", frequencies, persistent=False)
        time_layers = _linear(TIME_FEATURES, width, 0.02), nn.SiLU(), _linear(width, width, 0.02)
        self.t_embedder = _named(mlp=nn.Sequential(*time_layers))
        self.y_embedder = LabelEmbedder(classes, width, label_dropout) if classes else None
        self.blocks = nn.ModuleList(
            Block(width, heads, int(width * mlp_ratio)) for _ in range(depth)
        )
        self.final_layer = FinalLayer(width, patch * patch * channels)

    def forward(self, x: Tensor, c_noise: Tensor, labels: Tensor | None = None) -> Tensor:
        angles = c_noise.unsqueeze(1) * self.frequencies
        embedding = self.t_embedder(torch.cat([angles.cos(), angles.sin()], 1))
        if self.y_embedder is not None:
            unlabelled = torch.full(x.shape[:1], -1, device=x.device)
            embedding = embedding + self.y_embedder(unlabelled if labels is None else labels)
        tokens = (self.x_embedder(x).flatten(2).transpose(1, 2) + self.pos_embed).contiguous()
        for block in self.blocks:
            tokens = block(tokens, embedding)
        pixels = self.final_layer(tokens, embedding).view(-1, *self.grid)
        return pixels.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


class Denoiser(nn.Module):
    """D(x; sigma) for x [B, channels, H, W] and sigma [B]. Other options go to `DiT`."""

    u: Tensor

    def __init__(self, preconditioning: str = "edm", sigma_data: float = 0.5, **dit: Any) -> None:
        super().__init__()
        if preconditioning not in ("edm", "iddpm", "ve"):
            raise ValueError(f"preconditioning must be edm, iddpm or ve, not {preconditioning!r}")
        self.preconditioning, self.sigma_data = preconditioning, sigma_data
        self.model = DiT(**dit)
        if preconditioning == "iddpm":
            self.register_buffer("u", iddpm_levels())

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor | None = None) -> Tensor:
        level = sigma.view(-1, 1, 1, 1)
        if self.preconditioning == "ve":
            return x + level * self.model(x, (sigma / 2).log(), labels)
        if self.preconditioning == "iddpm":
            time = 999 - (sigma.unsqueeze(1) - self.u).abs().argmin(1).to(x.dtype)
            return x - level * self.model(x * (level**2 + 1).rsqrt(), time, labels)
        c_in = (level**2 + self.sigma_data**2).rsqrt()
        bare = self.model(x * c_in, sigma.log() / 4, labels)
        return (self.sigma_data * c_in) ** 2 * x + level * self.sigma_data * c_in * bare


def vp_sigma(t: Tensor) -> Tensor:
    """The variance-preserving process's noise level at a time in (0, 1]."""
    return (9.95 * t**2 + 0.1 * t).expm1().sqrt()


def vp_loss(denoiser: nn.Module, x: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
    """The published prior's loss: summed over a sample's elements, averaged over the batch."""
    level = sigma.view(-1, 1, 1, 1)
    return ((denoiser(x + level * noise, sigma) - x) / level).square().sum() / len(x)
