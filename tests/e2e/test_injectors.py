"""Injectors inside the real engine."""

import wave

import numpy as np
import pytest
from harness import lockstep, metrics, sets

RECIPE = """
[run]
steps = 4
batch = 12
micro_batch = 3

[data.speech]
store = "store"
crop = 2048

[networks.net]
type = "srgan_generator"
scale = 1
doublings = 0
channels = 2
blocks = 0

[log]
every = 1

[[phases]]
name = "p"
trains = ["net"]
optimizer = { type = "adam", lr = 1e-3 }
injectors = [
  { type = "noise", out = "image", shape = [3, 12, 12] },
  { type = "generator", generator = "net", in = "image", out = "trained" },
  { type = "add_noise", in = "image", out = "noisy" },
  { type = "margin_removal", in = "image", out = "inner", margin = 3, random_shift_max = 3 },
  { type = "random_shift", in = "image", out = "shifted", max_shift = 4 },
  { type = "random_crop", in = "image", out = "square", dim_out = 4 },
  { type = "mix_and_label", in = ["image", "noisy"], out = "mixed", out_labels = "source" },
  { type = "stylegan2_noise", out = "styles", latent_dim = 8, mix_probability = 0.5 },
  { type = "random_audio_crop", in = "speech", out = "clip", crop_size = 64 },
  { type = "for_each", in = "image", out = "planes", injector = { type = "add_noise" } },
  { type = "step_interleave", subinjectors = [
    { type = "add_noise", in = "image", out = "turns" },
    { type = "random_shift", in = "image", out = "turns", max_shift = 2 },
  ] },
  { type = "mel_spectrogram", in = "speech", out = "mel" },
  { type = "frequency_bin_normalize", in = "mel", out = "standard" },
  { type = "frequency_bin_denormalize", in = "standard", out = "restored", stats_of = "standard" },
]
"""
DRAWN = [
    "image",
    "noisy",
    "inner",
    "shifted",
    "square",
    "mixed",
    "styles",
    "clip",
    "planes",
    "turns",
    "standard",
]
LOGGED = [*DRAWN, "mel", "restored"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("injectors")
    (folder / "clips").mkdir()
    random = np.random.default_rng(0)
    for index in range(8):
        with wave.open(str(folder / "clips" / f"{index}.wav"), "wb") as clip:
            clip.setparams((1, 2, 22050, 0, "NONE", ""))
            clip.writeframes(random.integers(-300, 300, 8000).astype("<i2").tobytes())
    lockstep("pack", "audio", folder / "clips", folder / "store")
    losses = ['{ type = "direct", key = "trained" }']
    losses += [f'{{ type = "direct", key = "{key}", weight = 0 }}' for key in LOGGED]
    (folder / "recipe.toml").write_text(f"{RECIPE}losses = [{', '.join(losses)}]\n")
    return folder / "recipe.toml"


def means(run):
    """For each key, its mean over the global batch at every step."""
    return {key: [line[f"p/loss/{key}"] for line in metrics(run, "train")] for key in LOGGED}


@pytest.fixture(scope="module")
def alone(recipe):
    lockstep("train", recipe, "--run", recipe.parent / "alone")
    return means(recipe.parent / "alone")


def test_draws_depend_on_neither_the_ranks_nor_a_resume(recipe, alone, tmp_path):
    run = tmp_path / "run"
    lockstep("train", recipe, "--run", run, "--stop-at", 2, ranks=2, code=75)
    lockstep("train", recipe, "--run", run, ranks=3)
    for key, values in means(run).items():
        assert values == pytest.approx(alone[key], rel=1e-6, abs=1e-9), key


def test_draws_change_with_the_step_and_the_seed(recipe, alone, tmp_path):
    lockstep("train", recipe, "--run", tmp_path / "run", *sets("run.seed=2"))
    reseeded = means(tmp_path / "run")
    for key in DRAWN:
        assert len({*alone[key], *reseeded[key]}) == 8, key


def test_statistics_come_from_the_store(alone):
    assert max(alone["mel"]) < -3
    assert alone["standard"] == pytest.approx([0] * 4, abs=0.1)
    assert alone["restored"] == pytest.approx(alone["mel"], rel=1e-5)
