"""lockstep's `mel_spectrogram` injector in plain PyTorch, to feed an exported vocoder."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SLANEY_STEP = math.log(6.4) / 27  # Slaney's scale is linear up to 1 kHz, which is 15 mel.


def _mel(hertz: float, htk: bool) -> float:
    if htk:
        return 2595 * math.log10(1 + hertz / 700)
    return 3 * hertz / 200 if hertz < 1000 else 15 + math.log(hertz / 1000) / SLANEY_STEP


def _hertz(mel: Tensor, htk: bool) -> Tensor:
    if htk:
        return 700 * (10 ** (mel / 2595) - 1)
    return torch.where(mel < 15, 200 * mel / 3, 1000 * ((mel - 15) * SLANEY_STEP).exp())


class MelSpectrogram(nn.Module):
    """Audio [B, L] or [B, 1, L] to [B, bands, frames]. The arguments are the injector's options."""

    window: Tensor
    filters: Tensor
    norms: Tensor

    def __init__(
        self,
        *,
        sampling_rate: int,
        filter_length: int,
        hop_length: int,
        win_length: int,
        n_mel_channels: int,
        mel_fmin: float,
        mel_fmax: float,
        power: int,
        epsilon: float,
        mel_scale: str,
        filter_norm: str,
        framing: str,
        pad_mode: str,
        normalize: bool,
        compression: str,
        floor: float,
        mel_norm_file: Sequence[float] = (1.0,),
    ) -> None:
        super().__init__()
        self.hop, self.power, self.epsilon = hop_length, power, epsilon
        self.compression, self.floor = compression, floor
        more = {"center": filter_length, "same": filter_length - hop_length, "valid": 0}[framing]
        self.padding = (more // 2, more - more // 2)
        self.pad_mode = {"reflect": "reflect", "zeros": "constant"}[pad_mode]

        window = torch.hann_window(win_length, dtype=torch.float64)
        spare = filter_length - win_length
        window = F.pad(window / (window.norm() if normalize else 1), (spare // 2, -(-spare // 2)))

        htk = mel_scale == "htk"
        low, high = _mel(mel_fmin, htk), _mel(mel_fmax, htk)
        edges = _hertz(torch.linspace(low, high, n_mel_channels + 2, dtype=torch.float64), htk)
        start, peak, end = edges[:-2, None], edges[1:-1, None], edges[2:, None]
        bins = torch.fft.rfftfreq(filter_length, 1 / sampling_rate, dtype=torch.float64)
        filters = ((bins - start) / (peak - start)).minimum((end - bins) / (end - peak)).relu()
        if filter_norm == "area":
            filters *= 2 / (end - start)

        norms = torch.tensor(mel_norm_file, dtype=torch.float64).view(-1, 1)
        for name, values in {"window": window, "filters": filters, "norms": norms}.items():
            self.register_buffer(name, values.to(torch.get_default_dtype()), persistent=False)

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Builds the transform from an injector's table in an export's metadata."""
        return cls(**{key: table[key] for key in inspect.signature(cls).parameters if key in table})

    def forward(self, audio: Tensor) -> Tensor:
        signal = F.pad(audio.flatten(1), self.padding, self.pad_mode)
        spectrum = torch.fft.rfft(signal.unfold(1, len(self.window), self.hop) * self.window).mT
        squares = spectrum.real.square() + spectrum.imag.square() + self.epsilon
        weighed = squares if self.power == 2 else squares.clamp_min(1e-30).sqrt()
        mel = (self.filters @ weighed).clamp_min(self.floor)
        if self.compression == "unit_db":
            mel = (0.2 * mel.log10() + 0.8).clamp(0, 1)
        elif self.compression != "none":
            mel = mel.log() if self.compression == "log" else mel.log10()
        return mel / self.norms
