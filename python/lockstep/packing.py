"""Packs a Python data set into a store.

This side only turns each item into what the engine's packer reads: a path, the bytes of a file, or
an array. The packer decodes, checks and labels them, as it does for `lockstep pack`.
"""

import contextlib
import io
import itertools
import json
import numbers
import os
import re
import shutil
import signal
import struct
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from types import FrameType
from typing import Any, Literal, Protocol, cast

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lockstep.errors import InputError

# Each kind, as a manifest names it, is also the key of an item's media.
_KINDS = {
    "audio": "audio",
    "image": "image",
    "images": "image",
    "array": "array",
    "arrays": "array",
}
_OPTIONS_OF_KIND = {
    "audio": ("sample_rate", "layout"),
    "image": ("short_side", "quality", "max_megapixels", "layout", "pixel_range"),
    "array": ("key",),
}
_LAYOUTS = ("channels_first", "channels_last")
_ADVICE = {
    r"--(overwrite)\b": r"\1=True",
    r"--verbatim-labels\b": "verbatim_labels=True",
    r"--missing-label=('.*?')(?=;|$)": r"missing_labels=[\1]",
    r"--max-rejects (\d+)": r"max_rejects=\1",
    r"--(sample|short|shard|max)-(rate|side|size|rejects|megapixels)\b": r"\1_\2",
    r"--max-item-size\b": "max_item_size",
    r"--(quality|threads|key)\b": r"\1",
}
_SPOOL = ".lockstep-spool"
_PROBES = 16

# An item as src/python/pack.cpp takes it: a name, perhaps a label, and one form of its media.
_Prepared = dict[str, Any]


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


def pack(
    data: Iterable[Mapping[str, Any]] | _Indexed,
    store: str | os.PathLike[str],
    kind: Literal["audio", "image", "images", "array", "arrays"] = "audio",
    *,
    ignore: Collection[str] = (),
    layout: Literal["channels_first", "channels_last"] | None = None,
    pixel_range: tuple[float, float] | None = None,
    sample_rate: int | None = None,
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
    threads: int | None = None,
) -> PackResult:
    """Packs `data` into the folder `store`, as `lockstep pack` does a folder of files.

    `data` is any iterable of dicts, or has `__len__` and `__getitem__`. Each dict holds its media
    under "audio", "image" or "array", as `kind` says, and may have a "name" (by default its
    position) and a "label". The media is a path, a file's bytes, an array or tensor, a PIL image,
    or a Hugging Face column's value. An array of audio needs a "sample_rate" beside it.

    Items wait on disk, inside `store`, until all have been read. The same call again reads them
    again, and keeps the shards that match. Under a launcher every rank makes the call, with the
    same data. See docs/packing.md#from-python.

    Args:
        ignore: Keys of the items to leave out. Any other unknown key is refused.
        layout: Which axis holds the channels, where an array's shape does not say.
        pixel_range: The values of black and white, for pictures whose type is not uint8.
        sample_rate: Resamples audio to this rate. Without it, all items must have one rate.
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
        threads: The threads that decode, in each process.

    Raises:
        InputError: An item or an argument is wrong, or can be read in two ways. An exception of
            `data` is raised as it is. Under a launcher, either is printed and every rank exits.
    """
    arguments = {name: value for name, value in locals().items() if name != "data"}
    from lockstep import bridge, engine

    folder = Path(store).absolute()
    is_new = not folder.exists()
    reader = _Reader(data, arguments)
    try:
        with _keeping_interrupt(reader):
            result = engine.call("pack", bridge.hold(reader))
    except Exception:
        if reader.error is None:
            raise
        result = None
    finally:
        reader.close()
        shutil.rmtree(folder / _SPOOL, ignore_errors=True)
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
        folder, manifest["items"], manifest["label_names"], manifest["sample_rate"], rejected
    )


