"""Photographs, their short side resized to a random 286 to 512, as normalised 256 crops."""

import functools
import random
from collections.abc import Callable
from pathlib import Path

import torch
from benchkit.loaders import Pipeline, compare_loaders
from benchkit.measure import BenchError, Context, Result
from benchkit.recipes import packed
from PIL import Image
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2 import functional as transforms

SHORT_SIDE = (286, 512)
CROP = 256
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
SETTINGS = [
    f"resize.short_side={list(SHORT_SIDE)}",
    f"crop={CROP}",
    f"normalize.mean={MEAN}",
    f"normalize.std={STD}",
]

_MEAN = 255 * torch.tensor(MEAN).view(3, 1, 1)
_STD = 255 * torch.tensor(STD).view(3, 1, 1)


def resize_and_crop(image: Tensor | Image.Image) -> Tensor | Image.Image:
    image = transforms.resize(image, [random.randint(*SHORT_SIDE)], antialias=True)
    top, left = (random.randint(0, side - CROP) for side in transforms.get_size(image))
    crop: Tensor | Image.Image = transforms.crop(image, top, left, CROP, CROP)
    return crop


def with_torchvision(path: Path) -> Tensor:
    return torch.as_tensor(resize_and_crop(decode_image(str(path), ImageReadMode.RGB)))


def with_pillow(path: Path) -> Tensor:
    with Image.open(path) as image:
        pixels: Tensor = transforms.pil_to_tensor(resize_and_crop(image.convert("RGB")))
    return pixels


def normalise(pixels: Tensor) -> Tensor:
    return pixels.contiguous().float().sub_(_MEAN).div_(_STD)


def normalised(load: Callable[[Path], Tensor], path: Path) -> Tensor:
    return normalise(load(path))


def pipelines(load: Callable[[Path], Tensor]) -> list[Pipeline]:
    """Workers may send floats, or a quarter as many bytes for the main process to normalise."""
    return [Pipeline(functools.partial(normalised, load)), Pipeline(load, normalise)]


def photo_files(context: Context) -> list[Path]:
    photos = context.folder("photos")
    suffixes = {".jpg", ".jpeg", ".png", ".webp"}
    files = sorted(path for path in photos.rglob("*") if path.suffix.lower() in suffixes)
    if not files:
        raise BenchError(f"{photos} holds no picture; give --data DIR, with some in DIR/photos")
    return files


def run(context: Context) -> Result:
    files = photo_files(context)
    store = packed(context, "images", "photos")
    peers = {
        "DataLoader with torchvision": pipelines(with_torchvision),
        "DataLoader with Pillow": pipelines(with_pillow),
    }
    return compare_loaders(context, store, SETTINGS, files, 32, peers)
