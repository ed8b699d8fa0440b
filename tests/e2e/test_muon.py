"""Muon, layer-wise decay and the extension of a `wsd` run, against PyTorch's own loop."""

import lockstep
import pytest
import torch
from classifier import column, kept
from classifier import lockstep as line
from devices import on_device
from harness import lockstep as command
from harness import sets
from own_code import assert_same_weights, losses, recipe, saved_bytes, train_plainly
from torch import nn

MUON = 'phases.p.optimizer={type="muon", lr=0.02, no_muon="net.layer2.*"}'


def network():
    torch.manual_seed(0)
    layers = nn.Linear(6, 12), nn.Tanh(), nn.Unflatten(1, (4, 3)), nn.Conv1d(4, 5, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(10, 3))


class PlainMuon:
    def __init__(self, model, adamw, **options):
        self.model = model
        self.views = {p: p.detach().flatten(1) for p in model.parameters() if p.dim() > 1}
        others = [p for p in model.parameters() if p.dim() == 1]
        self.parts = (
            torch.optim.Muon(self.views.values(), **options),
            torch.optim.AdamW(others, **adamw),
        )

    def zero_grad(self):
        self.model.zero_grad()

    def step(self):
        for parameter, view in self.views.items():
            view.grad = parameter.grad.flatten(1)
        for part in self.parts:
            part.step()


def distance(model, other):
    flat = nn.utils.parameters_to_vector
    return (flat(model.parameters()) - flat(other.parameters())).norm().item()


@pytest.mark.parametrize("precision", ["bf16", "full"])
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}],
)
def test_muon_is_pytorchs(store, tmp_path, options, precision):
    ours, theirs, adamw = network(), network(), {"lr": 0.01, "weight_decay": 0.3}
    optimizer = {"type": "muon", "lr": 0.05, "precision": precision, "adamw": adamw, **options}
    tables = recipe(store, run={"micro_batch": 8}, optimizer=optimizer, clip_norm=0.2)
    lockstep.train(tables, tmp_path, networks={"model": ours})
    train_plainly(
        theirs,
        PlainMuon(theirs, adamw, lr=0.05, **options),
        before=lambda _: nn.utils.clip_grad_norm_(theirs.parameters(), 0.2),
    )
    # The iterations round to eight bits. Another order of summation flips a few of those roundings,
    # and a matrix of low rank amplifies them.
    share = 2**-8 if precision == "bf16" else 0.1
    assert distance(ours, theirs) < share * distance(theirs, network())


@pytest.mark.parametrize("kind", ["adamw", "python", "muon", "aten"])
def test_layer_decay_is_a_group_for_each_layer(store, tmp_path, kind):
    optimizer = {"type": "adamw", "lr": 0.05, "weight_decay": 0.2}
    if kind == "python":
        optimizer = {
            "type": kind,
            "factory": "torch.optim:AdamW",
            "args": {"lr": 0.05, "weight_decay": 0.2},
        }
    elif kind == "muon":
        optimizer |= {"type": kind, "no_muon": "*"}
    optimizer["layer_decay"] = {"factor": 0.5, "layers": ["model.0.*", "model.#.weight"]}
    ours, theirs = network(), network()
    tables = recipe(store, run={"tuned": kind != "aten"}, optimizer=optimizer)
    lockstep.train(tables, tmp_path, networks={"model": ours})
    shares = {"0.weight": 1 / 8, "0.bias": 1 / 8, "3.weight": 1 / 4, "5.weight": 1 / 2}
    groups = [
        {"params": [p], "lr": 0.05 * shares.get(name, 1)} for name, p in theirs.named_parameters()
    ]
    train_plainly(theirs, torch.optim.AdamW(groups, weight_decay=0.2))
    assert_same_weights(ours, theirs)


def test_muon_has_the_same_bits_shared_sharded_and_resumed(classifier, tmp_path):
    settings = (
        MUON,
        "networks.net.sizes=[16,12,8,4]",
        "run.exact=true",
        "run.micro_batch=4",
        "run.steps=8",
    )
    line("train recipe.toml --run whole", *settings)
    line("train recipe.toml --run cut --stop-at 3", *settings, ranks=3, code=75)
    line(
        "train recipe.toml --run cut --stop-at 6",
        *settings,
        "run.shard_optimizer=true",
        ranks=2,
        code=75,
    )
    line("train recipe.toml --run cut", *settings, ranks=2)
    assert saved_bytes(tmp_path / "cut") == saved_bytes(tmp_path / "whole")
    assert any(
        b"momentum_buffer" in file and b"exp_avg" in file
        for file in saved_bytes(tmp_path / "cut").values()
    )


def test_muon_steps_on_a_device_as_on_the_cpu(classifier, tmp_path):
    settings = (MUON, "networks.net.sizes=[16,12,8,4]", "run.steps=8", "log.every=4")
    command(
        "train",
        "recipe.toml",
        "--run",
        "cpu",
        *sets(*settings),
    )
    on_device("train", "recipe.toml", "--run", "device", settings=settings, ranks=2)
    assert losses(tmp_path / "device") == pytest.approx(losses(tmp_path / "cpu"), abs=0.01)


def test_a_wsd_run_is_extended_from_before_its_cooldown(classifier, tmp_path):
    settings = (
        'phases.p.schedule={type="wsd"}',
        "checkpoint.every=4",
        "checkpoint.keep=1",
        "log.every=1",
    )
    line("train recipe.toml --run short", *settings, "run.steps=20")
    assert kept("short") == [17, 20]
    line("train recipe.toml --run long", *settings, "run.steps=40")
    assert column("long", "p/lr")[32] == 0.03 > column("long", "p/lr")[33]
    refusal = line("train recipe.toml --run short", *settings, "run.steps=40", code=2)
    assert "before the cooldown" in refusal.stderr
    line("train recipe.toml --run extended --from short@17", *settings, "run.steps=40")
    assert saved_bytes(tmp_path / "extended") == saved_bytes(tmp_path / "long")


def test_a_checkpoint_that_turns_out_to_precede_the_cooldown_is_kept(classifier):
    settings = ('phases.p.schedule={type="wsd"}', "checkpoint.every=1", "checkpoint.keep=1")
    line("train recipe.toml --run run --stop-at 17", *settings, "run.steps=40", code=75)
    line("train recipe.toml --run run --accept-changes", *settings, "run.steps=20")
    assert kept("run") == [17, 20]


def test_muons_state_moves_to_pytorch_and_back(store, tmp_path):
    def mlp():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

    def train(model, run, steps, first=0, **phase):
        optimizer = {"type": "muon", "lr": 0.05}
        tables = recipe(
            store,
            run={"micro_batch": 8, "steps": steps, "first_step": first},
            optimizer=optimizer,
            **phase,
        )
        lockstep.train(tables, tmp_path / run, networks={"model": model})

    whole, moved, file = mlp(), mlp(), tmp_path / "state.safetensors"
    train(whole, "whole", 6)
    train(moved, "first", 2)
    command("export", tmp_path / "first", "--optimizer", "--out", file)
    plain = PlainMuon(moved, {"lr": 0.05, "weight_decay": 0.1})
    plain.parts = torch.optim.Muon([moved[0].weight, moved[2].weight], lr=0.05), plain.parts[1]
    lockstep.load_optimizer(plain.parts, {"model": moved}, file)
    assert [len(part.state) for part in plain.parts] == [2, 2]
    lockstep.save_optimizer(plain.parts, {"model": moved}, file)
    train(moved, "last", 6, first=2, optimizer_state=file)
    assert distance(moved, whole) == 0
