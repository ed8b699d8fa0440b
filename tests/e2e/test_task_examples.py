"""The recogniser, the segmenter and the tagger of examples/, prepared as their READMEs say."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import lockstep
import pytest
import torch
from harness import BINARY, ROOT, SHARED_DATA, metrics, needs_shared, sets
from harness import lockstep as command
from own_code import saved_bytes


def prepare(name, folder):
    """Runs the README's commands up to its first `check`, and returns the example's copy."""
    example = shutil.copytree(ROOT / "examples" / name, folder / "examples" / name)
    script = re.search(r"(?s)```sh\n(.*?)lockstep check", (example / "README.md").read_text())[1]
    path = f"{BINARY.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True)
    return example


def train(recipe, run, **settings):
    lockstep.train(recipe, run, set={"run.threads": 1, "run.device": "cpu", **settings})
    return metrics(run, "validation")[-1]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return prepare("shapes", tmp_path_factory.mktemp("shapes"))


# Calling everything background has an mIoU near 0.2, and guessing tags has a mAP near 0.5.
@pytest.mark.parametrize(
    ("name", "metric", "least"), [("segment", "miou", 0.8), ("tag", "map", 0.9)]
)
def test_shapes_are_learnt(shapes, tmp_path, name, metric, least):
    assert train(shapes / f"{name}.toml", tmp_path)[f"validation/{metric}"] > least


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    (folder / "recordings").symlink_to(SHARED_DATA / "digits")
    return prepare("ctc", folder)


@pytest.fixture(scope="module")
def scripted(ctc):
    """The recipe with its network in TorchScript, which spares each rank the start of Python."""
    torch.manual_seed(0)
    sys.modules["ctc_model"] = module = type(sys)("ctc_model")
    vars(module).update(runpy.run_path(str(ctc / "model.py"), run_name="ctc_model"))
    torch.jit.script(module.Recogniser(40, 80, 16, width=8)).save(ctc / "model.pt")
    del sys.modules["ctc_model"]
    network = 'type = "torchscript"\nfile = "model.pt"\n'
    recipe = re.sub(r'type = "python"\n.*\n.*\n', network, (ctc / "recipe.toml").read_text())
    (ctc / "scripted.toml").write_text(recipe)
    return "train", ctc / "scripted.toml", *sets("run.device=cpu")


@needs_shared
def test_the_recogniser_begins_to_spell(ctc, tmp_path):
    three_epochs = {"run.steps": 253, "log.every": 253}
    last = train(ctc / "recipe.toml", tmp_path, **three_epochs)
    assert last["validation/cer"] < 0.6  # It is 1 until the first letters come.
    assert metrics(tmp_path, "train")[0]["padding"] < 0.05


@needs_shared
def test_without_buckets_half_of_a_batch_is_padding(scripted, tmp_path):
    plain = sets("data.speech.bucket_by_length=false", "run.steps=84", "log.every=84")
    command(*scripted, "--run", tmp_path, *plain)
    assert metrics(tmp_path, "train")[0]["padding"] == pytest.approx(0.49, abs=0.05)


@needs_shared
def test_the_recogniser_has_the_same_bits_on_one_two_and_three_ranks(scripted, tmp_path):
    exact = sets("run.exact=true", "run.micro_batch=8", "run.steps=6")
    results = []
    for ranks in (1, 2, 3):
        run = tmp_path / str(ranks)
        command(*scripted, "--run", run, *exact, ranks=ranks)
        (line,) = metrics(run, "train")
        results.append((saved_bytes(run), line["loss"], line["padding"]))
    assert "network.model.safetensors" in results[0][0]
    assert results[0] == results[1] == results[2]


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    """The example, with noisy stripes of ten widths in place of clothes."""
    folder = tmp_path_factory.mktemp("fashion")
    torch.manual_seed(0)
    for store, count in (("fashion", 640), ("fashion-test", 200)):
        labels = torch.arange(count) % 10
        stripes = torch.cos(torch.arange(28) * (labels[:, None] + 1) / 5)[:, :, None]
        pixels = 60 + 50 * stripes + 8 * torch.rand(count, 7, 7).kron(torch.full((4, 4), 15.0))
        items = ({"array": x, "label": int(y)} for x, y in zip(pixels.byte(), labels, strict=True))
        lockstep.pack(items, folder / "stores" / store, kind="arrays")
    return shutil.copytree(ROOT / "examples" / "fashion", folder / "examples" / "fashion")


def test_the_fashion_classifier_learns(fashion, tmp_path):
    assert (
        train(fashion / "classify.toml", tmp_path, **{"run.epochs": 6})["validation/accuracy"] > 0.9
    )


def test_the_contrastive_example_finds_its_partners(fashion, tmp_path):
    last = train(fashion / "contrast.toml", tmp_path, **{"run.batch": 128, "run.epochs": 5})
    assert (
        last["validation/found"] > 0.1 and last["validation/accuracy"] > 0.5
    )  # Chance is 0.01 and 0.1.
