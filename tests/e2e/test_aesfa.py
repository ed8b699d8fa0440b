"""AesFA through the commands, beside its PyTorch versions. No pretrained weights are needed."""

import tomllib

import numpy as np
import pytest
import torch
import torchvision
from benchmarks.aesfa import NormalisedVgg, Objective, read_picture
from harness import CONFIGS, lockstep, metrics, sets
from lockstep.models.aesfa import DEVIATION, MEAN, Decoder, Encoder
from PIL import Image
from safetensors.torch import load_file, save_file

RECIPE = CONFIGS / "aesfa-small.toml"
SHAPE = {"channels": 8, "alpha": 0.375, "style_kernel": 3}
SIDE = 32


def write_picture(path, width=SIDE, height=SIDE):
    random = np.random.default_rng(list(f"{path.parent.name}/{path.name}".encode()))
    pixels = random.integers(0, random.integers(60, 256, 3), (height, width, 3), dtype=np.uint8)
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aesfa")
    for key in ("content", "style"):
        for number in range(9):
            write_picture(folder / key / f"{number}.png")
        lockstep("pack", "images", folder / key, folder / f"{key}.store")
    (folder / "held-out.txt").write_text("6.png\n7.png\n8.png\n")
    return folder


def settings(data, *more):
    common = [f"shared.shape.{key}={value}" for key, value in SHAPE.items()]
    common += [f"shared.pictures.resize=[{SIDE}, {SIDE}]", f"shared.pictures.crop={SIDE}"]
    common += ["run.steps=2", "run.batch=8", "run.micro_batch=2", "log.every=1"]
    for key in ("content", "style"):
        common += [f"data.{key}.store={data / key}.store"]
        common += [f"data.{key}.validation={data / 'held-out.txt'}"]
    return sets(*common, "networks.features.weights=random", *more)


@pytest.fixture(scope="module")
def run(data):
    lockstep("train", RECIPE, "--run", data / "run", *settings(data, "run.exact=true"))
    return data / "run"


def test_exact_mode_gives_the_same_weights_on_any_number_of_ranks(data, run, tmp_path):
    def weights(folder):
        files = sorted(folder.glob("checkpoints/step-*2/*.safetensors"))
        return {file.name: file.read_bytes() for file in files}

    assert len(weights(run)) >= 3
    for ranks in (2, 3):
        other = tmp_path / str(ranks)
        lockstep("train", RECIPE, "--run", other, *settings(data, "run.exact=true"), ranks=ranks)
        assert weights(other) == weights(run)


def test_validation_copes_with_a_last_sample_alone_and_draws_the_grid(data, run):
    assert metrics(run, "validation")[-1]["validation/loss"] > 0
    grid = np.array(Image.open(sorted(run.glob("samples/grid/*.png"))[-1]))
    assert grid.shape == (4 * SIDE, 4 * SIDE, 3)
    assert (grid[SIDE : 2 * SIDE, :SIDE] == np.array(Image.open(data / "content/6.png"))).all()
    assert (grid[:SIDE, -SIDE:] == np.array(Image.open(data / "style/8.png"))).all()


def test_pytorch_loads_the_export_and_paints_the_same_picture(data, run, tmp_path):
    networks = {"netE": Encoder(**SHAPE), "netS": Encoder(**SHAPE), "netG": Decoder(**SHAPE)}
    for name, network in networks.items():
        lockstep("export", run, "--network", name, "--out", tmp_path / f"{name}.safetensors")
        network.load_state_dict(load_file(tmp_path / f"{name}.safetensors"), strict=True)
    content, style = data / "content/0.png", write_picture(tmp_path / "wide.png", 56, 16)
    inputs = ["--input", f"content={content}", "--input", f"style={style}"]
    options = sets("infer.bands.injectors.mixed.args.low_gain=0.5")
    options += sets("infer.bands.outputs.mixed.kind=array")
    lockstep("infer", run, "bands", *inputs, *options, "--out", tmp_path)
    _, code = networks["netE"](read_picture(content)[None])
    expected = networks["netG"](code, networks["netS"].style(read_picture(style)[None]), (1, 0.5))
    found = np.load(tmp_path / "mixed" / "0+wide.npy")
    np.testing.assert_allclose(found.squeeze(), expected.detach()[0], atol=1e-5)


def test_every_content_meets_every_style_at_its_own_size(run, tmp_path):
    sizes = {"dot": (1, 1), "odd": (45, 19), "line": (2, 70)}
    for name, size in sizes.items():
        write_picture(tmp_path / "in" / f"{name}.png", *size)
    inputs = ["--input", f"content={tmp_path / 'in'}", "--input", f"style={tmp_path / 'in'}"]
    lockstep("infer", run, *inputs, "--out", tmp_path)
    found = {path.stem: Image.open(path).size for path in (tmp_path / "stylized").iterdir()}
    assert found == {f"{a}+{b}": size for a, size in sizes.items() for b in sizes}


