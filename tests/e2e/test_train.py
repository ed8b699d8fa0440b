"""FloWaveNet from a store to audio, on any number of ranks."""

import tomllib

import numpy as np
import pytest
import soundfile
import torch
from harness import CONFIGS, lockstep, metrics, sets
from lockstep.models.flowavenet import FloWaveNet
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from vocoder import newest, tensor_files, train

SMALL = tomllib.loads((CONFIGS / "flowavenet-small.toml").read_text())["networks"]["vocoder"]


def small(speech, run, *overrides, **options):
    fixed = [f"data.speech.store={speech / 'store'}", "log.every=1", "validation.every=0"]
    fixed += ["run.check_replicas_every=1", "run.threads=1"]
    return train("flowavenet-small", run, *fixed, *overrides, **options)


def column(run, name, kind="train"):
    return [line[name] for line in metrics(run, kind)]


@pytest.fixture(scope="module")
def twenty_steps(speech, tmp_path_factory):
    run = tmp_path_factory.mktemp("twenty")
    small(speech, run, "run.steps=20", ranks=2)
    return run


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_number_of_ranks_does_not_change_the_objective(speech, twenty_steps, tmp_path, ranks):
    small(speech, tmp_path, "run.steps=10", ranks=ranks)
    assert column(tmp_path, "loss") == pytest.approx(column(twenty_steps, "loss")[:10], abs=1e-4)
    norm = "likelihood/grad_norm"
    assert column(tmp_path, norm) == pytest.approx(column(twenty_steps, norm)[:10], rel=0.01)


def test_twenty_steps_equal_ten_and_ten(speech, twenty_steps, tmp_path):
    small(speech, tmp_path, "run.steps=20", flags=["--stop-at", 10], ranks=2, code=75)
    lockstep("train", "--run", tmp_path, ranks=2)
    assert tensor_files(tmp_path) == tensor_files(twenty_steps)
    assert column(tmp_path, "step") == list(range(1, 21))
    assert column(tmp_path, "loss") == column(twenty_steps, "loss")


GRADIENT_RECIPE = """
run = { steps = 1, batch = 6, micro_batch = 1, precision = "fp64", bucket_mb = 0.5 }
data.audio = { store = "audio", shuffle = false }
data.mel = { store = "mel", shuffle = false }
networks.vocoder = { type = "flowavenet", weights = "weights.safetensors" }
[[phases]]
name = "p"
trains = ["vocoder"]
optimizer = { type = "adam", betas = [0, 0.5] } # So that the first moment is the gradient.
[[phases.injectors]]
type = "generator"
generator = "vocoder"
in = ["audio", "mel"]
out = ["log_p", "logdet"]
[[phases.losses]]
type = "direct"
key = "log_p"
weight = -1
[[phases.losses]]
type = "direct"
key = "logdet"
weight = -1
"""


def test_every_reduced_gradient_equals_plain_autograd(tmp_path):
    torch.manual_seed(0)
    model = FloWaveNet(**SMALL).double()
    with torch.no_grad():
        for parameter in model.parameters():  # Zero heads would hide the inner gradients.
            parameter += 0.02 * torch.randn_like(parameter)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    data = {"audio": 0.3 * torch.randn(6, 1, 1024), "mel": torch.rand(6, 80, 4)}
    for key, values in data.items():
        np.save(tmp_path / f"{key}.npy", values.numpy())
        lockstep("pack", "arrays", tmp_path / f"{key}.npy", tmp_path / key)
    (tmp_path / "recipe.toml").write_text(GRADIENT_RECIPE)
    (-sum(model(data["audio"].double(), data["mel"].double()))).backward()

    for ranks in (1, 2, 3):
        run = tmp_path / f"run{ranks}"
        size = [f"networks.vocoder.{key}={value}" for key, value in SMALL.items()]
        train(tmp_path / "recipe.toml", run, *size, ranks=ranks)
        state = load_file(newest(run) / "optimizer.p.safetensors")
        for name, parameter in model.named_parameters():
            assert state[f"vocoder.{name}.step"] == (parameter.grad is not None), name
            if parameter.grad is not None:
                error = (state[f"vocoder.{name}.exp_avg"] - parameter.grad).norm()
                assert error <= 1e-9 * parameter.grad.norm(), name


