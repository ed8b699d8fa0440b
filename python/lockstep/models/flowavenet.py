"""FloWaveNet (Kim et al., 2019) in plain PyTorch: the published algorithm and checkpoint keys.

model = FloWaveNet(blocks=4, flows=4, width=32, split_every=0)  # The recipe's options.
model.load_state_dict(safetensors.torch.load_file("vocoder.safetensors"), strict=True)
audio = model.synthesize(mel)
"""

import math
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Module)


def _normed(layer: Layer) -> Layer:
    # Only the older weight norm names its parameters weight_g and weight_v.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


def _pointwise(inputs: int, outputs: int) -> nn.Module:
    return _normed(nn.Conv1d(inputs, outputs, 1))


def _conv(inputs: int, outputs: int, taps: int, dilation: int = 1) -> nn.Module:
    layer = nn.Conv1d(inputs, outputs, taps, dilation=dilation, padding=dilation * (taps // 2))
    return nn.Sequential(OrderedDict(conv=_normed(layer)))


def _squeeze(x: Tensor) -> Tensor:
    return x.unflatten(2, (-1, 2)).transpose(2, 3).contiguous().flatten(1, 2)


def _unsqueeze(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, 2)).transpose(2, 3).flatten(2, 3)


def _swap(x: Tensor) -> Tensor:
    first, second = x.chunk(2, 1)
    return torch.cat([second, first], 1)


def _log_normal(z: Tensor) -> Tensor:
    return -0.5 * (z.square().sum() + z.numel() * math.log(2 * math.pi))


class ActNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(1, channels, 1))
        self.scale = nn.Parameter(torch.ones(1, channels, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logdet = self.scale.abs().log().sum() * (x.shape[0] * x.shape[2])
        return self.scale * (x + self.loc), logdet

    def standardize(self, inputs: tuple[Tensor]) -> None:
        self.loc.copy_(-inputs[0].mean((0, 2), keepdim=True))
        self.scale.copy_(1 / (inputs[0].std((0, 2), keepdim=True) + 1e-6))


class ZeroConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 1)
        self.scale = nn.Parameter(torch.empty(1, outputs, 1))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) * (3 * self.scale).exp()


