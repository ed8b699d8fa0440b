"""What earlier releases wrote still opens. tests/fixtures/README.md describes the files."""

import json
import shutil
from pathlib import Path

import classifier
import numpy as np
import pytest
import soundfile
import torch
from harness import ROOT, lockstep, metrics, sets
from lockstep import StoreDataset, load_export, read_export_info
from safetensors.torch import load_file

FIXTURES = ROOT / "tests" / "fixtures"
CHECKPOINT = "run/checkpoints/step-000000003"


@pytest.fixture(params=sorted(folder.name for folder in FIXTURES.glob("version-*")))
def old(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "old")


def moved_stores(old):
    return sets(*(f"data.{kind}.store={old / kind}" for kind in ("audio", "images")))


def assert_finished_as_that_release_did(old, run):
    """The same samples and crops, and the optimisers' and the average's state, must all hold."""
    files = list((old / "finished").iterdir())
    assert len(files) == 3
    for file in files:
        found = load_file(run / "checkpoints" / "step-000000006" / file.name)
        torch.testing.assert_close(found, load_file(file), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["audio", "images", "arrays"])
def test_a_store_verifies_and_gives_its_items(old, kind):
    items = {k.partition("/")[2]: v for k, v in np.load(old / "items.npz").items() if kind in k}
    last = max(items)
    flags = ["--verify", "--json", "--item", last, "--out", old / "item.npy"]
    report = json.loads(lockstep("inspect", old / kind, *flags).stdout)
    assert report["identity"] == json.loads((old / kind / "manifest.json").read_text())["identity"]
    np.testing.assert_array_equal(np.load(old / "item.npy"), items[last], strict=True)

    store = StoreDataset(old / kind)
    assert len(store) == report["items"] == len(items)
    for name, expected in items.items():
        found = store[store.index(name)][0]
        if kind == "images":
            found = (255 * found).round().permute(1, 2, 0)
        np.testing.assert_array_equal(found.squeeze(0), expected)


@pytest.mark.parametrize("path", ["run", "run@best", CHECKPOINT])
def test_a_run_and_its_checkpoint_verify(old, path):
    report = json.loads(lockstep("inspect", old / path, "--verify", "--json").stdout)
    assert (report["step"], report["networks"]) == (3, ["classifier", "vocoder"])


def test_a_run_resumes(old):
    lockstep("train", "--run", old / "run", *moved_stores(old))
    assert_finished_as_that_release_did(old, old / "run")
    assert [line["step"] for line in metrics(old / "run", "validation")] == [3, 6]
    steps = [line["step"] for line in metrics(old / "run", "train")]
    assert steps == sorted({2, 4, 6, *steps})


def test_a_new_run_starts_from_a_checkpoint(old):
    lockstep("train", "--run", old / "new", "--from", old / CHECKPOINT, *moved_stores(old))
    assert_finished_as_that_release_did(old, old / "new")


def test_a_run_exports_without_its_stores(old):
    lockstep("export", old / "run", "--network", "vocoder", "--out", old / "new.safetensors")
    saved = load_file(old / CHECKPOINT / "network.vocoder.safetensors")
    torch.testing.assert_close(load_export(old / "new.safetensors").state_dict(), saved)
    assert read_export_info(old / "new.safetensors").sample_rate == 16000


def test_an_export_loads(old):
    saved = load_file(old / CHECKPOINT / "ema.classifier.safetensors")
    torch.testing.assert_close(load_export(old / "export.safetensors").state_dict(), saved)
    assert read_export_info(old / "export.safetensors").labels == {"images": ["even", "odd"]}


def test_a_run_goes_on_with_its_items_after_an_append(old):
    shards = {file: file.read_bytes() for file in (old / "audio").glob("*.h5")}
    (old / "more").mkdir()
    soundfile.write(old / "more" / "new.wav", np.linspace(0, 1, 99), 16000)
    lockstep("pack", "audio", old / "more", old / "audio", "--append")
    assert {file: file.read_bytes() for file in shards} == shards
    assert json.loads(lockstep("inspect", old / "audio", "--verify", "--json").stdout)["items"] == 5
    resumed = lockstep("train", "--run", old / "run", *moved_stores(old))
    assert "1 not used, which were appended" in resumed.stdout + resumed.stderr
    assert_finished_as_that_release_did(old, old / "run")


COLOURS = ["blue", "green", "red"]
# Where the classifier's runs look for their stores.
RECORDED = Path("/tmp/lockstep-fixture-classifier")


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "classifier-0.1.0", tmp_path / "old"))
    return ("data.x.store=store", "data.x.validation=held")


def test_a_run_without_a_record_is_labelled_rightly_or_not_at_all(released):
    RECORDED.unlink(missing_ok=True)
    assert classifier.exported_classes("run@best") is None
    RECORDED.symlink_to(Path.cwd())
    try:
        assert classifier.exported_classes("run@best") == COLOURS
        # That release validated the raw weights, on pictures that `pack` had shrunk.
        torch.testing.assert_close(load_file("export.safetensors"), load_file("raw.safetensors"))
        classifier.lockstep("infer run@best --input x=pictures --out out")
        validated = classifier.column("run", "validation/loss")[0]
        assert classifier.cross_entropy_of_results("out", COLOURS) == pytest.approx(validated, 1e-5)

        shutil.move("pictures/blue", "pictures/violet")
        classifier.lockstep("pack images pictures store --labels folders --overwrite")
        assert classifier.exported_classes("run@best") is None
    finally:
        RECORDED.unlink()


def test_a_run_without_a_record_gains_one_and_keeps_its_checkpoints(released):
    classifier.lockstep("train --run run", *released, "checkpoint.keep_every=0")
    assert classifier.kept("run") == [4, 8, 12]
    metadata = classifier.export_metadata("run")
    assert (metadata["weights"], json.loads(metadata["labels.x"])) == ("raw", COLOURS)


def test_a_released_branch_takes_only_its_own_from(released):
    classifier.lockstep(f"train --run branch --from {RECORDED}/run@8", *released, code=2)
    classifier.lockstep(f"train --run branch --from {RECORDED}/run@4", *released)


@pytest.mark.parametrize("weights", ["raw", "ema"])
def test_fine_tuning_takes_the_classes_of_a_released_export(released, weights):
    shutil.rmtree("pictures/blue")
    classifier.lockstep("pack images pictures fewer --labels folders --short-side 4")
    tuning = (f"networks.net.weights={weights}.safetensors", "data.x.store=fewer")
    classifier.lockstep("train recipe.toml --run tuned", *tuning)
    assert classifier.exported_classes("tuned") == COLOURS
