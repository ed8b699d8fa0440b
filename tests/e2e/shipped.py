"""Every shipped recipe and example, shrunk to milliseconds a step, with made-up data for each."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import CONFIGS, ROOT, lockstep, sets
from PIL import Image
from torch import nn
from vocoder import make_speech

STEPS = 4
COMMON = (f"run.steps={STEPS}", "run.batch=8", "run.micro_batch=2", "run.threads=1", "log.every=1")
EXAMPLES = ROOT / "examples"


@dataclass(frozen=True)
class Job:
    recipe: Path
    settings: tuple
    infer: tuple  # The arguments of `infer`, less the run and --out.
    draws_on_device: bool = False  # Its noise is then not the CPU's, so its losses are not either.


def make_data(folder):
    make_speech(folder)
    random = np.random.default_rng(0)
    for number in range(12):
        file = folder / "pictures" / "ab"[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(40, 44, 3), dtype="u1")).save(file)
    lockstep("pack", "images", folder / "pictures", folder / "photos", "--labels", "folders")
    np.save(folder / "labels.npy", np.arange(40) % 4)
    digits, maps = random.integers(256, size=(40, 28, 28), dtype="u1"), random.random((40, 30, 30))
    for name, array in (("digits", digits), ("maps", maps.astype("f4"))):
        np.save(folder / f"{name}.npy", array)
        labels = ("--labels", folder / "labels.npy") if name == "digits" else ()
        lockstep("pack", "arrays", folder / f"{name}.npy", folder / name, *labels)
    np.save(folder / "digit.npy", digits[0])


def make_modules(folder):
    torch.manual_seed(0)
    for name, channels in (("grey", 1), ("colour", 3)):
        layers = [nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1)]
        module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 10))
        torch.jit.script(module).save(folder / f"{name}.pt")
    script = EXAMPLES / "hifigan" / "hifigan.py"
    environment = {"PYTHONPATH": f"{ROOT / 'python'}"}
    subprocess.run(
        [sys.executable, script, "--small", "--out", folder], check=True, env=environment
    )


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """Each recipe's job, by name."""
    folder = tmp_path_factory.mktemp("shipped")
    make_data(folder)
    make_modules(folder)
    clip = ("--input", f"speech={folder}/wavs/0.wav")
    picture, digit = f"{folder}/pictures/a/0.png", ("--input", f"image={folder}/digit.npy")
    speech = f"data.speech={{store='{folder}/store', crop=1024, validation=0.2}}"
    photos, digits, maps = (
        f"data.image={{store='{folder}/{name}', validation=0.2}}"
        for name in ("photos", "digits", "maps")
    )
    vocoder = (speech, "networks.vocoder={blocks=2, flows=2, width=8, split_every=1}")
    style = (
        *(
            f"data.{key}={{store='{folder}/photos', validation=0.2}}"
            for key in ("content", "style")
        ),
        "shared.pictures.resize=[32, 32]",
        "shared.pictures.crop=32",
        "shared.shape.channels=4",
        "networks.features.weights=random",
        "samples.grid.count=2",
    )
    pair = ("--input", f"content={picture}", "--input", f"style={picture}")
    denoiser = ("networks.denoiser={width=16, depth=1, heads=2}", "samples.grid.count=2")
    denoiser += ("samples.grid.injectors.grid.steps=2", "infer.sample.injectors.sample.steps=2")
    gan = (photos, "data.image.crop=16", "shared.adversarial.after=1", "samples.comparison.count=2")
    gan += ("networks.generator={channels=4, blocks=1}", "networks.discriminator={channels=4}")
    prior = sets(*COMMON, digits, *denoiser, "run.device=cpu")
    lockstep("train", "diffusion-small", "--run", folder / "prior", *prior)

    shipped = {
        "flowavenet": (vocoder, clip),
        "flowavenet-small": (vocoder, clip),
        "aesfa": (style, pair),
        "aesfa-small": (style, pair),
        "diffusion": ((maps, *denoiser), (), True),
        "diffusion-small": ((digits, *denoiser), (), True),
        "distill": ((f"networks.prior.weights={folder}/prior",), (), True),
        "srgan": (gan, ("--input", f"image={picture}")),
        "srgan-small": (gan, ("--input", f"image={picture}")),
        "hyper-mlp": ((digits,), digit),
        "torchscript": ((digits, f"networks.classifier.file={folder}/grey.pt"), digit),
    }
    found = {name: Job(CONFIGS / f"{name}.toml", *rest) for name, rest in shipped.items()}
    files = (f"networks.{name}.file={folder}/{name}.pt" for name in ("generator", "discriminator"))
    found["hifigan"] = Job(EXAMPLES / "hifigan" / "recipe.toml", (speech, *files), clip)
    resnet = (
        photos,
        "data.image={resize=32, crop=32}",
        f"networks.classifier.file={folder}/colour.pt",
    )
    found["resnet"] = Job(
        EXAMPLES / "resnet" / "recipe.toml", resnet, ("--input", f"image={picture}")
    )
    return found


NAMES = sorted(file.stem for file in CONFIGS.glob("*.toml")) + ["hifigan", "resnet"]
# A small recipe runs the code of the one that it extends.
FAMILIES = [name for name in NAMES if not name.endswith("-small")]
