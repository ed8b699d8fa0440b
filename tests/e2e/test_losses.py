"""Padding, ignored labels and the cut of a batch change no loss; wrong labels are refused."""

import numpy as np
import pytest
import torch
from devices import on_device
from harness import lockstep, metrics, sets
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

LENGTHS = (9, 10, 50, 31, 12, 50, 23, 14)
RECIPE = """
run = {{ steps = 1, batch = 8, micro_batch = 2, threads = 1 }}
log.every = 1
{data}
networks.net = {{ type = "torchscript", file = "model.pt" }}
[[phases]]
name = "p"
trains = ["net"]
optimizer = {{ type = "sgd", lr = 0 }}
injectors = [{{ type = "generator", generator = "net", {call} }}]
losses = [{losses}]
"""
TAGGING = """
data.x = { store = "x", shuffle = false, validation = "x_held" }
data.y = { store = "y", paired_with = "x", validation = "y_held" }
"""
TAGS = '{ type = "cross_entropy", logits = "out", labels = "y" }'
CLASSES = '{ type = "cross_entropy", logits = "out", labels = "x_label" }'


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pack(folder, store, arrays):
    (folder / f"{store}.files").mkdir()
    for number, array in enumerate(arrays):
        np.save(folder / f"{store}.files" / f"item{number}.npy", array.numpy())
    lockstep("pack", "arrays", f"{store}.files", store)


def write_recipe(folder, model, data, losses, call='in = "x", out = "out"'):
    torch.jit.script(model).save("model.pt")
    (folder / "recipe.toml").write_text(RECIPE.format(data=data, losses=losses, call=call))


def train(*overrides, run="run", **options):
    return lockstep("train", "recipe.toml", "--run", run, *sets(*overrides), **options)


def gradient_norm(loss, model):
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients]).norm().item()


def tagged_sequences(folder):
    """The first micro-batch has no label that counts. The first five items also validate."""
    xs = [torch.randn(3, length) for length in LENGTHS]
    ys = [x.argmax(0).masked_fill((x[0] > 0.8) | (len(x[0]) < 11), -100) for x in xs]
    for name, arrays in (("x", xs), ("y", ys), ("x_held", xs[:5]), ("y_held", ys[:5])):
        pack(folder, name, arrays)
    return xs, ys


@pytest.mark.parametrize(("micro_batch", "ranks"), [(1, None), (2, 3), (8, None)])
def test_training_and_validation_match_pytorch_on_unpadded_items(tmp_path, micro_batch, ranks):
    xs, ys = tagged_sequences(tmp_path)
    model = nn.Conv1d(3, 3, 1)
    write_recipe(tmp_path, model, TAGGING, TAGS + ', { type = "total_variation", key = "out" }')
    train(f"run.micro_batch={micro_batch}", ranks=ranks)

    def plain(count):
        scores, labels = [model(x) for x in xs[:count]], torch.cat(ys[:count])
        joined = torch.cat(scores, 1).T
        roughness = torch.cat([each.diff() for each in scores], 1).abs().mean()
        accuracy = (joined.argmax(1) == labels).sum() / (labels != -100).sum()
        return F.cross_entropy(joined, labels) + roughness, roughness.item(), accuracy.item()

    (step,), (held,) = metrics("run", "train"), metrics("run", "validation")
    for line, prefix, total, count in (
        (step, "p", "loss", 8),
        (held, "validation", "validation/loss", 5),
    ):
        loss, roughness, accuracy = plain(count)
        assert line[total] == pytest.approx(loss.item(), rel=1e-5)
        assert line[f"{prefix}/loss/out"] == pytest.approx(roughness, rel=1e-5)
        assert line[f"{prefix}/accuracy"] == pytest.approx(accuracy, rel=1e-5)
    assert step["p/grad_norm"] == pytest.approx(gradient_norm(plain(8)[0], model), rel=1e-5)


def test_uneven_counts_give_the_same_bits_on_any_ranks_and_across_a_resume(tmp_path):
    tagged_sequences(tmp_path)
    model = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3), nn.Dropout(0.2))
    write_recipe(tmp_path, model, TAGGING, TAGS + ', { type = "direct", key = "out" }')
    exact = ("run.exact=true", "run.steps=4", "phases.p.optimizer.lr=0.1")
    train(*exact, run="one")
    lockstep("train", "recipe.toml", "--run", "two", "--stop-at", 2, *sets(*exact), code=75)
    train(*exact, "run.shard_optimizer=true", run="two", ranks=3)
    one, two = (
        (tmp_path / run / "checkpoints/step-000000004/network.net.safetensors").read_bytes()
        for run in ("one", "two")
    )
    assert one == two
    one, two = ([line["loss"] for line in metrics(run, "train")] for run in ("one", "two"))
    assert one == two


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(3, 3, 1)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return F.cross_entropy(self.layer(x), y), (y != -100).sum()


