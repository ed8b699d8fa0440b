"""AesFA (Kwon, Kim, Lin, Yoo and Cha, 2024) in plain PyTorch, under the original's keys.

Pictures are RGB [B, 3, H, W] in [0, 1], with sides that are multiples of 8 and at least 16.
`Encoder` loads an export of `netE` or `netS`, and `Decoder` one of `netG`:

    _, content_code = net_e(content)
    picture = net_g(content_code, net_s.style(style))
"""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Bands = tuple[Tensor, Tensor]
"""High, and low at half the height and width."""
Widths = tuple[int, int]

MEAN = torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64).view(3, 1, 1)


@functools.cache  # Without the cache, each call on a GPU would wait for two copies.
def _levels(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        return MEAN.to(device, dtype), DEVIATION.to(device, dtype)


def split(channels: int, alpha: float) -> Widths:
    high = math.floor(channels * (1 - alpha))
    if not 0 < high < channels:
        raise ValueError(f"an alpha of {alpha} leaves a band none of {channels} channels")
    return high, channels - high


def conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, bias: bool = False
) -> nn.Conv2d:
    mode = "reflect" if kernel > 1 else "zeros"
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, bias, mode)  # type: ignore[arg-type]


def up(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


def activate(x: Bands) -> Bands:
    return F.leaky_relu_(x[0]), F.leaky_relu_(x[1])


class FirstOctaveConv(nn.Module):
    def __init__(self, inputs: int, outputs: Widths) -> None:
        super().__init__()
        self.convh, self.convl = (conv(inputs, width, 3, stride=2) for width in outputs)

    def forward(self, x: Tensor) -> Bands:
        return self.convh(x), self.convl(F.avg_pool2d(x, 2))


class OctaveConv(nn.Module):
    def __init__(self, inputs: Widths, outputs: Widths, kernel: int) -> None:
        super().__init__()
        self.H2H, self.H2L = (conv(inputs[0], width, kernel) for width in outputs)
        self.L2H, self.L2L = (conv(inputs[1], width, kernel) for width in outputs)

    def forward(self, x: Bands) -> Bands:
        high, low = x
        return self.H2H(high) + self.L2H(up(low)), self.L2L(low) + self.H2L(F.avg_pool2d(high, 2))


class DepthwiseOctaveConv(nn.Module):
    def __init__(self, widths: Widths, stride: int = 1) -> None:
        super().__init__()
        self.H2H, self.L2L = (conv(width, width, 3, stride, groups=width) for width in widths)

    def forward(self, x: Bands) -> Bands:
        return self.H2H(x[0]), self.L2L(x[1])


class LastOctaveConv(nn.Module):
    def __init__(self, inputs: Widths, outputs: int) -> None:
        super().__init__()
        self.convh, self.convl = (conv(width, outputs, 1) for width in inputs)

    def forward(self, x: Bands, gains: tuple[float, float]) -> Tensor:
        return gains[0] * self.convh(x[0]) + gains[1] * self.convl(up(x[1]))


class UpsamplingOctaveConv(nn.Module):
    def __init__(self, widths: Widths) -> None:
        super().__init__()
        self.conv_h, self.conv_l = (conv(width, width, 3, bias=True) for width in widths)

    def forward(self, x: Bands) -> Bands:
        return self.conv_h(up(x[0])), self.conv_l(up(x[1]))


class KernelPredictor(nn.Module):
    def __init__(self, style: int, channels: int, group: int, kernel: int) -> None:
        super().__init__()
        self.shape = (channels, math.gcd(group, channels))
        outputs = math.prod(self.shape)
        self.spatial = conv(style, outputs, kernel, bias=True)
        self.pointwise = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(style, outputs, 1, bias=True))
        self.bias = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(style, channels, 1, bias=True))

    def forward(self, code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.spatial(code).unflatten(1, self.shape),
            self.pointwise(code).unflatten(1, self.shape),
            self.bias(code).flatten(1),
        )


