"""Python optimisers, and handing an optimiser's state to and from PyTorch."""

import lockstep
import pytest
import torch
from harness import lockstep as command
from own_code import (
    STEPS,
    assert_same_weights,
    losses,
    recipe,
    saved_bytes,
    train_plainly,
)
from safetensors.torch import load_file, save_model
from test_python_training import Base, Tied, twins


class Odd(torch.optim.Optimizer):
    """It keeps a count in its groups, a list and the gradient itself, and draws numbers."""

    def __init__(self, parameters, lr, noise=0.0):
        super().__init__(parameters, {"lr": lr, "noise": noise})

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                state = self.state[p]
                state["signs"] = [*state.get("signs", [])[-1:], p.grad.sign()]
                direction = (
                    p.grad + state.get("last", 0) + sum(state["signs"]) / group["count"] / 50
                )
                p.data = p.data - group["lr"] * (direction + group["noise"] * torch.randn_like(p))
                state["last"] = p.grad


def test_groups_schedules_and_clipping_apply(store, tmp_path):
    ours, theirs = twins()
    optimizer = {
        "type": "python",
        "factory": "torch.optim:NAdam",
        "args": {"lr": 0.05, "weight_decay": 0.1},
        "no_decay": "*.bias",
        "groups": [{"match": "model.head.*", "lr": 0.2}],
    }
    schedule = {"type": "step", "every": 2, "factor": 0.5}
    tables = recipe(store, optimizer=optimizer, clip_norm=0.1, schedule=schedule)
    lockstep.train(tables, tmp_path, networks={"model": ours})

    groups = [
        {
            "params": [p],
            "lr": 0.2 if "head" in name else 0.05,
            "weight_decay": 0.1 * ("bias" not in name),
        }
        for name, p in theirs.named_parameters()
    ]
    plain = torch.optim.NAdam(groups)

    def before(step):
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        for group in plain.param_groups:
            group["lr"] *= 0.5 if step in (2, 4) else 1

    assert losses(tmp_path) == pytest.approx(train_plainly(theirs, plain, before=before), abs=1e-5)
    assert_same_weights(ours, theirs, 1e-4)


def test_an_odd_optimiser_steps_as_in_pytorch(store, tmp_path):
    ours, theirs = twins()
    optimizer = {"type": "python", "factory": Odd, "args": {"lr": 0.1}}
    lockstep.train(recipe(store, optimizer=optimizer), tmp_path, networks={"model": ours})
    train_plainly(theirs, Odd(theirs.parameters(), 0.1))
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("factory", [Odd, "timm.optim:Lamb", "torch.optim:Adafactor"])
def test_a_resume_gives_the_same_bits(store, tmp_path, factory):
    arguments = {"lr": 0.05} | ({"noise": 0.1} if factory is Odd else {})
    optimizer = {"type": "python", "factory": factory, "args": arguments}
    tables = recipe(store, {"factory": Base, "ema": True}, {"exact": True}, optimizer=optimizer)
    lockstep.train(tables, tmp_path / "whole")
    for stop in (STEPS // 2, None):
        lockstep.train(tables, tmp_path / "cut", stop_at=stop)
    assert saved_bytes(tmp_path / "cut") == saved_bytes(tmp_path / "whole")


@pytest.mark.parametrize("former", ["Adam", "Adamax"])
def test_native_adam_takes_over_the_state_of_adam_alone(store, tmp_path, former):
    ours, theirs = twins(Base)
    first = {"type": "python", "factory": f"torch.optim:{former}", "args": {"lr": 0.01}}
    for optimizer, stop in ((first, 3), ({"type": "adam", "lr": 0.01}, None)):
        tables = recipe(store, optimizer=optimizer)
        lockstep.train(
            tables, tmp_path, networks={"model": ours}, stop_at=stop, accept_changes=True
        )
    plain = getattr(torch.optim, former)(theirs.parameters(), lr=0.01)
    train_plainly(theirs, plain, range(3))
    if former != "Adam":
        plain = torch.optim.Adam(theirs.parameters(), lr=0.01)
    train_plainly(theirs, plain, range(3, STEPS))
    assert_same_weights(ours, theirs)


class CountsApart(torch.optim.SGD):
    steps_done = 0

    def step(self):
        self.steps_done += 1


@pytest.mark.parametrize(
    ("factory", "run", "message"),
    [
        (lambda given: torch.optim.SGD(given[1:]), {}, "leaves out 1 parameter.*model.first.bias"),
        (CountsApart, {"exact": True}, "steps_done"),
        ("torch.optim:SGD", {"shard_optimizer": True}, "cannot be sharded"),
    ],
)
def test_an_unfit_optimiser_is_refused(store, tmp_path, factory, run, message):
    optimizer = {"type": "python", "factory": factory}
    with pytest.raises(lockstep.InputError, match=message):
        lockstep.train(recipe(store, {"factory": Base}, run, optimizer=optimizer), tmp_path)


SAME_OPTIMISERS = {
    "adam": (torch.optim.Adam, {"lr": 0.01}, "adam"),
    "adamw": (torch.optim.AdamW, {"lr": 0.01}, "adamw"),
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}, "sgd"),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.01, "momentum": 0.5}, "rmsprop"),
    "python": (torch.optim.Adam, {"lr": 0.01, "amsgrad": True}, None),
}


