"""Pictures of every kind are decoded as they truly are, or rejected for a reason that holds."""

import io
import json
import struct

import h5py
import numpy as np
from harness import SHARED_DATA, lockstep, needs_shared
from odd_files import bmp
from packing import pack, png_bytes, write_files
from PIL import Image, ImageOps

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 34, 4), dtype=np.uint8))
RGB = NOISE.convert("RGB")


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif.tobytes()


def reference(data):
    """Pillow's pixels, upright and over white, with its two mistakes in grey PNGs put right."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if data.startswith(b"\x89PNG") and data[25] == 0 and data[24] > 1:
        grey = np.asarray(image) / (65535 if data[24] == 16 else 255)
        if b"tRNS" in data:
            clear = int.from_bytes(data.partition(b"tRNS")[2][:2]) / (2 ** data[24] - 1)
            grey[np.isclose(grey, clear, rtol=0, atol=1e-9)] = 1
        return np.rint(np.stack([grey] * 3, axis=-1) * 255)
    rgba = np.asarray(image.convert("RGBA")).astype(float)
    alpha = rgba[..., 3:] / 255
    return np.rint(rgba[..., :3] * alpha + 255 * (1 - alpha))


def assert_decodes(store, name, expected, tolerance=0):
    out = store.folder.parent / "item.png"
    lockstep("inspect", store.folder, "--item", name, "--out", out)
    np.testing.assert_allclose(np.asarray(Image.open(out)), expected, atol=tolerance, err_msg=name)


def assert_same_sizes_and_moments(store, files):
    """Needs a shard an item, since a shard's summary has the moments of its pixels."""
    for shard in (shard for shard in store.manifest["shards"] if shard["items"]):
        with h5py.File(store.folder / shard["file"]) as file:
            name = file["index/name"][0].decode()
            moments = json.loads(file["summary"][()])["moments"]
        pixels = reference(files[name]) / 255
        assert store.items[name].shape == (3, *pixels.shape[:2]), name
        assert store.items[name].data == files[name], name
        is_deep = files[name].startswith(b"\x89PNG") and files[name][24] == 16
        found = [[m[key] / m["count"] for m in moments] for key in ("sum", "sum_of_squares")]
        expected = [pixels.mean(axis=(0, 1)), (pixels**2).mean(axis=(0, 1))]
        np.testing.assert_allclose(found, expected, atol=1 / 255 if is_deep else 0, err_msg=name)


def test_every_mode_matches_pillow(tmp_path):
    modes = {
        "PNG": ["1", "L", "LA", "P", "RGB", "RGBA"],
        "JPEG": ["L", "RGB", "CMYK"],
        "BMP": ["1", "L", "P", "RGB", "RGBA"],
        "WEBP": ["RGB", "RGBA"],
    }
    files = {f"{f}-{m}": saved(NOISE.convert(m), f) for f in modes for m in modes[f]}
    files |= {
        "png named.JPG": saved(RGB.resize((1, 1)), "PNG"),
        "progressive": saved(RGB, "JPEG", progressive=True, subsampling="4:2:0"),
        "lossless": saved(NOISE, "WEBP", lossless=True),
        "animated webp": saved(RGB, "WEBP", save_all=True, append_images=[RGB.rotate(90)]),
        "animated png": saved(RGB, "PNG", save_all=True, append_images=[RGB.rotate(90)]),
        "16-bit grey": png_bytes(2, 1, 16, 0, [b"\x12\x34\xff\xff"]),
        "clear 4-bit grey": png_bytes(2, 1, 4, 0, [b"\x35"], [(b"tRNS", b"\0\3")]),
        "565": bmp(2, -1, 16, 3, struct.pack("<3I", 0xF800, 0x7E0, 0x1F), b"\x34\x12\xcd\xab"),
    }
    source = write_files(tmp_path / "in", files)
    store = pack("images", source, tmp_path / "store", "--shard-size", 1)
    assert store.items.keys() == files.keys()
    assert_same_sizes_and_moments(store, files)
    for name in ("BMP-1", "BMP-RGB"):
        assert_decodes(store, name, reference(files[name]))


