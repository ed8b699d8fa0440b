"""`lockstep inspect` on stores, and the loader through `--speed`."""

import json
import re

import numpy as np
import pytest
import soundfile
from harness import ROOT, lockstep
from packing import pack, write_clips
from PIL import Image


@pytest.fixture
def speech(tmp_path):
    source = write_clips(tmp_path / "clips", 6, length=4000)
    (source / "empty.wav").touch()
    return pack("audio", source, tmp_path / "speech", "--shard-size", 2).folder


def inspect(*arguments):
    return json.loads(lockstep("inspect", *arguments, "--json").stdout)


def test_an_audio_store_is_summarised(speech, tmp_path):
    samples = np.concatenate([soundfile.read(f)[0] for f in tmp_path.glob("clips/clip*")])
    found = inspect(speech)
    assert (found["items"], found["sample_rate"]) == (6, 8000)
    assert found["shards"] == len(list(speech.glob("*.h5")))
    assert found["seconds"] == len(samples) / 8000
    assert found["values"] == [
        pytest.approx(
            {"min": min(samples), "max": max(samples), "mean": samples.mean(), "std": samples.std()}
        )
    ]
    assert [reject["name"] for reject in found["rejected"]] == ["empty.wav"]
    text = lockstep("inspect", speech).stdout
    assert "8000 Hz" in text
    assert f"empty.wav: {found['rejected'][0]['reason']}" in text


def test_images_have_channel_statistics_labels_and_come_back_out(tmp_path):
    pixels = np.random.default_rng(0).integers(0, [256, 100, 30], (3, 9, 7, 3), dtype=np.uint8)
    for name, image in zip(["cat/a.png", "cat/b.bmp", "dög/a.png"], pixels, strict=True):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "in" / name)
    store = pack("images", tmp_path / "in", tmp_path / "store", "--labels", "folders").folder
    found = inspect(store)
    assert found["labels"] == {"cat": 2, "dög": 1}
    assert [axis["max"] for axis in found["shape"]] == [3, 9, 7]
    assert [c["std"] for c in found["values"]] == pytest.approx(pixels.std((0, 1, 2)) / 255)

    lockstep("inspect", store, "--item", "cat/b.bmp", "--out", tmp_path / "b.png")
    assert np.array_equal(Image.open(tmp_path / "b.png"), pixels[1])
    lockstep("inspect", store, "--item", "dög/a.png", "--out", tmp_path / "a.npy")
    assert np.array_equal(np.load(tmp_path / "a.npy"), pixels[2])
    ambiguous = lockstep("inspect", store, "--item", "a.png", "--out", tmp_path / "x.png", code=2)
    assert "fits several items" in ambiguous.stderr


def test_clips_and_arrays_come_back_out_exactly(speech, tmp_path):
    lockstep("inspect", speech, "--item", "clip003.wav", "--out", tmp_path / "out.wav")
    samples, rate = soundfile.read(tmp_path / "out.wav")
    assert rate == 8000
    assert np.array_equal(samples, soundfile.read(tmp_path / "clips" / "clip003.wav")[0])

    (tmp_path / "in").mkdir()
    array = np.linspace(-1, 1, 24, dtype=np.float16).reshape(2, 3, 4)
    np.save(tmp_path / "in" / "a.npy", array)
    store = pack("arrays", tmp_path / "in", tmp_path / "arrays").folder
    lockstep("inspect", store, "--item", "a.npy", "--out", tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), array, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--item", "clip001.wav"], "go together"),
        (["--item", "nothing.wav", "--out", "x.wav"], "has no item 'nothing.wav'"),
        (["--item", "empty.wav", "--out", "x.wav"], "was rejected when packed"),
        (["--item", "clip001.wav", "--out", "x.png"], "is written as .wav or .npy"),
        (["--speed", "--set", "corp=3"], "did you mean 'crop'"),
        (["--speed", "--batch", "0"], "--batch must be"),
    ],
)
def test_a_wrong_request_is_explained(speech, tmp_path, arguments, message):
    assert message in lockstep("inspect", speech, *arguments, code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.glob("x.*"))


def test_verify_names_every_damaged_shard_and_no_other(speech):
    lockstep("inspect", speech, "--verify")
    first, second, third = sorted(speech.glob("*.h5"))[:3]
    data = bytearray(first.read_bytes())
    data[len(data) // 2] ^= 1
    first.write_bytes(data)
    third.write_bytes(third.read_bytes()[:-1])
    text = lockstep("inspect", speech, "--verify", code=2).stderr
    assert first.name in text and third.name in text and second.name not in text
    assert "HDF5" not in text


def test_the_cure_that_verify_gives_restores_the_same_store(speech, tmp_path):
    before = {path.name: path.read_bytes() for path in speech.glob("[!.]*")}
    for lost in ("shard-00001.h5", "manifest.json"):
        (speech / lost).unlink()
        assert "same `lockstep pack` again" in lockstep("inspect", speech, code=2).stderr
        assert pack("audio", tmp_path / "clips", speech, "--shard-size", 2).files() == before


def test_verify_notices_an_edited_manifest(speech):
    manifest = speech / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "sample_rate": 16000}))
    assert "does not describe" in lockstep("inspect", speech, "--verify", code=2).stderr


def test_the_manuals_h5py_lines_read_a_sample(speech, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "store-format.md").read_text()
    monkeypatch.chdir(speech.parent)
    names = {}
    [lines] = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "h5py" in code]
    exec(lines, names)
    expected, _ = soundfile.read(tmp_path / "clips" / "clip000.wav", dtype="int16")
    assert np.array_equal(names["sample"], expected[None])


def test_the_loaders_memory_grows_only_by_the_index(tmp_path):
    def peak_memory(rows):
        np.save(tmp_path / "rows.npy", np.ones((rows, 1000), np.uint8))
        store = tmp_path / f"store{rows}"
        lockstep("pack", "arrays", tmp_path / "rows.npy", store, "--shard-size", 10_000)
        return inspect(store, "--speed", "--seconds", 0.5)["peak_memory"]

    # 90,000 more items are 90 MB on disk.
    assert peak_memory(100_000) - peak_memory(10_000) < 90_000 * 150