def _checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in plain types. The engine checks their ranges, as for the command."""
    options = dict(arguments)
    if (kind := _KINDS.get(options["kind"])) is None:
        raise InputError(f"kind must be 'audio', 'images' or 'arrays', but is {options['kind']!r}")
    for name in itertools.chain(*_OPTIONS_OF_KIND.values()):
        if options[name] is not None and name not in _OPTIONS_OF_KIND[kind]:
            raise InputError(f"{name} does not apply to kind={options['kind']!r}")
    if not os.fspath(options["store"]):
        raise InputError("store is empty text; name the folder to make")
    folder = Path(options["store"]).absolute()
    for name in ("sample_rate", "short_side", "quality", "max_rejects", "threads"):
        options[name] = _whole(name, options[name])
    for name, convert in (("shard_size", str), ("max_item_size", str), ("max_megapixels", float)):
        options[name] = None if options[name] is None else convert(options[name])
    return options | {
        "kind": kind,
        "store": str(folder),
        "spool": str(folder / _SPOOL),
        "ignore": _listed(options["ignore"]),
        "missing_labels": [_label_text(label) for label in _listed(options["missing_labels"])],
        "empty_label": _label_text(options["empty_label"]),
        "verbatim_labels": bool(options["verbatim_labels"]),
        "overwrite": bool(options["overwrite"]),
    }


def _check_data(data: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike):
        raise InputError("data is a path, but must give dicts; `lockstep pack` packs a folder")
    if isinstance(data, Mapping):
        raise InputError(
            f"data is a dict with the keys {list(data)[:10]}, but must give a dict for each item; "
            "if those are splits, choose one"
        )
    if not (_is_indexed(data) or isinstance(data, Iterable)):
        raise InputError(
            f"data must be iterable, or have __len__ and __getitem__, but is {_a(data)}"
        )


def _is_indexed(data: Any) -> bool:
    return (
        isinstance(data, Sized)
        and hasattr(data, "__getitem__")
        and not isinstance(data, torch.utils.data.IterableDataset)
    )


def _whole(name: str, value: Any) -> int | None:
    value = _scalar(value)
    if value is None:
        return None
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and float(value).is_integer()
    ):
        return int(cast(float, value))
    raise InputError(f"{name} must be a whole number, but is {value!r}")


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else sorted(values, key=str)


class _Reader:
    """Gives the engine this rank's part of a data set. The engine calls the public methods."""

    def __init__(self, data: Any, arguments: Mapping[str, Any]) -> None:
        self.error: BaseException | None = None
        self._data = data
        self._options = arguments

    def options(self) -> dict[str, Any]:
        """The engine asks for the checks, so that several ranks report a failure only once."""
        _check_data(self._data)
        self._options = _checked(self._options)
        self._media = _Media(*(self._options[field.name] for field in fields(_Media)))
        own = ("ignore", "layout", "pixel_range")
        return {key: value for key, value in self._options.items() if key not in own}

    def start(self, rank: int, ranks: int, threads: int) -> str:
        """Returns what the ranks must agree on, as JSON."""
        self._pool = ThreadPoolExecutor(threads, "lockstep-png")
        if ranks > 1 and _is_indexed(self._data):
            count = len(self._data)
            probed = sorted(
                {i * (count - 1) // (_PROBES - 1) for i in range(_PROBES * (count > 0))}
            )
            seen = {f"item {i}": _digest(next(self._finished(self._at([i]), 0))) for i in probed}
            seen = {"the number of items": str(count), **seen}
            part = range(rank * count // ranks, (rank + 1) * count // ranks)
            self._items = self._finished(self._at(part), 2 * threads)
        else:
            self._items = self._finished(self._in_order(), 2 * threads)
            first = list(itertools.islice(self._items, int(ranks > 1)))
            seen = {"item 0": _digest(first[0]) if first else ""}
            self._items = itertools.chain(first, self._items) if rank == 0 else iter(())
        return json.dumps({**{name: repr(value) for name, value in self._options.items()}, **seen})

    def compare(self, probes: list[str]) -> None:
        first, *others = map(json.loads, probes)
        for rank, other in enumerate(others, 1):
            for what in {**first, **other}:
                if first.get(what) != other.get(what):
                    raise InputError(
                        f"ranks 0 and {rank} differ in {what}. Every rank must be given the same "
                        "arguments and the whole data set, in one order and with no random "
                        "changes; or pack it in one process"
                    )

    def next(self) -> _Prepared | None:
        try:
            return next(self._items, None)
        except BaseException as error:
            self.error = error
            raise

    def check_interrupt(self) -> None:
        """Python runs the handler of a pending signal, such as Ctrl-C, on entering any function."""

    def reword(self, message: str) -> str:
        for option, argument in _ADVICE.items():
            message = re.sub(rf"(?<![\w/'-]){option}", argument, message)
        return message

    def close(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.shutdown(cancel_futures=True)

    def _at(self, positions: Iterable[int]) -> Iterator[tuple[int, Any]]:
        for position in positions:
            with _noting(position):
                item = self._data[position]
            yield position, item

    def _in_order(self) -> Iterator[tuple[int, Any]]:
        if not isinstance(self._data, Iterable):
            yield from self._at(range(len(self._data)))
            return
        items, end = iter(self._data), object()
        for position in itertools.count():
            with _noting(position):
                item = next(items, end)
            if item is end:
                return
            yield position, item

    def _finished(self, items: Iterable[tuple[int, Any]], ahead: int) -> Iterator[_Prepared]:
        """Prepares the items in order, while threads compress up to `ahead` pictures.

        Nothing else waits, since a generator may reuse or remove a file once it is resumed.
        """
        waiting: deque[tuple[_Prepared, Future[bytes] | None]] = deque()

        def release(left: int) -> Iterator[_Prepared]:
            while len(waiting) > left:
                prepared, png = waiting.popleft()
                yield prepared if png is None else {**prepared, "bytes": png.result()}

        for position, item in items:
            prepared = self._prepared(position, item)
            picture = prepared.pop("picture", None)
            waiting.append(
                (prepared, None if picture is None else self._pool.submit(_png, picture))
            )
            yield from release(0 if picture is None else ahead)
        yield from release(0)

    def _prepared(self, position: int, item: Any) -> _Prepared:
        kind, ignore, where = self._media.kind, self._options["ignore"], f"item {position}"
        try:
            if not isinstance(item, Mapping):
                raise InputError(
                    f"it is {_a(item)}, but must be a dict; a generator can make those, as in "
                    f"({{'{kind}': x, 'label': y}} for x, y in data)"
                )
            known = [kind, "name", "label", *(["sample_rate"] if kind == "audio" else [])]
            unknown = [key for key in item if key not in known and key not in ignore]
            item = {key: item[key] for key in known if key in item and key not in ignore}
            prepared: _Prepared = {"name": _name_text(item.get("name", position))}
            if prepared["name"] != str(position):
                where += f" ({prepared['name']})"
            if kind not in item:
                raise InputError(f"it needs the key {kind!r}, but has {[*item, *unknown]}")
            if unknown:
                raise InputError(
                    f"a store keeps only {known}, so {unknown} would be lost; rename them, or "
                    f"give ignore={[*ignore, *unknown]}"
                )
            if "label" in item:
                prepared["label"] = _label_text(item["label"])
            return prepared | self._media.prepare(item[kind], item.get("sample_rate"))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


@contextlib.contextmanager
def _keeping_interrupt(reader: _Reader) -> Iterator[None]:
    """Notes the exception of Ctrl-C, which the engine would else report as a fault of the data."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def noting(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            reader.error = error
            raise

    signal.signal(signal.SIGINT, noting)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def _noting(position: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"lockstep.pack was reading item {position}")
        raise


def _digest(prepared: _Prepared) -> str:
    """A file counts by its contents, since each host may keep its copy in another place."""
    digest = xxhash.xxh3_64(prepared.get("bytes", b""))
    digest.update(ascii([prepared.get(key) for key in ("name", "label", "type", "shape")]).encode())
    if os.path.isfile(path := prepared.get("path", "")):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _a(value: object) -> str:
    return f"of type {type(value).__name__}"


def _scalar(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0
    return value.item() if is_scalar else value


def _name_text(name: Any) -> str:
    name = _scalar(name)
    if not isinstance(name, str | int | os.PathLike) or not str(name) or "\0" in str(name):
        raise InputError(f"a name is a whole number or some text, but this is {name!r:.80}")
    return os.fsdecode(name) if isinstance(name, os.PathLike) else str(name)


def _label_text(label: Any) -> str:
    """The label as a table's cell would hold it. None and NaN leave the cell empty."""
    label = _scalar(label)
    if label is None or (isinstance(label, float) and np.isnan(label)):
        return ""
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    if isinstance(label, str) and "\0" not in label:
        return str.__str__(label)  # An enum of strings counts by its value.
    raise InputError(f"a label is one whole number or one word, but this is {label!r:.80}")


@dataclass(frozen=True)
class _Media:
    """Reads the forms that media come in. Damage gives a "problem", and doubt an `InputError`."""

    kind: str
    layout: str | None
    pixel_range: tuple[float, float] | None
    key: str | None

    def __post_init__(self) -> None:
        if self.layout not in (None, *_LAYOUTS):
            raise InputError(f"layout must be one of {_LAYOUTS}, but is {self.layout!r}")
        ends = self.pixel_range
        if ends is not None and not (np.shape(ends) == (2,) and 0 < ends[1] - ends[0] < np.inf):
            raise InputError(f"pixel_range must be (black, white), such as (0, 1), but is {ends!r}")

    def prepare(self, media: Any, rate: Any) -> _Prepared:
        if self.kind == "audio" and hasattr(media, "get_all_samples"):
            try:  # Hugging Face gives torchcodec's decoders, whose channels come first.
                samples = media.get_all_samples()
            except RuntimeError as error:
                return {"problem": f"damaged: {error}"}
            return _wav(_as_array(samples.data).T, _one_rate(rate, samples.sample_rate))
        if isinstance(media, Mapping):
            media, rate = self._unwrapped(media, rate)
        if media is None:
            return {"problem": f"empty: its {self.kind} is None"}
        if isinstance(media, str | os.PathLike | bytes | bytearray | memoryview):
            if rate is not None:
                raise InputError(
                    "a file states its own rate, so its 'sample_rate' would be lost; give "
                    "ignore=['sample_rate'], and to resample, pack(..., sample_rate=RATE)"
                )
            return self._file(media)
        if isinstance(media, Image.Image):
            if self.kind != "image":
                raise InputError("it is a PIL image; give kind='images', or use numpy.asarray")
            return _picture(media)
        array = _as_array(media)
        if array.size == 0:
            return {"problem": "empty: its array has no elements"}
        if self.kind == "audio":
            return _wav(self._frames(array), _one_rate(rate, None))
        return self._pixels(array) if self.kind == "image" else _numbers(array)

    def _unwrapped(self, media: Mapping[str, Any], rate: Any) -> tuple[Any, Any]:
        keys = set(media)
        if self.kind == "audio" and keys - {"path"} == {"array", "sampling_rate"}:
            return media["array"], _one_rate(rate, media["sampling_rate"])
        if keys and keys <= {"bytes", "path"}:
            return media.get("path") if media.get("bytes") is None else media["bytes"], rate
        raise InputError(
            f"its {self.kind} is a dict of {list(media)}, but must have 'bytes' and 'path'"
            + (", or 'array' and 'sampling_rate'" if self.kind == "audio" else "")
        )

    def _file(self, file: Any) -> _Prepared:
        if isinstance(file, str | os.PathLike):
            path = os.fsdecode(file)
            if not path or "\0" in path:
                raise InputError(
                    f"its {self.kind} is text, so it must be a path, but is {path!r:.80}"
                )
            return {"path": path}
        if self.kind != "array":
            return {"bytes": bytes(file)}
        try:
            array = np.load(io.BytesIO(file), allow_pickle=False)
            if not isinstance(array, np.ndarray):
                names = array.files if self.key is None else [self.key]
                if len(names) != 1:
                    return {"problem": f"it holds the arrays {names}; choose one with key"}
                array = array[names[0]]
        except Exception as error:  # NumPy, zipfile and zlib each have errors of their own.
            return {"problem": f"damaged or unsupported: its bytes are no NPY or NPZ file: {error}"}
        return self.prepare(array, None)

    def _channels_last(self, array: NDArray[Any], counts: Collection[int]) -> NDArray[Any]:
        """Moves the channels, whose number is one of `counts`, to the last axis."""
        first, last = (
            size in counts and self.layout in (None, layout)
            for size, layout in zip((array.shape[0], array.shape[-1]), _LAYOUTS, strict=True)
        )
        if first == last:
            choice = "give layout='channels_first' or layout='channels_last'"
            if first:
                raise InputError(
                    f"its shape {array.shape} may have channels first or last; {choice}"
                )
            raise InputError(
                f"its shape {array.shape} is not that of one item"
                + (f" with layout={self.layout!r}" if self.layout else "")
                + f": the number of channels must be one of {list(counts)}"
            )
        return np.moveaxis(array, 0, -1) if first else array

    def _frames(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.ndim not in (1, 2):
            raise InputError(
                f"audio has one axis, or two with channels, but its shape is {array.shape}"
            )
        if array.ndim == 1 or (self.layout is None and 1 in array.shape):
            return array.reshape(-1, 1)
        return self._channels_last(array, range(1, 17))

    def _pixels(self, array: NDArray[Any]) -> _Prepared:
        if array.ndim not in (2, 3):
            raise InputError(f"a picture has two or three axes, but its shape is {array.shape}")
        array = array[..., None] if array.ndim == 2 else self._channels_last(array, (1, 3, 4))
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return {"problem": "not finite: it has a pixel that is NaN or infinite"}
        if array.dtype == bool:
            array = array * np.uint8(255)
        elif array.dtype != np.uint8 or self.pixel_range is not None:
            found = f"its {array.dtype} pixels run from {array.min():g} to {array.max():g}"
            if self.pixel_range is None:
                raise InputError(
                    f"{found}, which does not say what black and white are; give "
                    "pixel_range=(0, 1), (-1, 1) or (0, 255)"
                )
            black, white = self.pixel_range
            array = np.rint((array.astype(np.float64) - black) * (255 / (white - black)))
            if array.min() < 0 or array.max() > 255:
                raise InputError(
                    f"{found}, beyond pixel_range={self.pixel_range}; correct that, or clip them"
                )
        pixels = np.array(array[..., 0] if array.shape[2] == 1 else array, np.uint8, order="C")
        return {"picture": Image.fromarray(pixels)}


def _as_array(media: Any) -> NDArray[Any]:
    if isinstance(media, np.ma.MaskedArray) and np.ma.is_masked(media):
        raise InputError("its array has masked elements, which a store cannot mark; fill them")
    try:
        if isinstance(media, torch.Tensor):
            media = (media.float() if media.dtype == torch.bfloat16 else media).numpy(force=True)
        array = np.asarray(media)
    except (TypeError, ValueError) as error:
        raise InputError(f"its media, {_a(media)}, is no array: {error}") from None
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InputError(
            "its media must be a path, bytes, or an array of booleans, integers or floats, but is "
            + (f"an array of {array.dtype}" if array.ndim else _a(media))
        )
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _numbers(array: NDArray[Any]) -> _Prepared:
    return {"type": array.dtype.str[1:], "shape": list(array.shape), "bytes": array.tobytes()}


def _one_rate(beside: Any, inside: Any) -> int:
    rates = {_whole("its sample rate", rate) for rate in (beside, inside)} - {None}
    if len(rates) > 1:
        raise InputError(f"its 'sample_rate' is {beside}, but its audio says {inside}")
    rate = rates.pop() if rates else None
    if rate is None:
        raise InputError(
            "an array of audio needs the key 'sample_rate' beside it; pack's own sample_rate is "
            "the rate to resample to"
        )
    if not 1 <= rate <= 100_000_000:
        raise InputError(f"its sample rate must be from 1 to 100000000, but is {rate}")
    return rate


def _wav(frames: NDArray[Any], rate: int) -> _Prepared:
    """A WAV file of `frames` [samples, channels], which the packer then treats as any other."""
    is_float = frames.dtype.kind == "f"
    if not is_float and frames.dtype != np.int16:
        raise InputError(
            f"its samples are {frames.dtype}, whose full scale is not known; give int16, or floats "
            "with a full scale of 1"
        )
    with np.errstate(over="ignore"):  # The packer rejects the infinity.
        samples = frames.astype("<f4" if is_float else "<i2", copy=False).tobytes()
    channels, width, most = frames.shape[1], 4 if is_float else 2, 0xFFFF_FFFF
    frame = channels * width
    chunk = struct.pack(
        "<IHHIIHH",
        16,
        3 if is_float else 1,
        channels,
        rate,
        min(rate * frame, most),
        frame,
        8 * width,
    )
    sizes = [struct.pack("<I", min(len(samples) + more, most)) for more in (36, 0)]
    return {"bytes": b"".join([b"RIFF", sizes[0], b"WAVEfmt ", chunk, b"data", sizes[1], samples])}


def _picture(image: Image.Image) -> _Prepared:
    """An upright copy of the image, in a mode that PNG holds."""
    if image.mode in ("I", "F"):
        raise InputError(
            f"its mode {image.mode} does not say what black and white are; give numpy.asarray "
            "of it, and pixel_range"
        )
    try:
        image = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError) as error:
        return {"problem": f"damaged: {error}"}
    if 0 in image.size:
        return {"problem": "empty: it has no pixels"}
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.asarray(image).astype("<u2")) if image.mode != "I;16" else image
    elif image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image = image.convert({"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}.get(image.mode, "RGB"))
    return {"picture": image}


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()
