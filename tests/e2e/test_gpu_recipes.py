"""Every shipped recipe on the device; see devices.py. On the stand-in, a run also fails if it mixes
devices, races or makes the host wait within a step.
"""

import math

import numpy as np
import pytest
from devices import most_ranks, on_device
from harness import lockstep, metrics, sets
from PIL import Image
from script_models import MakesTensors, save_traced
from shipped import COMMON, FAMILIES, NAMES, STEPS
from vocoder import tensor_files


def train(job, run, *settings, flags=(), **options):
    settings = (*COMMON, *job.settings, *settings)
    return on_device("train", job.recipe, "--run", run, *flags, settings=settings, **options)


def losses(run):
    found = [line["loss"] for line in metrics(run, "train")]
    assert len(found) == STEPS
    assert all(map(math.isfinite, found))
    return found


def results(folder):
    """The arrays and pictures that `infer` wrote, and the sizes of its sounds."""
    found = {}
    for file in sorted(folder.rglob("*.*")):
        if file.suffix == ".npy":
            found[file.relative_to(folder)] = np.load(file)
        elif file.suffix == ".png" and file.parent.name != "spectrogram":
            found[file.relative_to(folder)] = np.asarray(Image.open(file)) / 255
        elif file.suffix == ".wav":
            found[file.relative_to(folder)] = np.array(file.stat().st_size)
    assert found
    return found


@pytest.mark.parametrize("name", NAMES)
def test_training_and_inference_follow_the_cpu(jobs, tmp_path, name):
    job, run = jobs[name], tmp_path / "run"
    train(job, run, ranks=most_ranks())
    on_device("infer", run, *job.infer, "--out", tmp_path / "device")
    ours, found = losses(run), results(tmp_path / "device")
    assert all(np.isfinite(result).all() for result in found.values())
    if job.draws_on_device:
        return
    settings = sets(*COMMON, *job.settings, "run.device=cpu")
    lockstep("train", job.recipe, "--run", tmp_path / "plain", *settings)
    assert ours == pytest.approx(losses(tmp_path / "plain"), rel=1e-3, abs=1e-4)
    lockstep("infer", run, *job.infer, "--out", tmp_path / "cpu", *sets("run.device=cpu"))
    expected = results(tmp_path / "cpu")
    assert found.keys() == expected.keys()
    for file, result in found.items():
        assert result == pytest.approx(expected[file], abs=5e-3), file


@pytest.mark.parametrize("name", FAMILIES)
def test_half_precision_starts_where_float32_does(jobs, tmp_path, name):
    train(jobs[name], tmp_path / "full", "validation.every=0")
    for precision, tolerance in (("bf16", 5e-2), ("fp16", 1e-2)):
        train(jobs[name], tmp_path / precision, f"run.precision={precision}")
        first, expected = losses(tmp_path / precision)[0], losses(tmp_path / "full")[0]
        assert first == pytest.approx(expected, rel=tolerance, abs=tolerance), precision


@pytest.mark.parametrize("name", FAMILIES)
def test_an_exact_run_resumes_sharded_on_other_ranks(jobs, tmp_path, name):
    job, cut, exact = jobs[name], tmp_path / "cut", ("run.exact=true", "checkpoint.every=1")
    train(job, tmp_path / "whole", *exact)
    sharded = (*exact, "run.shard_optimizer=true")
    train(job, cut, *sharded, flags=("--stop-at", STEPS - 1), ranks=most_ranks(), code=75)
    train(job, cut, *exact)
    assert tensor_files(cut) == tensor_files(tmp_path / "whole")


def test_a_module_traced_on_the_cpu_follows_its_inputs_to_the_device(jobs, tmp_path):
    traced = f"networks.classifier.file={save_traced(MakesTensors(), tmp_path / 'traced.pt')}"
    train(jobs["torchscript"], tmp_path / "device", traced, ranks=most_ranks())
    train(jobs["torchscript"], tmp_path / "cpu", traced, "run.device=cpu")
    assert losses(tmp_path / "device") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-4)
