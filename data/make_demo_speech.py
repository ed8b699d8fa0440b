#!/usr/bin/env python3
"""Makes a small set of speech-like clips, offline: glottal pulses and noise through formants."""

import argparse
import tempfile
import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

type Signal = NDArray[np.float64]

RATE = 22050
FRAME = 512
HOP = 128
# The first three formants of the vowels in heed, head, had, hod, hawed and who'd, in hertz.
VOWELS = [
    (270, 2290, 3010),
    (530, 1840, 2480),
    (660, 1720, 2410),
    (730, 1090, 2440),
    (570, 840, 2410),
    (300, 870, 2240),
]


def smooth(track: Signal, frames: int) -> Signal:
    window = np.hanning(frames + 2)[1:-1]
    return np.convolve(np.pad(track, frames // 2, "edge"), window / window.sum(), "valid")


def plan_syllables(random: np.random.Generator, frames: int) -> Signal:
    """For each frame: voicing, hiss, the hiss's centre, and three formants."""
    rows: list[tuple[float, ...]] = []
    while len(rows) < frames:
        vowel = VOWELS[random.integers(len(VOWELS))]
        centre = random.uniform(2500, 7000)
        if random.random() < 0.25:
            rows += [(0, 0, centre, *vowel)] * int(random.integers(8, 30))
        if random.random() < 0.6:
            rows += [(0, random.uniform(0.3, 1), centre, *vowel)] * int(random.integers(6, 18))
        rows += [(random.uniform(0.5, 1), 0, centre, *vowel)] * int(random.integers(18, 40))
    return np.stack([smooth(track, 9) for track in np.array(rows[:frames]).T], axis=1)


def shape_spectrum(source: Signal, response: NDArray[np.complex128]) -> Signal:
    """Filters each overlapping frame by its own row of `response`."""
    out = np.zeros(len(source) + FRAME)
    for index, row in enumerate(response):
        start = index * HOP
        frame = source[start : start + FRAME] * np.hanning(FRAME)
        out[start : start + 2 * FRAME] += np.fft.irfft(np.fft.rfft(frame, 2 * FRAME) * row)
    return out[: len(source)]


def resonance(centres: Signal, bandwidth: float) -> NDArray[np.complex128]:
    hertz = np.fft.rfftfreq(2 * FRAME, 1 / RATE)
    squares = centres[:, None].astype(np.complex128) ** 2
    return squares / (squares - hertz**2 + 1j * bandwidth * hertz)


def make_clip(random: np.random.Generator, seconds: float) -> Signal:
    frames = int(seconds * RATE / HOP)
    length = frames * HOP + FRAME
    voicing, hiss, centre, *formants = plan_syllables(random, frames).T
    melody = np.interp(np.arange(length), np.linspace(0, length, 9), random.uniform(0.8, 1.25, 9))
    cycles = np.cumsum(random.uniform(110, 210) * melody) / RATE
    pulses = np.diff(np.floor(cycles), prepend=0) + 0.003 * random.standard_normal(length)

    tract = voicing[:, None] * resonance(np.full(frames, 3600.0), 300)
    for formant, bandwidth in zip(formants, (90, 110, 170), strict=True):
        tract = tract * resonance(formant, bandwidth)
    voiced = shape_spectrum(pulses, tract)
    friction = resonance(centre, 2000) - resonance(centre / 2, 4000)
    hissed = shape_spectrum(random.standard_normal(length), hiss[:, None] * friction)
    clip = voiced / np.abs(voiced).max() + 0.01 * hissed + 0.002 * random.standard_normal(length)
    return 0.9 * clip / np.abs(clip).max()


def write_clips(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        random = np.random.default_rng(number)
        samples = make_clip(random, random.uniform(2, 4))
        with wave.open(str(folder / f"clip-{number:02}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.round(samples * 32767).astype("<i2").tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder to create")
    parser.add_argument("--clips", type=int, default=32)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")

    # The folder is renamed at the end, so that an interrupted run leaves no half-made set.
    parent = arguments.folder.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".making-", dir=parent) as aside:
        write_clips(Path(aside, "clips"), arguments.clips)
        Path(aside, "clips").rename(arguments.folder)


if __name__ == "__main__":
    main()
