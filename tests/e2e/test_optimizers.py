"""The optimisers against torch.optim, and towers and plateaus across ranks and resumes."""

import numpy as np
import pytest
import torch
from harness import lockstep, metrics
from lockstep.models.mlp import Mlp
from safetensors.torch import load_file, save_file
from vocoder import newest, tensor_files, train

RECIPE = """
extends = "hyper-mlp"
run = { steps = 6, batch = 12, micro_batch = 3, threads = 1 }
data.image = { store = "store", validation = "store" }
networks.classifier = { sizes = [784, 6, 10], weights = "start.safetensors" }
log.every = 1
"""
OPTIMIZER = "phases.classify.optimizer"


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    random = np.random.default_rng(0)
    np.save(folder / "images.npy", random.integers(0, 256, (72, 28, 28), dtype=np.uint8))
    np.save(folder / "labels.npy", np.arange(72) % 10)
    labels = ["--labels", folder / "labels.npy"]
    lockstep("pack", "arrays", folder / "images.npy", folder / "store", *labels)
    torch.manual_seed(0)
    save_file(Mlp([784, 6, 10]).state_dict(), folder / "start.safetensors")
    (folder / "digits.toml").write_text(RECIPE)
    return folder


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"betas": [0.8, 0.99]}),
        ("AdamW", {}),
        ("RMSprop", {"alpha": 0.9}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adagrad", {}),
    ],
)
def test_each_equals_torch_optim(digits, tmp_path, kind, options):
    own = "".join(f"{key} = {str(value).lower()}, " for key, value in options.items())
    table = (
        f"{{ type = '{kind.lower()}', {own} lr = 0.01, weight_decay = 0.1, no_decay = '*1.bias',"
        " groups = [{ match = '*.layer2.*', lr = 0.003, weight_decay = 0.2 }] }"
    )
    settings = [f"{OPTIMIZER}={table}", "run.precision=fp64", "data.image.scale=0.00390625"]
    train(digits / "digits.toml", tmp_path, *settings)

    model = Mlp([784, 6, 10], activate_output=True).double()
    model.load_state_dict(load_file(digits / "start.safetensors"))
    groups = [
        {"params": [model.layer1.weight]},
        {"params": [model.layer1.bias], "weight_decay": 0},
        {"params": model.layer2.parameters(), "lr": 0.003, "weight_decay": 0.2},
    ]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, weight_decay=0.1, **options)
    images, labels = (torch.tensor(np.load(digits / f"{key}.npy")) for key in ("images", "labels"))
    for x, y in zip(images.split(12), labels.split(12), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.double() / 256), y).backward()
        optimizer.step()
    ours = load_file(newest(tmp_path) / "network.classifier.safetensors")
    torch.testing.assert_close(ours, model.state_dict(), rtol=1e-9, atol=1e-11)


def test_a_tower_and_a_plateau_are_exact_on_any_ranks_and_across_a_resume(digits, tmp_path):
    settings = [
        f"{OPTIMIZER}={{ type = 'adam', lr = 1e-3, height = 3 }}",
        "phases.classify.schedule={ type = 'plateau', patience = 1, threshold = 0.5 }",
        "run={ exact = true, steps = 12 }",
        "validation.every=2",
    ]
    recipe = digits / "digits.toml"
    for ranks in (1, 2, 3):
        train(recipe, tmp_path / str(ranks), *settings, ranks=ranks)
        assert tensor_files(tmp_path / str(ranks)) == tensor_files(tmp_path / "1")
    train(recipe, tmp_path / "cut", *settings, flags=["--stop-at", 9], ranks=3, code=75)
    train(recipe, tmp_path / "cut", *settings, ranks=2)
    assert tensor_files(tmp_path / "cut") == tensor_files(tmp_path / "1")

    last = metrics(tmp_path / "cut", "train")[-1]
    assert last["classify/lr"] == pytest.approx(0.01 * last["classify/tower/0/lr"])
    assert last["classify/tower/2/lr"] != 1e-3
    assert 0 <= metrics(tmp_path / "cut", "validation")[-1]["validation/accuracy"] <= 1


def test_an_accepted_rate_replaces_the_learned_one(digits, tmp_path):
    train(digits / "digits.toml", tmp_path)
    settings = ["run.steps=7", f"{OPTIMIZER}.lr=0.5"]
    train(digits / "digits.toml", tmp_path, *settings, flags=["--accept-changes"])
    assert metrics(tmp_path, "train")[-1]["classify/lr"] == pytest.approx(0.5, abs=0.01)


def test_a_towers_memory_is_flat(digits, tmp_path):
    settings = [
        "run={ steps = 10000, batch = 1, micro_batch = 1 }",
        f"{OPTIMIZER}.tuned_by.height=2",
    ]
    quiet = ["log.every=1000", "validation.every=0", "checkpoint.every=0"]
    train(digits / "digits.toml", tmp_path, *settings, *quiet)
    memory = [line["peak_memory"] for line in metrics(tmp_path, "train")]
    # A leak shows in every interval, unlike the one-time growth of the heap by huge pages.
    assert np.median(np.diff(memory)) * (len(memory) - 1) < 2**20


@pytest.mark.parametrize(
    ("schedule", "message"),
    [("plateau", "needs a validation"), ("cosin", "did you mean 'cosine'?")],
)
def test_a_schedule_that_cannot_work_is_refused(digits, tmp_path, schedule, message):
    settings = [f"phases.classify.schedule.type={schedule}", "data.image.validation=0"]
    assert message in train(digits / "digits.toml", tmp_path, *settings, code=2).stderr


def test_the_benchmarks_peer_trains_the_same_tower(digits, tmp_path):
    from benchmarks.hyper import GraphAdam, train_step

    squares = [f"{OPTIMIZER}.initial_square=1e-8", f"{OPTIMIZER}.tuned_by.initial_square=1e-8"]
    train(digits / "digits.toml", tmp_path, *squares)
    model, tower = Mlp([784, 6, 10], activate_output=True), GraphAdam(1e-3, GraphAdam(1e-3))
    weights = load_file(digits / "start.safetensors")
    images, labels = (torch.tensor(np.load(digits / f"{key}.npy")) for key in ("images", "labels"))
    batches = zip((images / 255).split(12), labels.split(12), strict=True)
    losses = [train_step(model, weights, tower, x, y).item() for x, y in batches]
    lines = metrics(tmp_path, "train")
    assert [line["loss"] for line in lines] == pytest.approx(losses, abs=1e-4)
    assert lines[-1]["classify/lr"] == pytest.approx(tower.hyper["lr"].item(), abs=1e-5)
