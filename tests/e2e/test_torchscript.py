"""Networks of type "torchscript": their state, their calls, their errors and their files."""

import copy
import functools
import shutil
import warnings

import numpy as np
import pytest
import torch
from harness import lockstep, metrics, sets
from lockstep import load_export
from lockstep.script import export
from safetensors.torch import save_file
from script_models import (
    Everything,
    Layouts,
    Signatures,
    assert_moved_alike,
    backward_over,
    convnet,
    digits,
    exported,
    pack_digits,
    save_plainly,
)
from torch.nn import functional as F
from vocoder import all_files, newest, tensor_files

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")

STEPS, BATCH = 4, 24
IN_ORDER = ("data.image.shuffle=false", "data.image.validation=0")
SGD = "phases.classify.optimizer={type='sgd',lr=0.1,weight_decay=0.1}"
LOSS_INSIDE = (
    "phases.classify.injectors=[{ type = 'generator', generator = 'classifier', "
    "method = 'losses', in = 'image', args = { smoothing = 0.1, label = 'image_label' }, "
    "out = ['loss', 'scores'] }]",
    "phases.classify.losses=[{type='direct',key='loss'}]",
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return pack_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def settings(store):
    def words(file, *overrides):
        run = (f"run.steps={STEPS}", f"run.batch={BATCH}", "run.micro_batch=8", "run.threads=1")
        files = (f"data.image.store={store}", f"networks.classifier.file={file}")
        return sets(*run, *files, "log.every=1", "run.check_replicas_every=1", *overrides)

    return words


@pytest.fixture
def train(settings, tmp_path):
    def run(name, file, *overrides, flags=(), **how):
        words = settings(file, *overrides)
        return lockstep("train", "torchscript", "--run", tmp_path / name, *words, *flags, **how)

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def train_in_pytorch(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        batches = [digits(step * BATCH + start, 8) for start in range(0, BATCH, 8)]
        losses.append(backward_over(model, batches, functools.partial(loss_of, step)))
        optimizer.step()
    return losses


def losses_of(run):
    return [line["loss"] for line in metrics(run, "train")]


def export_everything(file, dropout=0.0):
    model = Everything(dropout)
    export(model, file, digits(0, 4)[0], methods={"losses": digits(0, 4)}, trace=False)
    return model


def test_the_shipped_recipe_trains_a_plain_file_as_pytorch_does(train, settings, tmp_path):
    model = convnet()
    start = copy.deepcopy(model.state_dict())
    file = save_plainly(model.eval(), tmp_path / "model.pt")
    report = lockstep("check", "torchscript", *settings(file)).stdout
    assert "1,348 parameters" in report and "scores float32 [2, 4]" in report

    train("run", file, *IN_ORDER, SGD)
    expected = train_in_pytorch(model.train(), lambda _, x, y: F.cross_entropy(model(x), y))
    assert losses_of(tmp_path / "run") == pytest.approx(expected, rel=1e-4)
    assert_moved_alike(start, model.state_dict(), exported(tmp_path / "run", "classifier"), 1e-3)

    np.save(tmp_path / "digit.npy", (digits(0, 1)[0][0, 0] * 255).round().byte().numpy())
    where = ("--input", f"image={tmp_path / 'digit.npy'}", "--out", tmp_path)
    lockstep("infer", tmp_path / "run", *where)
    scores = model.eval()(digits(0, 1)[0])[0].tolist()
    assert np.load(tmp_path / "scores" / "digit.npy") == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_every_kind_of_state_trains_as_in_pytorch(train, tmp_path, precision):
    model = export_everything(tmp_path / "model.pt")
    start = copy.deepcopy(model.state_dict())
    options = (*IN_ORDER, SGD, *LOSS_INSIDE, f"run.precision={precision}")
    assert "unused.weight" in train("run", tmp_path / "model.pt", *options).stderr

    def loss_of(step, image, label):
        model.seen = 8 * step
        model.drift = model.drift.clone()
        return model.losses(image, label, 0.1)["loss"]

    assert losses_of(tmp_path / "run") == pytest.approx(train_in_pytorch(model, loss_of), rel=1e-4)
    weights = exported(tmp_path / "run", "classifier")
    assert_moved_alike(start, model.state_dict(), weights, 1e-3)
    Everything().load_state_dict(weights, strict=True)
    assert weights["calls"] == STEPS and weights["calls"].dtype == torch.int64
    loaded = load_export(tmp_path / "run-classifier.safetensors", Everything())
    assert loaded.seen == 8 * STEPS and type(loaded.seen) is int
    assert loaded.drift.item() == pytest.approx(model.drift.item(), rel=1e-3)
    assert torch.equal(weights["frozen.weight"].float(), start["frozen.weight"])


def test_exact_mode_holds_on_any_ranks_and_across_resumes(train, tmp_path):
    export_everything(file := tmp_path / "model.pt", dropout=0.3)
    tower = "phases.classify.optimizer={type='adam',lr=1e-2,tuned_by={type='adam',lr=1e-3}}"
    options = ("run.exact=true", "networks.classifier.ema=true", "validation.every=1", tower)
    train("one", file, *options)
    train("three", file, *options, ranks=3)
    train("resumed", file, *options, flags=("--stop-at", 1), ranks=2, code=75)
    train("resumed", file, *options, flags=("--stop-at", 3), code=75)
    train("resumed", file, *options, ranks=2)
    expected = tensor_files(tmp_path / "one")
    assert tensor_files(tmp_path / "three") == expected == tensor_files(tmp_path / "resumed")

    assert len({line["classify/lr"] for line in metrics(tmp_path / "one", "train")}) > 1
    raw, average = (exported(tmp_path / "one", "classifier", *ema) for ema in (["--raw"], []))
    assert not torch.equal(raw["head.weight"], average["head.weight"])
    assert torch.equal(raw["level"], average["level"]) and raw["calls"] == STEPS
    Everything().load_state_dict(average, strict=True)


def test_dropout_draws_anew_in_training_and_is_off_in_validation(train, tmp_path):
    layers = [torch.nn.Flatten(), torch.nn.Dropout(0.5), torch.nn.Linear(784, 4)]
    file = save_plainly(torch.nn.Sequential(*layers), tmp_path / "model.pt")
    still = ("phases.classify.optimizer.lr=0", "data.image.shuffle=false", "run.batch=96")
    train("run", file, *still, "data.image.validation=0")
    assert len(set(losses_of(tmp_path / "run"))) == STEPS

    layers[1].p = 0.0
    without = save_plainly(torch.nn.Sequential(*layers), tmp_path / "without.pt")
    train("on", file, *still[:1])
    train("off", without, *still[:1])
    on, off = (metrics(tmp_path / name, "validation")[-1] for name in ("on", "off"))
    assert on["validation/loss"] == off["validation/loss"]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("convolutions", ["channels_last", "winograd"])
def test_other_convolutions_compute_the_same(train, tmp_path, convolutions, traced):
    model = Layouts()
    start = copy.deepcopy(model.state_dict())
    export(model, file := tmp_path / "model.pt", digits(0, 2)[0], trace=traced)
    train("run", file, *IN_ORDER, SGD, f"networks.classifier.convolutions={convolutions}")
    expected = train_in_pytorch(model, lambda _, x, y: F.cross_entropy(model(x), y))
    assert losses_of(tmp_path / "run") == pytest.approx(expected, rel=1e-5)
    assert_moved_alike(start, model.state_dict(), exported(tmp_path / "run", "classifier"), 1e-3)


def test_a_gradient_penalty_is_the_same_through_tuned_convolutions(train, tmp_path):
    file = save_plainly(Layouts(), tmp_path / "model.pt")
    penalty = "phases.classify.losses=[{type='r1_penalty',network='classifier',real='image'}]"
    choices = ("run.tuned=false", "run.tuned=true", "networks.classifier.convolutions=winograd")
    norms = []
    for run, choice in enumerate(choices):
        train(str(run), file, penalty, "run.steps=1", choice)
        norms.append(metrics(tmp_path / str(run), "train")[0]["classify/grad_norm"])
    assert norms[0] > 0
    refused = train("again", file, penalty, "networks.classifier.recompute=true", code=2)
    assert "no second derivative" in refused.stderr
    assert norms[1:] == pytest.approx([norms[0]] * 2, rel=1e-4)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Runs injectors on x = [[1, 2]], and gives the keys asked for, or else the error."""
    folder = tmp_path_factory.mktemp("calls")
    save_plainly(Signatures(), folder / "model.pt")
    np.save(folder / "x.npy", np.array([1, 2], np.float32))

    def run(injectors, *keys, code=0):
        calls = (f"{{ type = 'generator', generator = 'net', {text} }}" for text in injectors)
        outputs = ", ".join(f"{key} = {{ kind = 'array' }}" for key in keys or ["y"])
        (folder / "recipe.toml").write_text(
            "[networks.net]\ntype = 'torchscript'\nfile = 'model.pt'\n"
            "dict_keys.named = ['b', 'a']\n[infer.call]\ninputs.x.kind = 'array'\n"
            f"injectors = [{', '.join(calls)}]\noutputs = {{ {outputs} }}\n"
        )
        where = ("--input", f"x={folder / 'x.npy'}", "--out", folder / "out")
        result = lockstep("infer", folder / "recipe.toml", *where, code=code)
        found = [np.load(folder / "out" / key / "x.npy").tolist() for key in keys]
        return result.stderr if code else found

    return run


def test_arguments_and_results_of_every_kind(call):
    injectors = [
        "in = 'x', out = 'plain'",
        "in = ['x', 'x', 1], out = 'placed'",
        "args = { negate = true, x = 'x' }, out = 'named'",
        "method = 'nest', in = 'x', out = ['list', 'count', 'half', 'nothing']",
        "in = ['x', 'nothing', 'half'], out = 'halved'",
        "method = 'gather', in = ['list', ['x', 'count'], ['plain', 'x'], 10], "
        "out = ['z', 'a', 'm']",
    ]
    found = call(injectors, "plain", "placed", "named", "halved", "z", "a", "m")
    assert found == [[6, 12], [4, 8], [-6, -12], [1, 2], [3, 5], [2, 4], [15, 20]]


def test_a_method_that_changes_its_argument_leaves_the_key_alone(call):
    injectors = [f"method = 'halve', in = 'x', out = '{key}'" for key in "ab"]
    assert call(injectors, "a", "b") == [[0.5, 1], [0.5, 1]]


def test_a_call_in_eval_mode_changes_no_attribute(call):
    assert call([f"method = 'count', out = '{key}'" for key in "ab"], "a", "b") == [[1], [1]]


@pytest.mark.parametrize(
    ("injector", "parts"),
    [
        ("method = 'gathr'", ["did you mean 'gather'?"]),
        ("args = { scael = 1 }", ["did you mean 'scale'?"]),
        ("in = []", ["forward(x: Tensor, shift: Optional[Tensor] = ...", "nothing for 'x'"]),
        ("in = ['x', 'x', 'x']", ["float32 [1, 2] for 'scale'"]),
        ("method = 'nest', in = ['x', 'x']", ["takes 1 argument(s), but was given 2"]),
        ("method = 'gather', in = ['x', ['x', 1], 'x', 1]", ["dict_keys.named"]),
        (
            "method = 'multiply', in = 'x'",
            ["script_models.py:", "`return F.linear(x, x.new_ones(5, 5))`: mat1 and mat2"],
        ),
        ("method = 'refuse', in = 'x'", ["in refuse: `raise", "`: ValueError: one value: no more"]),
        ("method = 'clip', in = 'x'", ["changed the parameter 'weight'"]),
    ],
)
def test_a_wrong_call_is_explained_in_one_line(call, injector, parts):
    (message,) = call([f"{injector}, out = 'y'"], code=2).splitlines()
    assert all(part in message for part in parts), message


def test_a_buffer_must_keep_its_shape(settings, tmp_path):
    file = save_plainly(Signatures(), tmp_path / "model.pt")
    words = settings(file, "phases.classify.injectors.scores.method=grow")
    assert "'history' [1569], but" in lockstep("check", "torchscript", *words, code=2).stderr


def test_a_traced_file_shows_the_line_and_is_refused_for_a_fixed_mode(settings, tmp_path):
    torch.jit.trace(Layouts(), digits(0, 2)[0]).save(tmp_path / "layouts.pt")
    words = settings(tmp_path / "layouts.pt", "data.image.reshape=[1,14,56]")
    message = lockstep("check", "torchscript", *words, code=2).stderr
    assert "script_models.py:" in message and len(message.splitlines()) == 1, message

    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(convnet(), digits(0, 2)[0]).save(tmp_path / "traced.pt")
    words = settings(tmp_path / "traced.pt")
    assert "fixed batch_norm" in lockstep("check", "torchscript", *words, code=2).stderr
    save_plainly(convnet().append(torch.nn.Dropout()), tmp_path / "scripted.pt")
    assert lockstep("check", "torchscript", *settings(tmp_path / "scripted.pt")).stderr == ""


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: None, "there is no model file"),
        (lambda file: file.write_bytes(b""), "no TorchScript archive"),
        (lambda file: torch.save(convnet().state_dict(), file), "seems to come from torch.save"),
        (lambda file: file.write_bytes(save_plainly(convnet(), file).read_bytes()[:3000]), "short"),
    ],
)
def test_a_wrong_file_is_explained(train, tmp_path, make, message):
    make(tmp_path / "model.pt")
    text = train("run", tmp_path / "model.pt", code=2).stderr
    assert message in text and "torch.jit.script(model).save(" in text
    assert len(text.splitlines()) == 1


def test_a_run_outlives_its_model_file(train, tmp_path):
    file = save_plainly(convnet(), tmp_path / "model.pt")
    exact = "run.exact=true"
    train("whole", file, exact)
    train("run", file, exact, flags=("--stop-at", 1), code=75)
    save_plainly(convnet(channels=2), file)
    assert "has changed" in train("run", file, exact, flags=("--stop-at", 2), code=75).stderr
    file.unlink()
    assert "the copy" in train("run", file, exact, flags=("--stop-at", 3), code=75).stderr
    run = (tmp_path / "run").rename(tmp_path / "moved")
    assert "warning" not in lockstep("train", "--run", run).stderr
    assert tensor_files(run) == tensor_files(tmp_path / "whole")
    assert f'copied_from = "{file}"' in (run / "recipe.toml").read_text()

    lockstep("check", run)
    assert "is finite" in lockstep("replay", run, "--step", 1).stderr
    lockstep("train", "--from", run, "--run", tmp_path / "longer", *sets("run.steps=5"))
    train("tuned", file, f"networks.classifier.weights={run}", "phases.classify.optimizer.lr=0")
    alone = shutil.copytree(newest(run), tmp_path / "alone")
    shutil.rmtree(run)
    weights = exported(alone, "classifier")
    convnet().load_state_dict(weights, strict=True)
    assert torch.equal(exported(tmp_path / "tuned", "classifier")["4.weight"], weights["4.weight"])
    np.save(tmp_path / "digit.npy", np.zeros((28, 28), np.uint8))
    for source in (alone, tmp_path / "longer", tmp_path / "tuned"):
        lockstep("infer", source, "--input", f"image={tmp_path / 'digit.npy'}", "--out", tmp_path)


def test_another_model_is_a_change_and_another_path_is_not(train, tmp_path):
    file = save_plainly(convnet(), tmp_path / "model.pt")
    train("run", file, flags=("--stop-at", 1), code=75)
    same = shutil.copy(file, tmp_path / "same.pt")
    assert "warning" not in train("run", same, flags=("--stop-at", 2), code=75).stderr

    before = all_files(tmp_path / "run")
    narrow = save_plainly(convnet(channels=2), tmp_path / "narrow.pt")
    assert "checksum of networks.classifier.file" in train("run", narrow, code=2).stderr
    assert "misshapen" in train("run", narrow, flags=["--accept-changes"], code=2).stderr
    assert all_files(tmp_path / "run") == before

    mended = save_plainly(convnet().append(torch.nn.Tanh()), same)
    assert "Taking these changes" in train("run", mended, flags=["--accept-changes"]).stderr
    for folder in (tmp_path / "run", newest(tmp_path / "run")):
        assert (folder / "model.classifier.pt").read_bytes() == mended.read_bytes()


def test_a_state_dict_serves_as_first_weights(train, tmp_path):
    export_everything(file := tmp_path / "model.pt")
    other = {name: value.clone() for name, value in Everything().state_dict().items()}
    save_file(other, weights := tmp_path / "other.safetensors")
    train("run", file, f"networks.classifier.weights={weights}", "phases.classify.optimizer.lr=0")
    found = exported(tmp_path / "run", "classifier")
    assert all(torch.equal(found[key], other[key]) for key in ("second.weight", "frozen.bias"))


def test_a_frozen_teacher_needs_no_weights_and_keeps_its_statistics(train, tmp_path):
    teacher = convnet()
    files = [save_plainly(net, tmp_path / f"{i}.pt") for i, net in enumerate((convnet(), teacher))]
    options = (
        f"networks.teacher={{type='torchscript',file='{files[1]}'}}",
        "phases.classify.losses=[{type='feature',network='teacher',fake='image',real='image'},"
        "{type='direct',key='scores'}]",
    )
    train("run", files[0], *options)
    torch.testing.assert_close(exported(tmp_path / "run", "teacher"), dict(teacher.state_dict()))
    result = train("other", files[0], *options, "networks.teacher.weights=random", code=2)
    assert "starts from the weights in its file" in result.stderr


def test_recomputation_changes_nothing_and_bf16_little(train, tmp_path):
    export_everything(file := tmp_path / "model.pt", dropout=0.3)
    train("kept", file, "run.exact=true")
    train("again", file, "run.exact=true", "networks.classifier.recompute=true")
    assert tensor_files(tmp_path / "again") == tensor_files(tmp_path / "kept")

    file = save_plainly(convnet(), tmp_path / "plain.pt")
    train("full", file)
    train("half", file, "run.precision=bf16")
    full, half = losses_of(tmp_path / "full"), losses_of(tmp_path / "half")
    assert half != full and half == pytest.approx(full, rel=0.02)
