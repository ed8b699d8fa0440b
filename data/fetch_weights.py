#!/usr/bin/env python3
"""Fetches a pretrained network for `type = "features"` from huggingface.co, as safetensors.

Run it where there is internet access, such as a login node. HF_ENDPOINT names a mirror.
"""

import argparse
import http.client
import json
import os
import shutil
import sys
import urllib.request
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "vgg19": "timm/vgg19.tv_in1k"}
LONGEST_HEADER = 100_000_000  # The format limits its header to this size.


def stop(message: str, code: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(code)


def is_whole(path: Path) -> bool:
    """Whether the file is safetensors, and exactly as long as its header says."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, LONGEST_HEADER)))
            header.pop("__metadata__", None)
            end = max(entry["data_offsets"][1] for entry in header.values())
            return path.stat().st_size == 8 + length + end
        except (ValueError, LookupError, TypeError, AttributeError):
            return False


def download(url: str, target: Path) -> None:
    """Leaves the whole file at `target`, or nothing."""
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    by_hand = f"download it elsewhere and copy it to {target}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("wb")
    except OSError as error:
        stop(f"cannot write to {target.parent}: {error.strerror}; choose another --out", 2)
    try:
        with file, urllib.request.urlopen(url, timeout=60) as response:
            shutil.copyfileobj(response, file)
            file.flush()
            os.fsync(file.fileno())
        if not is_whole(partial):
            stop(f"{url} did not give a whole safetensors file; try again, or {by_hand}", 1)
        partial.replace(target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        stop(f"cannot fetch {url}: {error}; run this where there is access, or {by_hand}", 1)
    finally:
        partial.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", choices=REPOSITORIES, help="the recipe's `model`")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: weights/MODEL.safetensors in the checkout",
    )
    arguments = parser.parse_args()
    target = arguments.out or ROOT / "weights" / f"{arguments.model}.safetensors"
    if not target.exists():
        site = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        download(f"{site}/{REPOSITORIES[arguments.model]}/resolve/main/model.safetensors", target)
    elif not (target.is_file() and is_whole(target)):
        stop(f"{target} exists, but is not a whole safetensors file; remove it or give --out", 2)
    print(target)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