def test_exact_mode_on_any_ranks_and_across_resumes(speech, tmp_path):
    settings = ["run.exact=true", "run.steps=3", "networks.vocoder.ema=true"]
    for ranks in (1, 2, 3, 4):
        small(speech, tmp_path / str(ranks), *settings, ranks=ranks)
        assert tensor_files(tmp_path / str(ranks)) == tensor_files(tmp_path / "1")
    for step, ranks, code in ((1, 4, 75), (2, 1, 75), (3, 3, 0)):
        small(
            speech, tmp_path / "cut", *settings, flags=["--stop-at", step], ranks=ranks, code=code
        )
    assert tensor_files(tmp_path / "cut") == tensor_files(tmp_path / "1")


@pytest.mark.parametrize("micro_batches", [7, 12])
def test_exact_mode_where_ranks_own_several_subtrees(speech, tmp_path, micro_batches):
    settings = ["run.exact=true", f"run.batch={micro_batches}", "run.steps=3"]
    for ranks in range(1, 6):
        run = tmp_path / str(ranks)
        train(speech / "tiny.toml", run, *settings, f"run.bucket_mb={0.01 * ranks}", ranks=ranks)
        assert tensor_files(run) == tensor_files(tmp_path / "1")
        for name, kind in (("loss", "train"), ("validation/loss", "validation")):
            assert column(run, name, kind) == column(tmp_path / "1", name, kind)


def test_a_run_synthesises_and_exports(speech, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    train(speech / "tiny.toml", run)
    assert (run / "samples/synthesis/step-000000003-0.wav").exists()
    assert (run / "samples/synthesis/step-000000006.png").exists()

    clip = speech / "wavs" / "3.wav"
    lockstep("infer", run, "--input", f"speech={clip}", "--out", out)
    audio, rate = soundfile.read(out / "audio" / "3.wav")
    assert (len(audio), rate) == (soundfile.info(clip).frames, 22050)
    assert 0.01 < audio.std() < 1
    lockstep("infer", run, "--input", f"speech={speech / 'wavs'}", "--out", tmp_path, ranks=2)
    assert len(list((tmp_path / "audio").iterdir())) == 10
    assert np.allclose(soundfile.read(tmp_path / "audio" / "3.wav")[0], audio, atol=1e-5)

    lockstep("infer", run, "mel", "--input", f"speech={clip}", "--out", out)
    frames = 1 + len(audio) // 256
    assert np.load(out / "mel" / "3.npy").shape == (80, frames)
    lockstep("infer", run, "vocode", "--input", f"mel={out / 'mel'}", "--out", out, "--seed", 1)
    vocoded = soundfile.read(out / "audio" / "3.wav")[0]
    assert len(vocoded) == 256 * frames and not np.allclose(vocoded[: len(audio)], audio)

    lockstep("export", run, "--network", "vocoder", "--out", out / "w.safetensors")
    model = FloWaveNet(blocks=2, flows=2, width=8, split_every=0)
    model.load_state_dict(load_file(out / "w.safetensors"), strict=True)
    assert "flowavenet" in safe_open(out / "w.safetensors", "pt").metadata()["features.mel"]
    assert "no averaged" in lockstep("export", run, "--ema", "--out", out / "e", code=2).stderr


def test_one_bad_file_does_not_stop_inference(speech, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.wav").write_bytes(b"RIFF")
    (tmp_path / "in" / "b.wav").write_bytes((speech / "wavs" / "0.wav").read_bytes())
    words = ["--input", f"speech={tmp_path / 'in'}", "--out", tmp_path]
    result = lockstep("infer", "flowavenet-small", "mel", *words, code=2)
    assert "a.wav" in result.stderr and "1 of 2 failed" in result.stderr
    assert (tmp_path / "mel" / "b.npy").exists()


@pytest.mark.parametrize(
    ("override", "ranks", "message"),
    [
        ("data.speech.store=/no/such/store", 2, "/no/such/store"),
        ("run.stepz=3", 2, "did you mean 'steps'?"),
        ("data.speech.crop=1000", 2, "1000"),
        ("run.batch=2", 3, "3 ranks are more than the 2 micro-batches"),
        ("networks.vocoder.weights=/no/such/file", 2, "no weights file"),
        ("networks.vocoder.upsample=[16,8]", 2, "hop must be the product of upsample"),
    ],
)
def test_a_mistake_is_one_message_and_code_2(speech, tmp_path, override, ranks, message):
    result = train(speech / "tiny.toml", tmp_path / "run", override, ranks=ranks, code=2)
    assert result.stderr.count("error:") == 1 and message in result.stderr
    checked = lockstep("check", speech / "tiny.toml", *sets(override), "--ranks", ranks, code=2)
    assert message in checked.stderr
