"""The exporter refuses a trace that would lose a branch, a draw or state, and no other."""

import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from lockstep.script import ExportError, export
from torch import nn
from torch.nn import functional as F
from torchvision.ops import StochasticDepth

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated")

RARELY = 1e-9  # No comparison of results would meet the other branch.
CALLS = 0
GENERATOR = np.random.default_rng(0)


class Block(nn.Module):
    """A layer, and `body(self, x)` as its forward."""

    uses = 0

    def __init__(self, body):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.body = body
        self.steps, self.history, self.level = 0, [], torch.zeros(())
        self.own = random.Random(0)
        self.depth = StochasticDepth(RARELY, "row")
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.body(self, x)


def skipping_if(condition):
    return lambda self, x: x if condition(self, x) else self.layer(x)


def after(action):
    def body(self, x):
        action(self, x)
        return self.layer(x)

    return body


def count_globally(self, x):
    global CALLS
    CALLS += 1


def count_in_the_class(self, x):
    Block.uses += 1


def route(self, x):
    return self.layer(x) if x[x > 1e9].numel() == 0 else x


def unroll(self, x):
    return sum(self.layer(x[:, t]) for t in range(x.size(1)))


DATA = r"test_script_traces\.py:\d+ turns data or a random draw"
SIZE = r"test_script_traces\.py:\d+ turns a size that can vary"
LOSING = {
    "LayerDrop, torch": (skipping_if(lambda s, x: s.training and torch.rand([]) < RARELY), DATA),
    "LayerDrop, item": (skipping_if(lambda s, x: torch.rand(1).item() < RARELY), DATA),
    "LayerDrop, uniform_": (skipping_if(lambda s, x: torch.empty(2).uniform_()[0] < RARELY), DATA),
    "LayerDrop, NumPy": (skipping_if(lambda s, x: np.random.uniform() < RARELY), "NumPy"),
    "LayerDrop, a generator": (skipping_if(lambda s, x: GENERATOR.random() < RARELY), "NumPy"),
    "LayerDrop, a new generator": (
        skipping_if(lambda s, x: np.random.default_rng().random() < RARELY),
        "draws from",
    ),
    "LayerDrop, random": (skipping_if(lambda s, x: random.random() < RARELY), "`random`"),
    "LayerDrop, its own": (skipping_if(lambda s, x: s.own.uniform(0, 1) < RARELY), "`random`"),
    "stochastic depth": (lambda s, x: x + s.depth(s.layer(x)), "another branch in eval mode"),
    "data": (skipping_if(lambda s, x: x.isnan().any()), DATA),
    "data, in eval mode": (skipping_if(lambda s, x: not s.training and x.max() > 1e9), DATA),
    "data, through NumPy": (skipping_if(lambda s, x: x.detach().numpy().max() > 1e9), DATA),
    "a buffer": (skipping_if(lambda s, x: s.count > 1000), DATA),
    "a size that data sets": (route, DATA),
    "a length": (skipping_if(lambda s, x: x.shape[1] > 1000), SIZE),
    "a batch": (skipping_if(lambda s, x: len(x) > 1000), SIZE),
    "a loop": (unroll, SIZE),
    "a counter": (after(lambda s, x: setattr(s, "steps", s.steps + 1)), "state in 'inner.steps'"),
    "a list": (after(lambda s, x: s.history.append(1)), "state in 'inner.history'"),
    "a tensor": (after(lambda s, x: s.level.add_(1)), "state in 'inner.level'"),
    "a new flag": (after(lambda s, x: setattr(s, "on", hasattr(s, "on"))), "state in 'inner.on'"),
    "a global": (after(count_globally), "state in 'CALLS'"),
    "a class's counter": (after(count_in_the_class), "state in 'Block.uses'"),
    "a re-bound buffer": (after(lambda s, x: setattr(s, "count", s.count + 1)), "'inner.count'"),
    "a weight's .data": (
        lambda s, x: s.layer(x) / s.layer.weight.data.norm(),
        "with other inputs and weights differs",
    ),
}


def export_traced(body, file):
    model = nn.Sequential()
    model.inner = Block(body)
    return export(model, file, torch.randn(4, 5, 3), trace=True)


@pytest.mark.parametrize("kind", LOSING)
def test_a_trace_that_loses_something_is_refused(tmp_path, kind):
    body, message = LOSING[kind]
    python, numpy = random.getstate(), np.random.get_state()[1:3]
    with pytest.raises(ExportError, match=message):
        export_traced(body, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())
    assert random.getstate() == python
    np.testing.assert_equal(np.random.get_state()[1:3], numpy)


def checked(self, x):
    assert x.size(1) < 1000
    torch._assert(x.dim() == 3, f"got {x.shape}")
    if x.isnan().any():
        raise ValueError("not a number")
    return self.layer(x)


def stashing(self, x):
    self.hidden = self.layer(x)
    return self.hidden.tanh()


def reshaping(self, x):
    batch, length, _ = x.shape
    places = torch.arange(length, device=x.device).view(1, length, 1) + torch.zeros(batch, 1, 1)
    return F.pad(self.layer(x + places)[:, : length - 1], (0, 0, 0, length)).reshape(batch, -1)


HARMLESS = {
    "checks of the input": checked,
    "a width": lambda s, x: s.layer(x) / math.sqrt(x.size(-1)) if x.size(-1) < 9 else s.layer(x),
    "scratch space": stashing,
    "sizes as they are": reshaping,
    "a buffer, in place": after(lambda s, x: s.count.add_(1)),
    "noise in both modes": lambda s, x: s.layer(x) + torch.randn_like(x),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_trace_that_loses_nothing_is_right_on_other_sizes(tmp_path, kind):
    assert export_traced(HARMLESS[kind], tmp_path / "model.pt").traced
    loaded, eager, x = (
        torch.jit.load(tmp_path / "model.pt"),
        Block(HARMLESS[kind]),
        torch.randn(2, 9, 3),
    )
    eager.layer.load_state_dict(loaded.inner.layer.state_dict())
    torch.manual_seed(0)
    expected = eager(x)
    torch.manual_seed(0)
    torch.testing.assert_close(loaded(x), expected)


def test_pytorchs_own_layers_may_be_traced(tmp_path):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    assert export(layer, tmp_path / "model.pt", torch.randn(2, 3, 4), trace=True).traced


class Scored(NamedTuple):
    scores: torch.Tensor
    loss: torch.Tensor


def test_a_trace_keeps_the_names_of_results_or_is_refused(tmp_path):
    file, x = tmp_path / "model.pt", torch.randn(2, 3)
    export(Block(lambda s, x: {"scores": s.layer(x), "loss": x.sum()}), file, x, trace=True)
    assert list(torch.jit.load(file)(x)) == ["scores", "loss"]
    with pytest.raises(ExportError, match="loses the name of the result 'scores'"):
        export(Block(lambda s, x: Scored(s.layer(x), x.sum())), file, x, trace=True)
