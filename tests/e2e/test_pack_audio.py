"""Audio of every encoding is stored as it truly is, or rejected for a reason that holds."""

import io
import struct

import numpy as np
import pytest
import soundfile
from harness import SHARED_DATA, needs_shared
from odd_files import (
    STEREO,
    audio_of_every_encoding,
    audio_that_libsndfile_misreads,
    encoded,
    whole_mp3s,
    without_length,
    without_xing_header,
)
from packing import pack, refusal, write_clips, write_files


def reference(data):
    return soundfile.read(io.BytesIO(data), always_2d=True)[0].mean(axis=1).astype(np.float32)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


def test_every_encoding_matches_libsndfile(tmp_path):
    files = audio_of_every_encoding()
    store = pack("audio", write_files(tmp_path / "in", files), tmp_path / "store")
    assert store.items.keys() == files.keys()
    for name, data in files.items():
        tolerance = 1e-5 if name.startswith(("MP3", "OGG")) else 6e-8
        np.testing.assert_allclose(
            store.items[name].sound, reference(data), rtol=0, atol=tolerance, err_msg=name
        )


def test_sixteen_bits_stay_lossless(tmp_path):
    left = np.array([-32768, 32767, 1, 0], np.int16)
    right = np.array([-32768, 32766, 0, 0], np.int16)
    files = {"mono": encoded(left, "WAV"), "stereo": encoded(np.stack([left, right], 1), "WAV")}
    store = pack("audio", write_files(tmp_path / "in", files), tmp_path / "store")
    assert store.items["mono"].data == left.tobytes()
    assert store.items["mono"].peak == 1
    assert (store.items["stereo"].sound * 32768).tolist() == [-32768, 32766.5, 0.5, 0]


def test_what_libsndfile_misreads(tmp_path):
    files, values = audio_that_libsndfile_misreads()
    store = pack("audio", write_files(tmp_path / "in", files), tmp_path / "store")
    for name in files:
        assert (store.items[name].sound * 2**23).tolist() == values.tolist(), name


def test_whole_mp3_files_are_not_taken_for_damaged(tmp_path):
    files = whole_mp3s()
    store = pack("audio", write_files(tmp_path / "in", files), tmp_path / "store")
    length = {name: store.items[name].shape[1] for name in files}
    assert length["plain"] == length["tagged"] == length["padded"] == len(STEREO)
    assert length["bare"] == length["bare, padded"] == length["bare, joined"] / 2 > len(STEREO)
    assert length["joined"] >= 2 * len(STEREO)


