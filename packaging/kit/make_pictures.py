"""Fills each folder that is named with made-up photographs, for benchmarks without data."""

import sys
from pathlib import Path

import numpy
from PIL import Image


def main() -> None:
    random = numpy.random.default_rng(0)
    for folder in map(Path, sys.argv[1:]):
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(32):
            # Enlarged noise is smooth, as photographs are, and so takes as long to decode.
            coarse = Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=numpy.uint8))
            coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{number:02}.jpg")


if __name__ == "__main__":
    main()
