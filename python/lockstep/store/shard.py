"""One shard of a store: its index, and its bytes, verified."""

import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import xxhash

from lockstep.errors import InputError
from lockstep.store.retries import with_retries

VERSION = 2
BLOCK = 4096
BYTES_START = 4096
SEAL = struct.Struct("<8sQQQ")  # "lockstep", the version, the size of the bytes, the checksum.


def refuse_newer(what: str, version: int) -> None:
    if version > VERSION:
        raise InputError(
            f"{what} has format version {version}, but this package reads up to {VERSION}; "
            "upgrade it"
        )


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


class Shard:
    """Holds no open file, and its index in a few arrays, so it forks and pickles cheaply."""

    def __init__(self, folder: Path, listed: Mapping[str, Any]) -> None:
        self.path = folder / listed["file"]
        self.size: int = listed["bytes"]
        self._file_size: int = listed["file_size"]
        self._checksum = int(listed["checksum"], 16)
        self.index = with_retries(self._read_index)
        self._fields: list[tuple[Any, Any]] | None = None
        if len(self.index["offset"]) != listed["items"]:
            raise self._damaged("the manifest miscounts its items")

    def read(self, offset: int, size: int) -> memoryview:
        """Returns a writable copy of that range of the items' bytes."""
        return with_retries(lambda: self._read(offset, size))

    def texts(self, row: int) -> list[str]:
        """Returns a row's text in each field. The columns are read when they are first wanted."""
        if self._fields is None:
            self._fields = with_retries(self._read_fields)
        cells = (text[end[row - 1] if row else 0 : end[row]] for text, end in self._fields)
        return [cell.tobytes().decode(errors="surrogateescape") for cell in cells]

    def _read_index(self) -> dict[str, Any]:
        with self._open() as file:
            self._verify_index(file)
            with h5py.File(file, "r") as shard:  # HDF5 takes no lock on an open handle.
                index = shard["index"]
                return {name: index[name][()] for name in index if name != "fields"}

    def _read_fields(self) -> list[tuple[Any, Any]]:
        with self._open() as file:
            self._verify_index(file)
            with h5py.File(file, "r") as shard:
                group = shard["index"].get("fields", {})
                columns = (group[str(number)] for number in range(len(group)))
                return [(column["text"][()], column["end"][()]) for column in columns]

    def _read(self, offset: int, size: int) -> memoryview:
        first = offset // BLOCK
        end = min(_blocks(offset + size) * BLOCK, self.size)
        data = memoryview(bytearray(end - first * BLOCK))
        with self._open() as file:
            file.seek(BYTES_START + first * BLOCK)
            file.readinto(data)  # type: ignore[attr-defined]
            file.seek(BYTES_START + self.size + 8 * first)
            checksums = file.read(8 * _blocks(len(data)))
        for n in range(_blocks(len(data))):
            expected = int.from_bytes(checksums[8 * n : 8 * n + 8], "little")
            if xxhash.xxh3_64_intdigest(data[n * BLOCK : (n + 1) * BLOCK]) != expected:
                raise self._damaged(f"block {first + n} does not match its checksum")
        return data[offset % BLOCK :][:size]

    def _damaged(self, reason: str) -> InputError:
        return InputError(
            f"the shard {self.path} is damaged: {reason}; restore it from a copy, or delete it "
            "and run the same `lockstep pack` again"
        )

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Checks the seal each time, since the store may have been packed anew meanwhile."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            raise InputError(
                f"the shard {self.path} is missing; restore it, or run the same `lockstep pack` "
                "again"
            ) from None
        with file:
            found = os.fstat(file.fileno()).st_size
            if found != self._file_size or found < BYTES_START:
                raise self._damaged(
                    f"it has {found} bytes, but the manifest says {self._file_size}"
                )
            file.seek(BYTES_START - SEAL.size)
            magic, version, size, checksum = SEAL.unpack(file.read(SEAL.size))
            if magic != b"lockstep":
                raise self._damaged("it lacks lockstep's seal")
            refuse_newer(f"the shard {self.path}", version)
            if (size, checksum) != (self.size, self._checksum):
                raise self._damaged("its checksum is not the one in the manifest")
            yield file

    def _verify_index(self, file: BinaryIO) -> None:
        file.seek(0)
        digest = xxhash.xxh3_64(file.read(BYTES_START - 8))
        file.seek(BYTES_START + self.size + 8 * _blocks(self.size))
        while part := file.read(1 << 20):
            digest.update(part)
        if digest.intdigest() != self._checksum:
            raise self._damaged("its index does not match its checksum")
