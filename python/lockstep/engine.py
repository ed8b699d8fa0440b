"""Loads the engine into this interpreter, and calls it.

As a program, this is the command `lockstep` for a recipe that names Python code.
"""

import atexit
import ctypes
import functools
import gc
import importlib.util
import os
import signal
import sys
from types import ModuleType
from typing import Any

from lockstep import launcher
from lockstep.errors import InputError, TrainingError

_FILE = "lockstep_native.so"


def _find_module() -> str:
    if os.path.isdir(launcher.ENGINE):
        # MPI's plug-ins take its symbols from the whole process.
        ctypes.CDLL(launcher.mpi_library(), ctypes.RTLD_GLOBAL)
        return os.path.join(launcher.ENGINE, "lib", _FILE)
    checkout = os.path.dirname(os.path.dirname(os.path.dirname(launcher.ENGINE)))
    if os.path.exists(built := os.path.join(checkout, "build", "lib", _FILE)):
        return built
    raise InputError(
        "this is lockstep's Python package without its engine; in the checkout, run "
        f"launch/setup --python {sys.executable}"
    )


@functools.cache
def _native() -> ModuleType:
    import torch  # noqa: F401  The module links to its libraries.

    os.environ.setdefault("LOCKSTEP_PYTHON", sys.executable)  # It has the trackers' clients.
    spec = importlib.util.spec_from_file_location("lockstep_native", _find_module())
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    atexit.register(_end_mpi, os.getpid())
    return module


def _end_mpi(process: int) -> None:
    # After an uncaught exception the other ranks will not join in, and the launcher must end them.
    if os.getpid() == process and not hasattr(sys, "last_value"):
        call("end")


def call(entry: str, *arguments: object) -> Any:
    """Runs one of the entries in src/python/entries.cpp, without the GIL."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    code, result = _native().call(entry, arguments)
    if code == 0:
        return result
    raise InputError(result) if code == 2 else TrainingError(result, code)


def _main() -> int:
    # The engine handles the signals of a run, and any other command ends on Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        # PyTorch's modules live as long as the process, so searching them for garbage, as they
        # load and again at the exit, would only cost time.
        gc.disable()
        _native()
        gc.freeze()
        gc.enable()
        return call("command", *sys.argv[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    from lockstep import engine  # The bridge uses that copy of this module.

    sys.exit(engine._main())