def table_of(name):
    kind, options, native = SAME_OPTIMISERS[name]
    return (
        {"type": native, **options}
        if native
        else {"type": "python", "factory": kind, "args": options}
    )


def twenty_plain_steps(name):
    kind, options, _ = SAME_OPTIMISERS[name]
    model, start = twins(Tied)
    expected = train_plainly(model, kind(model.parameters(), **options), range(20))
    return model, expected, start, kind(start.parameters(), **options)


@pytest.mark.parametrize("name", SAME_OPTIMISERS)
def test_ten_steps_in_pytorch_and_ten_here_equal_twenty(store, tmp_path, name):
    whole, expected, model, optimizer = twenty_plain_steps(name)
    train_plainly(model, optimizer, range(10))
    save_model(model, tmp_path / "weights.safetensors")
    lockstep.save_optimizer(optimizer, {"model": model}, tmp_path / "state.safetensors")
    tables = recipe(
        store,
        {"weights": tmp_path / "weights.safetensors"},
        {"steps": 20, "first_step": 10},
        optimizer=table_of(name),
        optimizer_state=tmp_path / "state.safetensors",
    )
    for stop in (15, None):
        lockstep.train(tables, tmp_path / "run", networks={"model": (ours := Tied())}, stop_at=stop)
    assert losses(tmp_path / "run") == pytest.approx(expected[10:], abs=1e-6)
    assert_same_weights(ours, whole)


@pytest.mark.parametrize("name", SAME_OPTIMISERS)
def test_ten_steps_here_and_ten_in_pytorch_equal_twenty(store, tmp_path, name):
    whole, expected, model, optimizer = twenty_plain_steps(name)
    tables = recipe(store, run={"steps": 10}, optimizer=table_of(name))
    lockstep.train(tables, tmp_path / "run", networks={"model": twins(Tied)[0]})
    command("export", "run", "--raw", "--out", "weights.safetensors", cwd=tmp_path)
    command("export", "run", "--optimizer", "--out", "state.safetensors", cwd=tmp_path)
    model.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    lockstep.load_optimizer(optimizer, {"model": model}, tmp_path / "state.safetensors")
    assert train_plainly(model, optimizer, range(10, 20)) == pytest.approx(expected[10:], abs=1e-6)
    assert_same_weights(model, whole)


@pytest.mark.parametrize(
    ("written_by", "network", "read_by", "message"),
    [
        ("python", "model", "adam", "max_exp_avg_sq"),
        ("sgd", "model", "rmsprop", "lacks .*square_avg"),
        ("adam", "other", "adam", "other.first"),
        ("python", "other", "python", "other.first"),
    ],
)
def test_state_that_does_not_fit_is_refused(store, tmp_path, written_by, network, read_by, message):
    _, _, model, optimizer = twenty_plain_steps(written_by)
    train_plainly(model, optimizer)
    lockstep.save_optimizer(optimizer, {network: model}, file := tmp_path / "state.safetensors")
    tables = recipe(store, optimizer=table_of(read_by), optimizer_state=file)
    with pytest.raises(lockstep.InputError, match=message):
        lockstep.train(tables, tmp_path / "run", networks={"model": model})
