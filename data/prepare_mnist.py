#!/usr/bin/env python3
"""Packs MNIST (LeCun et al., 1998) or Fashion-MNIST with its labels, from the IDX files."""

from pathlib import Path

from preparation import find, make_parser, pack


def find_idx(download: Path, name: str, axes: int) -> Path:
    # Some unpackers turn a dash into a dot, and some make a folder of each file.
    pattern = f"{name}[-.]idx{axes}-ubyte"
    found = find(download, [f"{pattern}.gz", pattern], f"{name}-idx{axes}-ubyte file")
    return find_idx(found, name, axes) if found.is_dir() else found


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--split", choices=["train", "test"], default="train")
    args, extra = parser.parse_known_args()
    prefix = "train" if args.split == "train" else "t10k"
    images = find_idx(args.download, f"{prefix}-images", 3)
    labels = find_idx(args.download, f"{prefix}-labels", 1)
    pack("arrays", images, args.store, {"--labels": labels}, extra)


if __name__ == "__main__":
    main()
