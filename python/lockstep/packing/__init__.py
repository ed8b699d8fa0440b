"""Packs a Python data set into a store.

This side only turns each item into what the engine's packer reads: a path, the bytes of a file, or
an array. The packer decodes, checks and labels them, as it does for `lockstep pack`.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, cast

from lockstep.packing.arguments import SPOOL
from lockstep.packing.reader import Reader, keeping_interrupt


class _Indexed(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class PackResult:
    """What a store holds. `rejected` maps the name of each item that was left out to the reason."""

    store: Path
    items: int
    label_names: list[str]
    sample_rate: int
    rejected: dict[str, str]
    fields: list[str]


def pack(
    data: Iterable[Mapping[str, Any]] | _Indexed,
    store: str | os.PathLike[str],
    kind: Literal["audio", "image", "images", "mask", "masks", "array", "arrays"] = "audio",
    *,
    ignore: Collection[str] = (),
    layout: Literal["channels_first", "channels_last"] | None = None,
    pixel_range: tuple[float, float] | None = None,
    sample_rate: int | None = None,
    channels: int | None = None,
    short_side: int | None = None,
    quality: int | None = None,
    max_megapixels: float | None = None,
    key: str | None = None,
    verbatim_labels: bool = False,
    missing_labels: Collection[str | int] = (),
    empty_label: str | int | None = None,
    shard_size: int | str | None = None,
    max_item_size: int | str | None = None,
    max_rejects: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    threads: int | None = None,
) -> PackResult:
    """Packs `data` into the folder `store`, as `lockstep pack` does a folder of files.

    `data` is any iterable of dicts, or has `__len__` and `__getitem__`. Each dict holds its media
    under "audio", "image", "mask" or "array", as `kind` says, and may have a "name" (by default its
    position) and a "label". The media is a path, a file's bytes, an array or tensor, a PIL image,
    or a Hugging Face column's value. An array of audio needs a "sample_rate" beside it. Any further
    key is kept as a field: text as it is, and numbers and lists as JSON.

    Items wait on disk, inside `store`, until all have been read. The same call again reads them
    again, and keeps the shards that match. Under a launcher every rank makes the call, with the
    same data. See docs/packing.md#from-python.

    Args:
        ignore: Keys of the items that are not kept as fields.
        layout: Which axis holds the channels, where an array's shape does not say.
        pixel_range: The values of black and white, for pictures whose type does not say.
        sample_rate: Resamples audio to this rate. Without it, all items must have one rate.
        channels: The channels of audio to keep; by default they are averaged into one.
        short_side: Shrinks pictures whose short side is longer than this.
        quality: The quality of JPEG files that are shrunk.
        max_megapixels: Rejects larger pictures.
        key: The array of an NPZ or HDF5 file that holds several.
        verbatim_labels: Takes every label as a class, as it is written.
        missing_labels: Labels that mean there is none, so that their items are rejected.
        empty_label: The class of the items that have no label, which are otherwise rejected.
        shard_size: A count of items, or a size such as "256MB".
        max_item_size: Rejects larger items; bytes, or a size such as "2GB".
        max_rejects: Fails if more items are rejected; by default 1% of them, and at least 10.
        overwrite: Replaces a finished store that does not match. It stays whole meanwhile.
        append: Adds the items to a finished store, with its settings.
        threads: The threads that decode, in each process.

    Raises:
        InputError: An item or an argument is wrong, or can be read in two ways. An exception of
            `data` is raised as it is. Under a launcher, either is printed and every rank exits.
    """
    arguments = {name: value for name, value in locals().items() if name != "data"}
    from lockstep import bridge, engine

    folder = Path(store).absolute()
    is_new = not folder.exists()
    reader = Reader(data, arguments)
    try:
        with keeping_interrupt(reader):
            result = engine.call("pack", bridge.hold(reader))
    except Exception:
        if reader.error is None:
            raise
        result = None
    finally:
        reader.close()
        shutil.rmtree(folder / SPOOL, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
    if isinstance(result, int):
        raise SystemExit(result)
    if result is None:
        raise cast(BaseException, reader.error)
    manifest = json.loads(result)
    rejected = {entry["name"]: entry["reason"] for entry in manifest["rejected"]}
    return PackResult(
        folder,
        manifest["items"],
        manifest["label_names"],
        manifest["sample_rate"],
        rejected,
        manifest.get("fields", []),
    )
