#!/usr/bin/env python3
"""Makes a small set of photograph-like JPEG files, offline, for benchmarks that have no data."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder to create")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")

    arguments.folder.mkdir(parents=True)
    random = np.random.default_rng(arguments.seed)
    for number in range(32):
        # Enlarged noise is smooth, as photographs are, and so takes as long to decode.
        coarse = Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8))
        picture = coarse.resize((640, 480), Image.Resampling.BICUBIC)
        picture.save(arguments.folder / f"{number:02}.jpg")


if __name__ == "__main__":
    main()
