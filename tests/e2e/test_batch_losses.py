"""Losses over the whole batch have the value and the gradient of one plain pass."""

import json

import lockstep
import numpy as np
import pytest
import torch
from devices import on_device
from harness import lockstep as command
from harness import metrics, sets
from own_code import (
    ROWS,
    assert_same_weights,
    losses,
    pack_rows,
    recipe,
    saved_bytes,
    train_plainly,
)
from torch import nn
from torch.nn import functional

NCE = {"type": "info_nce", "a": "a", "b": "b", "temperature": 0.3}
TOWERS = """
run = {{ steps = 4, batch = {batch}, micro_batch = {micro}, exact = true }}
log.every = 2
validation.every = 2
data.x = {{ store = {store}, validation = 0.2 }}
networks.left = {{ type = "mlp", sizes = [6, {width}, 4] }}
networks.right = {{ type = "mlp", sizes = [6, 4] }}
[[phases]]
name = "learn"
trains = ["left", "right"]
optimizer = {{ type = "adam", lr = 0.01 }}
injectors = [
  {{ type = "generator", generator = "left", in = "x", out = "a" }},
  {{ type = "generator", generator = "right", in = "x", out = "b" }},
]
losses = [
  {{ type = "info_nce", a = "a", b = "b", accuracy = "found" }},
  {{ type = "cross_entropy", logits = "a", labels = "x_label", weight = 0.1 }},
]
"""


class Towers(nn.Module):
    """With `ragged`, micro-batches give different numbers of rows, and some give none."""

    def __init__(self, ragged=False):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(6, 4), nn.Linear(6, 4)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.ragged = ragged

    def forward(self, x):
        x = x[x[:, 0] > -0.3] if self.ragged else x
        return self.left(x), self.right(x.tanh()), self.scale


def plain_nce(a, b, scale):
    scores = scale * functional.normalize(a) @ functional.normalize(b).T
    labels = torch.arange(len(a))
    return (
        functional.cross_entropy(scores, labels) + functional.cross_entropy(scores.T, labels)
    ) / 2


def order_matters(a, label):
    return (a.cumsum(0) * label[:, None]).square().mean()


def train(store, folder, model, chosen, **tables):
    call = {"type": "generator", "generator": "model", "in": "x", "out": ["a", "b", "scale"]}
    made = recipe(store, injectors=[call], losses=chosen, **tables)
    lockstep.train(made, folder, networks={"model": model})


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_info_nce_is_that_of_one_pass(store, tmp_path, ragged, learned):
    ours, theirs = Towers(ragged), Towers(ragged)
    train(store, tmp_path, ours, [NCE | {"log_scale": "scale"} if learned else NCE])
    expected = train_plainly(
        theirs,
        torch.optim.SGD(theirs.parameters(), lr=0.1),
        loss=lambda out, _: plain_nce(*out[:2], out[2].exp() if learned else 1 / 0.3),
    )
    assert losses(tmp_path) == pytest.approx(expected, abs=2e-6)
    assert_same_weights(ours, theirs)


def test_info_nce_in_several_bands_is_that_of_one_pass(store, tmp_path):
    ours, theirs, epochs = Towers(), Towers(), 15
    train(store, tmp_path, ours, [NCE], run={"steps": 1, "batch": 160 * epochs, "micro_batch": 800})
    loss = plain_nce(*theirs(ROWS.repeat(epochs, 1))[:2], 1 / 0.3)
    loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert losses(tmp_path) == pytest.approx([loss.item()], rel=1e-6)
    assert_same_weights(ours, theirs)


def test_a_python_loss_gets_the_batch_in_order_beside_an_ordinary_one(store, tmp_path):
    whole = {"type": "python", "function": order_matters, "in": ["a", "x_label"], "scope": "batch"}
    ordinary = {"type": "cross_entropy", "logits": "b", "labels": "x_label"}
    ours, theirs = Towers(), Towers()
    train(store, tmp_path, ours, [whole | {"weight": 0.05}, ordinary])
    expected = train_plainly(
        theirs,
        torch.optim.SGD(theirs.parameters(), lr=0.1),
        loss=lambda out, y: 0.05 * order_matters(out[0], y) + functional.cross_entropy(out[1], y),
    )
    assert losses(tmp_path) == pytest.approx(expected, abs=2e-6)
    assert_same_weights(ours, theirs)


