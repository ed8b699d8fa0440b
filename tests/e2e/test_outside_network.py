"""examples/custom-network and an odder program, built against an installed lockstep."""

import numpy as np
import pytest
import torch
from devices import ON_DEVICE, device_environment
from harness import ROOT, metrics, sets
from installing import call, install_and_move, setting
from safetensors.torch import load_file, save_file
from torch import nn

OUTSIDE = ROOT / "tests/e2e/outside"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install_and_move(tmp_path_factory.mktemp("install"))


@pytest.fixture(scope="module")
def programs(prefix, tmp_path_factory):
    build, cmake = tmp_path_factory.mktemp("outside"), setting("CMAKE_COMMAND")
    options = {"CMAKE_PREFIX_PATH": prefix, "CMAKE_BUILD_TYPE": "None"}
    options |= {"EXAMPLE": prefix / "share/lockstep/examples/custom-network"}
    options |= {name: setting(name) for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")}
    flags = [f"-D{name}={value}" for name, value in options.items()]
    call(cmake, "-S", OUTSIDE, "-B", build, "-G", setting("CMAKE_GENERATOR"), *flags)
    call(cmake, "--build", build, "--parallel", 2)
    return build / "bin"


@pytest.fixture(scope="module")
def recipe(prefix):
    return prefix / "share/lockstep/examples/custom-network/recipe.toml"


def test_the_example_learns_resumes_exactly_and_exports(prefix, programs, recipe, tmp_path):
    convnet = programs / "convnet"
    random = np.random.default_rng(0)
    labels = np.arange(96) % 3
    pictures = random.integers(0, 60, (96, 28, 28), dtype=np.uint8)
    pictures[labels == 1, ::4, :] = 255
    pictures[labels == 2, :, ::4] = 255
    for name, array in {"x": pictures, "y": labels, "one": pictures[2]}.items():
        np.save(tmp_path / f"{name}.npy", array)
    call(convnet, "pack", "arrays", "x.npy", "store", "--labels", "y.npy", cwd=tmp_path)

    changes = ["data.image.store=store", "run.steps=40", "run.batch=24", "run.micro_batch=12"]
    changes += ["run.exact=true", "log.every=5", "networks.classifier.widths=[8]"]
    changes += ["phases.classify.optimizer.lr=0.1"]
    train = ("train", recipe, *sets(*changes), "--run")
    on_two = (prefix / "bin/lockstep-run", "-n", 2, "--program", convnet)
    call(convnet, *train, "whole", cwd=tmp_path)
    call(*on_two, *train, "cut", "--stop-at", 20, code=75, cwd=tmp_path)
    call(convnet, *train, "cut", cwd=tmp_path)
    losses = [line["loss"] for line in metrics(tmp_path / "cut", "train")]
    assert losses[-1] < 0.2 * losses[0]
    files = sorted((tmp_path / "whole/checkpoints").glob("step-*40/*.safetensors"))
    assert files
    for file in files:
        assert file.read_bytes() == (tmp_path / "cut").joinpath(*file.parts[-3:]).read_bytes()

    on_gpu = (*sets(*ON_DEVICE, "run.steps=10"), "--run", "gpu")
    call(convnet, *train[:-1], *on_gpu, cwd=tmp_path, **device_environment(None))
    on_gpu_losses = [line["loss"] for line in metrics(tmp_path / "gpu", "train")]
    assert on_gpu_losses[-1] < on_gpu_losses[0]

    call(convnet, "export", "cut", "--out", "weights.safetensors", cwd=tmp_path)
    stages = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    twin = nn.ModuleDict({"stages": stages, "head": nn.Linear(8, 10)}).eval()
    weights = load_file(tmp_path / "weights.safetensors")
    twin.load_state_dict(weights, strict=True)
    assert weights["stages.1.num_batches_tracked"].dtype == torch.int64

    call(convnet, "infer", "cut", "--input", "image=one.npy", "--out", "out", cwd=tmp_path)
    picture = torch.from_numpy(pictures[2])[None, None] / 255
    expected = twin["head"](stages(picture).mean((2, 3))).softmax(1)[0].topk(3).values
    found = np.load(tmp_path / "out/probabilities/one.npy")
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    assert np.load(tmp_path / "out/classes/one.npy")[0] == 2


def test_it_has_the_whole_command_line(programs):
    convnet = programs / "convnet"
    assert "at least 2; default 10" in call(convnet, "list", "networks", "convnet")
    assert "flowavenet-small" in call(convnet, "list", "recipes")
    assert call(convnet, "completion", "bash").endswith("complete -F _convnet convnet\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("networks.classifier.width=3", "did you mean 'widths'?"),
        ("networks.classifier.dropout=1", "below 1"),
        ("networks.classifier.widths=[]", "widths needs at least one stage"),
        ("data.image.shape=[784]", "takes pictures [B, H, W], but got [2, 784]"),
    ],
)
def test_mistakes_in_its_recipe_are_named(programs, recipe, change, message):
    output = call(programs / "convnet", "check", recipe, "--no-files", "--set", change, code=2)
    assert message in output and "frame #" not in output


