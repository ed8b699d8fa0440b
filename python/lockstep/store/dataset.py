"""A store as a PyTorch data set."""

import json
import operator
import os
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lockstep.errors import InputError
from lockstep.store.pictures import decode_mask, decode_picture
from lockstep.store.retries import with_retries
from lockstep.store.shard import Shard, refuse_newer


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        text = with_retries((folder / "manifest.json").read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        if any(folder.glob("shard-*.h5")):
            raise InputError(
                f"the store {folder} is unfinished; run the same `lockstep pack` again"
            ) from None
        raise InputError(f"there is no store at {folder}; make one with `lockstep pack`") from None
    try:
        manifest = json.loads(text)
        is_store = manifest.get("format") == "lockstep-store"
    except (ValueError, AttributeError):
        raise _damaged_manifest(folder, "it is not a JSON object") from None
    if not is_store:
        raise InputError(f"{folder} is not a store: its manifest.json describes something else")
    return manifest


def _damaged_manifest(folder: Path, reason: str) -> InputError:
    return InputError(
        f"{folder / 'manifest.json'} is damaged ({reason}); delete it and run the same "
        "`lockstep pack` again"
    )


class StoreDataset(Dataset[tuple[Tensor, int]]):
    """Gives `(tensor, label)` for each item of a store; the label is -1 where there is none.

    Audio is float32 [channels, samples] at a full scale of 1. An image is float32 RGB
    [3, height, width] in [0, 1], and a mask int64 [height, width]. An array keeps its shape and
    type. `transform`, if given, is applied to the tensor.

    Whatever is read is checked against its checksums, and damage is an `InputError`. No file stays
    open, so threads and `DataLoader` workers, forked or spawned, may all share one.
    """

    def __init__(
        self, path: str | os.PathLike[str], transform: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.path = Path(path).absolute()
        self.transform = transform
        manifest = _read_manifest(self.path)
        try:
            refuse_newer(f"the store {self.path}", manifest["version"])
            self.kind: str = manifest["kind"]
            self.sample_rate: int | None = manifest["sample_rate"] or None
            self.label_names: list[str] = manifest["label_names"]
            self.field_names: list[str] = manifest.get("fields", [])
            self.identity: str = manifest["identity"]
            listed = [shard for shard in manifest["shards"] if shard["items"]]
            self._starts = list(accumulate((shard["items"] for shard in listed), initial=0))
            if self._starts[-1] != manifest["items"]:
                raise _damaged_manifest(self.path, "its shards do not add up to its items")
            if self.kind not in ("audio", "image", "array", "mask"):
                raise _damaged_manifest(self.path, f"{self.kind!r} is no kind of store")
            self._shards = [Shard(self.path, shard) for shard in listed]
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged_manifest(self.path, repr(error)) from None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, item: int) -> tuple[Tensor, int]:
        tensor = self._decode(item)
        return self.transform(tensor) if self.transform else tensor, int(self._field("label", item))

    def __repr__(self) -> str:
        return f"StoreDataset({str(self.path)!r}: {len(self)} items of kind {self.kind})"

    def name(self, item: int) -> str:
        """The item's path below the source, or its row's name."""
        return os.fsdecode(self._field("name", item))

    def fields(self, item: int) -> dict[str, str]:
        """The item's text in each of `field_names`, as it was written."""
        shard, row = self._locate(item)
        return dict(zip(self.field_names, shard.texts(row), strict=True))

    def index(self, name: str) -> int:
        """The number of the item with this whole name."""
        if name not in self._numbers:
            raise InputError(
                f"{self.path} has no item {name!r}; its names are like {self.name(0)!r}"
            )
        return self._numbers[name]

    def shape(self, item: int) -> tuple[int, ...]:
        """Returns the decoded item's shape without reading it."""
        return tuple(int(size) for size in self._field("shape", item) if size >= 0)

    def peak(self, item: int) -> float:
        """The item's largest magnitude, which a data table's `peak` scales by."""
        return float(self._field("peak", item))

    @cached_property
    def labels(self) -> Tensor:
        """The labels of all items, as int64."""
        return torch.from_numpy(np.concatenate([shard.index["label"] for shard in self._shards]))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {self.name(item): item for item in range(len(self))}

    def _locate(self, item: int) -> tuple[Shard, int]:
        if not -len(self) <= operator.index(item) < len(self):
            raise IndexError(f"{self.path} has {len(self)} items, so none is number {item}")
        item = operator.index(item) % len(self)
        shard = bisect_right(self._starts, item) - 1
        return self._shards[shard], item - self._starts[shard]

    def _field(self, name: str, item: int) -> Any:
        shard, row = self._locate(item)
        return shard.index[name][row]

    def _decode(self, item: int) -> Tensor:
        shard, row = self._locate(item)
        data = shard.read(int(shard.index["offset"][row]), int(shard.index["size"][row]))
        encoding, shape = shard.index["encoding"][row].decode(), self.shape(item)
        if self.kind in ("audio", "array"):
            # The values are copied, since an item may start at any byte.
            values = torch.from_numpy(np.frombuffer(data, encoding).reshape(shape).copy())
            return values / 32768 if (self.kind, encoding) == ("audio", "int16") else values
        if encoding == "uint8":
            pixels = np.frombuffer(data, np.uint8).reshape(*shape[1:], 3)
        else:
            try:
                if self.kind == "mask":
                    return torch.from_numpy(decode_mask(bytes(data)))
                pixels = decode_picture(bytes(data), encoding)
            except (OSError, SyntaxError, ValueError) as error:
                raise InputError(
                    f"Pillow cannot decode {self.name(item)} of {self.path} ({error}); convert the "
                    "source to PNG and pack again"
                ) from None
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        return torch.from_numpy(planes / (65535 if encoding == "png16" else 255))