def test_a_direct_loss_is_weighed_by_its_count(tmp_path):
    xs, ys = tagged_sequences(tmp_path)
    model = OwnLoss()
    direct = '{ type = "direct", key = "mean", count = "n" }'
    write_recipe(tmp_path, model, TAGGING, direct, 'in = ["x", "y"], out = ["mean", "n"]')
    train("data.y.pad_value=-100")
    loss, _ = model(torch.cat(xs, 1)[None], torch.cat(ys)[None])
    (step,) = metrics("run", "train")
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert step["p/grad_norm"] == pytest.approx(gradient_norm(loss, model), rel=1e-5)


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("ieee", 1e-5), ("fp16", 2e-2)])
def test_uneven_counts_on_the_device_follow_the_cpu(tmp_path, own_loss, precision, tolerance):
    tagged_sequences(tmp_path)
    if own_loss:
        direct = '{ type = "direct", key = "mean", count = "n" }'
        write_recipe(tmp_path, OwnLoss(), TAGGING, direct, 'in = ["x", "y"], out = ["mean", "n"]')
    else:
        write_recipe(tmp_path, nn.Conv1d(3, 3, 1), TAGGING, TAGS)
    tower = "phases.p.optimizer={type='sgd', lr=0.01, tuned_by={type='sgd', lr=1e-3}}"
    settings = ("run.steps=3", "data.y.pad_value=-100", tower)
    train(*settings, "run.device=cpu", run="cpu")
    settings += (f"run.precision={precision}",)
    on_device("train", "recipe.toml", "--run", "run", settings=settings, ranks=2)
    ours, expected = ([line["loss"] for line in metrics(run, "train")] for run in ("run", "cpu"))
    assert ours == pytest.approx(expected, rel=tolerance)


class Strided(nn.Module):
    """Takes [B, T, C], and gives fewer frames with the channels first."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(3, 2, 5, stride=4)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.transpose(1, 2)).square()


def test_padding_is_followed_through_a_strided_network(tmp_path):
    xs, model = [torch.randn(length, 3) for length in LENGTHS], Strided()
    pack(tmp_path, "x", xs)
    write_recipe(tmp_path, model, 'data.x.store = "x"', '{ type = "direct", key = "out" }')
    train("run.micro_batch=4")
    loss = torch.cat([model(x[None]) for x in xs], 2).mean()
    (step,) = metrics("run", "train")
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert step["p/grad_norm"] == pytest.approx(gradient_norm(loss, model), rel=1e-5)


def test_the_padding_of_small_pictures_is_in_no_loss(tmp_path):
    (tmp_path / "pictures").mkdir()
    for number in range(8):
        Image.new("RGB", (3 + number, 12 - number), (51, 51, 51)).save(f"pictures/{number}.png")
    lockstep("pack", "images", "pictures", "x")
    model = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.ones_(model.weight)
    data = 'data.x = { store = "x", crop = 9, short_items = "pad" }'
    write_recipe(tmp_path, model, data, '{ type = "pixel", fake = "out", real = "x" }')
    train()
    assert metrics("run", "train")[0]["loss"] == pytest.approx(3 * 0.2 - 0.2)


def labelled_store(name, labels):
    np.save("rows.npy", np.ones((len(labels), 3), "f4"))
    np.save("labels.npy", labels)
    lockstep("pack", "arrays", "rows.npy", name, "--labels", "labels.npy")


@pytest.mark.parametrize("store", ["x", "held"])
def test_a_label_beyond_the_classes_is_refused_before_the_first_step(tmp_path, store):
    for name in ("x", "held"):
        labels = np.arange(900) % 4
        labels[777] = 4 if name == store else 0
        labels[5] = 255
        labelled_store(name, labels)
    data = 'data.x = { store = "x", shuffle = false, validation = "held" }'
    late = CLASSES.replace(" }", ", ignore_label = 255, after = 50 }")
    write_recipe(tmp_path, nn.Linear(3, 4), data, late)
    checked = lockstep("check", "recipe.toml", *sets("run.steps=99"), code=2)
    for said in (checked.stderr, train("run.steps=99", code=2).stderr):
        assert "the label 4" in said and f"777 in {tmp_path / store}" in said
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_wrong_label_of_a_paired_store_is_named_when_met(tmp_path, label):
    ys = [torch.zeros(length, dtype=torch.int64) for length in LENGTHS]
    ys[5][7] = label
    pack(tmp_path, "x", [torch.randn(3, length) for length in LENGTHS])
    pack(tmp_path, "y", ys)
    data = 'data.x.store = "x"\ndata.y = { store = "y", paired_with = "x" }'
    write_recipe(tmp_path, nn.Conv1d(3, 3, 1), data, TAGS)
    assert f"the label {label} (for y: item5" in train(code=2).stderr


class Fails(nn.Module):
    def __init__(self, elements):
        super().__init__()
        self.layer = nn.Linear(3, 4)
        self.elements = elements

    def forward(self, x: Tensor) -> Tensor:
        assert self.elements > 0, "CUDA says: out of memory, cannot allocate"
        return self.layer(x) + torch.empty(self.elements)[0]


@pytest.mark.parametrize(("elements", "code"), [(0, 2), (2**55, 1)])
def test_the_exit_code_follows_the_error_and_not_its_words(tmp_path, elements, code):
    labelled_store("x", np.arange(8) % 4)
    write_recipe(tmp_path, Fails(elements), 'data.x.store = "x"', CLASSES)
    assert "out of memory" in train(code=code).stderr


def test_replay_replaces_no_other_file(tmp_path):
    labelled_store("x", np.arange(8) % 4)
    write_recipe(tmp_path, nn.Linear(3, 4), 'data.x.store = "x"', CLASSES)
    train()
    said = lockstep("replay", "run", "--step", 1, "--out", "model.pt", code=2).stderr
    assert "use another --out" in said
