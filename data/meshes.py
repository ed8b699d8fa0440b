"""Reads the vertices and faces of OFF, OBJ and PLY files. Polygons become fans of triangles."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Rows = Sequence[Sequence[Any]]


class MeshError(Exception):
    """Says why a mesh cannot be used, without naming its file."""


@dataclass(frozen=True)
class Mesh:
    vertices: NDArray[np.float64]  # [V, 3]
    triangles: NDArray[np.int64]  # [F, 3]


def _text_rows(content: bytes) -> list[list[str]]:
    lines = content.decode("utf-8-sig", errors="replace").splitlines()
    return [words for line in lines if (words := line.split("#")[0].split())]


def _read_off(content: bytes) -> tuple[Rows, Rows]:
    # ModelNet's files have the counts on the first line.
    magic, found, rest = content.partition(b"OFF")
    if not found or len(magic.rsplit(b"\n")[-1]) > 4:
        raise MeshError("does not start with OFF")
    counts, *rows = _text_rows(rest)
    vertices, faces = int(counts[0]), int(counts[1])
    if len(rows) < vertices + faces:
        raise MeshError(f"is cut short: it should have {vertices} vertices and {faces} faces")
    polygons = [[row[1 + i] for i in range(int(row[0]))] for row in rows[vertices:][:faces]]
    return [row[:3] for row in rows[:vertices]], polygons


def _read_obj(content: bytes) -> tuple[Rows, Rows]:
    vertices, polygons = [], []
    for kind, *words in _text_rows(content):
        if kind == "v":
            vertices.append(words[:3])
        elif kind == "f":
            corners = [int(word.split("/")[0]) for word in words]
            polygons.append([i - 1 if i >= 0 else len(vertices) + i for i in corners])
    return vertices, polygons


_PLY_CODES = {
    name: code
    for code, names in {
        "b": "char int8",
        "B": "uchar uint8",
        "h": "short int16",
        "H": "ushort uint16",
        "i": "int int32",
        "I": "uint uint32",
        "f": "float float32",
        "d": "double float64",
    }.items()
    for name in names.split()
}


def _ply_numbers(body: bytes, encoding: str) -> Callable[[str], float]:
    """A function that takes the next number of a PLY type from the body."""
    if encoding == "ascii":
        words: Iterator[bytes] = iter(body.split())
        return lambda _: float(next(words))
    order = {"binary_little_endian": "<", "binary_big_endian": ">"}[encoding]
    layouts = {name: struct.Struct(order + code) for name, code in _PLY_CODES.items()}
    offset = 0

    def take(kind: str) -> float:
        nonlocal offset
        offset += layouts[kind].size
        return layouts[kind].unpack_from(body, offset - layouts[kind].size)[0]

    return take


def _read_ply(content: bytes) -> tuple[Rows, Rows]:
    header, found, body = content.partition(b"end_header")
    if not header.startswith(b"ply") or not found:
        raise MeshError("has no PLY header")
    encoding = ""
    elements: list[tuple[str, int, list[list[str]]]] = []
    for kind, *words in _text_rows(header):
        if kind == "format":
            encoding = words[0]
        elif kind == "element":
            elements.append((words[0], int(words[1]), []))
        elif kind == "property":
            elements[-1][2].append(words)
    take = _ply_numbers(body.partition(b"\n")[2], encoding)

    def value(kind: list[str]) -> float | list[float]:
        return (
            [take(kind[2]) for _ in range(int(take(kind[1])))]
            if kind[0] == "list"
            else take(kind[0])
        )

    tables = {
        name: [{words[-1]: value(words) for words in properties} for _ in range(count)]
        for name, count, properties in elements
        if properties
    }
    faces: Any = [
        row.get("vertex_indices", row.get("vertex_index")) for row in tables.get("face", [])
    ]
    return [[row[axis] for axis in "xyz"] for row in tables["vertex"]], faces


READERS = {".off": _read_off, ".obj": _read_obj, ".ply": _read_ply}


def read_mesh(file: Path) -> Mesh:
    if file.suffix.lower() not in READERS:
        raise MeshError("is not named .off, .obj or .ply")
    try:
        points, polygons = READERS[file.suffix.lower()](file.read_bytes())
        vertices = np.array(points, dtype=np.float64).reshape(len(points), 3)
        fans = [(p[0], p[i], p[i + 1]) for p in polygons for i in range(1, len(p) - 1)]
        triangles = np.array(fans, dtype=np.int64)
    except OSError as error:
        raise MeshError(f"cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, OverflowError, StopIteration, struct.error):
        raise MeshError(f"is damaged, cut short or no {file.suffix[1:].upper()} file") from None
    if len(triangles) == 0:
        raise MeshError("has no faces")
    if triangles.min() < 0 or triangles.max() >= len(vertices):
        raise MeshError(f"has a face with a corner outside its {len(vertices)} vertices")
    if not np.isfinite(vertices).all():
        raise MeshError("has a vertex that is not finite")
    return Mesh(vertices, triangles)