def test_bad_files_are_rejected_by_name_and_reason(tmp_path):
    whole = {f: encoded(STEREO, f) for f in ("WAV", "RF64", "FLAC", "MP3", "OGG", "AIFF", "NIST")}
    whole["opus"] = encoded(STEREO, "OGG", "OPUS")
    whole["streamed flac"] = without_length(whole["FLAC"])
    whole["bare mp3"] = without_xing_header(whole["MP3"])
    bad = {f"cut {name}": (data[:-301], "truncated") for name, data in whole.items()}
    for name in ("FLAC", "OGG", "opus"):
        bad[f"flipped {name}"] = (flipped(whole[name], len(whole[name]) // 2), "damaged")
    bad |= {
        "holed mp3": (whole["MP3"][:3000] + bytes(900) + whole["MP3"][3900:], "damaged"),
        "ogg without its last page": (whole["OGG"][: whole["OGG"].rindex(b"OggS")], "truncated"),
        "chained ogg": (whole["OGG"] + whole["opus"], "several Ogg streams"),
        "empty.wav": (b"", "empty"),
        "header only": (encoded(np.zeros(0), "WAV"), "no samples"),
        "half a header": (whole["WAV"][:30], "truncated"),
        "nan": (encoded(np.array([0, np.nan]), "WAV", "FLOAT"), "not finite: sample 1"),
        "1e29": (encoded(np.array([[0, 0], [1e29, -1e29]]), "WAV", "FLOAT"), "sample 1 is 1e+29"),
        "page.MP3": (b"<html>404</html>", "unsupported"),
        "terabytes": (
            whole["RF64"][:28] + struct.pack("<Q", 4 << 40) + whole["RF64"][36:],
            "trunc",
        ),
        "long flac": (whole["FLAC"][:21] + b"\xff" * 5 + whole["FLAC"][26:], "too large"),
    }
    files = {name: data for name, (data, _) in bad.items()}
    files["loud"] = encoded(np.array([0, 1.5]), "WAV", "FLOAT")
    files["silent"] = encoded(np.zeros(220), "WAV")
    source = write_files(tmp_path / "in", files)
    store = pack("audio", source, tmp_path / "store", "--max-rejects", len(bad))
    store.assert_rejected({name: reason for name, (_, reason) in bad.items()})
    assert store.items["loud"].sound.tolist() == [0, 1.5]
    assert store.manifest["tallies"]["silent"] == 1


def test_resampling_keeps_pitch_and_length_and_removes_aliases(tmp_path):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)

    files = {
        "down": encoded(tone(440, 48000) + tone(15000, 48000), "WAV", "FLOAT", rate=48000),
        "up": encoded(tone(440, 8000), "WAV", "FLOAT", rate=8000),
    }
    source = write_files(tmp_path / "in", files)
    store = pack("audio", source, tmp_path / "store", "--sample-rate", 22050)
    assert store.manifest["sample_rate"] == 22050
    for name in files:
        error = store.items[name].sound - tone(440, 22050)
        assert np.abs(error[500:-500]).max() < 1e-4


@pytest.mark.parametrize("ranks", [None, 2])
def test_mixed_rates_are_listed(tmp_path, ranks):
    write_clips(tmp_path / "in" / "a", 3, rate=8000)
    write_clips(tmp_path / "in" / "b", 3, rate=44100)
    places = (tmp_path / "in", tmp_path / "store", "--shard-size", 3)
    text = refusal("audio", *places, ranks=ranks)
    assert "8000 Hz: 3 files, such as a/clip000.wav" in text
    assert "44100 Hz: 3 files, such as b/clip000.wav" in text
    assert len(pack("audio", *places, "--sample-rate", 8000).items) == 6


def true_sound(path):
    """Where libsndfile is wrong or refuses, the samples come from the format's definition."""
    data = path.read_bytes()
    if "24bit-4byte" in path.name:
        return ((np.frombuffer(data[44:], "<i4") << 8) / 2**31).reshape(-1, 2).mean(axis=1)
    return None if path.name.startswith(("cellar-22", "cellar-45")) else reference(data)


def rate_of(path):
    if path.suffix == ".flac":
        return int.from_bytes(path.read_bytes().partition(b"fLaC")[2][14:17]) >> 4
    return soundfile.info(path).samplerate


@needs_shared
def test_odd_files(tmp_path):
    suffixes = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"}
    paths = [path for path in (SHARED_DATA / "odd-files").iterdir() if path.suffix in suffixes]
    for path in paths:
        (tmp_path / str(rate_of(path))).mkdir(exist_ok=True)
        (tmp_path / str(rate_of(path)) / path.name).symlink_to(path)
    stores = [pack("audio", folder, f"{folder}.store") for folder in list(tmp_path.iterdir())]
    items = {name: item for store in stores for name, item in store.items.items()}
    rejected = {name: why for store in stores for name, why in store.rejected.items()}
    assert {name: why.split(":")[0] for name, why in rejected.items()} == {
        "scipy-test-44100Hz-le-1ch-4bytes-early-eof.wav": "truncated",
        "hound-waveformatex-ieeefloat-44100Hz-mono.wav": "out of range",
        "hound-waveformatextensible-ieeefloat-44100Hz-mono.wav": "out of range",
    }
    for path in (path for path in paths if path.name not in rejected):
        sound, expected = items[path.name].sound, true_sound(path)
        if expected is None:
            # These carry an MD5 of their samples, which the decoder checks.
            assert any(path.read_bytes()[26:42]) and sound.std() > 0.01
            continue
        tolerance = 6e-8 if path.suffix in (".wav", ".flac") else 1e-4
        np.testing.assert_allclose(sound, expected, rtol=0, atol=tolerance, err_msg=path.name)
