"""data/functional_maps.py, on spheres, whose spectrum is known."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from functional_maps import laplacian_basis
from harness import ROOT
from meshes import Mesh, MeshError, read_mesh
from scipy.spatial import ConvexHull


def sphere(count=300):
    height = 1 - (2 * np.arange(count) + 1) / count
    angle, ring = np.arange(count) * np.pi * (3 - 5**0.5), np.sqrt(1 - height**2)
    points = np.stack([ring * np.cos(angle), ring * np.sin(angle), height], 1)
    return points, ConvexHull(points).simplices


def lines(prefix, rows):
    return "".join(prefix + " ".join(map(str, row)) + "\n" for row in rows.tolist())


def encoded(form, points, faces):
    if form == "off":
        head = f"OFF\n# a comment\n{len(points)} {len(faces)} 0\n"
        return (head + lines("", points) + lines("3 ", faces)).encode()
    if form == "obj":
        return (lines("v ", points) + lines("f ", faces + 1)).encode()
    head = (
        f"ply\nformat {form} 1.0\nelement vertex {len(points)}\n"
        + "".join(f"property double {axis}\n" for axis in "xyz")
        + f"property uchar red\nelement face {len(faces)}\n"
        + "property list uchar int vertex_indices\nend_header\n"
    )
    if form == "ascii":
        return (head + lines("", points).replace("\n", " 9\n") + lines("3 ", faces)).encode()
    order = "<" if "little" in form else ">"
    body = [struct.pack(order + "3dB", *point, 9) for point in points]
    return b"".join([head.encode(), *body, *(struct.pack(order + "B3i", 3, *f) for f in faces)])


def run(*arguments, code=0):
    script = ROOT / "data" / "functional_maps.py"
    result = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def test_the_sphere_has_the_spectrum_of_spherical_harmonics():
    basis = laplacian_basis(Mesh(*sphere(1500)), 16)
    expected = [n * (n + 1) for n in range(4) for _ in range(2 * n + 1)]
    np.testing.assert_allclose(basis.values, expected, rtol=0.02, atol=1e-8)
    np.testing.assert_allclose(basis.areas.sum(), 4 * np.pi, rtol=0.01)
    gram = basis.vectors.T @ (basis.areas[:, None] * basis.vectors)
    np.testing.assert_allclose(gram, np.eye(16), atol=1e-8)


@pytest.mark.parametrize(
    "form", ["off", "obj", "ascii", "binary_little_endian", "binary_big_endian"]
)
def test_each_format_is_read_and_refused_when_cut(tmp_path, form):
    points, faces = sphere(20)
    file = tmp_path / f"mesh.{form if len(form) == 3 else 'ply'}"
    content = encoded(form, points, faces)
    file.write_bytes(content)
    mesh = read_mesh(file)
    assert np.array_equal(mesh.vertices, points) and np.array_equal(mesh.triangles, faces)
    for end in range(0, len(content) // 2, 7):
        file.write_bytes(content[:end])
        with pytest.raises(MeshError):
            read_mesh(file)


def test_obj_polygons_and_relative_corners(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nf 1/1/1 2//1 -2 -1\n")
    assert read_mesh(tmp_path / "a.obj").triangles.tolist() == [[0, 1, 2], [0, 2, 3]]


def test_maps_of_moved_scaled_and_bent_copies(tmp_path):
    points, faces = sphere()
    points = points * [1, 1.3, 1.7]  # So that no eigenvalue repeats.
    bent = points + 0.1 * points[:, 2:] ** 2 * [1, 0, 0]
    (tmp_path / "a.off").write_bytes(encoded("off", points, faces))
    (tmp_path / "b.obj").write_bytes(encoded("obj", 2 * points[:, [1, 2, 0]] + 5, faces))
    (tmp_path / "c.ply").write_bytes(encoded("ascii", bent, faces))
    run(tmp_path, tmp_path / "maps.npy")
    maps = np.load(tmp_path / "maps.npy")
    assert maps.shape == (4, 30, 30) and maps.dtype == np.float32 and maps.min() >= 0
    np.testing.assert_allclose(maps[:2], [2 * np.eye(30), np.eye(30) / 2], atol=1e-5)
    assert maps[2].diagonal()[:4].min() > 0.9 and abs(maps[2] - np.eye(30)).max() > 0.05

    run(tmp_path, tmp_path / "unit.npy", "--unit-area", "--size", "5", "--jobs", "1")
    np.testing.assert_allclose(np.load(tmp_path / "unit.npy")[0], np.eye(5), atol=1e-5)
    assert "exists" in run(tmp_path, tmp_path / "maps.npy", code=2)
    (tmp_path / "d.off").write_bytes(encoded("off", *sphere(100)))
    assert "d.off has 100 vertices" in run(tmp_path, tmp_path / "other.npy", code=2)
    assert not (tmp_path / "other.npy").exists()
