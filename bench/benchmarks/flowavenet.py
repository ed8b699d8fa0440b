"""FloWaveNet at the published size and crop, with a batch of 4 in micro-batches of 2."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from benchkit.ddp import Workload, compare_with_ddp
from benchkit.measure import BenchError, Context, Result, Steps, Training, lockstep
from lockstep.models.flowavenet import FloWaveNet
from scipy.io import wavfile
from torch import Tensor, nn
from torchaudio.functional import resample
from torchaudio.transforms import MelSpectrogram

FLAGS = ("--device", "--compile", "--blas")
SAMPLE_RATE = 22050
HOP = 256


def prepare_clip(path: Path, peak: float) -> tuple[Tensor, Tensor]:
    """Audio [1, samples] and its mel spectrogram, which the original computes ahead of training."""
    rate, samples = wavfile.read(path)  # Their scale does not matter, since the peak is set below.
    channels = torch.tensor(samples, dtype=torch.float32).view(len(samples), -1)
    audio = resample(channels.mean(1), rate, SAMPLE_RATE)
    audio = audio * (peak / audio.abs().max().clamp_min(1e-9))
    energy = MelSpectrogram(
        SAMPLE_RATE,
        n_fft=1024,
        hop_length=HOP,
        n_mels=80,
        f_min=125,
        f_max=7600,
        norm="slaney",
        mel_scale="slaney",
    )(audio)
    return audio.unsqueeze(0), ((20 * energy.clamp_min(1e-4).log10() + 80) / 100).clamp(0, 1)


def build_model(recipe: dict[str, Any]) -> FloWaveNet:
    options = recipe["networks"]["vocoder"]
    return FloWaveNet(**{name: value for name, value in options.items() if name != "type"})


def negative_likelihood(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    log_p, logdet = model(*batch)
    return -(log_p + logdet)


def build_workload(files: Sequence[Path], recipe: dict[str, Any]) -> Workload:
    data, phase = recipe["data"]["speech"], recipe["phases"][0]
    frames = data["crop"] // HOP
    clips = [prepare_clip(path, data["peak"]) for path in files]
    clips = [(audio, mel) for audio, mel in clips if mel.shape[1] > frames]

    def crop() -> tuple[Tensor, Tensor]:
        audio, mel = clips[int(torch.randint(len(clips), ()))]
        start = int(torch.randint(mel.shape[1] - frames, ()))
        return audio.narrow(1, start * HOP, frames * HOP), mel.narrow(1, start, frames)

    def draw(count: int) -> list[Tensor]:
        crops = [crop() for _ in range(count)]
        return [torch.stack(parts) for parts in zip(*crops, strict=True)]

    model = build_model(recipe)
    model.initialize(*draw(recipe["run"]["micro_batch"]))
    # Freezing unused parameters is faster than having DDP look for them at every step.
    for parameter in model.unused_parameters():
        parameter.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=phase["optimizer"]["lr"], fused=True)
    return Workload(model, optimizer, draw, negative_likelihood, phase["clip_norm"])


def compare_recipe(
    context: Context, recipe: str, settings: Sequence[str], steps: Steps, rounds: int
) -> Result:
    speech, store = context.folder("speech"), context.work / "speech"
    files = sorted(speech.rglob("*.wav"))
    if not files:
        raise BenchError(f"{speech} holds no .wav file; give --data DIR, with speech in DIR/speech")
    lockstep("pack", "audio", speech, store, "--sample-rate", SAMPLE_RATE)
    ours = Training(context, recipe, [f"data.speech.store={store}", *settings], steps)
    return compare_with_ddp(context, ours, functools.partial(build_workload, files), rounds)


def run(context: Context) -> Result:
    # Two steps of warm-up, since DDP rebuilds its buckets in the second.
    settings = ["run.batch=4", "run.micro_batch=2"]
    return compare_recipe(context, "flowavenet", settings, Steps(warm_up=2, timed=1), rounds=2)
