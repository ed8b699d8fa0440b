"""The wheel's commands `lockstep` and `lockstep-run`.

Each checks the PyTorch beside it, and then replaces this process with the real program. Signals and
exit codes are therefore the program's own, and no Python runs unless a recipe names some.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from lockstep.errors import InputError
from lockstep.pytorch import PyTorch, find_pytorch

ENGINE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_engine")


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _matching_pytorch() -> PyTorch:
    with open(os.path.join(ENGINE, "pytorch.txt")) as file:
        wanted = file.read().strip()
    found = find_pytorch()
    if found is not None and found.build == wanted:
        return found
    import shlex

    raise InputError(
        f"this lockstep was built for PyTorch {wanted}, but {sys.executable} has "
        f"{found.build if found else 'none'}. Install that PyTorch, or rebuild lockstep "
        f"in its checkout:\n  launch/setup --python {shlex.quote(sys.executable)}"
    )


def _site_mpi() -> tuple[str, str] | None:
    """The mpirun and the folder of libraries of the Open MPI that LOCKSTEP_MPI names."""
    if not (prefix := os.environ.get("LOCKSTEP_MPI")):
        return None
    prefix = os.environ["LOCKSTEP_MPI"] = os.path.abspath(prefix)
    for name in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu"):
        if os.path.exists(os.path.join(prefix, name, "libmpi.so.40")):
            return os.path.join(prefix, "bin", "mpirun"), os.path.join(prefix, name)
    raise InputError(
        f"LOCKSTEP_MPI must be the prefix of an Open MPI 4.1 or 5, but {prefix} has no "
        "lib/libmpi.so.40; unset it for the wheel's own"
    )


def mpi_library() -> str:
    """Checks the PyTorch, and returns the MPI that the extension module is to use."""
    _matching_pytorch()
    site = _site_mpi()
    return os.path.join(site[1] if site else os.path.join(ENGINE, "mpi", "lib"), "libmpi.so.40")


def _become(program: str, arguments: Sequence[str]) -> NoReturn:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [program, *arguments])
    except OSError as error:
        raise InputError(
            f"cannot run {program}: {error.strerror}; install the wheel again"
        ) from None


@_reporting()
def start(program: str, arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with one of the wheel's programs, named by its path below `ENGINE`."""
    folders = [os.path.join(_matching_pytorch().prefix, "lib")]
    if site := _site_mpi():
        # The site's folder comes second, since it may be a system's, with anything in it.
        folders.append(site[1])
    else:
        # The wheel's MPI comes first, since conda's folder may hold another.
        folders.insert(0, os.path.join(ENGINE, "mpi", "lib"))
    if inherited := os.environ.get("LD_LIBRARY_PATH"):
        folders.append(inherited)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    os.environ["LOCKSTEP_PYTHON"] = sys.executable
    _become(os.path.join(ENGINE, program), arguments)


def main() -> NoReturn:
    start("bin/lockstep", sys.argv[1:])


@_reporting()
def run() -> NoReturn:
    """Each rank starts through the command `lockstep`, and so finds its libraries on any host."""
    # PyTorch is checked here, so that a mismatch is reported once and not by every rank.
    _matching_pytorch()
    if site := _site_mpi():
        options = os.environ.get("LOCKSTEP_MPIRUN_OPTIONS", "")
        os.environ["LOCKSTEP_MPIRUN_OPTIONS"] = f"-x LOCKSTEP_MPI {options}"
    if not os.environ.get("LOCKSTEP_MPIRUN"):
        own = os.path.join(ENGINE, "mpi", "bin", "mpirun")
        os.environ["LOCKSTEP_MPIRUN"] = site[0] if site else own
    command = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "lockstep")
    _become(os.path.join(ENGINE, "bin", "lockstep-run"), ["--program", command, *sys.argv[1:]])
