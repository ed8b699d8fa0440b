"""The C++ tests and a small vocoder on the device; see devices.py."""

import os
import subprocess

import pytest
from devices import DEVICE, ON_DEVICE, device_environment, most_ranks, on_device
from harness import BINARY, LAUNCHER, ROOT, TEST_PROGRAMS, lockstep, metrics, sets
from vocoder import tensor_files, train

# The stand-in cannot run lockstep's CUDA kernels, but the CPU can emulate them.
each_choice = pytest.mark.parametrize("kernels", ["aten", "cuda"])


def run_cases(program, pattern, ranks=None):
    if not (TEST_PROGRAMS / program).exists() and "LOCKSTEP" in os.environ:
        pytest.skip(f"{program} does not come with this installation")
    start = [] if ranks is None else [LAUNCHER, "-n", str(ranks), "--program"]
    settings = {"LOCKSTEP_SOURCE_DIR": str(ROOT), "RC_PARAMS": "seed=1"}
    result = subprocess.run(
        [*start, TEST_PROGRAMS / program, f"--gtest_filter={pattern}"],
        capture_output=True,
        text=True,
        timeout=900,
        env={**os.environ, **device_environment(ranks, settings)},
    )
    report = result.stdout + result.stderr
    assert result.returncode == 0, report
    assert "[       OK ]" in report, report
    assert "SKIPPED" not in report, report


@pytest.mark.skipif(DEVICE == "cpu", reason="ctest runs these on the CPU")
@pytest.mark.parametrize(
    ("program", "pattern"),
    [
        ("device_test", "Transfer.*"),
        ("models_test", "*/FloWaveNetGolden.*"),
        ("models_test", "*/DitGolden.*"),
        ("models_test", "*/EveryNetwork.*"),
        ("pipeline_test", "InjectorExamples.StayOnTheGpu*"),
        ("engine_test", "*/AesfaGolden.*OnGpu"),
    ],
)
def test_golden_values(program, pattern):
    run_cases(program, pattern + ("-*cuda*" if DEVICE == "standin" else ""))


@pytest.mark.skipif(DEVICE != "cuda", reason="ctest emulates the CUDA kernels on the CPU")
def test_the_cuda_kernels():
    run_cases("kernels_test", "DeviceKernels.*")


def test_the_reducer():
    for ranks in sorted({1, most_ranks(), 3 if DEVICE == "standin" else 1}):
        run_cases("comm_ranks_test", "ReducerOnDevice.*", ranks)


def test_the_doctor():
    ranks, device = most_ranks(), ON_DEVICE[0].removeprefix("run.device=")
    report = lockstep("doctor", "--device", device, ranks=ranks, env=device_environment(ranks))
    assert report.stdout.count("compute capability") == (0 if DEVICE == "cpu" else ranks)
    assert "correct, with and without compression" in report.stdout


def vocoder(speech, run, kernels, *settings, flags=(), **options):
    """Trains it with that choice of kernels, and returns its losses."""
    settings += ("run.device=cpu",) if (DEVICE, kernels) == ("standin", "cuda") else ()
    words = ("train", speech / "tiny.toml", "--run", run, *flags)
    on_device(*words, settings=settings, env={"LOCKSTEP_KERNELS": kernels}, **options)
    return [line["loss"] for line in metrics(run, "train")]


@pytest.fixture(scope="module")
def cpu_losses(speech, tmp_path_factory):
    run = tmp_path_factory.mktemp("cpu")
    train(speech / "tiny.toml", run, "run.device=cpu")
    return [line["loss"] for line in metrics(run, "train")]


@each_choice
def test_training_follows_the_cpu(speech, cpu_losses, tmp_path, kernels):
    tolerances = {"ieee": 1e-4, "bf16": 1e-2, "fp16": 1e-2}
    tolerances |= {"fp32": 2e-3, "tf32": 2e-3} if DEVICE == "cuda" else {}
    for precision, tolerance in tolerances.items():
        setting = f"run.precision={precision}"
        losses = vocoder(speech, tmp_path / precision, kernels, setting, ranks=most_ranks())
        assert losses == pytest.approx(cpu_losses, abs=tolerance), precision


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (("run.shard_optimizer=true", "networks.vocoder.ema=true"), 1e-4),
        (("run.compress_gradients=true", "networks.vocoder.recompute=true"), 1e-3),
    ],
)
def test_what_saves_memory_or_traffic(speech, cpu_losses, tmp_path, settings, tolerance):
    losses = vocoder(speech, tmp_path / "run", "aten", *settings, ranks=most_ranks())
    assert losses == pytest.approx(cpu_losses, abs=tolerance)


@each_choice
def test_an_exact_run_resumes_on_other_ranks(speech, tmp_path, kernels):
    vocoder(speech, tmp_path / "whole", kernels, "run.exact=true")
    cut, stop = tmp_path / "cut", ("--stop-at", 3)
    vocoder(speech, cut, kernels, "run.exact=true", flags=stop, ranks=most_ranks(), code=75)
    vocoder(speech, cut, kernels, "run.exact=true")
    assert tensor_files(cut) == tensor_files(tmp_path / "whole")


@pytest.mark.skipif(DEVICE == "cpu", reason="needs NCCL")
def test_two_ranks_that_nccl_takes_for_two_hosts_share_one_gpu(speech, cpu_losses, tmp_path):
    """So that a host with one GPU still sends real traffic through NCCL."""
    wrapper = tmp_path / "as-own-host"
    wrapper.write_text('#!/bin/sh\nNCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$@"\n')
    wrapper.chmod(0o755)
    settings = sets(*ON_DEVICE, "run.timeout=60")
    words = [LAUNCHER, "-n", 2, "--program", wrapper, BINARY, "train", speech / "tiny.toml"]
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0", "STANDIN_GPUS": "1"}
    subprocess.run(
        [str(word) for word in (*words, "--run", tmp_path / "run", *settings)],
        check=True,
        timeout=200,
        env={**os.environ, **device_environment(2, one_gpu)},
    )
    losses = [line["loss"] for line in metrics(tmp_path / "run", "train")]
    assert losses == pytest.approx(cpu_losses, abs=1e-4)


def test_a_wrong_choice_of_kernels_is_explained(speech, tmp_path):
    result = train(speech / "tiny.toml", tmp_path / "run", env={"LOCKSTEP_KERNELS": "fast"}, code=2)
    assert "LOCKSTEP_KERNELS must be auto, aten or cuda, but is 'fast'" in result.stderr


@pytest.mark.parametrize(
    "command", [["launch/test", "gpu"], ["bench/run", "diffusion", "--device", "cuda"]]
)
def test_a_host_with_no_gpu_is_told_so_before_anything_is_installed(tmp_path, command):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'No devices were found'\nexit 6\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    changes = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOCKSTEP_TEST_DEVICE": "cuda"}
    result = subprocess.run(
        [ROOT / command[0], *command[1:]],
        capture_output=True,
        text=True,
        timeout=60,
        env={**os.environ, **changes, "LOCKSTEP_ENVS": str(tmp_path / "envs")},
    )
    assert result.returncode == 2
    assert "needs an NVIDIA GPU" in result.stderr
    assert not (tmp_path / "envs").exists()
