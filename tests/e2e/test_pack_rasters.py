"""Masks, 16-bit pictures and TIFF, against Pillow, tifffile and torchvision."""

import io
import json

import numpy as np
import tifffile
import torch
from harness import lockstep
from lockstep import StoreDataset
from packing import pack, png_bytes, write_files
from PIL import Image, ImageOps
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

DRAW = np.random.default_rng(0)
CLASSES = DRAW.choice(np.array([0, 1, 3, 255], np.uint8), (21, 34))
DEEP = DRAW.integers(0, 65536, (21, 34, 4), dtype=np.uint16)
BYTES = (DEEP >> 8).astype(np.uint8)


def saved(pixels, format, **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def with_palette(indices):
    image = Image.fromarray(indices)
    image.putpalette(np.random.default_rng(1).bytes(768))
    return image


def packed(kind, tmp_path, good, bad, *options):
    """`good` has each file and its pixels, and `bad` each file and the cause of its rejection."""
    source = write_files(tmp_path / "in", {name: pair[0] for name, pair in (good | bad).items()})
    store = pack(kind, source, tmp_path / "store", "--max-rejects", 50, *options)
    store.assert_rejected({name: pair[1] for name, pair in bad.items()})
    data = StoreDataset(store.folder)
    return {name: data[data.index(name)][0].numpy() for name in good}


def extracted(tmp_path, name, out):
    lockstep("inspect", tmp_path / "store", "--item", name, "--out", tmp_path / out)
    return (
        np.load(tmp_path / out) if out.endswith("npy") else np.asarray(Image.open(tmp_path / out))
    )


def test_masks_of_every_form_give_their_numbers(tmp_path):
    (exif := Image.Exif())[0x112] = 6
    wide = CLASSES * np.uint16(100)
    grey = np.stack([CLASSES] * 3, axis=-1)
    good = {
        **{f"grey.{f}": (saved(CLASSES, f), CLASSES) for f in ("png", "tiff", "bmp")},
        **{
            f"palette.{f}": (saved(with_palette(CLASSES), f), CLASSES)
            for f in ("png", "tiff", "bmp")
        },
        **{f"rgb.{f}": (saved(grey, f), CLASSES) for f in ("png", "tiff", "bmp")},
        **{f"bit.{f}": (saved(CLASSES > 1, f), CLASSES > 1) for f in ("png", "tiff", "bmp")},
        **{f"wide.{f}": (saved(wide, f), wide) for f in ("png", "tiff")},
        **{f"{t}.tif": (tiff(wide.astype(t)), wide) for t in ("int16", "int32", "uint64")},
        "bool.tif": (tiff(CLASSES > 1), CLASSES > 1),
        "2 bits.png": (png_bytes(3, 1, 2, 0, [b"\x1c"]), [[0, 1, 3]]),
        "4 bits.png": (saved(with_palette(CLASSES % 4), "png", bits=4), CLASSES % 4),
        "clear.png": (saved(with_palette(CLASSES), "png", transparency=0), CLASSES),
        "opaque.png": (saved(Image.fromarray(grey).convert("RGBA"), "png"), CLASSES),
        "turned.png": (saved(CLASSES, "png", exif=exif), np.rot90(CLASSES, -1)),
    }
    bad = {
        "colour.png": (saved(BYTES[..., :3], "png"), "colour: the pixel in row 0, column 0"),
        "alpha.png": (saved(BYTES[..., :2], "png"), "transparent"),
        "lossy.jpg": (saved(CLASSES, "jpeg"), "lossy"),
        "lossy.tif": (saved(CLASSES, "tiff", compression="jpeg"), "lossy"),
        "negative.tif": (tiff(-wide.astype("int32")), "classes are 0 to 65535"),
        "cut.png": (saved(CLASSES, "png")[:-30], "truncated"),
    }
    for name, found in packed("masks", tmp_path, good, bad).items():
        np.testing.assert_array_equal(found, np.int64(good[name][1]), name, strict=True)
    np.testing.assert_array_equal(extracted(tmp_path, "palette.png", "a.png"), CLASSES)
    np.testing.assert_array_equal(extracted(tmp_path, "wide.png", "a.npy"), wide)
    classes = json.loads(lockstep("inspect", tmp_path / "store", "--json").stdout)["classes"]
    assert list(classes) == ["0", "1", "3", "100", "255", "300", "25500"]
    assert (classes["0"], classes["300"]) == (len(good), 5)
    assert "100 (5), 255 (12), 300 (5)" in lockstep("inspect", tmp_path / "store").stdout


def test_the_scale_for_a_white_of_255_is_refused_where_white_is_one(tmp_path):
    white = np.eye(4, dtype=bool)
    forms = {"bits.png": saved(white, "PNG"), "grey.png": saved(255 * white.astype("u1"), "PNG")}
    cases = {"": ["grey.png"], "zeros and ones": ["bits.png"], "both 1 and 255": list(forms)}
    for number, (cause, names) in enumerate(cases.items()):
        source = write_files(tmp_path / f"source{number}", {name: forms[name] for name in names})
        store = tmp_path / f"store{number}"
        pack("masks", source, store)
        words = ("inspect", store, "--speed", "--seconds", 0.1, "--set", "scale=1/255")
        assert cause in lockstep(*words, code=2 if cause else 0).stderr


def test_short_side_resizes_masks_as_torchvision_does(tmp_path):
    good = {"a.png": (saved(CLASSES, "png"), None)}
    found = packed("masks", tmp_path, good, {}, "--short-side", 17)["a.png"]
    expected = resize(torch.tensor(CLASSES[None]), 17, InterpolationMode.NEAREST_EXACT)
    np.testing.assert_array_equal(found, expected[0])


def test_tiffs_match_pillow_or_are_rejected_with_the_cause(tmp_path):
    rgb = BYTES[..., :3]
    modes = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")
    files = {mode: saved(Image.fromarray(BYTES).convert(mode), "tiff") for mode in modes}
    for compression in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"):
        files[compression] = saved(rgb, "tiff", compression=compression)
    files |= {f"turned {n}": saved(rgb, "tiff", tiffinfo={0x112: n}) for n in range(2, 9)}
    files |= {
        "fax": saved(CLASSES > 1, "tiff", compression="group4"),
        "ycbcr": saved(Image.fromarray(rgb).convert("YCbCr"), "tiff", compression="jpeg"),
        "turned cmyk": saved(Image.fromarray(rgb).convert("CMYK"), "tiff", tiffinfo={0x112: 3}),
        "tiles": tiff(rgb, tile=(16, 16), compression="zlib"),
        "strips": tiff(rgb, rowsperstrip=4, bigtiff=True),
        "planes": tiff(rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        "white is 0": tiff(CLASSES, photometric="miniswhite"),
    }
    with tifffile.TiffWriter(pyramid := io.BytesIO()) as writer:
        writer.write(rgb)
        writer.write(rgb[::2, ::2], subfiletype=1)
    files["pyramid"] = pyramid.getvalue()
    squeezed = tiff(rgb, compression="zlib")
    bad = {
        "pages": (tiff(np.stack([CLASSES] * 5)), "several pages; save each"),
        "float": (tiff(CLASSES.astype("f4")), "floats; save it as NPY"),
        "signed": (tiff(CLASSES.astype("i2")), "signed 16-bit"),
        "infrared": (tiff(BYTES, photometric="rgb", extrasamples=[0]), "4 bands"),
        "cut": (files["RGB"][:-1], "truncated"),
        "cut tiles": (files["tiles"][:-9], "truncated"),
        "cut tags": (files["tiff_lzw"][:2000], "truncated"),
        "damaged": (squeezed[:900] + bytes(9) + squeezed[909:], "damaged"),
        "large": (saved(np.zeros((200, 200), bool), "tiff"), "too large"),
    }
    good = {name: (data, None) for name, data in files.items()}
    for name, found in packed("images", tmp_path, good, bad, "--max-megapixels", 0.01).items():
        shown = ImageOps.exif_transpose(Image.open(io.BytesIO(files[name]))).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown)
        found = (found * 255).round().transpose(1, 2, 0)
        atol = 1 if name in ("CMYK", "ycbcr", "turned cmyk") else 0
        np.testing.assert_allclose(found, np.asarray(expected)[..., :3], atol=atol, err_msg=name)


def test_sixteen_bits_are_kept_beside_eight(tmp_path):
    grey, rgb, alpha = DEEP[..., :1], DEEP[..., :3], DEEP[..., 3:] / 65535
    rows = [row.astype(">u2").tobytes() for row in DEEP]
    over_white = np.rint(rgb * alpha + 65535 * (1 - alpha))
    good = {
        "grey.png": (saved(grey[..., 0], "png"), grey),
        "alpha.png": (png_bytes(34, 21, 16, 6, rows), over_white),
        "alpha tiff.tif": (tiff(DEEP, photometric="rgb", extrasamples=[2]), over_white),
        "big-endian.tif": (tiff(rgb, byteorder=">", compression="zlib", predictor=True), rgb),
        "turned.tif": (tiff(rgb, tile=(16, 16), extratags=[(0x112, "H", 1, 8)]), np.rot90(rgb)),
        "white.tif": (tiff(grey[..., 0], photometric="miniswhite"), 65535 - grey),
        "bytes.png": (saved(BYTES[..., :3], "png"), BYTES[..., :3] * 257.0),
    }
    for name, found in packed("images", tmp_path, good, {}).items():
        expected = np.float32(good[name][1]).transpose(2, 0, 1) / 65535
        np.testing.assert_array_equal(found, np.broadcast_to(expected, found.shape), name)
    np.testing.assert_array_equal(extracted(tmp_path, "grey.png", "a.png"), grey[..., 0])
    np.testing.assert_array_equal(extracted(tmp_path, "big-endian.tif", "a.npy"), rgb)

    pack("images", tmp_path / "in", tmp_path / "small", "--short-side", 16)
    small = StoreDataset(tmp_path / "small")
    expected = resize(torch.tensor(rgb / 65535).permute(2, 0, 1), 16, InterpolationMode.BICUBIC)
    found = small[small.index("big-endian.tif")][0]
    np.testing.assert_allclose(found, expected.clamp(0, 1), rtol=0, atol=8 / 65535)
