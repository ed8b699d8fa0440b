"""Speech, as random crops of 15,872 samples."""

import random
from pathlib import Path

import soundfile
import torch
from benchkit.loaders import Pipeline, compare_loaders
from benchkit.measure import BenchError, Context, Result
from benchkit.recipes import packed
from torch import Tensor

CROP = 15872


def seeking(path: Path) -> Tensor:
    with soundfile.SoundFile(path) as file:
        file.seek(random.randint(0, file.frames - CROP))
        return torch.from_numpy(file.read(CROP, dtype="float32")).unsqueeze(0)


def reading_whole(path: Path) -> Tensor:
    samples, _ = soundfile.read(path, dtype="float32")
    start = random.randint(0, len(samples) - CROP)
    return torch.from_numpy(samples[start : start + CROP]).unsqueeze(0)


def run(context: Context) -> Result:
    speech = context.folder("speech")
    found = {path: soundfile.info(path) for path in sorted(speech.rglob("*.wav"))}
    files = [path for path, info in found.items() if info.frames >= CROP]
    if not files or any(info.channels != 1 for info in found.values()):
        raise BenchError(f"{speech} must hold mono .wav files of at least {CROP} samples")
    store = packed(context, "audio", "speech")
    peers = {
        "DataLoader that seeks with soundfile": [Pipeline(seeking)],
        "DataLoader that reads whole files": [Pipeline(reading_whole)],
    }
    return compare_loaders(context, store, [f"crop={CROP}"], files, 64, peers)