class GatedLayer(nn.Module):
    def __init__(self, width: int, conditions: int, dilation: int) -> None:
        super().__init__()
        self.filter_conv = _conv(width, width, 3, dilation)
        self.gate_conv = _conv(width, width, 3, dilation)
        self.res_conv = _pointwise(width, width)
        self.skip_conv = _pointwise(width, width)
        self.filter_conv_c = _pointwise(conditions, width)
        self.gate_conv_c = _pointwise(conditions, width)

    def forward(self, state: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        signal = self.filter_conv(state) + self.filter_conv_c(condition)
        gate = self.gate_conv(state) + self.gate_conv_c(condition)
        gated = signal.tanh() * gate.sigmoid()
        return (state + self.res_conv(gated)) * math.sqrt(0.5), self.skip_conv(gated)


class WaveNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, conditions: int, width: int, layers: int) -> None:
        super().__init__()
        self.front_conv = nn.Sequential(_conv(inputs, width, 3), nn.ReLU())
        self.res_blocks = nn.ModuleList(GatedLayer(width, conditions, 2**n) for n in range(layers))
        self.final_conv = nn.Sequential(
            nn.ReLU(), _conv(width, width, 1), nn.ReLU(), ZeroConv(width, outputs)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        state = self.front_conv(x)
        skips = None
        for layer in self.res_blocks:
            state, skip = layer(state, condition)
            skips = skip if skips is None else skips + skip
        return self.final_conv(skips)


class Flow(nn.Module):
    def __init__(
        self, channels: int, conditions: int, width: int, layers: int, affine: bool
    ) -> None:
        super().__init__()
        self.affine = affine
        self.actnorm = ActNorm(channels)
        outputs = channels if affine else channels // 2
        net = WaveNet(channels // 2, outputs, conditions // 2, width, layers)
        self.coupling = nn.ModuleDict({"net": net})

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, logdet = self.actnorm(x)
        kept, changed = x.chunk(2, 1)
        output = self.coupling["net"](kept, condition.chunk(2, 1)[0])
        if self.affine:
            log_scale, shift = output.chunk(2, 1)
            changed = (changed - shift) * (-log_scale).exp()
            logdet = logdet - log_scale.sum()
        else:
            changed = changed + output
        return torch.cat([changed, kept], 1), _swap(condition), logdet

    def inverse(self, y: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        changed, kept = y.chunk(2, 1)
        condition = _swap(condition)
        output = self.coupling["net"](kept, condition.chunk(2, 1)[0])
        if self.affine:
            log_scale, shift = output.chunk(2, 1)
            changed = changed * log_scale.exp() + shift
        else:
            changed = changed - output
        return torch.cat([kept, changed], 1) / self.actnorm.scale - self.actnorm.loc, condition


class Block(nn.Module):
    def __init__(self, flows: list[Flow], prior: WaveNet | None) -> None:
        super().__init__()
        self.flows = nn.ModuleList(flows)
        self.prior = prior


class FloWaveNet(nn.Module):
    """Audio is [batch, 1, samples], and a mel spectrogram [batch, bands, samples / hop]."""

    def __init__(
        self,
        blocks: int = 8,
        flows: int = 6,
        layers: int = 2,
        width: int = 256,
        split_every: int = 4,
        mel_bands: int = 80,
        affine: bool = True,
        upsample: Sequence[int] = (16, 16),
    ) -> None:
        super().__init__()
        self.hop = math.prod(upsample)
        self.swaps = blocks * flows
        self.blocks = nn.ModuleList()
        channels = 2
        for number in range(1, blocks + 1):
            conditions = mel_bands * 2**number
            steps = [Flow(channels, conditions, width, layers, affine) for _ in range(flows)]
            splits = split_every > 0 and number % split_every == 0 and number < blocks
            prior = WaveNet(channels // 2, channels, conditions, width, 2) if splits else None
            self.blocks.append(Block(steps, prior))
            channels *= 1 if splits else 2
        self.upsample_conv = nn.ModuleList()
        for factor in upsample:
            stage = nn.ConvTranspose2d(1, 1, (3, 2 * factor), (1, factor), (1, factor // 2))
            self.upsample_conv.extend([_normed(stage), nn.LeakyReLU(0.4)])

    def forward(self, audio: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        """log_p and logdet, in nats a sample; the loss is minus their sum."""
        x, condition = audio, self._upsample(mel[:, :, : audio.shape[2] // self.hop])
        log_p = logdet = audio.new_zeros(())
        for block in self._blocks():
            x, condition = _squeeze(x), _squeeze(condition)
            for flow in block.flows:
                x, condition, change = flow(x, condition)
                logdet = logdet + change
            if block.prior is not None:
                x, z = x.chunk(2, 1)
                mean, log_deviation = block.prior(x, condition).chunk(2, 1)
                log_p = log_p + _log_normal((z - mean) / log_deviation.exp()) - log_deviation.sum()
        return (log_p + _log_normal(x)) / audio.numel(), logdet / audio.numel()

    def decode(self, z: Tensor, mel: Tensor) -> Tensor:
        """The audio for the noise `z`."""
        condition = self._upsample(mel)
        noise = []
        for block in self._blocks():
            z, condition = _squeeze(z), _squeeze(condition)
            if block.prior is not None:
                z, aside = z.chunk(2, 1)
                noise.append(aside)
        if self.swaps % 2:  # Decoding starts from the condition as the forward pass leaves it.
            condition = _swap(condition)
        for block in reversed(self._blocks()):
            if block.prior is not None:
                mean, log_deviation = block.prior(z, condition).chunk(2, 1)
                z = torch.cat([z, mean + log_deviation.exp() * noise.pop()], 1)
            for flow in reversed(block.flows):
                assert isinstance(flow, Flow)
                z, condition = flow.inverse(z, condition)
            z, condition = _unsqueeze(z), _unsqueeze(condition)
        return z

    @torch.no_grad()
    def synthesize(self, mel: Tensor, temperature: float = 0.8) -> Tensor:
        z = mel.new_empty(mel.shape[0], 1, mel.shape[2] * self.hop).normal_()
        return self.decode(z * temperature, mel)

    @torch.no_grad()
    def initialize(self, audio: Tensor, mel: Tensor) -> None:
        """Sets every ActNorm from a batch. For training from scratch, never after loading."""
        norms = [module for module in self.modules() if isinstance(module, ActNorm)]
        hooks = [norm.register_forward_pre_hook(ActNorm.standardize) for norm in norms]
        try:
            self(audio, mel)
        finally:
            for hook in hooks:
                hook.remove()

    def unused_parameters(self) -> list[nn.Parameter]:
        """The parameters of each WaveNet's last residual convolution, which nothing reads."""
        lasts = [module.res_blocks[-1] for module in self.modules() if isinstance(module, WaveNet)]
        return [p for layer in lasts for p in layer.get_submodule("res_conv").parameters()]

    def _blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def _upsample(self, mel: Tensor) -> Tensor:
        picture = mel.unsqueeze(1)
        for layer in self.upsample_conv:
            picture = layer(picture)
            if isinstance(layer, nn.ConvTranspose2d) and layer.stride[1] % 2:
                picture = picture[..., :-1]  # An odd factor gives one column too many.
        return picture.squeeze(1)
