"""Speech, and a FloWaveNet that takes milliseconds a step, for tests of the engine."""

import signal
import subprocess
import wave

import numpy as np
import pytest
from harness import command, lockstep, sets

TINY = """
extends = "flowavenet-small"
run = { steps = 6, batch = 4, micro_batch = 1, threads = 1 }
data.speech = { store = "store", crop = 1024, validation = 0.2 }
networks.vocoder = { blocks = 2, flows = 2, width = 8 }
checkpoint.every = 2
validation.every = 3
log.every = 1
"""


def make_speech(folder):
    """Fills a folder with wavs/, their store/, and tiny.toml."""
    (folder / "wavs").mkdir()
    random = np.random.default_rng(0)
    for number in range(10):
        t = np.arange(5000 + 333 * number) / 22050
        clip = 0.4 * np.sin(2 * np.pi * (110 + 20 * number) * t) + 0.05 * random.normal(size=len(t))
        with wave.open(str(folder / "wavs" / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 22050, 0, "NONE", ""))
            file.writeframes(np.floor(clip * 32768).astype("<i2").tobytes())
    lockstep("pack", "audio", folder / "wavs", folder / "store")
    (folder / "tiny.toml").write_text(TINY)
    return folder


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    return make_speech(tmp_path_factory.mktemp("speech"))


def train(recipe, run, *overrides, flags=(), **options):
    return lockstep("train", recipe, "--run", run, *sets(*overrides), *flags, **options)


def checkpoints(run):
    return [int(path.name[5:]) for path in sorted((run / "checkpoints").glob("step-*"))]


def newest(run):
    return max((run / "checkpoints").glob("step-*"))


def tensor_files(run):
    files = {path.name: path.read_bytes() for path in newest(run).glob("*.safetensors")}
    assert files
    return files


def all_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Running:
    """A run that would go on for ever, once it has made its first step."""

    def __init__(self, recipe, run, ranks=None):
        endless = sets("run.steps=1000000", "checkpoint.every=0", "validation.every=0")
        self.run = run
        self.words = command("train", recipe, "--run", run, *endless, ranks=ranks)

    def __enter__(self):
        self.process = subprocess.Popen(self.words, stderr=subprocess.PIPE, text=True)
        assert any(line.startswith("step ") for line in self.process.stderr)
        return self

    def wait(self):
        self.output = self.process.communicate(timeout=120)[1]
        return self.process.returncode

    def __exit__(self, *error):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            self.wait()