def test_bmp_runs_and_alpha(tmp_path):
    greys = b"".join(bytes([level, level, level, 0]) for level in range(10, 170, 10))
    masks = struct.pack("<4I", 0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    files = {
        "rle8": bmp(4, 2, 8, 1, greys, b"\0\3\1\2\3\0\1\4\0\0\0\2\2\0\2\5\0\1"),
        "rle4": bmp(4, 2, 4, 2, greys, b"\0\3\x12\x30\1\x40\0\0\0\2\2\0\2\x55\0\1"),
        "alpha": bmp(2, 1, 32, 3, masks, b"\1\2\3\xff\1\2\3\0", header_size=56),
        "offset of the palette": bmp(4, 2, 4, 0, b"", greys + b"\x12\x34\0\0\0\x55\0\0"),
    }
    store = pack("images", write_files(tmp_path / "in", files), tmp_path / "store")
    runs = np.stack([[[10, 10, 60, 60], [20, 30, 40, 50]]] * 3, axis=-1)
    assert_decodes(store, "rle8", runs)
    assert_decodes(store, "rle4", runs)
    assert_decodes(store, "offset of the palette", runs)
    assert_decodes(store, "alpha", [[[1, 2, 3], [255, 255, 255]]])


def test_orientation_is_applied(tmp_path):
    files = {f"{n}.jpg": saved(RGB, "JPEG", exif=turned(n)) for n in range(1, 9)}
    files["6.png"] = saved(RGB, "PNG", exif=turned(6))
    files["7.webp"] = saved(RGB, "WEBP", exif=turned(7))
    store = pack("images", write_files(tmp_path / "in", files), tmp_path / "store")
    for name, data in files.items():
        assert store.items[name].shape[1:] == reference(data).shape[:2], name
    for name in ("2.jpg", "6.png", "7.webp"):
        assert_decodes(store, name, reference(files[name]))


def test_short_side_shrinks_and_never_enlarges(tmp_path):
    large = RGB.resize((300, 200), Image.Resampling.BICUBIC)
    files = {
        "turned.jpg": saved(large, "JPEG", exif=turned(6)),
        "large.png": saved(large, "PNG"),
        "small.jpg": saved(RGB, "JPEG"),
    }
    source = write_files(tmp_path / "in", files)
    store = pack("images", source, tmp_path / "store", "--short-side", 100)
    assert store.items["small.jpg"].data == files["small.jpg"]
    for name, size, tolerance in [("turned.jpg", (100, 150), 3), ("large.png", (150, 100), 0.3)]:
        upright = Image.fromarray(reference(files[name]).astype(np.uint8))
        expected = np.asarray(upright.resize(size, Image.Resampling.BICUBIC))
        assert store.items[name].shape == (3, size[1], size[0])
        assert np.abs(reference(store.items[name].data) - expected).mean() < tolerance


def test_bad_pictures_are_rejected_by_name_and_reason(tmp_path):
    whole = {f: saved(RGB, f) for f in ("JPEG", "PNG", "WEBP", "BMP")}
    whole["progressive"] = saved(RGB, "JPEG", progressive=True)
    jpeg, png = whole["JPEG"], whole["PNG"]
    size_at = jpeg.index(b"\xff\xc0") + 5
    bad = {f"cut {name}": (data[:-40], "truncated") for name, data in whole.items()}
    bad |= {
        "cut and closed": (jpeg[:-200] + b"\xff\xd9", "damaged"),
        "flipped": (png[:99] + bytes([png[99] ^ 1]) + png[100:], "damaged"),
        "empty.png": (b"", "empty"),
        "page.jpg": (b"<html>404</html>", "unsupported"),
        "gif": (saved(RGB, "GIF"), "GIF"),
        "350 megapixels": (png_bytes(20000, 17500, 1, 0, [bytes(2500)] * 17500), "350 megapixels"),
        "terabytes": (png_bytes(2**31 - 1, 2**31 - 1, 8, 2, []), "--max-megapixels"),
        "lying png": (png_bytes(10000, 10000, 8, 2, []), "truncated"),
        "lying jpeg": (jpeg[:size_at] + b"\xfd\0\xfd\0" + jpeg[size_at + 4 :], "too large"),
    }
    files = {name: data for name, (data, _) in bad.items()} | {"good": png}
    source = write_files(tmp_path / "in", files)
    store = pack("images", source, tmp_path / "store", "--max-rejects", len(bad))
    store.assert_rejected({name: reason for name, (_, reason) in bad.items()})


def test_limits_are_adjustable(tmp_path):
    files = {"714.png": saved(RGB, "PNG"), "1.png": saved(RGB.resize((1, 1)), "PNG")}
    source = write_files(tmp_path / "in", files)
    assert not pack("images", source, tmp_path / "a", "--max-megapixels", 714e-6).rejected
    for option, limit in [("--max-megapixels", 713e-6), ("--max-item-size", "1kB")]:
        store = pack("images", source, tmp_path / option[2:], option, limit)
        store.assert_rejected({"714.png": option})


@needs_shared
def test_odd_files(tmp_path):
    source = SHARED_DATA / "odd-files"
    suffixes = {".jpg", ".jpeg", ".png", ".webp"}
    files = {path.name: path.read_bytes() for path in source.iterdir() if path.suffix in suffixes}
    store = pack("images", source, tmp_path / "store", "--shard-size", 1)
    assert store.items.keys() == files.keys()
    assert_same_sizes_and_moments(store, files)
    for name in ("pngsuite-basi6a08.png", "made-ycck-chelsea.jpg"):
        assert_decodes(store, name, reference(files[name]))
