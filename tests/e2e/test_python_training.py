"""Python networks, injectors and losses, trained from this process as from a notebook."""

import copy
import dataclasses
import random
import signal
import warnings
from pathlib import Path

import lockstep
import numpy as np
import pytest
import torch
from harness import ROOT
from harness import lockstep as command
from own_code import (
    LABELS,
    ROWS,
    STEPS,
    assert_same_weights,
    losses,
    recipe,
    saved,
    saved_bytes,
    train_plainly,
)
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.inner(self.first(x).tanh()).tanh())

    def inner(self, x):
        return self.middle(x)


class Reentrant(Base):
    def inner(self, x):
        return checkpoint(self.middle, x, use_reentrant=True)


class ReentrantAndPlain(Base):
    def inner(self, x):
        return self.middle(checkpoint(self.middle, x, use_reentrant=True))


class NonReentrant(Base):
    def inner(self, x):
        return checkpoint(self.middle, x, use_reentrant=False)


class Nesting(torch.autograd.Function):
    """It hides its layer from the graph, as reversible networks do, under a name of its own."""

    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.layer(context.x).backward(gradient)
        return None, context.x.grad


class Nested(Base):
    def inner(self, x):
        return Nesting.apply(self.middle, x)


class PartlyScripted(Base):
    def __init__(self):
        super().__init__()
        self.middle.register_buffer("constant", torch.ones(2))
        self.middle = torch.jit.script(self.middle)


class Tied(Base):
    def __init__(self):
        super().__init__()
        self.middle.weight = self.first.weight


class Frozen(Base):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)


class Parametrised(Base):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.first)
        nn.utils.parametrizations.orthogonal(self.middle)


class Hooked(Base):
    def __init__(self):
        super().__init__()
        self.middle.register_forward_hook(lambda _, __, result: 2 * result)
        self.head.register_full_backward_hook(lambda _, inputs, __: (3 * inputs[0],))
        self.first.weight.register_hook(lambda gradient: gradient.triu())
        self.middle.weight.register_post_accumulate_grad_hook(self.clear_a_row)

    @staticmethod
    def clear_a_row(weight):
        weight.grad[0] = 0


class AssignsData(Base):
    def inner(self, x):
        self.middle.weight.data = self.middle.weight.data.clamp(-0.2, 0.2)
        return self.middle(x)


class ChangesItsInput(Base):
    def forward(self, x):
        x *= 1 if x.size(0) > 2 else 2  # The plain loop's rows must stay as they are.
        return super().forward(x if x.size(0) > 2 else x / 2)


def twins(kind=Base):
    def make():
        torch.manual_seed(0)
        return kind()

    return make(), make()


@pytest.mark.parametrize(
    "kind",
    [
        Reentrant,
        ReentrantAndPlain,
        NonReentrant,
        Nested,
        PartlyScripted,
        Tied,
        Frozen,
        Parametrised,
        Hooked,
        AssignsData,
        ChangesItsInput,
    ],
)
def test_a_module_trains_in_place_as_in_pytorch(store, tmp_path, kind):
    ours, theirs = twins(kind)
    expected = train_plainly(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))
    result = lockstep.train(recipe(store), tmp_path, networks={"model": ours})
    assert (result.step, result.finished, result.rank) == (STEPS, True, 0)
    assert losses(tmp_path) == pytest.approx(expected, abs=1e-6)
    assert_same_weights(ours, theirs)
    assert [p.requires_grad for p in ours.parameters()] == [
        p.requires_grad for p in theirs.parameters()
    ]
    command("export", tmp_path, "--out", tmp_path / "out.safetensors")
    theirs.load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert_same_weights(ours, theirs, 0)


@dataclasses.dataclass
class Output:
    opaque: object
    extras: dict
    logits: torch.Tensor


class Keywords(Base):
    def forward(self, *, rows, names, options):
        assert (names, options) == (["a", "b"], {"shift": 0, "none": None})
        logits = super().forward(rows)
        return Output(object(), {"twice": torch.distributions.Normal(2 * logits, 1)}, logits)


