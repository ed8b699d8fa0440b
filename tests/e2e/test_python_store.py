"""`StoreDataset` against the trainer's own reading of the same stores."""

import json
import os
import pickle
import shutil
import struct
import zlib

import numpy as np
import pytest
import soundfile
import torch
from harness import ROOT, SHARED_DATA, lockstep, needs_shared
from lockstep import InputError, StoreDataset
from lockstep.store.pictures import decode_picture
from odd_files import audio_of_every_encoding, audio_that_libsndfile_misreads, odd_bmps, whole_mp3s
from packing import write_files
from PIL import Image
from torch.utils.data import DataLoader

TYPES = ["bool", "float16", "float32", "float64"]
TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def extracted(store, name, tmp_path):
    lockstep("inspect", store, "--item", name, "--out", tmp_path / "item.npy")
    return np.load(tmp_path / "item.npy")


def as_levels(image, white=65535):
    return (image * white).round().int().permute(1, 2, 0).numpy()


def png(samples, depth, colours, clear=False):
    """Pillow writes few of PNG's forms. With `clear`, the first pixel's colour is transparent."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    bits = np.unpackbits(samples.astype(">u2").view(np.uint8)).reshape(len(samples), -1, 16)
    rows = b"".join(b"\0" + np.packbits(row[:, -depth:]).tobytes() for row in bits)
    header = struct.pack(">IIBBBBB", samples.shape[1], len(samples), depth, colours, 0, 0, 0)
    key = chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes()) if clear else b""
    body = chunk(b"IHDR", header) + key + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def write_pictures(folder):
    random = np.random.default_rng(0)
    folder.mkdir()
    rgba = Image.fromarray(random.integers(0, 256, (9, 13, 4), dtype=np.uint8))
    modes = {
        "jpeg": ["RGB", "L", "CMYK"],
        "png": ["RGB", "RGBA", "LA", "P", "1"],
        "webp": ["RGB", "RGBA"],
        "bmp": ["RGB", "RGBA", "P", "L", "1"],
    }
    for encoding, names in modes.items():
        for mode in names:
            rgba.convert(mode).save(folder / f"{encoding}-{mode}.{encoding}")
        for orientation in range(2, 9) if encoding != "bmp" else []:
            (exif := Image.Exif())[0x112] = orientation
            rgba.convert("RGB").save(folder / f"{encoding}-{orientation}.{encoding}", exif=exif)
    for ending in ("png", "webp"):
        rgba.save(folder / f"moving-{ending}.{ending}", append_images=[rgba.rotate(9)], save_all=1)
    forms = [(depth, 0, 1) for depth in (1, 2, 4, 8, 16)]
    for depth, colours, channels in [*forms, (8, 2, 3), (16, 2, 3), (16, 4, 2), (16, 6, 4)]:
        samples = random.integers(0, 2**depth, (5, 7, channels))
        for clear in {False, colours < 4}:
            name = f"deep-{depth}-{colours}-{clear}.png"
            (folder / name).write_bytes(png(samples, depth, colours, clear))


def assert_decoded_as_by_the_trainer(source, tmp_path):
    """`infer` decodes a whole folder in one process, by the same code as `inspect --item`."""
    (tmp_path / "copy.toml").write_text("""
        [infer.copy]
        inputs.image.kind = "image"
        injectors = [{ type = "normalize", in = "image", out = "copy" }]
        outputs.copy.kind = "array"
    """)
    lockstep("pack", "images", source, tmp_path / "store")
    lockstep("infer", "copy.toml", "--input", f"image={source}", "--out", "out", cwd=tmp_path)
    store = StoreDataset(tmp_path / "store")
    assert len(store) == len(list(source.iterdir()))
    different = []
    for item, (image, label) in enumerate(store):
        name = os.path.splitext(store.name(item))[0]
        expected = torch.from_numpy(np.load(tmp_path / "out" / "copy" / f"{name}.npy"))
        assert (image.dtype, image.shape, label) == (torch.float32, store.shape(item), -1)
        if not np.array_equal(as_levels(image), as_levels(expected)):
            different.append(name)
    assert different == []
    return store


def test_pictures_of_every_form(tmp_path):
    write_pictures(tmp_path / "pictures")
    store = assert_decoded_as_by_the_trainer(tmp_path / "pictures", tmp_path)
    for name, white in [("jpeg-6.jpeg", 255), ("deep-16-6-False.png", 65535)]:
        expected = extracted(store.path, name, tmp_path)
        np.testing.assert_array_equal(as_levels(store[store.index(name)][0], white), expected)


@needs_shared
def test_odd_pictures_from_the_wild(tmp_path):
    (tmp_path / "odd").mkdir()
    for file in (SHARED_DATA / "odd-files").iterdir():
        if file.suffix in (".jpg", ".jpeg", ".png", ".webp"):
            shutil.copy(file, tmp_path / "odd")
    assert len(assert_decoded_as_by_the_trainer(tmp_path / "odd", tmp_path)) > 100


def test_odd_bmps(tmp_path):
    files = {f"{name}.bmp": data for name, data in odd_bmps().items()}
    assert_decoded_as_by_the_trainer(write_files(tmp_path / "odd", files), tmp_path)


def test_odd_audio(tmp_path):
    files = audio_of_every_encoding() | audio_that_libsndfile_misreads()[0] | whole_mp3s()
    for file in (SHARED_DATA / "odd-files").glob("*"):
        is_rejected = "early-eof" in file.name or "ieeefloat" in file.name
        if file.suffix in (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus") and not is_rejected:
            files[file.name.replace(".", "-")] = file.read_bytes()
    source = write_files(tmp_path / "odd", {f"{name}.wav": data for name, data in files.items()})
    (tmp_path / "copy.toml").write_text("""
        [infer.copy]
        inputs.x = { kind = "audio", sample_rate = 48000 }
        outputs.x.kind = "array"
    """)
    lockstep("pack", "audio", source, tmp_path / "store", "--sample-rate", 48000)
    lockstep("infer", "copy.toml", "--input", f"x={source}", "--out", "out", cwd=tmp_path)
    store = StoreDataset(tmp_path / "store")
    assert len(store) == len(files)
    for name in files:
        found = store[store.index(f"{name}.wav")][0].numpy()
        expected = np.load(tmp_path / "out" / "x" / f"{name}.npy")
        np.testing.assert_array_equal(found, expected, name, strict=True)


def test_pillows_limit_on_pixels_does_not_apply(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    assert decode_picture(png(np.ones((5, 7, 1)), 8, 0), "png").shape == (5, 7, 3)


def test_sixteen_bit_files_of_format_one_are_still_read_at_eight():
    samples = np.random.default_rng(0).integers(0, 65536, (5, 7, 3))
    np.testing.assert_array_equal(
        decode_picture(png(samples, 16, 2), "png"), np.rint(samples / 257)
    )


def test_arrays_keep_their_type_shape_and_values(tmp_path):
    random = np.random.default_rng(0)
    (source := tmp_path / "arrays").mkdir()
    arrays = {
        f"{kind}.npy": (random.random((3, 5, 7)[: n % 3 + 1]) * 100).astype(kind)
        for n, kind in enumerate(TYPES)
    }
    arrays["scalar.npy"] = np.array(2.5)
    arrays[os.fsdecode(b"caf\xc3\xa9 \xff.npy")] = np.array([2**64 - 1], np.uint64)
    for name, array in arrays.items():
        np.save(source / name, array)
    lockstep("pack", "arrays", source, tmp_path / "store")
    store = StoreDataset(tmp_path / "store")
    assert (store.kind, store.sample_rate, len(store)) == ("array", None, len(arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(store[store.index(name)][0].numpy(), array, strict=True)
    found = store[store.index("float16.npy")][0].numpy()
    np.testing.assert_array_equal(found, extracted(store.path, "float16.npy", tmp_path))


def test_fields_are_read_as_they_were_written(tmp_path):
    texts = ["", 'café, "au lait"\nnext', "007", "é" * 80]
    rows = [{"file_name": f"{n}.png", "text": t, "long": texts[-1]} for n, t in enumerate(texts)]
    files = {row["file_name"]: png(np.ones((1, 1, 1)), 8, 0) for row in rows}
    (table := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = write_files(tmp_path / "in", files)
    lockstep("pack", "images", source, tmp_path / "store", "--metadata", table, "--shard-size", 130)
    store = StoreDataset(tmp_path / "store")
    assert [store.fields(item)["text"] for item in range(len(store))] == texts
    report = lockstep("inspect", store.path).stdout
    assert 'text, such as "café' in report and f'long, such as "{"é" * 35}..."' in report


def test_format_one_opens_and_may_be_followed_by_format_two(tmp_path):
    old = StoreDataset(ROOT / "tests" / "fixtures" / "version-1" / "audio")
    assert (old.field_names, old.fields(0)) == ([], {})
    shutil.copytree(old.path, tmp_path / "store")
    (tmp_path / "more").mkdir()
    soundfile.write(tmp_path / "more" / "new.wav", [0.5, -0.25], old.sample_rate)
    lockstep("pack", "audio", tmp_path / "more", tmp_path / "store", "--append")
    *before, (added, _) = StoreDataset(tmp_path / "store")
    assert added.tolist() == [[0.5, -0.25]]
    assert all(torch.equal(a[0], b[0]) for a, b in zip(before, old, strict=True))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Twelve labelled clips, of both encodings, in several shards."""
    folder = tmp_path_factory.mktemp("clips")
    random = np.random.default_rng(0)
    for number in range(12):
        file = folder / "wavs" / ("low", "high")[number % 2] / f"{number}.wav"
        file.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(file, random.normal(0, 0.1, 3001), 8000, ("PCM_16", "FLOAT")[number % 2])
    options = ["--labels", "folders", "--shard-size", "40KB"]
    lockstep("pack", "audio", folder / "wavs", folder / "store", *options)
    assert len(list((folder / "store").glob("*.h5"))) > 2
    return folder / "store"


