"""Tiny stores with fields and masks, and a way to see what a run's injectors make of them."""

import json

import lockstep
import numpy as np
import pytest
import soundfile
from harness import lockstep as command
from PIL import Image
from torch import nn

TEXTS = ["ab", "<b>a&b</b>", "é b", "aab", "b", "語", "ba ab", "a"]
ALPHABET = "ab<>&/é 語"
CLIP_LENGTHS = [400 + 130 * number for number in range(8)]
TAGS = [["cat"], ["cat", "dog"], [], ["dog"]] * 2
SIDE = 16


def made_mask(number):
    mask = np.zeros((SIDE, SIDE), "u1")
    mask[2:10, 1 : 4 + number] = 1 + number % 2
    return mask


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """Has the stores `speech`, `pictures` and `masks`. A picture's red is 100 times its mask."""
    folder = tmp_path_factory.mktemp("tasks")
    for name in ("wav", "png", "drawn"):
        (folder / name).mkdir()
    draws = np.random.default_rng(0)
    for n, length in enumerate(CLIP_LENGTHS):
        soundfile.write(folder / f"wav/{n}.wav", draws.uniform(-0.5, 0.5, length), 8000)
        pixels = draws.integers(0, 256, (SIDE, SIDE, 3), "u1")
        pixels[..., 0], pixels[..., 2] = 100 * made_mask(n), 30 * n
        Image.fromarray(pixels).save(folder / f"png/{n}.png")
        Image.fromarray(made_mask(n)).save(folder / f"drawn/{n}.png")
    write_rows(
        folder / "wav.jsonl", ({"file_name": f"{n}.wav", "text": TEXTS[n]} for n in range(8))
    )
    fields = [{"kind": "xyz"[n % 3], "tags": TAGS[n], "score": n / 4} for n in range(8)]
    write_rows(folder / "png.jsonl", ({"file_name": f"{n}.png", **fields[n]} for n in range(8)))
    pack = ("wav", "speech", "--sample-rate", 8000, "--metadata", "wav.jsonl")
    command("pack", "audio", *pack, cwd=folder)
    command("pack", "images", "png", "pictures", "--metadata", "png.jsonl", cwd=folder)
    command("pack", "masks", "drawn", "masks", cwd=folder)
    return folder


def speech_table(tasks, **more):
    return {"store": tasks / "speech", "shuffle": False, "fields": {"text": "text"}, **more}


def picture_table(tasks, **more):
    fields = {"kind": "class", "tags": "classes", "score": "number"}
    return {"store": tasks / "pictures", "shuffle": False, "fields": fields, **more}


def watch(run, data, injectors, keys, losses=(), steps=1, micro_batch=8):
    """Trains a stand-in network, and returns the `keys` of each micro-batch in a second phase."""
    seen = []

    def look(*values):
        seen.append(dict(zip(keys, values, strict=True)))
        return 0

    idle = [
        {"type": "noise", "shape": [1], "out": "noise"},
        {"type": "generator", "generator": "net", "in": "noise", "out": "idle"},
    ]
    first = {
        "name": "p",
        "trains": ["net"],
        "optimizer": {"type": "sgd", "lr": 0},
        "injectors": [*injectors, *idle],
        "losses": [{"type": "direct", "key": "idle"}, *losses],
    }
    spy = {"type": "python", "function": look, "in": keys, "out": "unused"}
    tables = {
        "run": {"steps": steps, "batch": 8, "micro_batch": micro_batch, "device": "cpu"},
        "log": {"every": 1},
        "data": data,
        "phases": [first, {"name": "look", "injectors": [spy]}],
    }
    lockstep.train(tables, run, networks={"net": nn.Linear(1, 1)}, set={"run.threads": 1})
    return seen[-steps * 8 // micro_batch :]
