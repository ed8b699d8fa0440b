"""Turns an item's media into a form that the packer reads."""

import io
import os
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lockstep.errors import InputError
from lockstep.packing.values import a_kind, whole_number

_LAYOUTS = ("channels_first", "channels_last")

# An item as src/python/pack.cpp takes it: a name, perhaps a label, and one form of its media.
Prepared = dict[str, Any]


@dataclass(frozen=True)
class Media:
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

    def prepare(self, media: Any, rate: Any) -> Prepared:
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
            if self.kind not in ("image", "mask"):
                raise InputError("it is a PIL image; give kind='images', or use numpy.asarray")
            if self.kind == "image" or media.mode not in ("I", "F"):
                return _picture(media)
        array = _as_array(media)
        if array.size == 0:
            return {"problem": "empty: its array has no elements"}
        if self.kind == "audio":
            return _wav(self._frames(array), _one_rate(rate, None))
        if self.kind == "mask":
            return _mask(array)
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

    def _file(self, file: Any) -> Prepared:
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

    def _pixels(self, array: NDArray[Any]) -> Prepared:
        if array.ndim not in (2, 3):
            raise InputError(f"a picture has two or three axes, but its shape is {array.shape}")
        array = array[..., None] if array.ndim == 2 else self._channels_last(array, (1, 3, 4))
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return {"problem": "not finite: it has a pixel that is NaN or infinite"}
        if array.dtype == np.uint16 and array.shape[2] == 1 and self.pixel_range is None:
            return {"picture": Image.fromarray(np.array(array[..., 0], order="C"))}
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
        raise InputError(f"its media, {a_kind(media)}, is no array: {error}") from None
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InputError(
            "its media must be a path, bytes, or an array of booleans, integers or floats, but is "
            + (f"an array of {array.dtype}" if array.ndim else a_kind(media))
        )
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _mask(array: NDArray[Any]) -> Prepared:
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2:
        raise InputError(f"a mask has a class for each pixel, but its shape is {array.shape}")
    if array.dtype.kind == "f" or array.min() < 0 or array.max() > 0xFFFF:
        raise InputError(
            f"a mask holds integers from 0 to 65535, but its {array.dtype} values run from "
            f"{array.min():g} to {array.max():g}; give the pixels to ignore a class such as 255"
        )
    classes = np.array(array, np.uint8 if array.max() <= 0xFF else np.uint16, order="C")
    return {"picture": Image.fromarray(classes)}


def _numbers(array: NDArray[Any]) -> Prepared:
    return {"type": array.dtype.str[1:], "shape": list(array.shape), "bytes": array.tobytes()}


def _one_rate(beside: Any, inside: Any) -> int:
    rates = {whole_number("its sample rate", rate) for rate in (beside, inside)} - {None}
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


def _wav(frames: NDArray[Any], rate: int) -> Prepared:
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


def _picture(image: Image.Image) -> Prepared:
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


def encode_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()
