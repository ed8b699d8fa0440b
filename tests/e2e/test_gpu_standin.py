"""What only the stand-in accelerator can show: planted faults, hardware that fails, and counts."""

import json
import os
import socket
import subprocess

import pytest
import torch
from benchkit.standin import steady_operators
from devices import device_environment, on_device, standin_only
from harness import LAUNCHER, SHARED_DATA, TEST_PROGRAMS, lockstep, metrics, needs_shared, sets
from safetensors.torch import load_file
from shipped import COMMON
from torch import nn
from vocoder import checkpoints, newest

pytestmark = standin_only
HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("fault", "ranks", "report"),
    [
        ("mixed-devices", 1, "stand-in: mixed devices: add gets 'other' on cpu"),
        ("host-access", 1, "stand-in: host access to device memory"),
        ("stream-race", 1, "stand-in: stream race: sum reads on stream 0"),
        ("early-free", 1, "with no record_stream"),
        ("host-wait", 1, "stand-in: host wait inside a step: _local_scalar_dense in step 2"),
        ("early-read", 1, "the copy has not arrived"),
        ("unequal-counts", 2, "calls ncclAllReduce of 3 Float"),
        ("unequal-types", 2, "calls ncclAllReduce of 2 Double"),
        ("unequal-order", 2, "calls ncclBroadcast of 8 Byte with root 0"),
        ("unawaited-sum", 2, "stand-in: stream race: sum reads on stream 0"),
    ],
)
def test_a_planted_fault_is_caught_and_its_cure_is_not(fault, ranks, report):
    def run(variant):
        program = TEST_PROGRAMS / "standin_planted"
        return subprocess.run(
            [LAUNCHER, "-n", str(ranks), "--program", program, fault, variant],
            capture_output=True,
            text=True,
            timeout=120,
            env={**os.environ, **device_environment(ranks)},
        )

    planted, cured = run("planted"), run("cured")
    assert planted.returncode != 0
    assert report in planted.stderr
    assert cured.returncode == 0, cured.stderr


def train(speech, run, *settings, flags=(), **options):
    words = ("train", speech / "tiny.toml", "--run", run, *flags)
    return on_device(*words, settings=settings, **options)


@pytest.mark.parametrize(
    ("fault", "ranks", "message"),
    [
        ("hang-gpu:0:3", None, f"rank 0 on {HOST}, step 3: its GPU hangs"),
        ("hang-gpu:1:3", 3, f"error: rank 1 on {HOST}, step 3: its GPU hangs"),
        ("hang-link:1:3", 2, "step 3: an NCCL collective has not ended in 4"),
        ("fail-link:1:3", 2, f"rank 1 on {HOST}, step 3: NCCL failed: remote process exited"),
    ],
)
def test_failing_hardware_is_reported_once(speech, tmp_path, fault, ranks, message):
    settings = ("run.timeout=4", "checkpoint.every=1", "validation.every=0")
    failing = {"ranks": ranks, "env": {"STANDIN_FAULT": fault}, "code": 1, "timeout": 120}
    result = train(speech, tmp_path, *settings, **failing)
    assert message in result.stderr
    assert result.stderr.count("error: ") == 1
    assert checkpoints(tmp_path)[-1] == 2
    train(speech, tmp_path, "checkpoint.every=1", "validation.every=0", ranks=ranks)
    assert checkpoints(tmp_path)[-1] == 6


def test_a_run_that_is_out_of_memory_goes_on_with_a_smaller_micro_batch(speech, tmp_path):
    large = ("data.speech.crop=4096", "run.batch=16", "run.micro_batch=16", "validation.every=0")
    train(speech, tmp_path, *large, flags=("--stop-at", 2), code=75)
    small_gpu = {"STANDIN_MEMORY_MB": "16"}
    message = train(speech, tmp_path, *large, env=small_gpu, code=1).stderr
    assert "micro_batch" in message
    assert "recompute" in message
    smaller = (*large, "run.micro_batch=1")
    assert "--accept-changes" in train(speech, tmp_path, *smaller, env=small_gpu, code=2).stderr
    train(speech, tmp_path, *smaller, flags=["--accept-changes"], env=small_gpu)
    assert [line["step"] for line in metrics(tmp_path, "train")] == [1, 2, 3, 4, 5, 6]


def test_a_host_without_enough_gpus_is_told_why(speech, tmp_path):
    none = train(speech, tmp_path, env={"STANDIN_GPUS": "0"}, code=2).stderr
    assert "has no GPU: no CUDA-capable device is detected" in none
    shared = train(speech, tmp_path, ranks=2, env={"STANDIN_GPUS": "1"}, code=2).stderr
    assert "would share the GPU" in shared


