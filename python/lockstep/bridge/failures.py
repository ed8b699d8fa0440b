"""Turns an exception into the cause and the text of the engine's error."""

import errno
import os
import traceback
from collections.abc import Iterator

import torch

from lockstep.errors import InputError

_LONGEST_TEXT = 24_000  # A longer message would be cut on its way between ranks.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_LASTING_ERRORS = {None, errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR}


class Failure(Exception):
    """An error whose cause and text are known already, such as a worker's."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(cause, text)
        self.cause, self.text = cause, text


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _cause(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "memory"
    for link in _chain(error):
        if isinstance(link, ConnectionError | TimeoutError | torch.AcceleratorError):
            return "machine"
        if isinstance(link, OSError) and link.errno not in _LASTING_ERRORS:
            return "machine"
    # PyTorch gives a wrong shape and a failing GPU library one type. The engine asks the device.
    return "device" if type(error) is RuntimeError and torch.cuda.is_initialized() else "input"


def describe(error: BaseException) -> tuple[str, str]:
    """The cause is "input", "machine", "memory" or "device"."""
    if isinstance(error, Failure):
        return error.cause, error.text
    if isinstance(error, InputError):
        return "input", str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith((_PACKAGE, "<frozen importlib"))
    ] or report.stack[-1:]
    text = "".join(report.format()).rstrip()
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n...\n{text[-_LONGEST_TEXT // 2 :]}"
    return _cause(error), f"Python raised an exception.\n{text}"
