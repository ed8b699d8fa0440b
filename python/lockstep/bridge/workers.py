"""A forked process that answers requests, and whose death or hanging is noticed."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import torch

from lockstep.bridge.failures import Failure, describe

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_LOOKS = 0.1

Begin = Callable[[int], None]
"""Says which item of a request the worker now begins."""


def _send(channel: socket.socket, message: object) -> None:
    """Arrays go as they lie in memory, each in one system call, which is made without the GIL."""
    arrays: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
    head = pickle.dumps((body, [array.raw().nbytes for array in arrays]))
    channel.sendall(len(head).to_bytes(8) + head)
    for array in arrays:
        channel.sendall(array.raw())


def _receive(channel: socket.socket) -> Any:
    def read(size: int) -> memoryview:
        whole = rest = torch.empty(size, dtype=torch.uint8).numpy().data
        while rest.nbytes > 0:
            if (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)) == 0:
                raise ConnectionError
            rest = rest[count:]
        return whole

    body, sizes = pickle.loads(read(int.from_bytes(read(8))))
    return pickle.loads(body, buffers=[read(size) for size in sizes])


class Worker:
    def __init__(self, answer: Callable[[Any, Begin], object], timeout: float) -> None:
        """The process ends with the calling thread. One item may take `timeout` seconds."""
        context = multiprocessing.get_context("fork")
        self._timeout = timeout
        self._item = context.RawValue("q", 0)
        self._failure: Failure | None = None
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(True)
        theirs.setblocking(True)
        self._process = context.Process(target=self._serve, args=(theirs, answer), daemon=True)
        with theirs, warnings.catch_warnings():
            # The other threads are the engine's, and the worker takes none of their locks.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()

    def _serve(self, channel: socket.socket, answer: Callable[[Any, Begin], object]) -> None:
        self._channel.close()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # A rank that is told to stop still needs its workers for the step that it is in.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        with contextlib.suppress(ConnectionError):
            while True:
                request = _receive(channel)
                reply: tuple[object, object]
                try:
                    reply = None, answer(request, lambda item: setattr(self._item, "value", item))
                except BaseException as error:
                    reply = describe(error), None
                sys.stdout.flush()
                _send(channel, reply)
        os._exit(0)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._channel.close()

    def ask(self, request: object, name_item: Callable[[int], str]) -> Any:
        """Returns the answer. `name_item` starts the message of a failure at that item."""
        if self._failure is not None:
            raise self._failure
        self._item.value = 0
        try:
            _send(self._channel, request)
            self._await_reply()
            failure, result = _receive(self._channel)
        except (ConnectionError, TimeoutError) as error:
            text = self._explain(hangs=isinstance(error, TimeoutError))
            self._failure = Failure("machine", f"{name_item(self._item.value)}: {text}")
            raise self._failure from None
        if failure is not None:
            cause, text = failure
            cause = "input" if cause == "device" else cause
            raise Failure(cause, f"{name_item(self._item.value)}: {text}")
        return result

    def _await_reply(self) -> None:
        item, waited = 0, 0.0
        while not wait([self._channel], _SECONDS_BETWEEN_LOOKS):
            if not self._process.is_alive():  # A process that it started may hold the channel open.
                raise ConnectionError
            # Looks are counted and not timed, so that a suspended job does not seem to hang.
            waited = waited + _SECONDS_BETWEEN_LOOKS if item == self._item.value else 0.0
            item = self._item.value
            if waited > self._timeout:
                raise TimeoutError

    def _explain(self, hangs: bool) -> str:
        if hangs:
            self._process.kill()
            return (
                f"its worker has not finished in {self._timeout:g}s; unless it hangs, raise "
                "run.timeout"
            )
        self._process.join(1)
        code = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return f"its worker died: it {how}"
