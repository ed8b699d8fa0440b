from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms import v2

augment = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2)])
normalize = v2.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def prepare(sample: dict[str, Any], training: bool) -> dict[str, Any]:
    image = augment(sample["image"]) if training else sample["image"]
    return {**sample, "image": normalize(image)}
