"""Fashion-MNIST, for the benchmarks of optimisers."""

import gzip
from pathlib import Path

import numpy

from benchkit.measure import BenchError, Context, lockstep

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def idx_files(context: Context, split: str) -> tuple[Path, Path]:
    """The images and the labels of "train" or "t10k"."""
    given = context.data / "mnist" if context.data else None
    folder = given if given and given.is_dir() else DEBIAN
    if not folder.is_dir():
        raise BenchError(
            "install Debian's dataset-fashion-mnist, or give --data DIR, "
            "where DIR/mnist holds the four gzipped IDX files of an MNIST-like set"
        )
    return folder / f"{split}-images-idx3-ubyte.gz", folder / f"{split}-labels-idx1-ubyte.gz"


def pack_split(context: Context, split: str) -> Path:
    images, labels = idx_files(context, split)
    lockstep("pack", "arrays", images, context.work / split, "--labels", labels)
    return context.work / split


def read_split(context: Context, split: str) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The images, uint8 [N, 28, 28], and the labels, int64 [N]."""
    images, labels = (gzip.decompress(file.read_bytes()) for file in idx_files(context, split))
    return (
        numpy.frombuffer(images, numpy.uint8, offset=16).reshape(-1, 28, 28),
        numpy.frombuffer(labels, numpy.uint8, offset=8).astype(numpy.int64),
    )
