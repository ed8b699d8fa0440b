import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = nn.Conv1d(width, width, 5, padding=2 * dilation, dilation=dilation)

    def forward(self, x: Tensor, is_true: Tensor) -> Tensor:
        y: Tensor = self.conv((self.norm(x).relu() * is_true).transpose(1, 2))
        return x + y.transpose(1, 2)


class Recogniser(nn.Module):
    """Scores every second frame. Its layers see zeros after a clip's end, however it is padded."""

    def __init__(self, bands: int, hop: int, classes: int, width: int = 64) -> None:
        super().__init__()
        self.hop = hop
        self.first = nn.Conv1d(bands, width, 5, stride=2, padding=2)
        self.blocks = nn.ModuleList(Block(width, dilation) for dilation in (1, 2, 4, 8, 1))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, mel: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        frames = samples // self.hop + 1
        is_true = (torch.arange(mel.size(2), device=mel.device) < frames[:, None])[:, None]
        x = self.first(mel * is_true).transpose(1, 2)
        for block in self.blocks:
            x = block(x, is_true[:, 0, ::2, None])
        return self.head(x), (frames + 1) // 2
