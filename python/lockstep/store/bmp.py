"""Decodes BMP files as src/media/bmp.cpp does, once `pack` has accepted them.

Pillow gives wrong pixels for some run-length encoded files, and refuses most bit masks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FILE_HEADER = 14
PLAIN, RLE8, RLE4, BITFIELDS, ALPHA_BITFIELDS = 0, 1, 2, 3, 6
END_OF_ROW, END_OF_PICTURE, MOVE = 0, 1, 2


def _unpack_indices(packed: NDArray[Any], bits: int) -> NDArray[Any]:
    """Splits the bytes of the last axis into values of `bits` bits, the high bits first."""
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (2**bits - 1)).reshape(*packed.shape[:-1], -1)


def _expand_runs(data: bytes, width: int, height: int, bits: int) -> NDArray[Any]:
    """Returns palette indices, which are 0 wherever the runs skip a pixel."""
    indices = np.zeros((height, width), np.uint8)
    values = _unpack_indices(np.frombuffer(data, np.uint8), bits).tobytes()
    per_byte = 8 // bits
    at = x = y = 0
    while y < height and (y + 1 < height or x < width):
        count, code = data[at : at + 2]
        at += 2
        run = b""
        if count > 0:
            run = (values[(at - 1) * per_byte : at * per_byte] * count)[:count]
        elif code == END_OF_ROW:
            x, y = 0, y + 1
        elif code == END_OF_PICTURE:
            break
        elif code == MOVE:
            right, up = data[at : at + 2]
            x, y, at = x + right, y + up, at + 2
        else:
            run = values[at * per_byte : at * per_byte + code]
            at += (code * bits + 15) // 16 * 2
        if run and x < width:
            indices[y, x : x + len(run)] = memoryview(run)[: width - x]
        x += len(run)
    return indices


def _apply_masks(pixels: NDArray[Any], masks: list[int]) -> NDArray[Any]:
    """Turns each pixel's little-endian bytes into one 8-bit level for each mask."""
    levels = np.zeros((*pixels.shape[:2], len(masks)), np.uint8)
    words = np.zeros((*pixels.shape[:2], 8), np.uint8)
    words[..., : pixels.shape[2]] = pixels
    for channel, mask in enumerate(masks):
        if mask:
            levels[..., channel] = (words.view("<u8")[..., 0] & mask) * 255 // mask
    # Many writers declare an alpha channel and leave it zero, meaning opaque.
    return levels if levels[..., 3:].any() else levels[..., :3]


def decode_bmp(data: bytes) -> NDArray[Any]:
    """Returns RGB or RGBA bytes of shape [height, width, channels]."""

    def field(at: int, size: int = 4, signed: bool = False) -> int:
        return int.from_bytes(data[at : at + size], "little", signed=signed)

    start, header_size = field(10), field(FILE_HEADER)
    if header_size == 12:
        width, signed_height, bits, entry_size = field(18, 2), field(20, 2), field(24, 2), 3
    else:
        width, signed_height, bits, entry_size = field(18), field(22, signed=True), field(28, 2), 4
    compression, colours = (field(30), field(46)) if header_size >= 40 else (PLAIN, 0)
    height, row_size = abs(signed_height), (width * bits + 31) // 32 * 4
    top_first = slice(None, None, 1 if signed_height < 0 else -1)

    palette_start = FILE_HEADER + header_size
    if start == palette_start and bits <= 8 and compression == PLAIN:
        # Some writers state where the palette starts in place of where the pixels do.
        after_palette = start + (colours or 2**bits) * entry_size
        if after_palette + row_size * height <= len(data):
            start = after_palette

    if compression in (RLE8, RLE4):
        indices = _expand_runs(data[start:], width, height, bits)
    else:
        size = row_size * height  # The last row may lack its padding.
        rows = np.frombuffer(data[start : start + size].ljust(size), np.uint8).reshape(height, -1)
        if bits > 8:
            pixels = rows[top_first, : width * bits // 8].reshape(height, width, -1)
            if compression == PLAIN and bits > 16:
                return pixels[..., 2::-1]
            if compression == PLAIN:
                return _apply_masks(pixels, [0x7C00, 0x3E0, 0x1F])
            count = 4 if header_size >= 56 or compression == ALPHA_BITFIELDS else 3
            return _apply_masks(pixels, [field(54 + 4 * i) for i in range(count)])
        indices = _unpack_indices(rows, bits)[:, :width]

    count = min(256, (start - palette_start) // entry_size)
    entries = np.frombuffer(data, np.uint8, count * entry_size, palette_start)
    palette = np.zeros((256, 3), np.uint8)
    palette[:count] = entries.reshape(count, entry_size)[:, 2::-1]
    return palette.take(indices[top_first], axis=0)
