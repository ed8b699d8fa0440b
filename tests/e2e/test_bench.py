"""The benchmarks' arithmetic and errors. Nothing here is timed."""

import os
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from benchkit.blas import using_blas
from benchkit.ddp import train_step
from benchkit.measure import (
    BenchError,
    Context,
    Measurement,
    Steps,
    add_compiled,
    compare,
    training_rate,
)
from benchkit.races import Finish
from benchmarks.python import build_workload, lower_of
from benchmarks.time_to_accuracy import shortest
from harness import ROOT, lockstep, metrics, sets
from safetensors.torch import load_file

PYTHONPATH = f"{ROOT / 'python'}:{ROOT / 'bench'}"


def test_the_ratio_is_the_median_of_rounds_run_in_turn():
    results = iter([(6, 10), (2, 30), (4, 12), (4, 31), (10, 11), (5, 29)])

    def side():
        return Measurement(*next(results))

    assert compare(side, side, rounds=3, peer_name="other") == {
        "ratio": 2,
        "spread": [1, 3],
        "rounds": 3,
        "unit": "samples/s",
        "lockstep": {"rate": 6, "peak_memory": 12},
        "peer": {"name": "other", "rate": 4, "peak_memory": 31},
    }


def test_a_machine_that_slows_while_the_peer_compiles_does_not_raise_the_ratio():
    speed = 16

    def compiled():
        nonlocal speed
        speed /= 2
        return Measurement(speed, 7)

    result = {"rounds": 3, "unit": "samples/s", "lockstep": {"rate": 1.5 * speed}}
    add_compiled(result, lambda: Measurement(1.5 * speed, 5), compiled)
    assert result["compiled"] == {"ratio": 1.5, "spread": [1.5, 1.5], "rate": 4, "peak_memory": 7}


def test_a_peer_that_does_not_compile_gives_its_reason():
    def compiled():
        raise BenchError("out of time")

    result = {"rounds": 2, "unit": "samples/s"}
    add_compiled(result, lambda: Measurement(1, 1), compiled)
    assert result["compiled"] == {"ratio": None, "reason": "out of time"}


def test_the_rate_leaves_out_the_warm_up_and_refuses_a_diverged_run():
    lines = [
        {"kind": "train", "step": step, "time": time, "loss": 1.0, "peak_memory": step}
        for step, time in enumerate([0, 100, 101, 104], 1)
    ]
    lines.append({"kind": "validation", "step": 4, "time": 200})
    assert training_rate(lines, Steps(warm_up=2, timed=2), batch=6) == Measurement(3, 4)
    lines[2]["loss"] = None
    with pytest.raises(BenchError, match="not finite"):
        training_rate(lines, Steps(warm_up=2, timed=2), batch=6)


def test_data_is_made_up_once_and_only_without_a_folder_of_it(tmp_path):
    (tmp_path / "given" / "photos").mkdir(parents=True)
    given = Context(tmp_path / "given", tmp_path, None)
    assert given.folder("photos") == tmp_path / "given" / "photos"
    assert not given.made_up.exists()

    context = Context(None, tmp_path, None)
    files = [
        file
        for name in ("speech", "photos", "paintings")
        for file in context.folder(name).iterdir()
    ]
    assert len({file.read_bytes() for file in files}) == 3 * 32
    assert context.folder("speech") == files[0].parent


@pytest.mark.parametrize("name", ["mkl", "openblas"])
def test_the_peer_multiplies_with_the_chosen_library(monkeypatch, name):
    monkeypatch.setenv("MKL_VERBOSE", "1")  # MKL then reports each call.
    before = dict(os.environ)
    program = "import torch; x = torch.ones(64, 64); print(int((x @ x).sum()))"
    with using_blas(name):
        output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert str(64**3) in output.splitlines()
    assert ("MKL_VERBOSE SGEMM" in output) == (name == "mkl")
    assert dict(os.environ) == before


