"""Retries the faults that a network file system reports while its server is out of reach."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

TRANSIENT = {
    errno.ESTALE,
    errno.EIO,
    errno.EAGAIN,
    errno.ETIMEDOUT,
    errno.EBUSY,
    errno.ENOTCONN,
    errno.ECONNRESET,
    errno.ESHUTDOWN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}


def with_retries(step: Callable[[], Result]) -> Result:
    """Tries for about five seconds; then the `OSError` is raised. `step` opens its own files."""
    for failures in range(1, 10):
        try:
            return step()
        except OSError as error:
            if error.errno not in TRANSIENT:
                raise
        time.sleep(0.005 * 2**failures)
    return step()
