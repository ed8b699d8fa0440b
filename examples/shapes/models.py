from torch import nn


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def segmenter(classes: int) -> nn.Module:
    """Turns pictures [B, 3, H, W] into scores [B, classes, H, W]."""
    return nn.Sequential(layer(3, 16, 2), layer(16, 16), nn.ConvTranspose2d(16, classes, 4, 2, 1))


def tagger(classes: int) -> nn.Module:
    """Turns pictures [B, 3, H, W] into scores [B, classes]."""
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(layer(3, 16, 2), layer(16, 32, 2), pool, nn.Linear(32, classes))
