"""Stylises one pair of 1024x1024 pictures with AesFA at the published size, on two threads.

lockstep's time is that of the whole command. The peer's, from files to a file too, leaves out
starting Python, building the networks and a first pass. `peak_memory_4k` is lockstep's for one
pair of 3840x2160 pictures.
"""

import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from benchkit.measure import (
    BINARY,
    ROOT,
    BenchError,
    Context,
    Measurement,
    Result,
    compare,
    own_peak_memory,
)
from lockstep.models.aesfa import Decoder, Encoder
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from benchmarks.aesfa import LAYOUT, pictures_in, read_picture

THREADS = 2


def make_pair(context: Context, width: int, height: int) -> list[Path]:
    pair = []
    for name in ("photos", "paintings"):
        pair.append(context.work / f"{name}-{width}.jpg")
        source = Image.open(pictures_in(context.folder(name))[0])
        source.convert("RGB").resize((width, height)).save(pair[-1], quality=95)
    return pair


def with_lockstep(pair: list[Path], out: Path) -> Measurement:
    settings = [f"networks.{name}.weights=random" for name in ("netE", "netS", "netG")]
    command = [str(BINARY), "infer", str(ROOT / "configs" / "aesfa.toml"), f"--out={out}"]
    command += ["--input", f"content={pair[0]}", "--input", f"style={pair[1]}"]
    for setting in (*settings, f"run.threads={THREADS}", "run.device=cpu"):
        command += ["--set", setting]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read().decode(errors="replace") if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        raise BenchError(f"`lockstep infer` failed:\n{output}".rstrip(), code=1)
    return Measurement(1 / seconds, usage.ru_maxrss * 1024)


def with_pytorch(pair: list[Path], out: Path) -> Measurement:
    torch.set_num_threads(THREADS)
    networks = torch.nn.ModuleList([Encoder(), Encoder(), Decoder()])
    net_e, net_s, net_g = networks.to(memory_format=LAYOUT)  # type: ignore[call-overload]

    @torch.inference_mode()
    def stylize() -> None:
        content, style = (read_picture(path)[None].to(memory_format=LAYOUT) for path in pair)
        picture = net_g(net_e(content)[1], net_s.style(style))
        to_pil_image(picture[0].clamp(0, 1)).save(out, compress_level=1)

    stylize()
    start = time.perf_counter()
    stylize()
    return Measurement(1 / (time.perf_counter() - start), own_peak_memory())


def run(context: Context) -> Result:
    pair = make_pair(context, 1024, 1024)

    def peer() -> Measurement:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(with_pytorch, pair, context.work / "peer.png").result()

    result = compare(
        lambda: with_lockstep(pair, context.work), peer, context.rounds or 3, "PyTorch", "pairs/s"
    )
    large = with_lockstep(make_pair(context, 3840, 2160), context.work)
    return {**result, "peak_memory_4k": large.peak_memory}
