"""A TorchScript module's results, state and modes are right, or the module is refused."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from harness import lockstep, metrics, sets
from lockstep.script import export
from script_models import MakesTensors, digits, pack_digits, save_plainly, save_traced
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import StochasticDepth

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")

RECIPE = """
run = {{ steps = 2, batch = 4, micro_batch = 2, threads = 1 }}
log.every = 1
data.image = {{ store = "{store}", reshape = [1, 28, 28], scale = "1/255", shuffle = false }}
networks.net = {{ type = "torchscript", file = "model.pt" }}
[[phases]]
name = "fit"
trains = ["net"]
optimizer = {{ type = "sgd", lr = 0.0 }}
injectors = [{injectors}]
losses = [{{ type = "direct", key = "y" }}]
[infer.call]
inputs.x = {{ kind = "array", like = "none" }}
injectors = [{inferring}]
outputs = {{ {outputs} }}
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return pack_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def recipe(store, tmp_path, monkeypatch):
    """Writes a recipe whose phase and task both make these calls."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    np.save("x.npy", np.array([1, 2], np.float32))

    def write(*calls, keys=("y",)):
        calls = calls or ["out = 'y'"]
        text = ", ".join(
            f"{{ type = 'generator', generator = 'net', in = 'INPUT', {c} }}" for c in calls
        )
        (tmp_path / "recipe.toml").write_text(
            RECIPE.format(
                store=store,
                injectors=text.replace("INPUT", "image"),
                inferring=text.replace("INPUT", "x"),
                outputs=", ".join(f"{key}.kind = 'array'" for key in keys),
            )
        )
        return "recipe.toml"

    return write


def infer(recipe, code=0):
    return lockstep("infer", recipe, "--input", "x=x.npy", "--out", "out", code=code).stderr


def refusal(recipe):
    return lockstep("train", recipe, "--run", "run", code=2).stderr


class Scored(NamedTuple):
    first: Tensor
    second: Tensor
    note: str


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"one": x, "two": 2 * x * self.gain, "layer.3": 3 * x}

    @torch.jit.export
    def fields(self, x: Tensor) -> Scored:
        return Scored(4 * x, 5 * x, "unused")

    @torch.jit.export
    def nested(self, x: Tensor) -> tuple[Tensor, dict[str, dict[str, list[Tensor]]]]:
        return 6 * x, {"losses": {"style": [7 * x, 8 * x]}}


def test_results_are_matched_by_name(recipe):
    save_plainly(Named(), "model.pt")
    factors = {"y": 2, "two": 2, "one": 1, "deep": 3, "second": 5, "first": 4, "top": 6, "inner": 8}
    calls = [
        "out = ['two', 'one']",
        "out = { y = 'two', deep = 'layer.3' }",
        "method = 'fields', out = 'second'",
        "method = 'fields', out = ['first']",
        "method = 'nested', out = { inner = '1.losses.style.1', top = '0' }",
    ]
    infer(recipe(*calls, keys=factors))
    assert {key: np.load(f"out/{key}/x.npy")[0] for key in factors} == factors


@pytest.mark.parametrize("settings", [(), ("networks.net.recompute=true", "run.precision=bf16")])
def test_training_takes_the_named_result_and_a_star_takes_all(recipe, settings):
    save_plainly(Named(), "model.pt")
    mean = digits(0, 4)[0].mean().item()
    for name, factor in (("two", 2), ("*", 6)):
        run = f"run{factor}"
        lockstep("train", recipe(f"out = {{ y = '{name}' }}"), "--run", run, *sets(*settings))
        first = metrics(run, "train")[0]
        assert first["loss"] == pytest.approx(factor * mean, rel=1e-4)
        assert first["fit/grad_norm"] == pytest.approx(2 * mean, rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("out = 'y'", "result 'y', but the method's results are 'one', 'two', 'layer.3'"),
        ("out = ['y', 'one', 'two']", "rename one with out = { KEY = "),
        ("method = 'fields', out = ['y', 'first']", "are 'first', 'second', 'note'"),
        ("method = 'nested', out = { y = '1.loss' }", "'1.losses.style'"),
        ("out = {}", "must name at least one key"),
    ],
)
def test_a_name_that_the_results_lack_is_refused(recipe, call, message):
    save_plainly(Named(), "model.pt")
    assert message in infer(recipe(call), code=2)


class Tally:
    def __init__(self):
        self.total = 0


class Keeper(nn.Module):
    """Each method carries something from call to call in its own way."""

    cache: Tensor | None
    history: list[float]
    table: dict[str, Tensor]

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.mean, self.var, self.hidden = torch.zeros(1), torch.ones(1), torch.zeros(1)
        self.cache, self.history, self.table = None, [], {"sum": torch.zeros(())}
        self.tally = Tally()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("penalty", torch.zeros(()))

    def act(self, x: Tensor, how: str) -> Tensor:
        level = x.detach().mean()
        if how == "assigned":
            self.mean = 0.9 * self.mean + 0.1 * level
        elif how == "through a view":
            self.mean[0].add_(level)
        elif how == "through .data":
            self.mean.data.add_(level)
        elif how == "by batch norm":
            x = F.batch_norm(x, self.mean, self.var, training=True)
        elif how == "once":
            if self.cache is None:
                self.cache = level
        elif how == "appended":
            self.history.append(float(level))
        elif how == "in a dict":
            self.table["sum"].add_(level)
        elif how == "in an object":
            self.tally.total += 1
        elif how == "a parameter":
            self.gain.data.mul_(0.5)
        elif how == "a fraction":
            self.count = self.count + 0.5
        elif how == "left for another":
            self.hidden = x * self.gain
        elif how == "left in a buffer":
            self.penalty = self.gain.square()
        return x * self.gain


class Holder(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.inner, self.how = Keeper(), how

    def forward(self, x: Tensor) -> Tensor:
        return self.inner.act(x, self.how)

    @torch.jit.export
    def left(self, x: Tensor) -> Tensor:
        return self.inner.hidden + self.inner.penalty

    @torch.jit.export
    def scratch(self, x: Tensor) -> Tensor:
        self.inner.hidden = x * self.inner.gain
        return 2 * self.inner.hidden


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("assigned", "changed 'inner.mean', which is no buffer"),
        ("through a view", 'register_buffer("mean", ...)'),
        ("through .data", "changed 'inner.mean'"),
        ("by batch norm", "changed 'inner.mean'"),
        ("once", "changed 'inner.cache'"),
        ("appended", "changed 'inner.history'"),
        ("in a dict", "changed 'inner.table'"),
        ("in an object", "changed 'inner.tally'"),
        ("a parameter", "changed the parameter 'inner.gain'"),
        ("a fraction", "buffer 'inner.count' float32 [], which int64 [] cannot hold"),
        ("left for another", "left reads 'inner.hidden', which forward has set"),
        ("left in a buffer", "left reads 'inner.penalty', which forward has set"),
    ],
)
def test_state_that_would_be_lost_is_refused(recipe, how, message):
    save_plainly(Holder(how), "model.pt")
    assert message in refusal(recipe("out = 'y'", "method = 'left', out = 'z'"))


def test_scratch_space_and_untaken_branches_are_no_state(recipe):
    save_plainly(Holder("left for another"), "model.pt")
    done = lockstep("train", recipe("out = 'z'", "method = 'scratch', out = 'y'"), "--run", "run")
    assert "warning" not in done.stderr
    expected = [2 * digits(start, 4)[0].mean().item() for start in (0, 4)]
    assert [line["loss"] for line in metrics("run", "train")] == pytest.approx(expected)


def test_parameters_that_share_memory_without_a_tie_are_refused(recipe):
    model = nn.Sequential(nn.Linear(28, 28), nn.Linear(28, 28))
    model[1].weight.data = model[0].weight.data
    save_plainly(model, "model.pt")
    assert "'0.weight' and '1.weight' share their memory" in refusal(recipe())


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.total = function, torch.zeros(())

    def forward(self, x):
        return self.function(self, x)


def attend(self, x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(28, 2, 2, dropout=0.5)

    def forward(self, x):
        return self.cell(x[:, 0])[0]


@pytest.mark.parametrize(
    ("layer", "training", "message"),
    [
        (nn.Dropout(), True, "fixed dropout ("),
        (nn.Dropout2d(), False, "in eval mode, for training too"),
        (nn.BatchNorm2d(1), True, "in training mode, for validation and inference too"),
        (nn.BatchNorm2d(1), False, "fixed batch_norm"),
        (nn.InstanceNorm2d(1, track_running_stats=True), False, "fixed instance_norm"),
        (nn.RReLU(), False, "fixed rrelu"),
        (Recurrent(), False, "fixed the dropout of gru"),
        (Applying(attend), True, "random numbers in scaled_dot_product_attention"),
        (StochasticDepth(0.1, "row"), True, "random numbers in bernoulli"),
        (StochasticDepth(0.1, "row"), False, "fixed the StochasticDepth '1' in eval mode"),
        (Applying(lambda self, x: x + self.total.add_(1)), True, "took a tensor for a constant"),
    ],
)
def test_a_trace_that_fixed_a_mode_is_refused(recipe, layer, training, message):
    save_traced(nn.Sequential(nn.Linear(28, 28), layer).train(training), "model.pt")
    text = refusal(recipe())
    assert message in text and "lockstep.script.export" in text


def test_a_trace_in_eval_mode_serves_where_it_is_only_used_so(recipe):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).eval()
    save_traced(model, "model.pt", torch.rand(2, 2))
    infer(recipe())
    assert np.load("out/y/x.npy") == pytest.approx(model(torch.tensor([[1.0, 2]]))[0].tolist())


class MultiheadAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(28, 28), nn.Dropout()

    def forward(self, x: Tensor) -> Tensor:
        return self.drop((self.layer(x) @ x.transpose(2, 3)).softmax(-1)) @ x


def test_attention_that_was_scripted_in_eval_mode_is_no_trace(recipe):
    save_plainly(MultiheadAttention().eval(), "model.pt")
    lockstep("train", recipe(), "--run", "run")


class AlwaysDropping(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.dropout(x, 0.5, True)


def test_randomness_that_is_meant_for_both_modes_is_taken(recipe):
    noisy = nn.Sequential(nn.Linear(28, 2), Applying(lambda self, x: x + torch.randn_like(x)))
    export(noisy, "model.pt", digits(0, 2)[0], trace=True)
    lockstep("train", recipe(), "--run", "exported")
    save_plainly(nn.Sequential(nn.Linear(28, 2), AlwaysDropping()), "model.pt")
    lockstep("train", recipe(), "--run", "scripted")
    save_traced(nn.Sequential(nn.Linear(28, 2), nn.Dropout(0)), "model.pt")
    lockstep("train", recipe(), "--run", "idle")


def test_a_trace_that_makes_tensors_computes_as_in_python(recipe):
    save_traced(model := MakesTensors(), "model.pt", digits(0, 3)[0])
    lockstep("train", recipe(), "--run", "run")
    expected = model(digits(0, 4)[0]).mean().item()
    assert metrics("run", "train")[0]["loss"] == pytest.approx(expected, abs=1e-6)
