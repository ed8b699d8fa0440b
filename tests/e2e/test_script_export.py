"""python/lockstep/script: what it exports, and what it refuses."""

import copy

import pytest
import torch
from lockstep.script import ExportError, export
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* is deprecated"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]

NORMS = {
    "weight hook": nn.utils.weight_norm,
    "weight hook, whole": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "spectral hook": nn.utils.spectral_norm,
    "weight": parametrizations.weight_norm,
    "spectral": parametrizations.spectral_norm,
    "spectral, thrice": lambda layer: parametrizations.spectral_norm(layer, n_power_iterations=3),
    "both, on two tensors": lambda layer: parametrizations.spectral_norm(
        parametrizations.weight_norm(layer), name="bias", dim=0
    ),
}


class Unscriptable(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return max([self.inner(x)], key=id)


def normed_layers(norm):
    layers = [nn.Conv1d(2, 3, 3), nn.ConvTranspose1d(3, 4, 2), nn.Linear(7, 2)]
    return nn.Sequential(*map(norm, layers))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_normed_layers_train_alike_under_the_same_keys(tmp_path, norm, traced):
    torch.manual_seed(0)
    model, x = normed_layers(NORMS[norm]), torch.randn(4, 2, 8)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert export(model, tmp_path / "model.pt", x, trace=traced).traced == traced
    assert torch.equal(torch.get_rng_state(), random)
    loaded = torch.jit.load(tmp_path / "model.pt").train()
    for module in (model, loaded):
        torch.testing.assert_close(dict(module.state_dict()), dict(before), rtol=0, atol=0)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (module(x) - module(x.flip(0)).square()).mean().backward()  # Two calls, as in a GAN.
            optimizer.step()
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()))
    normed_layers(NORMS[norm]).load_state_dict(loaded.state_dict(), strict=True)


def test_tracing_is_the_fallback_and_says_why(tmp_path):
    model = Unscriptable(parametrizations.spectral_norm(nn.Linear(3, 3)))
    with pytest.warns(UserWarning, match=r"would not script.*key=id"):
        assert export(model, tmp_path / "model.pt", torch.randn(2, 3)).traced
    with pytest.raises(ExportError, match="script: "):
        export(model, tmp_path / "other.pt", torch.randn(2, 3), trace=False)


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class LouderInTraining(nn.Module):
    def forward(self, x):
        return x * 2 if self.training else x


class FixedBatch(nn.Module):
    def forward(self, x):
        return x * int(x.size(0))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Reversed(nn.Module):
    def forward(self, x):
        return Reversal.apply(x)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (nn.Sequential(nn.Linear(3, 3), nn.Dropout()), r"'inner\.1' \(Dropout\)"),
        (nn.BatchNorm1d(3), r"'inner' \(BatchNorm1d\)"),
        (FunctionalDropout(), r"dropout at .*test_script_export\.py:\d+"),
        (LouderInTraining(), "in eval mode, forward differs .* in result 0"),
        (FixedBatch(), "on one more sample differs"),
        (Reversed(), "Reversal"),
        (parametrizations.orthogonal(nn.Linear(3, 3)), r"'inner\.weight' .* by _Orthogonal"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(tmp_path, inner, message):
    (tmp_path / "model.pt").write_text("old")
    with pytest.raises(ExportError, match=message):
        export(Unscriptable(inner), tmp_path / "model.pt", torch.randn(4, 3))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


class HalfLearned(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x: Tensor) -> Tensor:
        return x * ((self.gain + self.gain.detach()) / 2 if torch.jit.is_scripting() else self.gain)


def test_gradients_are_checked_beside_results(tmp_path):
    with pytest.raises(ExportError, match="the gradient of 'gain', by 0.5"):
        export(HalfLearned(), tmp_path / "model.pt", torch.randn(2, 3), trace=False)


def test_a_gradient_hook_is_not_dropped(tmp_path):
    model = nn.Linear(3, 3)
    model.weight.register_hook(torch.tril)
    with pytest.raises(ExportError, match="'weight' has a gradient hook"):
        export(model, tmp_path / "model.pt", torch.randn(2, 3))


def test_only_a_torchscript_file_is_replaced(tmp_path):
    model, file = nn.Linear(3, 3), tmp_path / "model.pt"
    for _ in range(2):
        export(model, file, torch.randn(2, 3))
    torch.save(model.state_dict(), file)
    with pytest.raises(ExportError, match="is no TorchScript file"):
        export(model, file, torch.randn(2, 3))
    assert torch.load(file).keys() == {"weight", "bias"}


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def encode(self, x: Tensor, gain: float = 2.0) -> Tensor:
        return self.layer(x) * gain


def test_other_methods_need_no_decorator_and_no_forward(tmp_path):
    model, x = Codec(), torch.randn(2, 3, 4)
    assert export(model, tmp_path / "model.pt", methods={"encode": x}).methods == ("encode",)
    loaded = torch.jit.load(tmp_path / "model.pt").eval()
    torch.testing.assert_close(loaded.encode(x), model.eval().encode(x))
    assert not vars(Codec.encode)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give an example"),
        ({"example": torch.ones(2, 5)}, "eager module's forward fails on its example"),
        ({"methods": {"encode": torch.ones(2, 3)}}, "has no method 'encode'"),
    ],
)
def test_a_wrong_call_is_explained(tmp_path, arguments, message):
    with pytest.raises(ExportError, match=message):
        export(nn.DataParallel(nn.Linear(3, 3)), tmp_path / "model.pt", **arguments)