@pytest.fixture
def copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "copy")


def test_audio_labels_and_names(packed, tmp_path):
    store = StoreDataset(packed)
    assert (store.kind, store.sample_rate, store.label_names) == ("audio", 8000, ["high", "low"])
    assert store.labels.tolist() == [0] * 6 + [1] * 6
    for item, (audio, label) in enumerate(store):
        source = soundfile.read(packed.parent / "wavs" / store.name(item), dtype="float32")[0]
        np.testing.assert_array_equal(audio.numpy(), source[None], strict=True)
        assert store.name(item).startswith(store.label_names[label])
        assert store.peak(item) == abs(source).max()
    for item in (0, -1):
        expected = extracted(packed, store.name(item), tmp_path)
        np.testing.assert_array_equal(store[item][0][0], expected)
    assert torch.equal(StoreDataset(packed, torch.neg)[torch.tensor(3)][0], -store[3][0])
    with pytest.raises(IndexError):
        store[12]
    with pytest.raises(InputError, match="has no item 'x'"):
        store.index("x")


@pytest.mark.filterwarnings("ignore:This process", "ignore:This DataLoader")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_the_same_items(packed, start, workers):
    store = StoreDataset(packed)
    expected = torch.stack([audio for audio, _ in store])  # The parent has read it first.
    batches = list(DataLoader(store, 2, num_workers=workers, multiprocessing_context=start))
    assert torch.equal(torch.cat([audio for audio, _ in batches]), expected)
    assert torch.equal(torch.cat([labels for _, labels in batches]), store.labels)
    assert len(pickle.dumps(store)) < 10_000


