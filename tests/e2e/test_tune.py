"""`check --tune`, and the tuned operators as a script meets them."""

import re
from pathlib import Path

import lockstep
import pytest
import torch
from classifier import lockstep as line
from devices import on_device
from own_code import assert_same_weights, losses, recipe, train_plainly
from torch import nn

# Each call has a fixed cost, which dwarfs any noise, so fewer and larger micro-batches must win.
SLOW = """
import time, torch

class Slow(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 4)

    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x)
"""


def test_it_finds_the_faster_micro_batch_and_says_that_the_result_changes(classifier):
    Path("slow.py").write_text(SLOW)
    network = 'networks.net={type="python", factory="slow.py:Slow"}'
    before = set(Path().rglob("*"))
    report = line("check recipe.toml --tune 32", network, "run.micro_batch=4").stdout
    assert {it for it in set(Path().rglob("*")) - before if "__pycache__" not in it.parts} == set()
    gain, settings = re.search(
        r"(\S+) times as fast, but with another result:\n(.*)", report
    ).groups()
    assert "run.micro_batch=16" in settings and float(gain) > 2, report
    assert re.search(r"run.micro_batch=8 .*changes the result", report)
    line(f"train recipe.toml --run run {settings}", network, "run.steps=2")


def test_on_ranks_and_devices_it_tries_their_settings(classifier):
    report = on_device("check", "recipe.toml", "--tune", 1, ranks=2).stdout
    assert report.count("on 2 rank(s) of GPUs") == 1
    assert all(key in report for key in ("run.bucket_mb", "run.shard_optimizer", "run.precision"))
    assert "run.micro_batch=16" not in report  # A rank would have none.


@pytest.mark.parametrize(
    ("flags", "message"),
    [("0", "more than 0"), ("--ranks 4", "lockstep-run -n 4"), ("--no-files", "neither")],
)
def test_a_wrong_request_is_explained(classifier, flags, message):
    assert message in line(f"check recipe.toml --tune {flags}", code=2).stderr


class Pictures(nn.Module):
    """It takes views of its maps and writes through them, which a change of layout would break."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.draw, self.head = nn.Linear(6, 16 * 144), nn.Linear(16 * 36, 120)
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.MaxPool2d(2)
        )

    def forward(self, x):
        maps = self.body(self.draw(x).view(-1, 16, 12, 12))
        maps.view(len(x), -1)[:, ::2] *= 2
        scores = self.head(maps.view(len(x), -1))
        if scores.requires_grad:
            type(self).node = scores.grad_fn.name()
        return scores


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2"
)
def test_one_key_turns_the_tuned_operators_off_and_none_outlasts_its_run(store, tmp_path):
    before = Pictures()(torch.ones(2, 6))
    nodes = {"plain": Pictures.node}
    for name, tuned in (("off", False), ("on", True)):
        tables = recipe(store, run={"tuned": tuned}, optimizer={"type": "sgd", "lr": 0.01})
        lockstep.train(tables, tmp_path / name, networks={"model": Pictures()})
        nodes[name] = Pictures.node
    assert nodes["plain"] == nodes["off"] != nodes["on"]
    assert losses(tmp_path / "on") == pytest.approx(losses(tmp_path / "off"), rel=1e-5)
    assert torch.equal(Pictures()(torch.ones(2, 6)), before) and Pictures.node == nodes["plain"]


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.draw, self.head = nn.Linear(6, 3 * 64), nn.Linear(8 * 16, 3)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        maps = self.body(self.draw(x).view(-1, 3, 8, 8))
        return self.head(maps.permute(0, 2, 3, 1).view(len(x), -1))  # It fails on other maps.


def test_a_channels_last_network_stays_so(store, tmp_path):
    ours, theirs = ChannelsLast(), ChannelsLast()
    tables = recipe(store, network={"ema": {"rate": 0.5, "deliver": False}})
    lockstep.train(tables, tmp_path, networks={"model": ours})
    train_plainly(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))
    assert_same_weights(ours, theirs)
    assert ours.body[0].weight.stride() == theirs.body[0].weight.stride()
    assert not ours.body[0]._forward_pre_hooks
