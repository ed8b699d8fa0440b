"""Decodes a stored picture with Pillow, by the trainer's rules (docs/packing.md).

Pillow's usual route differs: it drops transparency, truncates or clips 16 bits, takes an
orientation from XMP, and refuses large pictures and damaged comments that `pack` accepted.
"""

import io
import struct
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from lockstep.store.bmp import decode_bmp

Pixels = NDArray[Any]
"""Pixels have the shape [height, width, channels]."""

OPENERS = {"jpeg": JpegImagePlugin.JpegImageFile, "webp": WebPImagePlugin.WebPImageFile}
PNG_GREY, PNG_RGB, PNG_PALETTE, PNG_GREY_ALPHA, PNG_RGBA = 0, 2, 3, 4, 6


def _upright(pixels: Pixels, exif: bytes | None) -> Pixels:
    if not exif:
        return pixels
    tags = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):
            tags.load(exif)
            orientation = tags.get(0x112)
    except (SyntaxError, ValueError, OSError, struct.error):
        return pixels
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels


def _over_white(pixels: Pixels, white: int = 255) -> Pixels:
    """Turns grey or RGB pixels, perhaps with alpha, into RGB ones on a white background."""
    if pixels.shape[2] in (2, 4):
        alpha = pixels[..., -1:].astype(np.uint32)
        blend = (pixels[..., :-1] * alpha + white // 2) // white + (white - alpha)
        pixels = blend.astype(pixels.dtype)
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels


def _split_png(data: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """Returns the file with only what its pixels need, and the first chunk of each kind."""
    kept, chunks, at = [data[:8]], dict[bytes, bytes](), 8
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            kept.append(data[at : at + size + 12])
        if kind != b"IDAT":
            chunks.setdefault(kind, data[at + 8 : at + 8 + size])
        at += size + 12
    return b"".join(kept), chunks


def _png_as(data: bytes, raw_mode: str) -> Pixels:
    with PngImagePlugin.PngImageFile(io.BytesIO(data)) as image:
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return np.asarray(image).astype(np.uint32)


def _png_samples(data: bytes, depth: int, colours: int) -> Pixels:
    """Returns 8- or 16-bit values. Pillow keeps one byte of 16-bit colour, so it is asked twice."""
    if depth == 16 and colours == PNG_GREY_ALPHA:
        both = _png_as(data, "RGBA")
        return both[..., 0::2] << 8 | both[..., 1::2]
    if depth == 16 and colours != PNG_GREY:
        mode = "RGB" if colours == PNG_RGB else "RGBA"
        return _png_as(data, f"{mode};16B") << 8 | _png_as(data, f"{mode};16L")
    with PngImagePlugin.PngImageFile(io.BytesIO(data)) as image:
        if colours == PNG_PALETTE:
            return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        return np.atleast_3d(np.asarray(image.convert("L") if depth == 1 else image))


def _decode_png(data: bytes, white: int) -> Pixels:
    data, chunks = _split_png(data)
    depth, colours = chunks[b"IHDR"][8:10]
    samples = _png_samples(data, depth, colours)
    pixels = samples
    if depth == 16 and white == 255:
        pixels = ((samples.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if colours in (PNG_GREY, PNG_RGB) and len(chunks.get(b"tRNS", b"")) == 2 * samples.shape[2]:
        clear = np.frombuffer(chunks[b"tRNS"], ">u2") * max(255 // (2**depth - 1), 1)
        pixels = np.where((samples == clear).all(2, keepdims=True), white, pixels)
    return _upright(_over_white(pixels, white), chunks.get(b"eXIf"))


def decode_mask(data: bytes) -> NDArray[np.int64]:
    """Returns the classes, [height, width], of a mask as `pack` stores it: an upright grey PNG."""
    with PngImagePlugin.PngImageFile(io.BytesIO(data)) as image:
        return np.asarray(image).astype(np.int64)


def decode_picture(data: bytes, encoding: str) -> Pixels:
    """Returns upright RGB levels, [height, width, 3]: of 16 bits for "png16", and otherwise 8."""
    if encoding in ("png", "png16"):
        return _decode_png(data, 255 if encoding == "png" else 65535)
    if encoding == "bmp":
        return _over_white(decode_bmp(data))
    with OPENERS[encoding](io.BytesIO(data)) as image:
        pixels = np.asarray(image if image.mode in ("RGB", "RGBA") else image.convert("RGB"))
        return _upright(_over_white(pixels), image.info.get("exif"))