def test_tied_frozen_and_counting_tensors_in_float64(programs, tmp_path):
    odd, recipe = programs / "odd", OUTSIDE / "odd.toml"
    call(odd, "train", recipe, "--run", "run", "--set", "run.precision=fp64", cwd=tmp_path)
    call(odd, "export", "run", "--out", "weights.safetensors", cwd=tmp_path)
    lines = metrics(tmp_path / "run", "train")
    assert [line["fit/loss/given"] for line in lines] == [106] * 3  # (1.5 + 1.5) * 2 + 100.
    assert lines[-1]["fit/loss/parts"] < lines[0]["fit/loss/parts"]
    weights = load_file(tmp_path / "weights.safetensors")
    assert weights["weight"].dtype == torch.float64 and weights["weight"].shape == (2, 3)
    assert "twin" not in weights
    assert weights["frozen"].tolist() == [7, 7]
    assert weights["calls"].dtype == torch.int64 and weights["calls"] == 3
    save_file(weights | {"twin": weights["weight"].clone()}, tmp_path / "pytorch.safetensors")
    call(odd, "check", recipe, "--set", "networks.odd.weights=pytorch.safetensors", cwd=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("args.refuse=true", "was told to refuse"),
        ("args.shift=0.5", "was given 0.5 for 'shift'"),
        ("in=[true, 2, true]", "'refuse' is given twice"),
        ('in=[["term", "term"]]', "was given nothing for 'scale'"),
    ],
)
def test_wrong_arguments_are_named(programs, change, message):
    change = f"phases.fit.injectors.given.{change}"
    assert message in call(programs / "odd", "check", OUTSIDE / "odd.toml", "--set", change, code=2)


def train_with_habit(programs, folder, habit, code=0):
    words = (
        "train",
        OUTSIDE / "habits.toml",
        "--run",
        "run",
        "--set",
        f"networks.net.habit={habit}",
    )
    return call(programs / "odd", *words, cwd=folder, code=code)


def test_a_tie_by_assignment_named_results_and_a_buffer_in_eval_mode(programs, tmp_path):
    assert "first.weight" not in train_with_habit(programs, tmp_path, "ties")  # As unused.
    assert [line["fit/loss/calls"] for line in metrics(tmp_path / "run", "train")] == [1, 2, 3]
    call(programs / "odd", "export", "run", "--out", "weights.safetensors", cwd=tmp_path)
    weights = load_file(tmp_path / "weights.safetensors")
    assert weights.keys() == {"first.bias", "second.weight", "second.bias", "gain", "calls"}
    assert weights["calls"] == 3


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("assigns", "assigned to the buffer 'calls'"),
        ("hides", "other results when it is called again"),
        ("clips", "changed the parameter 'gain'"),
        ("shares", "'first.weight' and 'second.weight' share their memory"),
        ("abandons", "no member holds the registered parameter 'gain'"),
    ],
)
def test_state_or_a_tie_that_would_be_lost_is_refused(programs, tmp_path, habit, message):
    assert message in train_with_habit(programs, tmp_path, habit, code=2)


def test_a_taken_name_is_refused(programs):
    assert "'mlp' is registered twice" in call(programs / "odd", "list", code=2, ODD_CLASH=1)