class AdaptiveConv(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = conv(channels, channels, 3, bias=True)

    def forward(self, x: Tensor, spatial: Tensor, pointwise: Tensor, bias: Tensor) -> Tensor:
        groups = spatial.shape[1] // spatial.shape[2]
        padding = [spatial.shape[-1] // 2] * 4
        samples = []
        for i, sample in enumerate(F.instance_norm(x).split(1)):
            style = i % len(spatial)
            sample = F.conv2d(F.pad(sample, padding, "reflect"), spatial[style], groups=groups)
            samples.append(F.conv2d(sample, pointwise[style], bias[style], groups=groups))
        return self.conv(torch.cat(samples) if len(samples) > 1 else samples[0])


class AdaptiveStage(nn.Module):
    def __init__(self, style: Widths, widths: Widths, group: int, kernel: int) -> None:
        super().__init__()
        self.kernelPredictor_h = KernelPredictor(style[0], widths[0], group, kernel)
        self.kernelPredictor_l = KernelPredictor(style[1], widths[1], group, kernel)
        self.AdaConv_h, self.AdaConv_l = (AdaptiveConv(width) for width in widths)
        self.OctConv = DepthwiseOctaveConv(widths)

    def forward(self, x: Bands, style: Bands) -> Bands:
        high = self.AdaConv_h(x[0], *self.kernelPredictor_h(style[0]))
        low = self.AdaConv_l(x[1], *self.kernelPredictor_l(style[1]))
        return activate(self.OctConv(activate((high, low))))


class Encoder(nn.Module):
    def __init__(self, channels: int = 64, alpha: float = 0.5, style_kernel: int = 3) -> None:
        super().__init__()
        one, two, four = (split(factor * channels, alpha) for factor in (1, 2, 4))
        self.style_kernel = style_kernel
        self.conv = nn.Conv2d(3, channels, 7, padding=3)
        self.OctConv1_1 = FirstOctaveConv(channels, one)
        self.OctConv1_2 = OctaveConv(one, two, 1)
        self.OctConv1_3 = OctaveConv(two, two, 3)
        self.OctConv2_1 = DepthwiseOctaveConv(two, stride=2)
        self.OctConv2_2 = OctaveConv(two, four, 1)
        self.OctConv2_3 = OctaveConv(four, four, 3)

    def forward(self, pictures: Tensor) -> tuple[Bands, Bands]:
        """The maps after each of the two stages; the second are the content code."""
        mean, deviation = _levels(pictures.device, pictures.dtype)
        x = self.conv((pictures - mean) / deviation)
        layer: nn.Module
        for layer in (self.OctConv1_1, self.OctConv1_2, self.OctConv1_3):
            x = activate(layer(x))
        first = x
        for layer in (self.OctConv2_1, self.OctConv2_2, self.OctConv2_3):
            x = activate(layer(x))
        return first, x

    def pool(self, maps: Bands) -> Bands:
        high, low = (F.adaptive_avg_pool2d(band, self.style_kernel) for band in maps)
        return high, low

    def style(self, pictures: Tensor) -> Bands:
        """The style code."""
        return self.pool(self(pictures)[1])


class Decoder(nn.Module):
    def __init__(self, channels: int = 64, alpha: float = 0.5, style_kernel: int = 3) -> None:
        super().__init__()
        one, two, four = (split(factor * channels, alpha) for factor in (1, 2, 4))
        self.AdaOctConv1_1 = AdaptiveStage(four, four, 1, style_kernel)
        self.OctConv1_2 = OctaveConv(four, two, 1)
        self.oct_conv_aftup_1 = UpsamplingOctaveConv(two)
        self.AdaOctConv2_1 = AdaptiveStage(four, two, 2, style_kernel)
        self.OctConv2_2 = OctaveConv(two, one, 1)
        self.oct_conv_aftup_2 = UpsamplingOctaveConv(one)
        self.AdaOctConv3_1 = AdaptiveStage(four, one, 4, style_kernel)
        self.OctConv3_2 = LastOctaveConv(one, channels // 2)
        self.conv4 = conv(channels // 2, 3, 1, bias=True)

    def forward(self, content: Bands, style: Bands, gains: tuple[float, float] = (1, 1)) -> Tensor:
        """`style` holds one code or one a sample; `gains` weigh the high and the low band."""
        x = self.oct_conv_aftup_1(self.OctConv1_2(self.AdaOctConv1_1(content, style)))
        x = self.oct_conv_aftup_2(self.OctConv2_2(self.AdaOctConv2_1(x, style)))
        y = self.conv4(self.OctConv3_2(self.AdaOctConv3_1(x, style), gains))
        mean, deviation = _levels(y.device, y.dtype)
        return y * deviation + mean
