"""Several channels against soundfile, and the containers that ffmpeg decodes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from harness import lockstep
from lockstep import StoreDataset
from packing import pack, write_files

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
FFMPEG = shutil.which("ffmpeg", path=PATH)
RATE = 48000
TONES = np.rint(9000 * np.sin(np.arange(RATE)[:, None] * [0.05, 0.08])) / 32768


def test_channels_are_kept_copied_or_rejected(tmp_path):
    (source := tmp_path / "in").mkdir()
    files = {"a.wav": TONES, "b.flac": TONES[::-1], "mono.wav": TONES[:, :1]}
    for name, frames in (files | {"four.wav": np.c_[TONES, TONES]}).items():
        soundfile.write(source / name, np.int16(frames * 32768), RATE)
    store = pack("audio", source, tmp_path / "store", "--channels", 2)
    store.assert_rejected({"four.wav": "it has 4, but 2 are wanted"})
    data = StoreDataset(store.folder)
    for name, frames in files.items():
        assert store.items[name].encoding == "int16"
        np.testing.assert_array_equal(
            data[data.index(name)][0], np.broadcast_to(frames.T, (2, RATE))
        )
    lockstep("inspect", store.folder, "--item", "a.wav", "--out", tmp_path / "a.wav")
    np.testing.assert_array_equal(soundfile.read(tmp_path / "a.wav")[0], TONES)
    report = json.loads(lockstep("inspect", store.folder, "--json").stdout)
    assert (report["channels"], report["seconds"]) == (2, 3)

    slow = pack("audio", source, tmp_path / "slow", "--channels", 2, "--sample-rate", RATE // 3)
    found = slow.items["a.wav"].array.T
    np.testing.assert_allclose(found[200:-200], TONES[::3][200:-200], atol=1e-4)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The tones in each container, made by one run of ffmpeg."""
    if FFMPEG is None:
        pytest.skip("needs ffmpeg")
    folder = tmp_path_factory.mktemp("containers")
    soundfile.write(folder / "tones", np.int16(TONES * 32768), RATE, format="WAV")
    outputs = {
        "video.mp4": "-map 1 -map 0 -c:v mpeg4 -movflags faststart",
        "mute.mp4": "-map 1 -c:v mpeg4",
        "exact.m4a": "-map 0 -c:a alac",
        "parts.mov": "-map 0 -c:a alac -frag_duration 200000",
        "exact.mkv": "-map 1 -map 0 -c:v mpeg4 -c:a flac",
        "live.webm": "-map 0 -live 1",
        "exact.avi": "-map 0 -c:a pcm_s16le",
        "exact.caf": "-map 0",
        "plain.aac": "-map 0",
    }
    inputs = ["-i", "tones", "-f", "lavfi", "-i", "color=s=16x16:d=1"]
    words = [word for name, how in outputs.items() for word in (*how.split(), name)]
    subprocess.run([FFMPEG, "-v", "error", *inputs, *words], cwd=folder, check=True)
    return {name: (folder / name).read_bytes() for name in outputs}


def test_containers_give_their_sound_whatever_their_names(made, tmp_path):
    names = ["-version.m4a", "concat:exact.m4a|exact.m4a", "pipe:0", "$(touch x) %03d.m4a"]
    source = write_files(tmp_path / "in", made | dict.fromkeys(names, made["exact.m4a"]))
    store = pack("audio", ".", tmp_path / "store", "--channels", 2, env={"PATH": PATH}, cwd=source)
    store.assert_rejected({"mute.mp4": "it has no sound track"})
    for name in [*names, "parts.mov", *(name for name in made if name.startswith("exact"))]:
        np.testing.assert_array_equal(store.items[name].array.T / 32768, TONES, name)
    for name, delay in {"video.mp4": 0, "live.webm": 0, "plain.aac": 1024}.items():
        found = store.items[name].array.T[delay:]
        assert 0 <= len(found) - RATE < 1024, name
        assert np.abs(found[:RATE] - TONES).mean() < 0.01, name


def test_cut_damaged_and_disguised_containers_are_rejected(made, tmp_path):
    files = {f"cut {name}": data[: len(data) * 2 // 3] for name, data in made.items()}
    for name in ("video.mp4", "exact.avi", "live.webm", "parts.mov"):
        data, third = made[name], len(made[name]) // 3
        files[f"damaged {name}"] = data[:third] + bytes(third) + data[2 * third :]
    reasons = {name: name.split()[0].replace("cut", "truncated") for name in files}
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nwhole.m4a\n#EXT-X-ENDLIST\n"
    files["playlist.m4a"], reasons["playlist.m4a"] = playlist, "unsupported"
    files["list.mp4"] = b"\0\0\0\x0cftypisom\nffconcat version 1.0\nfile whole.m4a\n"
    reasons["list.mp4"] = "ffmpeg says"
    source = write_files(tmp_path / "in", files | {"whole.m4a": made["exact.m4a"]})
    store = pack("audio", source, tmp_path / "store", "--max-rejects", 50, env={"PATH": PATH})
    store.assert_rejected(reasons)
    assert not any("@ 0x" in reason for reason in store.rejected.values())


def with_ffmpeg(tmp_path, script):
    """A clip and an M4A file, and an environment whose only program is this stand-in."""
    source = write_files(tmp_path / "in", {"b.m4a": b"\0\0\0\x0cftypM4A "})
    soundfile.write(source / "a.wav", TONES, RATE)
    if script:
        write_files(tmp_path / "bin", {"ffmpeg": f"#!/bin/sh\n{script}\n".encode()})
        (tmp_path / "bin" / "ffmpeg").chmod(0o755)
    return source, {"PATH": str(tmp_path / "bin")}


def test_without_ffmpeg_a_container_is_rejected_by_name(tmp_path):
    source, env = with_ffmpeg(tmp_path, None)
    pack("audio", source, tmp_path / "store", env=env).assert_rejected({"b.m4a": "needs ffmpeg"})


def test_endless_output_is_cut_off(tmp_path):
    header = r".snd\0\0\0\30\377\377\377\377\0\0\0\6\0\0\273\200\0\0\0\1"
    source, env = with_ffmpeg(tmp_path, f"printf '{header}'; exec {shutil.which('cat')} /dev/zero")
    store = pack("audio", source, tmp_path / "store", "--max-item-size", "1MB", env=env)
    store.assert_rejected({"b.m4a": "too large"})


@pytest.mark.parametrize(
    ("script", "message"), [("exit 127", "does not work"), ("kill $$", "stopped")]
)
def test_a_failing_ffmpeg_is_not_blamed_on_the_file(tmp_path, script, message):
    source, env = with_ffmpeg(tmp_path, script)
    assert message in lockstep("pack", "audio", source, tmp_path / "store", env=env, code=1).stderr