def test_a_batch_loss_that_is_not_finite_blames_no_one_micro_batch(store, tmp_path):
    broken = {"type": "python", "function": lambda a: a.sum() / 0, "in": "a", "scope": "batch"}
    train(store, tmp_path, Towers(), [broken], run={"steps": 1})
    assert "inf over the whole batch" in (tmp_path / "train.log").read_text()


def test_the_second_run_draws_what_the_first_drew(store, tmp_path):
    drawn = []

    class Noisy(Towers):
        def forward(self, x):
            drawn.append(float(torch.rand(())) + np.random.rand())
            return super().forward(x)

    train(store, tmp_path, Noisy(), [NCE], run={"steps": 1})
    assert len(drawn) == 7 and len(set(drawn)) == 4 and drawn[:3] == drawn[4:]


def test_what_cannot_be_joined_or_would_get_no_gradient_is_refused(store, tmp_path):
    class Uneven(Towers):
        def forward(self, x):
            return [it[:, : 2 + int(x[0, 0] > 0)] for it in super().forward(x)[:2]] + [self.scale]

    with pytest.raises(lockstep.InputError, match="cannot be joined"):
        train(store, tmp_path / "uneven", Uneven(), [NCE])

    class Prototypes(Towers):
        def forward(self, x):
            return self.left(x), self.right.weight, self.scale

    with pytest.raises(lockstep.InputError, match="repeated for each micro-batch"):
        train(store, tmp_path / "table", Prototypes(), [NCE])
    model = Towers()
    sneaks = {"type": "python", "function": lambda a: (a * model.scale).mean(), "in": "a"}
    with pytest.raises(lockstep.InputError, match="not among its keys"):
        train(store, tmp_path / "stray", model, [sneaks | {"scope": "batch"}])


def towers(folder, store, batch=14, micro=2, width=8):
    file = folder / "recipe.toml"
    file.write_text(
        TOWERS.format(store=json.dumps(str(store)), batch=batch, micro=micro, width=width)
    )
    return file


def figures(run):
    lines = metrics(run, "train") + metrics(run, "validation")
    return [{k: v for k, v in it.items() if "loss" in k or "found" in k} for it in lines]


def test_seven_micro_batches_have_the_same_bits_on_one_to_four_ranks(store, tmp_path):
    words = (
        "train",
        towers(tmp_path, store),
        *sets("run.device=cpu", "run.audit_every=2"),
        "--run",
    )
    for ranks in (1, 2, 3, 4):
        run = tmp_path / str(ranks)
        if ranks == 4:
            command(*words, run, "--stop-at", 1, ranks=2, code=75)
        command(*words, run, ranks=ranks)
        assert saved_bytes(run) == saved_bytes(tmp_path / "1")
        assert figures(run) == figures(tmp_path / "1")


def test_the_figures_depend_on_neither_the_micro_batch_nor_the_device(store, tmp_path):
    words = ("train", towers(tmp_path, store), "--run")
    command(*words, tmp_path / "whole", *sets("run.device=cpu", "run.micro_batch=14"))
    on_device(*words, tmp_path / "cut", ranks=2)
    assert "validation/loss/info_nce" in figures(tmp_path / "whole")[-1]
    for ours, theirs in zip(figures(tmp_path / "cut"), figures(tmp_path / "whole"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_eval_at_another_micro_batch_keeps_the_negatives(store, tmp_path):
    run = tmp_path / "run"
    command("train", towers(tmp_path, store), "--run", run, *sets("run.device=cpu"))
    found = json.loads(command("eval", run, "--json", *sets("run.micro_batch=7")).stdout)
    key = "validation/loss/info_nce"
    assert found[key] == pytest.approx(figures(run)[-1][key], abs=1e-5)
    assert "must be a multiple" in command("eval", run, *sets("run.micro_batch=4"), code=2).stderr


def test_memory_follows_the_micro_batch_and_not_the_batch(tmp_path):
    store = pack_rows(tmp_path)

    def peak(batch, micro):
        file = towers(tmp_path, store, batch, micro, width=40_000)
        run = tmp_path / f"{batch}-{micro}"
        settings = sets("run.device=cpu", "run.exact=false", "run.steps=6", "validation.every=0")
        command("train", file, "--run", run, *settings)
        return metrics(run, "train")[-1]["peak_memory"]

    assert peak(1024, 64) < 1.3 * peak(64, 64) < peak(1024, 1024)