@pytest.mark.parametrize("first", [0.8, 2, 2.5, 10])
def test_the_time_to_accuracy_is_that_of_the_shortest_run_that_reaches_it(first):
    def race(epochs):
        return Finish(epochs, 10 * epochs, 0.92 if epochs > 2 else 0.9199)

    assert shortest(race, first).seconds == 25
    with pytest.raises(BenchError, match="no run"):
        shortest(lambda epochs: Finish(epochs, 1, 0.5), first)


def test_the_ratio_of_python_models_is_the_lower():
    models = {"a": {"ratio": 1.5, "spread": [0.5, 2]}, "b": {"ratio": 0.9, "spread": [0.8, 1]}}
    assert lower_of(models) == {"ratio": 0.9, "spread": [0.8, 1], "models": models}


TINY = "hidden_size=16,intermediate_size=32,num_attention_heads=2,num_hidden_layers=1"
NO_DRAWS = ",".join(
    f"{part}_dropout=0.0" for part in ("hidden", "activation", "attention", "final")
)
NO_DRAWS += ",apply_spec_augment=false"


@pytest.mark.parametrize("name", ["vit", "wav2vec2"])
def test_the_peer_trains_a_python_model_as_lockstep_does(tmp_path, name):
    import soundfile
    from benchkit.transformers_models import with_transcript
    from PIL import Image

    random, files, store = np.random.default_rng(0), tmp_path / "files", tmp_path / "store"
    files.mkdir()
    if name == "vit":
        pixels = random.integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)
        for label, picture in enumerate(pixels):
            (files / str(label)).mkdir()
            Image.fromarray(picture).save(files / str(label) / "picture.png")
        lockstep("pack", "images", files, store, "--labels", "folders")
        batch = [torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1, torch.arange(2)]
        data = f"data.image={{store='{store}',resize=32,crop=32,flip=false}}"
        args = "image_size=32"
    else:
        clips = random.integers(-9000, 9000, (2, 4000), dtype=np.int16)
        for number, clip in enumerate(clips):
            soundfile.write(files / f"{number}.wav", clip, 16000)
        lockstep("pack", "audio", files, store)
        batch = with_transcript(torch.from_numpy(clips).unsqueeze(1) / 32768)
        data, args = f"data.speech={{store='{store}',crop=4000}}", NO_DRAWS
    options = sets(
        "run={steps=4,batch=2,micro_batch=2,threads=1}",
        "checkpoint.keep_every=1",
        "log.every=1",
        "phases.learn.optimizer.lr=1e-2",
        "phases.learn.after=1",  # The first checkpoint then has the first weights.
        f"networks.model.args={{{TINY},{args}}}",
        data,
    )
    run, recipe = tmp_path / "run", ROOT / "bench" / "benchmarks" / f"python_{name}.toml"
    lockstep("train", recipe, "--run", run, *options, env={"PYTHONPATH": PYTHONPATH})
    lockstep("export", f"{run}@1", "--out", tmp_path / "first.safetensors")

    work = build_workload(tomllib.loads((run / "recipe.toml").read_text()))
    work.model.load_state_dict(load_file(tmp_path / "first.safetensors"))
    assert [(x.shape, x.dtype) for x in work.draw(2)] == [(x.shape, x.dtype) for x in batch]
    losses = [train_step(work.model, replace(work, draw=lambda _: batch), 1, 2) for _ in range(3)]
    assert losses[2] < 0.99 * losses[0]
    ours = [line["loss"] for line in metrics(run, "train")[-3:]]
    assert ours == pytest.approx([loss.item() for loss in losses], rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "flowavenet-small"),
        (["flowavenet-small", "--rounds", "0"], "positive whole number"),
        (["startup", "--blas", "mkl"], "takes no --blas"),
        (["flowavenet-small", "--data", "missing"], "missing/speech is not a folder"),
    ],
)
def test_a_wrong_command_is_explained(tmp_path, arguments, message):
    result = subprocess.run(
        [sys.executable, "-m", "benchkit", *arguments],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": PYTHONPATH},
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
