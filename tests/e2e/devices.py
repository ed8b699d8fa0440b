"""The device that the GPU tests use: LOCKSTEP_TEST_DEVICE, and by default the stand-in."""

import ctypes
import os

import pytest
from harness import TEST_PROGRAMS, lockstep, sets

DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "standin")
STANDIN = TEST_PROGRAMS / "libstandin.so"
# Comparisons with the CPU need full float32.
ON_DEVICE = (f"run.device={'cpu' if DEVICE == 'cpu' else 'cuda'}", "run.precision=ieee")

standin_only = pytest.mark.skipif(DEVICE != "standin", reason="needs the stand-in accelerator")


def most_ranks():
    """One a GPU, up to the four micro-batches of the recipes here."""
    if DEVICE != "cuda":
        return 2
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert driver.cuInit(0) == 0
    assert driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return min(count.value, 4)


def device_environment(ranks, env=None):
    """Variables that give a program the device. The launcher's own processes do without it."""
    env = {"LOCKSTEP_TEST_DEVICE": DEVICE, **(env or {})}
    if DEVICE != "standin":
        return env
    assert STANDIN.exists(), "launch/setup --tests builds the stand-in"
    if ranks is None:
        return {**env, "LD_PRELOAD": str(STANDIN)}
    return {**env, "LOCKSTEP_MPIRUN_OPTIONS": f"-x LD_PRELOAD={STANDIN}"}


def on_device(*args, settings=(), ranks=None, env=None, **options):
    """Runs `train`, `infer` or `replay` on the device."""
    words = (*args, *sets(*ON_DEVICE, *settings))
    return lockstep(*words, ranks=ranks, env=device_environment(ranks, env), **options)
