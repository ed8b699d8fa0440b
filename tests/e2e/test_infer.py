"""`infer` over stores and folders, on several ranks, across kills, and in windows."""

import os
import shutil
import subprocess
from pathlib import Path

import harness
import numpy as np
import pytest
import soundfile
import torch
from benchkit.cost import run_for_cost
from classifier import lockstep, pack_rows
from continuity import wait_for
from PIL import Image
from script_models import save_plainly
from torch import Tensor, nn

pytestmark = pytest.mark.usefixtures("in_empty_folder")

RECIPE = """
run = { steps = 1, batch = 1, micro_batch = 1, threads = 1 }
data.sound = { store = "nowhere", peak = 0.5, sample_rate = 8000 }
networks.net = { type = "torchscript", file = "net.pt" }
[shared.call]
type = "generator"
generator = "net"
[infer.filter]
inputs.sound.kind = "audio"
injectors = [{ use = "call", in = "sound", out = "audio" }]
outputs.audio.kind = "audio"
[infer.listen]
inputs.sound.kind = "audio"
injectors = [
  { use = "call", method = "frames", in = "sound", out = "frames" },
  { use = "call", method = "pool", in = "frames", out = "most" },
]
outputs = { frames.kind = "array", most = { kind = "array", combine = "max" } }
[infer.spell]
inputs.sound.kind = "audio"
injectors = [
  { use = "call", method = "frames", in = "sound", out = "frames" },
  { use = "call", method = "spell", in = "frames", out = "text" },
]
outputs.text.kind = "text"
[infer.look]
inputs.picture.kind = "image"
injectors = [{ use = "call", method = "enlarge", in = "picture", out = "large" }]
outputs.large.kind = "image"
outputs.mask = { kind = "mask", key = "large" }
outputs.logits = { kind = "array", key = "large" }
"""


