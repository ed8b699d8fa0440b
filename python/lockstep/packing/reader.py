"""Gives the engine one rank's part of a data set: see src/python/pack.cpp."""

import contextlib
import itertools
import json
import os
import re
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from types import FrameType
from typing import Any

import xxhash

from lockstep.errors import InputError
from lockstep.packing.arguments import check_data, checked_arguments, is_indexed
from lockstep.packing.media import Media, Prepared, encode_png
from lockstep.packing.values import a_kind, field_text, label_text, name_text

_ADVICE = {
    r"--(overwrite|append)\b": r"\1=True",
    r"--verbatim-labels\b": "verbatim_labels=True",
    r"--missing-label=('.*?')(?=;|$)": r"missing_labels=[\1]",
    r"--sample-rate (\d+)": r"sample_rate=\1",
    r"\(--metadata\)": "(any key but 'label')",
    r"--max-rejects (\d+)": r"max_rejects=\1",
    r"--(sample|short|shard|max)-(rate|side|size|rejects|megapixels)\b": r"\1_\2",
    r"--max-item-size\b": "max_item_size",
    r"--(quality|threads|key|channels)\b": r"\1",
}
_PROBES = 16


class Reader:
    """Gives the engine this rank's part of a data set. The engine calls the public methods."""

    def __init__(self, data: Any, arguments: Mapping[str, Any]) -> None:
        self.error: BaseException | None = None
        self._data = data
        self._options = arguments

    def options(self) -> dict[str, Any]:
        """The engine asks for the checks, so that several ranks report a failure only once."""
        check_data(self._data)
        self._options = checked_arguments(self._options)
        self._media = Media(*(self._options[field.name] for field in fields(Media)))
        own = ("ignore", "layout", "pixel_range")
        return {key: value for key, value in self._options.items() if key not in own}

    def start(self, rank: int, ranks: int, threads: int) -> str:
        """Returns what the ranks must agree on, as JSON."""
        self._pool = ThreadPoolExecutor(threads, "lockstep-png")
        if ranks > 1 and is_indexed(self._data):
            count = len(self._data)
            probed = sorted(
                {i * (count - 1) // (_PROBES - 1) for i in range(_PROBES * (count > 0))}
            )
            seen = {f"item {i}": _digest(next(self._finished(self._at([i]), 0))) for i in probed}
            seen = {"the number of items": str(count), **seen}
            part = range(rank * count // ranks, (rank + 1) * count // ranks)
            self._items = self._finished(self._at(part), 2 * threads)
        else:
            self._items = self._finished(self._in_order(), 2 * threads)
            first = list(itertools.islice(self._items, int(ranks > 1)))
            seen = {"item 0": _digest(first[0]) if first else ""}
            self._items = itertools.chain(first, self._items) if rank == 0 else iter(())
        return json.dumps({**{name: repr(value) for name, value in self._options.items()}, **seen})

    def compare(self, probes: list[str]) -> None:
        first, *others = map(json.loads, probes)
        for rank, other in enumerate(others, 1):
            for what in {**first, **other}:
                if first.get(what) != other.get(what):
                    raise InputError(
                        f"ranks 0 and {rank} differ in {what}. Every rank must be given the same "
                        "arguments and the whole data set, in one order and with no random "
                        "changes; or pack it in one process"
                    )

    def next(self) -> Prepared | None:
        try:
            return next(self._items, None)
        except BaseException as error:
            self.error = error
            raise

    def check_interrupt(self) -> None:
        """Python runs the handler of a pending signal, such as Ctrl-C, on entering any function."""

    def reword(self, message: str) -> str:
        for option, argument in _ADVICE.items():
            message = re.sub(rf"(?<![\w/'-]){option}", argument, message)
        return message

    def close(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.shutdown(cancel_futures=True)

    def _at(self, positions: Iterable[int]) -> Iterator[tuple[int, Any]]:
        for position in positions:
            with _noting(position):
                item = self._data[position]
            yield position, item

    def _in_order(self) -> Iterator[tuple[int, Any]]:
        if not isinstance(self._data, Iterable):
            yield from self._at(range(len(self._data)))
            return
        items, end = iter(self._data), object()
        for position in itertools.count():
            with _noting(position):
                item = next(items, end)
            if item is end:
                return
            yield position, item

    def _finished(self, items: Iterable[tuple[int, Any]], ahead: int) -> Iterator[Prepared]:
        """Prepares the items in order, while threads compress up to `ahead` pictures.

        Nothing else waits, since a generator may reuse or remove a file once it is resumed.
        """
        waiting: deque[tuple[Prepared, Future[bytes] | None]] = deque()

        def release(left: int) -> Iterator[Prepared]:
            while len(waiting) > left:
                prepared, png = waiting.popleft()
                yield prepared if png is None else {**prepared, "bytes": png.result()}

        for position, item in items:
            prepared = self._prepared(position, item)
            picture = prepared.pop("picture", None)
            waiting.append(
                (prepared, None if picture is None else self._pool.submit(encode_png, picture))
            )
            yield from release(0 if picture is None else ahead)
        yield from release(0)

    def _prepared(self, position: int, item: Any) -> Prepared:
        kind, ignore, where = self._media.kind, self._options["ignore"], f"item {position}"
        try:
            if not isinstance(item, Mapping):
                raise InputError(
                    f"it is {a_kind(item)}, but must be a dict; a generator can make those, as in "
                    f"({{'{kind}': x, 'label': y}} for x, y in data)"
                )
            known = [kind, "name", "label", *(["sample_rate"] if kind == "audio" else [])]
            further = {key: item[key] for key in item if key not in known and key not in ignore}
            item = {key: item[key] for key in known if key in item and key not in ignore}
            prepared: Prepared = {"name": name_text(item.get("name", position))}
            if prepared["name"] != str(position):
                where += f" ({prepared['name']})"
            if kind not in item:
                raise InputError(f"it needs the key {kind!r}, but has {[*item, *further]}")
            prepared["fields"] = _field_texts(further, ignore)
            if "label" in item:
                prepared["label"] = label_text(item["label"])
            return prepared | self._media.prepare(item[kind], item.get("sample_rate"))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


def _field_texts(values: Mapping[Any, Any], ignore: list[Any]) -> dict[str, str]:
    texts = {}
    for key, value in values.items():
        try:
            if not isinstance(key, str) or not key.isprintable() or not key:
                raise InputError("a field's name is some text")
            texts[key] = field_text(value)
        except InputError as error:
            raise InputError(
                f"its key {key!r} cannot be kept: {error}; convert it, or give "
                f"ignore={[*ignore, key]}"
            ) from None
    return texts


@contextlib.contextmanager
def keeping_interrupt(reader: Reader) -> Iterator[None]:
    """Notes the exception of Ctrl-C, which the engine would else report as a fault of the data."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def noting(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            reader.error = error
            raise

    signal.signal(signal.SIGINT, noting)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def _noting(position: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"lockstep.pack was reading item {position}")
        raise


def _digest(prepared: Prepared) -> str:
    """A file counts by its contents, since each host may keep its copy in another place."""
    digest = xxhash.xxh3_64(prepared.get("bytes", b""))
    digest.update(
        ascii([prepared.get(key) for key in ("name", "label", "fields", "type", "shape")]).encode()
    )
    if os.path.isfile(path := prepared.get("path", "")):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
