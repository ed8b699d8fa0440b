"""Runs the commands of docs/tutorial.md as they stand."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
from harness import BINARY, LAUNCHER, ROOT, metrics
from PIL import Image
from safetensors import safe_open

TINTS = {"cat": (170, 80, 80), "dog": (80, 80, 170)}


def save_picture(random, kind, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = random.normal(TINTS[kind], 20, (*random.integers(40, 64, 2), 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)


def test_the_tutorial_goes_from_a_folder_to_an_export(tmp_path):
    random = np.random.default_rng(0)
    for kind in TINTS:
        for number in range(20):
            name = f"{number:03}.{'png' if number % 2 else 'jpg'}"
            save_picture(random, kind, tmp_path / "pictures" / kind / name)
    save_picture(random, "dog", tmp_path / "new.jpg")

    programs = {"lockstep": BINARY, "lockstep-run": LAUNCHER, "python": sys.executable}
    script = [f'{name}() {{ {shlex.quote(str(path))} "$@"; }}' for name, path in programs.items()]
    page = (ROOT / "docs" / "tutorial.md").read_text()
    script += re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    result = subprocess.run(
        ["bash", "-euc", "\n".join(script)],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr

    events = [line["event"] for line in metrics(tmp_path / "run", "event")]
    assert "resume" in events and events[-1] == "finish"
    last = metrics(tmp_path / "run", "validation")[-1]
    assert (last["step"], last["validation/accuracy"]) == (60, 1)
    assert np.load(tmp_path / "out" / "scores" / "new.npy").argmax() == list(TINTS).index("dog")
    with safe_open(tmp_path / "classifier.safetensors", "numpy") as export:
        assert re.findall(r"\w+", export.metadata()["labels.image"]) == list(TINTS)
    assert "All keys matched" in result.stdout