def test_both_of_the_benchmarks_peers_compute_the_recipes_loss(data, tmp_path):
    torch.manual_seed(1)
    model = Objective({"networks": {"netG": SHAPE}}, sort_once=False)
    save_file(model.state_dict(), file := tmp_path / "all.safetensors")
    more = ["run.steps=1", "run.batch=4", "run.micro_batch=4", "validation.every=0"]
    more += ["shared.pictures.shuffle=false"]
    for name in ("netE", "netS", "netG", "features"):
        more += [f"networks.{name}.weights={{from = '{file}', prefix = '{name}.'}}"]
    lockstep("train", CONFIGS / "aesfa.toml", "--run", tmp_path / "run", *settings(data, *more))
    other = Objective(tomllib.loads((tmp_path / "run/recipe.toml").read_text()), sort_once=True)
    other.load_state_dict(model.state_dict())
    batch = [
        torch.stack([read_picture(data / key / f"{number}.png") for number in range(4)])
        for key in ("content", "style")
    ]
    line = metrics(tmp_path / "run", "train")[0]
    for peer in (model, other):
        (loss := peer(*batch)).backward()
        gradients = [p.grad for p in peer.parameters() if p.requires_grad]
        assert loss.item() == pytest.approx(line["loss"], rel=1e-4)
        norm = torch.nn.utils.get_total_norm(gradients).item()
        assert norm == pytest.approx(line["transfer/grad_norm"], rel=1e-2)


def torchvision_resnet():
    model = torchvision.models.resnet18().eval()
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 and not key.startswith("fc"):
            tensor.uniform_(*((0.5, 1.5) if key.endswith(("weight", "var")) else (-0.5, 0.5)))
    layers = torch.nn.Sequential(*list(model.children())[:7])
    return "layer3", model.state_dict(), lambda x: layers(((x - MEAN) / DEVIATION).float())


def torchvision_vgg():
    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])
    heads = {
        key: torch.zeros(1) for key in ("classifier.0.bias", "pre_logits.fc1.bias", "head.fc.bias")
    }
    state = {**layers.state_dict(prefix="features."), **heads}
    return "relu4_2", state, lambda x: layers[:23](((x - MEAN) / DEVIATION).float())


def normalised_vgg():
    model = NormalisedVgg()
    return "conv4_1", {**model.state_dict(), "51.bias": torch.zeros(512)}, lambda x: model(x)[3]


@pytest.mark.parametrize(
    ("model", "make"),
    [
        ("resnet18", torchvision_resnet),
        ("vgg19", torchvision_vgg),
        ("vgg19_normalised", normalised_vgg),
    ],
)
def test_features_loads_a_whole_classifier_and_sees_what_it_sees(model, make, tmp_path):
    tap, state, reference = make()
    save_file(state, tmp_path / "weights.safetensors")
    (tmp_path / "see.toml").write_text(f"""
        [networks.features]
        type = "features"
        model = "{model}"
        taps = ["{tap}"]
        weights = "weights.safetensors"
        [infer.see]
        inputs = {{ image = {{ kind = "image" }} }}
        injectors = [{{ type = "generator", generator = "features", in = "image", out = "map" }}]
        outputs = {{ map = {{ kind = "array" }} }}
    """)
    picture = write_picture(tmp_path / "x.png", 75, 50)
    lockstep("infer", tmp_path / "see.toml", "--input", f"image={picture}", "--out", tmp_path)
    expected = reference(read_picture(picture)[None]).detach()[0].numpy()
    found = np.load(tmp_path / "map" / "x.npy").squeeze()
    np.testing.assert_allclose(found, expected, atol=3e-5 * abs(expected).max())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.micro_batch=1", "set run.micro_batch to 2 or more"),
        ("shared.shape.style_kernel=4", "must have an odd size"),
        ("shared.shape.alpha=0.95", "leaves the high band none of 8 channels"),
        ("networks.features.weights={folder}/absent.safetensors", "data/fetch_weights.py resnet18"),
        ("networks.features.weights={folder}/wrong.safetensors", "missing: bn1.weight"),
        ("networks.features.weights={folder}/wrong.safetensors", "must be [64, 3, 7, 7]"),
    ],
)
def test_mistakes_are_explained_before_training(data, tmp_path, setting, message):
    save_file({"conv1.weight": torch.zeros(64, 3, 3, 3)}, tmp_path / "wrong.safetensors")
    options = settings(data, setting.format(folder=tmp_path))
    assert message in lockstep("train", RECIPE, "--run", tmp_path / "run", *options, code=2).stderr
    assert not list(tmp_path.glob("run/checkpoints/*"))