def describe(x, step, training, prefix):
    assert training and 0 <= step < STEPS and prefix is None
    return ["a", "b"], {"shift": 0, "none": None}, x.numpy().astype(np.float64)


def test_values_cross_as_they_are(store, tmp_path):
    ours, theirs = twins(Keywords)[0], twins()[0]
    made = ["names", "options", "rows"]
    injectors = [
        {"type": "python", "function": describe, "in": "x", "out": made, "args": {"prefix": None}},
        {"type": "generator", "generator": "model", "in": dict(zip(made, made, strict=True))}
        | {"out": {"logits": "extras.twice.mean"}},
    ]
    lockstep.train(recipe(store, injectors=injectors), tmp_path, networks={"model": ours})
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    train_plainly(theirs, optimizer, loss=lambda x, y: functional.cross_entropy(2 * x, y))
    assert_same_weights(ours, theirs)


def without_class_0(logits, labels):
    total = functional.cross_entropy(logits, labels, ignore_index=0, reduction="sum")
    return total, (labels != 0).sum()


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ({"function": without_class_0}, {"ignore_index": 0}),
        ({"function": "torch.nn.functional:cross_entropy", "args": {"reduction": "none"}}, {}),
        (
            {"function": nn.CrossEntropyLoss, "args": {"label_smoothing": 0.2}},
            {"label_smoothing": 0.2},
        ),
    ],
)
def test_a_loss_is_that_of_the_whole_batch(store, tmp_path, loss, options):
    ours, theirs = twins()
    entry = {"type": "python", "in": ["logits", "x_label"], **loss}
    lockstep.train(recipe(store, losses=[entry]), tmp_path, networks={"model": ours})
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    expected = train_plainly(theirs, optimizer, loss=nn.CrossEntropyLoss(**options))
    assert losses(tmp_path) == pytest.approx(expected, abs=1e-6)
    assert_same_weights(ours, theirs)


