"""Follows a training run's reductions as they happen."""

import contextlib
import json
import os
import select
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchkit.measure import BenchError


@contextlib.contextmanager
def reductions(command: Sequence[object], folder: Path) -> Iterator[Iterator[dict[str, Any]]]:
    """Runs the command, and gives the lines of its LOCKSTEP_BUCKET_LOG. Leaving early kills it."""
    pipe, errors = folder / "buckets", folder / "errors"
    os.mkfifo(pipe)
    with contextlib.ExitStack() as stack:
        stack.callback(pipe.unlink)
        # The pipe is open for writing too, so that it does not end when lockstep closes it.
        log = stack.enter_context(pipe.open("r+b", buffering=0))
        job = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {"LOCKSTEP_BUCKET_LOG": str(pipe)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stack.enter_context(errors.open("w")),
        )
        stack.enter_context(job)
        stack.callback(job.kill)

        def lines() -> Iterator[dict[str, Any]]:
            unread = b""
            while (ready := select.select([log], [], [], 0.5)[0]) or job.poll() is None:
                *whole, unread = (unread + (log.read(1 << 16) if ready else b"")).split(b"\n")
                yield from map(json.loads, whole)
            if job.returncode != 0:
                message = f"lockstep ended with code {job.returncode}:\n{errors.read_text()}"
                raise BenchError(message.rstrip(), code=2 if job.returncode == 2 else 1)

        yield lines()
