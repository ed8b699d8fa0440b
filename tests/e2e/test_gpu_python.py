"""Python networks, functions, transforms and optimisers on the device; see devices.py."""

import numpy as np
import pytest
from devices import DEVICE, most_ranks, on_device
from harness import lockstep, sets
from own_code import ROWS, losses, pack_rows, saved_bytes, write_project

# Python must be told of a backend before it takes that backend's tensors.
REGISTER = """\
import types
import torch

if torch._C._get_privateuse1_backend_name() == "standin" and not hasattr(torch, "standin"):
    backend = types.ModuleType("standin")
    backend.device = lambda index: torch.accelerator.device_index(index)
    # The stand-in draws from the CPU's generator.
    backend.get_rng_state = lambda *_: torch.get_rng_state()
    backend.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    backend.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    backend._initialized = True
    torch._register_device_module("standin", backend)
"""
NO_DROPOUT = "networks.model.args.dropout=0"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    recipe = write_project(folder, pack_rows(folder))
    task = recipe.with_name("task.py")
    task.write_text(REGISTER + task.read_text())
    return recipe


def test_it_trains_and_infers_as_on_the_cpu(project, tmp_path):
    # A GPU's generator has other draws than the CPU's.
    settings = (NO_DROPOUT, "run.exact=false", "networks.model.recompute=true")
    lockstep("train", project, "--run", tmp_path / "cpu", *sets(*settings))
    on_device("train", project, "--run", tmp_path / "gpu", settings=settings, ranks=most_ranks())
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-4)
    np.save(tmp_path / "row.npy", ROWS[0].numpy())
    words = ("infer", "cpu", "--input", "x=row.npy", "--out")
    lockstep(*words, "a", cwd=tmp_path)
    on_device(*words, "b", cwd=tmp_path)
    np.testing.assert_allclose(
        *(np.load(tmp_path / f"{x}/logits/row.npy") for x in "ab"), atol=1e-5
    )


def test_exact_mode_holds_across_ranks_and_a_resume(project, tmp_path):
    settings = ('networks.model.freeze="head.bias"', "run.precision=bf16")
    on_device("train", project, "--run", tmp_path / "whole", settings=settings)
    words = ("train", project, "--run", tmp_path / "cut")
    on_device(*words, "--stop-at", 2, settings=settings, code=75)
    on_device(*words, settings=(*settings, "run.shard_optimizer=true"), ranks=most_ranks())
    assert saved_bytes(tmp_path / "cut") == saved_bytes(tmp_path / "whole")


def test_a_python_optimiser_steps_as_the_native_one(project, tmp_path):
    python = 'phases.learn.optimizer={type="python", factory="torch.optim:Adam", args={lr=0.01}}'
    waits = {"STANDIN_WARM_UP": "100"} if DEVICE == "standin" else {}  # It waits once a step.
    for stop in (("--stop-at", 2), ()):
        words = ("train", project, "--run", tmp_path / "python", *stop)
        on_device(*words, settings=(NO_DROPOUT, python), env=waits, code=75 if stop else 0)
    lockstep("train", project, "--run", tmp_path / "native", *sets(NO_DROPOUT))
    assert losses(tmp_path / "python") == pytest.approx(losses(tmp_path / "native"), abs=1e-3)
