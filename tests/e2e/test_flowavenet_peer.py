"""lockstep's FloWaveNet against the plain PyTorch one, which is also the benchmarks' peer."""

import json

import numpy as np
import pytest
import soundfile
import torch
from benchmarks.flowavenet import negative_likelihood, prepare_clip
from harness import CONFIGS, lockstep, metrics, sets
from lockstep.models.flowavenet import FloWaveNet
from safetensors.torch import load_file, save_file

CROP = 4096
SMALL = {"blocks": 4, "flows": 4, "width": 32, "split_every": 0}
ODD = {
    "blocks": 3,
    "flows": 3,
    "layers": 3,
    "width": 10,
    "split_every": 1,
    "affine": False,
    "upsample": [4, 1, 64],
}


def write_clip(path, length, seed):
    time = np.arange(length) / 22050
    noise = np.random.default_rng(seed).normal(0, 0.02, length)
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, 0.4 * np.sin(2 * np.pi * 200 * (1 + seed) * time) + noise, 22050)


def test_the_published_size_has_the_originals_parameters():
    with torch.device("meta"):
        model = FloWaveNet()
    assert len(model.state_dict()) == 2307
    assert sum(parameter.numel() for parameter in model.parameters()) == 182_644_788
    assert len(model.unused_parameters()) == 147


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Stores of training clips, and of one held-out clip that is exactly a crop long."""
    folder = tmp_path_factory.mktemp("data")
    for seed in range(4):
        write_clip(folder / "train" / f"{seed}.wav", 3 * CROP, seed)
    write_clip(folder / "held" / "clip.wav", CROP, seed=4)
    for name in ("train", "held"):
        lockstep("pack", "audio", folder / name, folder / f"{name}-store")
    return folder


@pytest.mark.parametrize("options", [SMALL, ODD], ids=["small", "odd"])
@torch.no_grad()
def test_an_export_loads_strictly_and_gives_the_same_loss_and_audio(tmp_path, data, options):
    torch.manual_seed(0)
    model = FloWaveNet(**options)
    for parameter in model.parameters():  # Heads of zero would hide the WaveNets.
        parameter += 0.1 * torch.randn_like(parameter)
    for stage in model.upsample_conv[::2]:  # As they start, they pass on little of the mel.
        stage.weight_g.fill_((stage.weight_v.numel() / 2) ** 0.5)
    run, start, end = tmp_path / "run", tmp_path / "start.safetensors", tmp_path / "end.safetensors"
    save_file(model.state_dict(), start)
    settings = sets(
        f"data.speech.store={data / 'train-store'}",
        f"data.speech.validation={data / 'held-store'}",
        f"networks.vocoder.weights={start}",
        "run.steps=2",
        "run.batch=2",
        "run.micro_batch=1",
        "validation.every=2",
        *(f"networks.vocoder.{key}={json.dumps(value)}" for key, value in options.items()),
    )
    lockstep("train", CONFIGS / "flowavenet-small.toml", "--run", run, *settings)
    lockstep("export", run, "--network", "vocoder", "--out", end)

    model.load_state_dict(load_file(end), strict=True)
    audio, mel = (part[None] for part in prepare_clip(data / "held" / "clip.wav", peak=0.999))
    loss = negative_likelihood(model, [audio, mel]).item()
    assert loss == pytest.approx(metrics(run, "validation")[-1]["validation/loss"], abs=1e-5)
    assert abs(negative_likelihood(model, [audio, 1 - mel]).item() - loss) > 1e-4

    np.save(tmp_path / "mel.npy", mel[0].numpy())
    silent = 'infer.vocode.injectors.audio.in=["mel", 0.0]'  # A temperature of 0.
    inputs = ["--input", f"mel={tmp_path / 'mel.npy'}"]
    lockstep("infer", run, "vocode", *inputs, "--out", tmp_path / "out", *sets(silent))
    written, _ = soundfile.read(tmp_path / "out" / "audio" / "mel.wav")
    np.testing.assert_allclose(written, model.synthesize(mel, temperature=0)[0, 0], atol=1e-4)
