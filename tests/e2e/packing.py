"""Makes source files, and reads stores with plain h5py."""

import json
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import soundfile
from harness import lockstep


@dataclass
class Item:
    encoding: str
    shape: tuple[int, ...]
    label: int
    peak: float
    data: bytes
    fields: dict[str, str]

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.encoding).reshape(self.shape)

    @property
    def sound(self) -> np.ndarray:
        return self.array[0] / np.float32(32768 if self.encoding == "int16" else 1)


def read_texts(group):
    text, ends = group["text"][:].tobytes(), group["end"][:].tolist()
    return [text[start:end].decode() for start, end in zip([0, *ends], ends, strict=False)]


class Store:
    def __init__(self, folder, log=""):
        self.folder = Path(folder)
        self.log = log
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.rejected = {entry["name"]: entry["reason"] for entry in self.manifest["rejected"]}
        self.items = {}
        for shard in self.manifest["shards"]:
            with h5py.File(self.folder / shard["file"]) as file:
                data = file["bytes"][:].tobytes()
                index = {k: v[:] for k, v in file["index"].items() if isinstance(v, h5py.Dataset)}
                fields = {
                    title: read_texts(file[f"index/fields/{number}"])
                    for number, title in enumerate(self.manifest.get("fields", []))
                }
            for i, name in enumerate(index["name"]):
                start = int(index["offset"][i])
                self.items[name.decode(errors="surrogateescape")] = Item(
                    index["encoding"][i].decode(),
                    tuple(int(size) for size in index["shape"][i] if size >= 0),
                    int(index["label"][i]),
                    float(index["peak"][i]),
                    data[start : start + int(index["size"][i])],
                    {title: texts[i] for title, texts in fields.items()},
                )

    @property
    def labels(self):
        return {name: item.label for name, item in self.items.items()}

    def files(self):
        """The bytes of the shards and the manifest."""
        return {path.name: path.read_bytes() for path in self.folder.glob("[!.]*")}

    def assert_rejected(self, reasons):
        """Exactly these are rejected, each for a reason that holds the given text."""
        assert self.rejected.keys() == reasons.keys(), self.rejected
        for name, text in reasons.items():
            assert text in self.rejected[name], name


def pack(kind, source, store, *options, **how):
    return Store(store, lockstep("pack", kind, source, store, *options, **how).stderr)


def refusal(kind, source, store, *options, **how):
    """The one message of a pack that exits with code 2."""
    text = lockstep("pack", kind, source, store, *options, code=2, **how).stderr
    assert text.count("error:") == 1, text
    return text


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_clips(folder, count, rate=8000, length=400):
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        samples = np.random.default_rng(i).integers(-9000, 9000, length + i, dtype=np.int16)
        soundfile.write(folder / f"clip{i:03}.wav", samples, rate)
    return folder


def png_bytes(width, height, depth, colour, rows, chunks=()):
    """A PNG of any header. `rows` yields each row's bytes."""
    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in [(b"IHDR", header), *chunks, (b"IDAT", data), (b"IEND", b"")]
    )


def idx_bytes(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()
