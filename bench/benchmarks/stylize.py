"""Stylises one pair of 1024x1024 pictures with AesFA at the published size, on two threads.

lockstep's time is that of the whole command. The peer's, from files to a file too, leaves out
starting Python, building the networks and a first pass. `peak_memory_4k` is lockstep's for one
pair of 3840x2160 pictures. Memory is resident memory, also beside a GPU.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from benchkit.arithmetic import clock, count_flops, sgemm_rate
from benchkit.blas import using_blas
from benchkit.cost import run_for_cost
from benchkit.measure import (
    BINARY,
    ROOT,
    Arithmetic,
    BenchError,
    Context,
    Measurement,
    Result,
    add_compiled,
    compare,
    own_peak_memory,
)
from benchkit.processes import run_processes
from lockstep.models.aesfa import Decoder, Encoder
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from benchmarks.aesfa import LAYOUT, pictures_in, read_picture

FLAGS = ("--device", "--compile", "--blas")
THREADS = 2


def make_pair(context: Context, width: int, height: int) -> list[Path]:
    pair = []
    for name in ("photos", "paintings"):
        pair.append(context.work / f"{name}-{width}.jpg")
        source = Image.open(pictures_in(context.folder(name))[0])
        source.convert("RGB").resize((width, height)).save(pair[-1], quality=95)
    return pair


def with_lockstep(pair: list[Path], context: Context) -> Measurement:
    settings = [f"networks.{name}.weights=random" for name in ("netE", "netS", "netG")]
    command = [str(BINARY), "infer", str(ROOT / "configs" / "aesfa.toml"), f"--out={context.work}"]
    command += ["--input", f"content={pair[0]}", "--input", f"style={pair[1]}"]
    command += ["--overwrite"]  # A later round would otherwise find its result there.
    for setting in (*settings, f"run.threads={THREADS}", f"run.device={context.device}"):
        command += ["--set", setting]
    code, output, cost = run_for_cost(command)
    if code != 0:
        raise BenchError(f"`lockstep infer` failed:\n{output}".rstrip(), code=1)
    return Measurement(1 / cost.seconds, cost.peak_memory)


@dataclass(frozen=True)
class Job:
    pair: list[Path]
    out: Path
    device: torch.device
    compiled: bool = False


def with_pytorch(_rank: int, job: Job) -> Measurement:
    torch.set_num_threads(THREADS)
    networks = torch.nn.ModuleList([Encoder(), Encoder(), Decoder()]).requires_grad_(False)
    net_e, net_s, net_g = networks.to(job.device, memory_format=LAYOUT)  # type: ignore[call-overload]

    def paint(content: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
        return net_g(net_e(content)[1], net_s.style(style))

    painter = torch.compile(paint) if job.compiled else paint

    def stylize() -> None:
        pictures = (
            read_picture(path)[None].to(job.device, memory_format=LAYOUT) for path in job.pair
        )
        to_pil_image(painter(*pictures)[0].clamp(0, 1)).save(job.out, compress_level=1)

    with torch.inference_mode():
        flops = 0 if job.compiled else count_flops(stylize)
        if job.compiled:
            stylize()
        start = clock(job.device)
        stylize()
    rate = 1 / (clock(job.device) - start)
    return Measurement(rate, own_peak_memory(), Arithmetic(flops, sgemm_rate(job.device)))


def run(context: Context) -> Result:
    pair = make_pair(context, 1024, 1024)
    job = Job(pair, context.work / "peer.png", torch.device(context.device))

    def peer(limit: int | None = None) -> Measurement:
        """Times PyTorch, under torch.compile if there is a `limit`."""
        with using_blas(context.blas):
            return run_processes(with_pytorch, replace(job, compiled=bool(limit)), 1, limit)[0]

    def ours() -> Measurement:
        return with_lockstep(pair, context)

    result = compare(ours, peer, context.rounds or 3, "PyTorch", "pairs/s")
    if limit := context.compile_limit:
        add_compiled(result, ours, lambda: peer(limit))
    large = with_lockstep(make_pair(context, 3840, 2160), context)
    return {**result, "peak_memory_4k": large.peak_memory}
