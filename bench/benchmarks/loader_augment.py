"""Photographs under timm's default training augmentation, as normalised 224 crops."""

from pathlib import Path

from benchkit.loaders import compare_loaders
from benchkit.measure import Context, Result
from benchkit.recipes import packed
from PIL import Image
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from benchmarks.loader_images import MEAN, STD, photo_files, pipelines

CROP = 224
JITTER = 0.4
SETTINGS = [
    f"crop={CROP}",
    "flip=true",
    'augment=[{ type = "random_resized_crop" }, { type = "color_jitter", '
    f"brightness = {JITTER}, contrast = {JITTER}, saturation = {JITTER} }}]",
    f"normalize.mean={MEAN}",
    f"normalize.std={STD}",
]

_CROP_AND_FLIP = v2.Compose([v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()])
_JITTER = v2.ColorJitter(JITTER, JITTER, JITTER)


def with_torchvision(path: Path) -> Tensor:
    """The bytes stay interleaved, as the decoder gives them."""
    pixels: Tensor = _JITTER(_CROP_AND_FLIP(decode_image(str(path), ImageReadMode.RGB)))
    return pixels


def with_torchvision_planes(path: Path) -> Tensor:
    """The bytes are resized interleaved, and jittered as planes, which suits each step."""
    crop = _CROP_AND_FLIP(decode_image(str(path), ImageReadMode.RGB))
    pixels: Tensor = _JITTER(crop.contiguous())
    return pixels


def with_pillow(path: Path) -> Tensor:
    with Image.open(path) as image:
        pixels: Tensor = v2.functional.pil_to_tensor(_JITTER(_CROP_AND_FLIP(image.convert("RGB"))))
    return pixels


def run(context: Context) -> Result:
    files = photo_files(context)
    store = packed(context, "images", "photos")
    peers = {
        "DataLoader with torchvision": pipelines(with_torchvision)
        + pipelines(with_torchvision_planes),
        "DataLoader with Pillow": pipelines(with_pillow),
    }
    return compare_loaders(context, store, SETTINGS, files, 32, peers)
