#!/usr/bin/env python3
"""Turns registered meshes into the absolute functional maps that the `diffusion` recipe trains on.

Vertex i of every mesh must be the same point of the shape. Each mesh gives two maps (Ovsjanikov et
al., 2012): from the template, and to it. They go into one NPY file, for `lockstep pack arrays`.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from preparation import refuse

try:
    import numpy as np
    from meshes import READERS, Mesh, MeshError, read_mesh
    from numpy.typing import NDArray
    from scipy import sparse
    from scipy.sparse.linalg import eigsh
except ModuleNotFoundError as missing:
    refuse(f"this needs NumPy and SciPy, but {missing.name} is missing; run pip install scipy")


@dataclass(frozen=True)
class Basis:
    values: NDArray[np.float64]  # [size], rising from 0
    vectors: NDArray[np.float64]  # [V, size], orthonormal under `areas`
    areas: NDArray[np.float64]  # [V]


def laplacian_basis(mesh: Mesh, size: int, unit_area: bool = False) -> Basis:
    """The first eigenvectors of the cotangent Laplacian (Pinkall and Polthier, 1993)."""
    count = len(mesh.vertices)
    if count <= size:
        raise MeshError(f"has {count} vertices, too few for maps of size {size}")
    corners = mesh.vertices[mesh.triangles]
    ahead, behind = np.roll(corners, -1, 1) - corners, np.roll(corners, 1, 1) - corners
    doubled = np.linalg.norm(np.cross(ahead[:, 0], behind[:, 0]), axis=1)
    solid = doubled > 1e-12 * doubled.mean()  # A flat triangle has no angles, and adds nothing.
    triangles, doubled = mesh.triangles[solid], doubled[solid]
    areas = np.bincount(triangles.ravel(), np.repeat(doubled / 6, 3), count).astype(np.float64)
    if not areas.all():
        raise MeshError(f"has a vertex ({areas.argmin()}) in no triangle that has an area")
    if unit_area:
        areas /= areas.sum()

    # Each corner's angle weighs the edge across from it.
    halves = (ahead * behind).sum(2)[solid] / (2 * doubled[:, None])
    edges = np.roll(triangles, -1, 1).ravel(), np.roll(triangles, 1, 1).ravel()
    weights = sparse.coo_array((halves.ravel(), edges), shape=(count, count))
    weights = weights + weights.T
    stiffness = (sparse.diags_array(weights.sum(1)) - weights).tocsc()
    start = np.random.default_rng(0).random(count)  # A fixed start makes the result repeatable.
    mass = sparse.diags_array(areas).tocsc()
    values, vectors = eigsh(stiffness, size, mass, sigma=-0.01 / areas.sum(), v0=start)
    order = values.argsort()
    return Basis(values[order], vectors[:, order], areas)


def absolute_map(source: Basis, target: Basis) -> NDArray[np.float64]:
    """Takes coefficients in one basis to those in the other, less the eigenvectors' signs."""
    return np.abs(target.vectors.T @ (target.areas[:, None] * source.vectors))


def both_maps(template: Basis, unit_area: bool, file: Path) -> NDArray[np.float32]:
    vertices, size = template.vectors.shape
    mesh = read_mesh(file)
    if len(mesh.vertices) != vertices:
        raise MeshError(
            f"has {len(mesh.vertices)} vertices, but the template has {vertices}; "
            "all meshes must be registered to it"
        )
    basis = laplacian_basis(mesh, size, unit_area)
    return np.array([absolute_map(template, basis), absolute_map(basis, template)], np.float32)


def save_whole(out: Path, maps: NDArray[np.float32]) -> None:
    """Leaves all of the file or none, and spares one that was made there meanwhile."""
    with tempfile.TemporaryDirectory(prefix=".making-", dir=out.parent) as aside:
        with Path(aside, out.name).open("wb") as file:
            np.save(file, maps)
            file.flush()
            os.fsync(file.fileno())
        if not out.exists():
            Path(aside, out.name).rename(out)
            return
        handle, other = tempfile.mkstemp(".npy", f"{out.stem}-", out.parent)
        os.close(handle)
        Path(aside, out.name).replace(other)
    refuse(f"{out} was made by something else meanwhile, so the maps are in {other}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but is {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("meshes", type=Path, metavar="MESHES", help="a folder of OFF, OBJ or PLY")
    parser.add_argument("out", type=Path, metavar="OUT.npy", help="gets [maps, size, size]")
    parser.add_argument("--template", type=Path, metavar="FILE", help="default: the first mesh")
    parser.add_argument("--size", type=positive, default=30, help="eigenvectors (default: 30)")
    parser.add_argument("--unit-area", action="store_true", help="scales each mesh to area 1")
    parser.add_argument("--jobs", type=positive, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if not args.meshes.is_dir():
        refuse(f"{args.meshes} is not a folder")
    if args.out.suffix != ".npy" or not os.access(args.out.parent, os.W_OK):
        refuse(f"{args.out} must end in .npy, and be in a folder that can be written to")
    if args.out.exists():
        refuse(f"{args.out} exists; remove it, or choose another name")
    files = sorted(
        file
        for file in args.meshes.rglob("*")
        if file.suffix.lower() in READERS and not file.name.startswith(".") and file.is_file()
    )
    template = args.template or next(iter(files), args.meshes)
    files = [file for file in files if file.resolve() != template.resolve()]
    if not files:
        refuse(f"{args.meshes} holds no OFF, OBJ or PLY file besides the template")

    maps = []
    current = template
    pool = ProcessPoolExecutor(min(args.jobs, len(files)))
    try:
        basis = laplacian_basis(read_mesh(template), args.size, args.unit_area)
        results = pool.map(partial(both_maps, basis, args.unit_area), files)
        for done, current in enumerate(files, 1):
            maps.append(next(results))
            if done % 500 == 0:
                print(f"{done} of {len(files)} meshes: {current}", file=sys.stderr)
    except MeshError as error:
        refuse(f"{current} {error}")
    finally:
        pool.shutdown(cancel_futures=True)
    save_whole(args.out, np.concatenate(maps))
    print(f"wrote {2 * len(maps)} maps to {args.out}, with {template} as the template")


if __name__ == "__main__":
    main()