class Counts(Base):
    """Its graph saves the buffer that it then assigns, and it counts in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def inner(self, x):
        x = self.middle(x) * self.gain
        self.gain = self.gain * 1.1
        self.calls += 1
        return x


def test_buffers_advance_once_a_step_and_never_in_validation(store, tmp_path):
    ours, theirs = twins(Counts)
    tables = recipe(store, data={"validation": store}) | {"validation": {"every": 2}}
    lockstep.train(tables, tmp_path, networks={"model": ours})
    train_plainly(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))
    assert saved(tmp_path)["calls"] == STEPS
    assert_same_weights(ours, theirs)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(6), nn.utils.spectral_norm(nn.Linear(6, 6))

    def forward(self, x):
        noise = (1 + np.random.rand()) * (1 + random.random())
        return functional.dropout(self.layer(self.norm(x)) * noise, 0.2, self.training).tanh()


def stack(calls=None):
    model = nn.Sequential(Noisy(), Noisy(), nn.ReLU(inplace=False), nn.Linear(6, 3))
    if calls is not None:
        model[0].norm.register_forward_pre_hook(lambda *_: calls.append(1))
    return model


def test_recomputing_changes_no_bit(store, tmp_path):
    calls = {False: [], True: []}
    for recompute, log in calls.items():
        network = {"factory": lambda log=log: stack(log), "recompute": recompute}
        lockstep.train(recipe(store, network), tmp_path / str(recompute))
    assert len(calls[True]) == len(calls[False]) + STEPS * 4
    assert saved_bytes(tmp_path / "True") == saved_bytes(tmp_path / "False")


def plain_stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, n), nn.Tanh()) for n in (6, 3)))


@pytest.mark.parametrize("how", [{"compile": True}, {"compile": "blocks", "recompute": True}])
def test_a_compiled_module_trains_alike(store, tmp_path, how, monkeypatch):
    # A fresh machine has no compiler but the build's own.
    prefix = Path((ROOT / "build" / "environment").read_text().strip())
    compiler = str(prefix / "bin" / "x86_64-conda-linux-gnu-g++")
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (compiler,))
    ours, theirs = twins(plain_stack)
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    lockstep.train(recipe(store, how), tmp_path, networks={"model": ours})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    train_plainly(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))
    assert_same_weights(ours, theirs)
    assert not any("forward" in vars(part) for part in ours.modules())


def test_autocast_reaches_the_module(store, tmp_path):
    model, types = Base(), set()
    model.middle.register_forward_hook(lambda _, __, result: types.add(result.dtype))
    lockstep.train(recipe(store, run={"precision": "bf16"}), tmp_path, networks={"model": model})
    assert types == {torch.bfloat16}
    assert model.middle.weight.dtype == torch.float32


def test_a_tower_learns_the_rate_of_a_python_network(store, tmp_path):
    tower = {"type": "sgd", "lr": 0.01, "tuned_by": {"type": "sgd", "lr": 0.1}}
    lockstep.train(recipe(store, {"factory": Base}, optimizer=tower), tmp_path)
    assert saved(tmp_path, "optimizer.learn")["tower/lr"] > 0.02


def test_the_same_call_resumes_and_delivers_the_average(store, tmp_path):
    tables = recipe(store, {"ema": {"rate": 0.5}}, optimizer={"type": "adam", "lr": 0.1})
    whole, first = twins()
    lockstep.train(tables, tmp_path / "whole", networks={"model": whole})
    stopped = lockstep.train(tables, tmp_path / "cut", networks={"model": first}, stop_at=2)
    assert (stopped.step, stopped.finished) == (2, False)
    for _ in range(2):  # The second call finds the run finished.
        lockstep.train(tables, tmp_path / "cut", networks={"model": (later := Base())})
        assert_same_weights(later, whole, 0)
    assert torch.equal(whole.head.weight, saved(tmp_path / "whole", "ema.model")["head.weight"])
    assert not torch.equal(whole.head.weight, saved(tmp_path / "whole")["head.weight"])


def test_a_run_leaves_the_process_as_it_was(store, tmp_path):
    def settings():
        draws = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return draws, torch.get_num_threads(), torch.backends.cudnn.deterministic

    before = settings()
    run = {"exact": True, "threads": torch.get_num_threads() + 1}
    lockstep.train(recipe(store, {"factory": stack}, run=run), tmp_path)
    assert settings() == before
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_signal_saves_and_raises(store, tmp_path):
    def interrupt(x, step):
        if step == 2 and not (tmp_path / "checkpoints").exists():
            signal.raise_signal(signal.SIGINT)
        return x

    tables = recipe(store, {"factory": Base})
    tables["phases"][0]["injectors"].append(
        {"type": "python", "function": interrupt, "in": "x", "out": "y"}
    )
    with pytest.raises(lockstep.Stopped) as stop:
        lockstep.train(tables, tmp_path)
    assert (stop.value.code, len(losses(tmp_path))) == (75, 3)
    assert lockstep.train(tables, tmp_path).step == STEPS


class Unregistered(Base):
    def __init__(self):
        super().__init__()
        self.extra = [nn.Linear(6, 6)]

    def inner(self, x):
        return self.extra[0](x)


class PlainTensor(Base):
    def __init__(self):
        super().__init__()
        self.gain = torch.ones(6, requires_grad=True)

    def inner(self, x):
        return x * self.gain


class MakesALayer(Base):
    def inner(self, x):
        if not hasattr(self, "late"):
            self.late = nn.Linear(6, 6)
        return self.late(x)


class Raises(Base):
    def inner(self, x):
        raise KeyError("planted")


class RaisesInBackward(Base):
    def inner(self, x):
        if x.requires_grad:
            x.register_hook(lambda _: 1 / 0)
        return x


class CallsBackward(Base):
    def inner(self, x):
        if torch.is_grad_enabled():
            self.middle.weight.square().sum().backward()
        return x


class ExtraState(Base):
    def get_extra_state(self):
        return 1


def shares_memory():
    model = Base()
    model.middle.weight.data = model.first.weight.data
    return model


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Unregistered, r"model\.extra\[0\]\.(weight|bias).*never be trained"),
        (PlainTensor, r"model\.gain.*never be trained"),
        (MakesALayer, r"model\.late\.(weight|bias).*never be trained"),
        (Raises, r"(?s)in inner\n.*KeyError: 'planted'"),
        (RaisesInBackward, r"(?s)1 / 0.*ZeroDivisionError"),
        (CallsBackward, "model.middle.weight.* backward pass of the code's own"),
        (ExtraState, "_extra_state"),
        (shares_memory, "first.weight and middle.weight"),
        (lambda: nn.LazyLinear(3), "call the module once"),
        (lambda: nn.Sequential(nn.SyncBatchNorm(6)), "SyncBatchNorm"),
        (lambda: 3, "must return an nn.Module"),
        ("torch.nn:Linaer", "did you mean 'Linear'"),
        ("no_such_package.models:Net", "no module 'no_such_package'"),
        ("absent.py:Net", "there is no file .*absent.py"),
        ("torch.nn.Linear", "MODULE:NAME"),
    ],
)
def test_what_cannot_be_trained_is_refused(store, tmp_path, factory, message):
    with pytest.raises(lockstep.InputError, match=message):
        lockstep.train(recipe(store, {"factory": factory}), tmp_path)


def test_a_fault_of_the_machine_is_no_input_error(store, tmp_path):
    def factory():
        raise OSError("the hub did not answer") from ConnectionResetError()

    with pytest.raises(lockstep.TrainingError, match="the hub did not answer"):
        lockstep.train(recipe(store, {"factory": factory}), tmp_path)


def test_a_given_module_that_the_recipe_never_uses_is_refused(store, tmp_path):
    with pytest.raises(lockstep.InputError, match="never uses it; did you mean 'model'"):
        lockstep.train(recipe(store, {"factory": Base}), tmp_path, networks={"modle": Base()})


def test_a_loss_keeps_the_modes_that_it_was_made_in(store, tmp_path):
    seen = set()

    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Dropout().eval()

        def forward(self, logits, training):
            seen.add((training, self.training, self.frozen.training))
            return self.frozen(logits).square().mean()

    loss = [{"type": "python", "function": Perceptual, "in": "logits"}]
    tables = recipe(store, {"factory": Base}, data={"validation": 0.1}, losses=loss)
    lockstep.train(tables | {"validation": {"every": 2}}, tmp_path)
    assert seen == {(True, True, False), (False, False, False)}


def test_unused_parameters_are_named(store, tmp_path):
    model = Base()
    model.spare = nn.Linear(2, 2)
    lockstep.train(recipe(store), tmp_path, networks={"model": model})
    assert "model.spare.weight" in (tmp_path / "train.log").read_text()


class Holds(Base):
    def __init__(self, what):
        super().__init__()
        self.what, self.count, self.cache = what, 0, None
        self.own = {"torch": torch.Generator(), "numpy": np.random.default_rng()}.get(what)
        self.register_buffer("hidden", torch.zeros(()), persistent=False)

    def inner(self, x):
        self.count += self.what == "count"
        self.hidden += self.what == "hidden"
        if self.what == "torch":
            x = x + torch.rand((), generator=self.own)
        elif self.what == "numpy":
            x = x + self.own.random()
        elif self.what == "entropy":
            return x + np.random.default_rng().random()
        elif self.cache is None:
            self.cache = torch.arange(6.0)
        self.last = x.detach()
        return self.middle(x)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("count", "model.count"),
        ("hidden", "model.hidden"),
        ("torch", "model.own"),
        ("numpy", "model.own"),
        ("entropy", "model gives two"),
    ],
)
def test_exact_mode_refuses_what_it_cannot_key_or_save(store, tmp_path, what, message):
    network = {"factory": Holds, "args": {"what": what}}
    with pytest.raises(lockstep.InputError, match=message):
        lockstep.train(recipe(store, network, run={"exact": True}), tmp_path)


def test_a_cache_is_no_state_and_a_counter_is_named(store, tmp_path):
    for what, exact in (("cache", True), ("count", False)):
        network = {"factory": Holds, "args": {"what": what}}
        lockstep.train(recipe(store, network, run={"exact": exact}), tmp_path / what)
        assert ("changes model." in (tmp_path / what / "train.log").read_text()) != exact


def test_each_micro_batch_and_generator_draws_anew(store, tmp_path):
    draws = []

    def draw(x):
        draws.extend([torch.rand(()).item(), np.random.rand(), random.random()])
        return x

    tables = recipe(
        store,
        {"factory": Base},
        losses=[
            {"type": "python", "function": functional.cross_entropy, "in": ["logits", "x_label"]}
        ],
    )
    tables["phases"][0]["injectors"].append(
        {"type": "python", "function": draw, "in": "x", "out": "y"}
    )
    for run in "ab":
        lockstep.train(tables, tmp_path / run)
    half = STEPS * 4 * 3
    assert draws[:half] == draws[half:]
    assert len(set(draws)) == half


class MovingTeacher(Frozen):
    def forward(self, x):
        if self.training:
            self.first.bias.data.clamp_(min=0)
        return super().forward(x)


def test_a_frozen_weight_that_moves_is_saved(store, tmp_path):
    lockstep.train(recipe(store, {"factory": MovingTeacher}), tmp_path)
    assert {"first.bias", "first.weight"} & saved(tmp_path).keys() == {"first.bias"}


def test_frozen_weights_come_from_the_copy_only_when_that_is_accepted(store, tmp_path):
    shift = []

    def factory():
        model = Frozen()
        model.first.bias.data += len(shift)
        return model

    tables = recipe(store, {"factory": factory, "ema": True})
    lockstep.train(tables, tmp_path / "whole")
    lockstep.train(tables, tmp_path / "cut", stop_at=2)
    shift.append(1)
    with pytest.raises(lockstep.InputError, match="(?s)frozen weights.*first.bias"):
        lockstep.train(tables, tmp_path / "cut")
    lockstep.train(tables, tmp_path / "cut", accept_changes=True)
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")
    for run in ("whole", "cut"):
        command("export", tmp_path / run, "--out", tmp_path / f"{run}.safetensors")
    exports = [load_file(tmp_path / f"{run}.safetensors") for run in ("whole", "cut")]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_a_weight_that_is_frozen_midway_is_still_saved(store, tmp_path):
    lockstep.train(recipe(store, {"factory": Base}), tmp_path, stop_at=2)
    trained = saved(tmp_path)["first.weight"]
    later = recipe(store, {"factory": Base, "freeze": "first.*"})
    lockstep.train(later, tmp_path, accept_changes=True)
    assert torch.equal(saved(tmp_path)["first.weight"], trained)


def test_first_weights_may_hold_a_tied_tensor_under_any_name(store, tmp_path):
    class Reversed(Base):
        def __init__(self):
            super().__init__()
            self.a = self.middle

    start = Reversed()
    save_model(start, tmp_path / "start.safetensors")
    network = {"factory": Reversed, "weights": tmp_path / "start.safetensors"}
    lockstep.train(recipe(store, network, run={"steps": 1}), tmp_path / "run")
    expected = functional.cross_entropy(start(ROWS[:8]), LABELS[:8]).item()
    assert losses(tmp_path / "run") == pytest.approx([expected], abs=1e-6)


def test_a_module_with_the_old_weight_norm_can_be_averaged(store, tmp_path):
    model = Base()
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model.first)
    start = copy.deepcopy(model.state_dict())
    lockstep.train(recipe(store, {"ema": True}), tmp_path, networks={"model": model})
    assert not torch.equal(model.first.weight_v, start["first.weight_v"])