def test_exactness_ends_on_another_model_of_gpu(speech, tmp_path):
    first = {"flags": ("--stop-at", 2), "env": {"STANDIN_NAME": "Model A"}, "code": 75}
    train(speech, tmp_path, "run.exact=true", **first)
    log = train(speech, tmp_path, "run.exact=true", env={"STANDIN_NAME": "Model B"}).stderr
    assert 'exactness ended at step 2: it ran on "Model A, compute capability 9.0' in log


def test_exact_mode_refuses_an_operator_that_has_no_fixed_order(speech, tmp_path):
    module = nn.Sequential(nn.Conv1d(1, 1, 1), nn.ReflectionPad1d(2))
    torch.jit.script(module).save(tmp_path / "net.pt")
    (tmp_path / "recipe.toml").write_text(f"""
        run = {{ steps = 2, batch = 2, micro_batch = 2 }}
        data.x = {{ store = "{speech / "store"}", crop = 64 }}
        networks.net = {{ type = "torchscript", file = "net.pt" }}
        [[phases]]
        name = "p"
        trains = ["net"]
        optimizer = {{ type = "sgd", lr = 0.1 }}
        injectors = [{{ type = "generator", generator = "net", in = "x", out = "y" }}]
        losses = [{{ type = "direct", key = "y" }}]
        """)
    words = ("train", tmp_path / "recipe.toml", "--run")
    on_device(*words, tmp_path / "ordinary")
    refused = on_device(*words, tmp_path / "exact", settings=["run.exact=true"], code=2).stderr
    assert "reflection_pad1d_backward does not have a deterministic" in refused


def test_a_checkpoint_leaves_the_device_in_a_few_copies(speech, tmp_path):
    report = tmp_path / "report.jsonl"
    quiet = ("validation.every=0", "log.every=100", "checkpoint.every=4")
    train(speech, tmp_path / "run", *quiet, env={"STANDIN_REPORT": str(report)})
    lines = map(json.loads, report.read_text().splitlines())
    (saving,) = (line["operators"] for line in lines if line.get("before_step") == 5)
    assert len(load_file(newest(tmp_path / "run") / "network.vocoder.safetensors")) > 100
    assert 1 < saving["download"] <= 4  # One of them brings the metrics.


# The counts do not depend on a layer's width, so the networks keep only their depth.
@pytest.mark.parametrize(
    ("name", "settings", "ceiling"),
    [
        ("flowavenet", ["networks.vocoder={blocks=8, flows=6, split_every=4, width=4}"], 6250),
        ("aesfa", [], 1420),
        ("diffusion", ["networks.denoiser.depth=12"], 900),
        ("srgan", ["networks.generator.blocks=16", "shared.adversarial.after=0"], 1050),
        ("hyper-mlp", [], 360),
        ("torchscript", [], 90),
    ],
)
def test_a_step_stays_under_its_ceiling_of_operators(jobs, tmp_path, name, settings, ceiling):
    job, report = jobs[name], tmp_path / "report.jsonl"
    settings = (*COMMON, *job.settings, *settings, "run.batch=2", "validation.every=0")
    words = ("train", job.recipe, "--run", tmp_path / "run")
    on_device(*words, settings=settings, env={"STANDIN_REPORT": str(report)})
    assert ceiling / 2 < steady_operators(report).total() <= ceiling


@needs_shared
def test_the_main_job_gives_the_cpus_results(tmp_path):
    lockstep("pack", "audio", SHARED_DATA / "speech", tmp_path / "store")
    settings = (f"data.speech.store={tmp_path / 'store'}", "run.steps=10", "log.every=1")
    settings += ("run.batch=4", "run.micro_batch=1")
    device, cpu = tmp_path / "device", tmp_path / "cpu"
    on_device("train", "flowavenet-small", "--run", device, settings=settings, ranks=2)
    lockstep("train", "flowavenet-small", "--run", cpu, *sets(*settings, "run.device=cpu"), ranks=2)
    for kind, key in (("train", "loss"), ("validation", "validation/loss")):
        ours, expected = ([line[key] for line in metrics(run, kind)] for run in (device, cpu))
        assert ours == pytest.approx(expected, abs=1e-4)
        print(kind, max(abs(a - b) for a, b in zip(ours, expected, strict=True)))
    clip = min((SHARED_DATA / "speech").rglob("*.wav"), key=lambda file: file.stat().st_size)
    on_device("infer", device, "--input", f"speech={clip}", "--out", tmp_path / "out")
    assert (tmp_path / "out" / "audio" / clip.name).stat().st_size > 10_000
    lockstep("export", device, "--out", tmp_path / "vocoder.safetensors")
    trained = load_file(newest(device) / "network.vocoder.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "vocoder.safetensors"), trained, rtol=0, atol=0)
