"""Gives the peer the faster of two BLAS libraries.

PyTorch multiplies matrices with MKL, which on some AMD processors reaches under half of the rate
that they allow. A ratio to that would flatter lockstep, whose products are its own.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchkit.arithmetic import sgemm_rate
from benchkit.measure import BenchError, say
from benchkit.processes import run_processes

OPENBLAS = Path(sys.prefix) / "lib" / "libopenblas.so.0"


def _settings(name: str) -> dict[str, str]:
    if name == "mkl":
        return {}
    if not OPENBLAS.exists():
        raise BenchError(f"{OPENBLAS} is missing; start this through bench/run, or add --blas mkl")
    settings = {"LD_PRELOAD": f"{OPENBLAS} {os.environ.get('LD_PRELOAD', '')}".strip()}
    # OpenBLAS can take a virtual machine's processor for an older one.
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        settings["OPENBLAS_CORETYPE"] = "SkylakeX"
    return settings


@contextlib.contextmanager
def using_blas(name: str) -> Iterator[None]:
    """PyTorch processes that start meanwhile take SGEMM from "mkl" or "openblas"."""
    before = dict(os.environ)
    os.environ.update(_settings(name))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _best_rate(_rank: int, _job: None) -> float:
    torch.set_num_threads(1)
    return max(sgemm_rate(torch.device("cpu")) for _ in range(3))


def faster_blas() -> str:
    rates = {}
    for name in ("mkl", "openblas"):
        with using_blas(name):
            (rates[name],) = run_processes(_best_rate, None, 1)
    tried = ", ".join(f"{name}: {rate / 1e9:.0f}" for name, rate in rates.items())
    say(f"GFLOP/s of SGEMM on one core: {tried}")
    # One timing is too rough to prefer what users do not have for a small lead.
    return "openblas" if rates["openblas"] > 1.2 * rates["mkl"] else "mkl"