def test_a_flipped_bit_anywhere_in_a_shard_is_found(copy):
    shard = copy / "shard-00001.h5"
    sound = shard.read_bytes()
    checksums = 4096 + json.loads((copy / "manifest.json").read_text())["shards"][1]["bytes"]
    anywhere = np.random.default_rng(0).integers(0, len(sound), 20)
    for at in [0, 4064, 4072, 4080, 4088, 4096, checksums - 1, checksums, -1, *anywhere]:
        damaged = bytearray(sound)
        damaged[at] ^= 2  # The lowest bit would turn the version into a newer one.
        shard.write_bytes(damaged)
        with pytest.raises(InputError, match="shard-00001.h5 is damaged"):
            list(StoreDataset(copy))


def test_a_shard_that_changes_after_opening_is_found(copy):
    store = StoreDataset(copy)
    shutil.copy(copy / "shard-00001.h5", copy / "shard-00000.h5")
    with pytest.raises(InputError, match="damaged"):
        store[0]
    (copy / "shard-00000.h5").unlink()
    with pytest.raises(InputError, match="shard-00000.h5 is missing"):
        store[0]


def test_newer_unfinished_and_foreign_stores_are_refused_by_name(copy):
    with (copy / "shard-00000.h5").open("r+b") as shard:
        shard.seek(4072)
        shard.write(b"\3")
    manifest = json.loads((copy / "manifest.json").read_text())
    for text, message in [
        (json.dumps(manifest), "shard-00000.h5 has format version 3"),
        (json.dumps({"format": "lockstep-store", "version": 3}), "copy has format version 3"),
        (json.dumps({**manifest, "items": 1}), "do not add up"),
        (json.dumps({**manifest, "shards": 1}), "manifest.json is damaged"),
        ("[", "manifest.json is damaged"),
        ("{}", "is not a store"),
    ]:
        (copy / "manifest.json").write_text(text)
        with pytest.raises(InputError, match=message):
            StoreDataset(copy)
    (copy / "manifest.json").unlink()
    with pytest.raises(InputError, match="unfinished"):
        StoreDataset(copy)
    with pytest.raises(InputError, match="there is no store"):
        StoreDataset(copy / "absent")
