"""A small task whose network, injectors, losses and transforms are Python, and its plain twin."""

import json

import numpy as np
import pytest
import torch
from harness import lockstep as command
from harness import metrics
from safetensors.torch import load_file
from torch.nn import functional

STEPS, BATCH, MICRO_BATCH = 6, 8, 2
_draws = np.random.default_rng(0)
ROWS = torch.from_numpy(_draws.normal(size=(160, 6)).astype(np.float32))
LABELS = ROWS[:, :3].argmax(1)

# This is a user's file, which uses every generator and has every kind of state that is kept.
TASK = """\
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.2):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(6, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(n, n), nn.BatchNorm1d(n), nn.Dropout(dropout), nn.Tanh())
            for n in (width, width)
        )
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.head = nn.Linear(width, 3)
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        x = self.first(x) * self.level
        if self.training:
            self.level = 0.9 * self.level + 0.1 * x.detach().abs().mean()
            x = x * (1 + 0.1 * np.random.rand()) + 0.1 * random.random() * float(torch.rand(()))
        x = self.blocks[0](x)
        last = self.blocks[1]
        x = checkpoint(last, x, use_reentrant=True) if x.requires_grad else last(x)
        return {"logits": self.head(x), "hidden": x}


def jitter(sample, training):
    noise = np.random.randn(6) + torch.randn(6).numpy() + random.random()
    return {**sample, "x": sample["x"] + 0.1 * torch.tensor(noise).float() * training}


def smooth(label, step):
    return {"target": nn.functional.one_hot(label, 3) * 0.9 + 0.01 * step * np.random.rand()}


def loss(logits, target):
    return -(logits.log_softmax(1) * target).sum(), len(target)
"""

RECIPE = """\
[run]
steps = 6
batch = 8
micro_batch = 2
exact = true
device = "cpu"

[log]
every = 1

[validation]
every = 3

[data.x]
store = "store"
validation = 0.1
transform = "task.py:jitter"

[networks.model]
type = "python"
factory = "task.py:Net"
args = { width = 8 }
ema = true

[[phases]]
name = "learn"
trains = ["model"]
optimizer = { type = "adam", lr = 0.01 }
injectors = [
  { type = "python", function = "task.py:smooth", in = "x_label", out = "target" },
  { type = "generator", generator = "model", in = { x = "x" }, out = { scores = "logits" } },
]
losses = [{ type = "python", function = "task.py:loss", in = ["scores", "target"] }]

[infer.scores]
inputs = { x = { kind = "array" } }
injectors = [{ type = "generator", generator = "model", in = "x", out = "logits" }]
outputs = { logits = { kind = "array" } }
"""


def pack_rows(folder, rows=ROWS, labels=LABELS):
    np.save(folder / "x.npy", rows.numpy())
    np.save(folder / "y.npy", labels.numpy())
    command("pack", "arrays", "x.npy", "store", "--labels", "y.npy", cwd=folder)
    return folder / "store"


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return pack_rows(tmp_path_factory.mktemp("rows"))


def write_project(folder, store):
    """Returns the recipe's file."""
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(TASK)
    (folder / "recipe.toml").write_text(RECIPE.replace('"store"', json.dumps(str(store))))
    return folder / "recipe.toml"


def recipe(store, network=None, run=(), data=(), **phase):
    """Returns a dict that trains "model" on the rows in their order."""
    learn = {
        "name": "learn",
        "trains": ["model"],
        "optimizer": {"type": "sgd", "lr": 0.1},
        "injectors": [{"type": "generator", "generator": "model", "in": "x", "out": "logits"}],
        "losses": [{"type": "cross_entropy", "logits": "logits", "labels": "x_label"}],
    }
    sizes = {"steps": STEPS, "batch": BATCH, "micro_batch": MICRO_BATCH}
    return {
        "run": {**sizes, "device": "cpu", "threads": 1, **dict(run)},
        "log": {"every": 1},
        "data": {"x": {"store": store, "shuffle": False, **dict(data)}},
        "networks": {"model": {"type": "python", **network}} if network else None,
        "phases": [learn | phase],
    }


def train_plainly(model, optimizer, steps=range(STEPS), loss=functional.cross_entropy, before=None):
    """Takes whole batches, with nothing of lockstep, and returns the losses."""
    found = []
    for step in steps:
        rows = slice(step * BATCH, (step + 1) * BATCH)
        optimizer.zero_grad()
        value = loss(model(ROWS[rows]), LABELS[rows])
        value.backward()
        if before is not None:
            before(step)
        optimizer.step()
        found.append(value.item())
    return found


def losses(run):
    return [line["loss"] for line in metrics(run, "train")]


def saved(run, file="network.model"):
    return load_file(max((run / "checkpoints").glob("step-*")) / f"{file}.safetensors")


def saved_bytes(run):
    newest = max((run / "checkpoints").glob("step-*"))
    return {file.name: file.read_bytes() for file in newest.glob("*.safetensors")}


def assert_same_weights(ours, theirs, tolerance=2e-6):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)
