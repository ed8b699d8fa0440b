"""How `pack` scales from 20,000 to 200,000 small files, and what refusing a huge one costs.

There is no peer. `ratio` is the rate at 200,000 files over that at 20,000, in CPU time and less
the program's start, so 1 is linear growth.
"""

import io
import shutil
import struct
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
from benchkit.cost import Cost, run_for_cost
from benchkit.measure import BINARY, BenchError, Context, Result, ratio_of, say
from PIL import Image

SIZES = (20_000, 200_000)


def cost_of(*arguments: object, code: int = 0, saying: str = "") -> Cost:
    command = [str(word) for word in (BINARY, *arguments)]
    ended, text, cost = run_for_cost(command)
    if ended != code or saying not in text:
        raise BenchError(f"`{' '.join(command)}` ended with {ended}:\n{text}", code=1)
    return cost


def write_thumbnails(folder: Path, count: int) -> None:
    """All in one folder, which is the harder case for a listing."""
    pictures = []
    for pixels in np.random.default_rng(0).integers(0, 256, (64, 16, 16, 3), dtype=np.uint8):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        pictures.append(file.getvalue())
    folder.mkdir()
    for i in range(count):
        (folder / f"{i:06}.jpg").write_bytes(pictures[i % len(pictures)])


def black_png(width: int, height: int, rows: int) -> bytes:
    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(bytes(width + 1)) for _ in range(rows)) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in [(b"IHDR", header), (b"IDAT", data), (b"IEND", b"")]
    )


def refusals(work: Path) -> dict[str, Cost]:
    npy = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(npy, header)
    wav = struct.pack("<4sI4s4sIQQ", b"RF64", 0, b"WAVE", b"ds64", 16, 0, 4 * 10**12)
    wav += struct.pack("<4sIHHIIHH4si", b"fmt ", 16, 1, 1, 8000, 16000, 2, 16, b"data", -1)
    cases = {
        "350-megapixels.png": ("images", black_png(20_000, 17_500, 17_500), "too large"),
        "terabytes.png": ("images", black_png(10**6, 10**6, 1), "too large"),
        "terabytes.npy": ("arrays", npy.getvalue(), "4.0 TB"),
        "terabytes.wav": ("audio", wav, "4000000000000 bytes"),
    }
    costs = {}
    for name, (kind, data, reason) in cases.items():
        (work / name).write_bytes(data)
        costs[name] = cost_of("pack", kind, work / name, work / "store", code=2, saying=reason)
        say(f"refusing {name}: {costs[name]}")
    return costs


def run(context: Context) -> Result:
    start = min((cost_of("--version") for _ in range(3)), key=lambda cost: cost.cpu_seconds)
    refused = refusals(context.work)
    for size in SIZES:
        write_thumbnails(context.work / str(size), size)
    ratios = []
    costs = {}
    for _ in range(context.rounds or 3):
        for size in SIZES:
            places = (context.work / str(size), context.work / "store")
            costs[size] = cost_of("pack", "images", *places, saying=f"{size:,} items")
            shutil.rmtree(context.work / "store")
            say(f"packing {size:,} files: {costs[size]}")
        small, large = (size / (costs[size].cpu_seconds - start.cpu_seconds) for size in SIZES)
        ratios.append(round(large / small, 3))
    return {
        **ratio_of(ratios),
        "start": asdict(start),
        "packs": {size: asdict(cost) for size, cost in costs.items()},
        "refusals": {name: asdict(cost) for name, cost in refused.items()},
    }