class Local(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 9, padding=4)
        self.framer = nn.Conv1d(1, 5, 25, stride=20)  # Unpadded, as wav2vec2's is.
        self.enlarger = nn.Sequential(nn.Conv2d(3, 12, 5, padding=2), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        return self.filter(x)

    @torch.jit.export
    def frames(self, x: Tensor) -> Tensor:
        return self.framer(x).transpose(1, 2)

    @torch.jit.export
    def pool(self, frames: Tensor) -> Tensor:
        return frames.amax(1)

    @torch.jit.export
    def spell(self, frames: Tensor) -> list[str]:
        numbers: list[int] = frames[0].argmax(1).tolist()
        return ["RIFF" + "".join([str(number) for number in numbers])]

    @torch.jit.export
    def enlarge(self, x: Tensor) -> Tensor:
        return (4 * self.enlarger(x)).sigmoid()


@pytest.fixture
def local(in_empty_folder):
    torch.manual_seed(0)
    net = Local()
    save_plainly(net, "net.pt")
    Path("local.toml").write_text(RECIPE)
    return net.requires_grad_(False)


def write_noise(file, samples, rate=8000, seed=0):
    Path(file).parent.mkdir(exist_ok=True)
    noise = np.random.default_rng(seed).integers(-9000, 9000, samples, dtype="i2")
    noise[-5] = 30000  # Only the last window holds the peak.
    soundfile.write(file, noise, rate)


def results(out):
    """The bytes of every file but the journal's, hidden ones included."""
    files = (file for file in Path(out).rglob("*") if file.is_file())
    return {str(f.relative_to(out)): f.read_bytes() for f in files if ".lockstep" not in f.parts}


def inodes(out):
    return {file.name: file.stat().st_ino for file in Path(out).glob("*/[!.]*.npy")}


def test_a_killed_job_over_a_store_does_only_the_rest_on_other_ranks(classifier):
    lockstep("train recipe.toml --run run")
    pack_rows("test", count=1500)
    lockstep("infer run --input x=test --out whole")
    expected = results("whole")
    assert len(expected) == 1500

    words = harness.command("infer", "run", "--input", "x=test", "--out", "out")
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as job:
        wait_for(lambda: len(inodes("out")) > 10, "the first results", pause=0.001)
        job.kill()
    before = inodes("out")
    torn = Path("out/scores/3.npy")
    torn.write_bytes(torn.read_bytes()[:-4] + bytes(4))
    said = lockstep("infer run --input x=test --out out", ranks=3).stderr
    assert f"{len(before) - 1} of 1500 are done already" in said
    assert results("out") == expected
    assert [name for name, inode in inodes("out").items() if before.get(name, inode) != inode] == [
        torn.name
    ]


def test_results_of_other_weights_or_inputs_are_never_kept(classifier):
    lockstep("train recipe.toml --run run", "checkpoint.every=30")
    Path("in").mkdir()
    for name in "abc":
        np.save(f"in/{name}", np.full(16, ord(name) / 99, "f4"))
    # The output folder lies inside the input's, and its results are no inputs.
    command = "--input x=in --out in/out"
    lockstep(f"infer run@30 {command}")
    early = results("in/out")
    assert "All 3 result(s)" in lockstep(f"infer run@30 {command}").stderr

    time = Path("in/a.npy").stat().st_mtime_ns
    shutil.copy("in/b.npy", "in/a.npy")
    os.utime("in/a.npy", ns=(time, time))
    assert "2 of 3 are done" in lockstep(f"infer run@30 {command}").stderr
    assert results("in/out") == {**early, "scores/a.npy": early["scores/b.npy"]}

    Path("in/b.npy").write_bytes(b"damaged")
    said = lockstep(f"infer run {command}", ranks=2, code=2).stderr
    assert "in/b.npy" in said and "1 of 3 failed" in said
    late = results("in/out")
    assert set(late) == {"scores/a.npy", "scores/c.npy"}
    assert not set(late.values()) & set(early.values())
    assert Path("in/out/.lockstep/stale/scores/b.npy").read_bytes() == early["scores/b.npy"]
    assert "holds 1 result(s)" in lockstep("infer run@30 --input x=in/a.npy --out in/out").stderr


def test_audio_in_windows_is_the_whole_pass_from_files_and_stores(local):
    write_noise("in/long.flac", 20_011, rate=11025)
    write_noise("in/sub/short.wav", 500, rate=11025)
    lockstep("pack audio in store --sample-rate 11025")
    lockstep("infer local.toml filter --input sound=in --out whole")
    lockstep("infer local.toml filter --input sound=store --out stored")
    assert results("stored") == results("whole")
    for source in ("in", "store"):
        lockstep(f"infer local.toml filter --input sound={source} --out {source}.out --window 0.1s")
        for name in ("audio/long.wav", "audio/sub/short.wav"):
            ours, rate = soundfile.read(f"{source}.out/{name}")
            assert rate == 8000
            np.testing.assert_allclose(ours, soundfile.read(f"whole/{name}")[0], atol=1e-6)


def test_frames_fixed_sizes_and_text_in_windows(local):
    write_noise("a.wav", 9_013)
    sound = torch.tensor(soundfile.read("a.wav", dtype="float32")[0]).view(1, 1, -1)
    frames = local.frames(sound * (0.5 / sound.max()))
    listen = "infer local.toml listen --input sound=a.wav --out out --window 1000"
    assert "--align" in lockstep(listen, code=2).stderr
    lockstep(f"{listen} --align 20")
    np.testing.assert_allclose(np.load("out/frames/a.npy"), frames[0], atol=1e-6)
    np.testing.assert_allclose(np.load("out/most/a.npy"), local.pool(frames)[0], atol=1e-6)
    fixed = "infer.listen.outputs.again={kind='array',key='most'}"
    assert "combine" in lockstep(f"{listen} --align 20", fixed, code=2).stderr

    spell = "infer local.toml spell --input sound=a.wav --out out"
    assert "join" in lockstep(f"{spell} --window 1000", code=2).stderr
    for words in ("", "--window 1000 --align 20 --set infer.spell.window.join=frames"):
        assert "Wrote" in lockstep(f"{spell} {words}").stderr
        assert Path("out/text/a.txt").read_text() == local.spell(frames)[0] + "\n"
    Path("out/text/a.txt").write_text("corrected by hand")
    assert "not replaced" in lockstep(spell, code=2).stderr


def test_pictures_and_masks_in_windows_are_the_whole_pass(local):
    Path("in").mkdir()
    random = np.random.default_rng(0)
    sizes = {"large": (75, 53), "wide": (20, 90), "small": (9, 9)}
    pictures = {name: random.integers(0, 256, (*size, 3), "u1") for name, size in sizes.items()}
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(f"in/{name}.png")
    lockstep("infer local.toml look --input picture=in --out out --window 32")
    for name, pixels in pictures.items():
        whole = local.enlarge(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0]
        logits = np.load(f"out/logits/{name}.npy")
        np.testing.assert_allclose(logits, whole, atol=1e-5)
        np.testing.assert_array_equal(Image.open(f"out/mask/{name}.png"), logits.argmax(0))
        drawn = np.array(Image.open(f"out/large/{name}.png")).transpose(2, 0, 1)
        np.testing.assert_allclose(drawn, 255 * logits, atol=0.501)


def test_ten_minutes_in_windows_need_the_memory_of_one(local):
    peaks = {}
    for minutes in (1, 10):
        write_noise("a.wav", minutes * 60 * 24000, rate=24000)
        words = "infer local.toml filter --input sound=a.wav --out out --window 10s"
        command = harness.command(*words.split(), "--set", "data.sound.sample_rate=22050")
        code, output, cost = run_for_cost(command)
        assert code == 0, output
        peaks[minutes] = cost.peak_memory
        assert soundfile.info("out/audio/a.wav").frames == minutes * 60 * 22050
    print(f"peak memory by minutes: {peaks}")
    assert peaks[10] <= 1.2 * peaks[1]
    # LibTorch's own memory must not hide a copy of the file, which has 29 MB.
    assert peaks[10] - peaks[1] < 12e6
