"""Every native network's export, loaded by the Python package; and fine-tuning from one."""

import re
import shutil
import tomllib

import numpy as np
import pytest
import soundfile
import torch
from harness import lockstep, sets
from lockstep import InputError, load_export, read_export_info
from lockstep.exports import CLASSES, build_network
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

NETWORKS = """
mlp = { type = "mlp", sizes = [3072, 5, 2], activation = "relu", ema = { rate = 0.5 } }
dit = { type = "dit", input_size = 32, channels = 3, patch = 8, width = 8, depth = 1, heads = 2 }
encoder = { type = "aesfa_encoder", channels = 4, start = "centred" }
decoder = { type = "aesfa_decoder", channels = 4 }
upscaler = { type = "srgan_generator", scale = 6, channels = 4, blocks = 2, doublings = 1 }
critic = { type = "srgan_discriminator", channels = 2, stages = 5, ema = { rate = 0.5 } }
canvas = { type = "canvas", shape = [3, 32, 32], start = "pictures/cat/0.png" }
resnet = { type = "features", model = "resnet18", taps = ["layer2.0.sum", "maxpool"] }
vgg = { type = "features", model = "vgg19", taps = ["pool1", "conv2_1"] }
adain = { type = "features", model = "vgg19_normalised", taps = "relu2_1" }
[vocoder]
type = "flowavenet"
blocks = 2
flows = 2
width = 4
mel_bands = 6
upsample = 16
ema = { rate = 0.5 }
"""
SMALL = "{ filter_length = 64, win_length = 64, hop_length = 16, n_mel_channels = 6 }"
MELS = """
{ type = "mel_spectrogram", preset = "flowavenet", use = "small", in = "speech", out = "mel" },
{ type = "mel_spectrogram", preset = "hifigan", use = "small", in = "speech", out = "hifi" },
{ type = "torch_mel_spectrogram", use = "odd", in = "speech", out = "odd" },
{ type = "frequency_bin_normalize", in = "hifi", out = "standard" },
{ type = "normalize", shift = 0.5, scale = 0.25, in = "image", out = "centred" },
"""
CALLS = """
{ use = "call", generator = "mlp", in = "centred", out = "mlp" },
{ use = "call", generator = "dit", in = ["image", 0.7], out = "dit" },
{ use = "call", generator = "encoder", in = "image", out = "content" },
{ use = "call", generator = "encoder", method = "style", in = "image", out = "style" },
{ use = "call", generator = "decoder", in = ["content", "style"], out = "decoder" },
{ use = "call", generator = "upscaler", in = "image", out = "upscaler" },
{ use = "call", generator = "critic", in = "image", out = "critic" },
{ use = "call", generator = "canvas", out = "canvas" },
{ use = "call", generator = "resnet", in = "image", out = ["resnet", "resnet_pool"] },
{ use = "call", generator = "vgg", in = "image", out = ["vgg_pool", "vgg"] },
{ use = "call", generator = "adain", in = "image", out = ["adain"] },
{ use = "call", generator = "vocoder", in = ["speech", "mel"], out = ["log_p", "logdet"] },
"""
TRAINED = ["mlp", "dit", "encoder", "decoder", "upscaler", "critic", "canvas", "vocoder"]
LOSSES = ["mlp", "dit", "decoder", "upscaler", "critic", "canvas", "log_p"]
PEERS = {
    "mlp": lambda net, x: net["mlp"]((x - 0.5) / 0.25),
    "dit": lambda net, x: net["dit"](x, torch.tensor([0.7])),
    "decoder": lambda net, x: net["decoder"](net["encoder"](x)[1], net["encoder"].style(x)),
    "upscaler": lambda net, x: net["upscaler"](x),
    "critic": lambda net, x: net["critic"](x),
    "canvas": lambda net, x: net["canvas"](),
    "resnet": lambda net, x: net["resnet"](x)[0],
    "resnet_pool": lambda net, x: net["resnet"](x)[1],
    "vgg": lambda net, x: net["vgg"](x)[1],
    "adain": lambda net, x: net["adain"](x)[0],
}
SHOWN = [*PEERS, "sound", "mel", "hifi", "odd", "standard"]
RECIPE = f"""
run = {{ steps = 2, batch = 2, micro_batch = 2, threads = 1 }}
data.image = {{ store = "images", crop = 32 }}
data.speech = {{ store = "audio", crop = 256, normalize = {{ std = 0.5 }} }}
[shared]
call.type = "generator"
small = {SMALL}
[shared.odd]
filter_length = 65
win_length = 48
hop_length = 20
n_mel_channels = 2
filter_norm = "peak"
pad_mode = "zeros"
normalize = true
compression = "log10"
mel_norm_file = [2.0, 4.0]
[[phases]]
name = "all"
trains = {TRAINED}
optimizer = {{ type = "adam", lr = 1e-2 }}
injectors = [{MELS}{CALLS}]
losses = [{", ".join(f'{{ type = "direct", key = "{key}" }}' for key in LOSSES)}]
[infer.all]
inputs = {{ image.kind = "image", speech.kind = "audio" }}
injectors = [{MELS}{CALLS}
{{ use = "call", generator = "vocoder", method = "synthesize", in = ["mel", 0.0], out = "sound" }},
]
outputs = {{ {", ".join(f'{key}.kind = "array"' for key in SHOWN)} }}
[networks]
{NETWORKS.replace("[vocoder]", "[networks.vocoder]")}
"""
TABLES = tomllib.loads(NETWORKS)


def export(run, name, *flags, **how):
    file = run.parent / f"{run.name}-{name}{''.join(flags)}.safetensors"
    lockstep("export", run, "--network", name, "--out", file, *flags, **how)
    return file


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    random = np.random.default_rng(0)
    (folder / "wavs").mkdir()
    for number, label in enumerate(["cat", 'd"og']):
        (folder / "pictures" / label).mkdir(parents=True)
        pixels = random.integers(0, 256, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "pictures" / label / "0.png")
        soundfile.write(folder / "wavs" / f"{number}.wav", random.normal(0, 0.1, 512), 22050)
    lockstep("pack", "images", "pictures", "images", "--labels", "folders", cwd=folder)
    lockstep("pack", "audio", "wavs", "audio", cwd=folder)
    (folder / "all.toml").write_text(RECIPE)

    torch.manual_seed(0)
    starts = []
    for name in ("dit", "upscaler", "resnet", "vgg", "adain", "vocoder"):
        # Layers that start at zero, or as the identity, would hide a mistake.
        state = build_network(TABLES[name]).state_dict()
        state = {key: value + 0.1 * torch.randn_like(value) for key, value in state.items()}
        save_file(state, folder / f"{name}.safetensors")
        starts.append(f"networks.{name}.weights={name}.safetensors")
    lockstep("train", "all.toml", "--run", "run", *sets(*starts), cwd=folder)
    return folder / "run"


@pytest.fixture(scope="module")
def files(run):
    return {name: export(run, name) for name in TABLES}


@pytest.fixture(scope="module")
def networks(files):
    return {name: load_export(file).requires_grad_(False) for name, file in files.items()}


@pytest.fixture(scope="module")
def native(run):
    inputs = ["--input", "image=pictures/cat/0.png", "--input", "speech=wavs/0.wav"]
    lockstep("infer", run, *inputs, "--out", "out", cwd=run.parent)
    return {key: np.load(run.parent / "out" / key / "0+0.npy") for key in SHOWN}


@pytest.fixture(scope="module")
def speech(run):
    return torch.from_numpy(soundfile.read(run.parent / "wavs/0.wav", dtype="float32")[0])[None] * 2


def assert_same(found, expected):
    assert expected.std() > 0 or expected.size == 1
    np.testing.assert_allclose(
        found.squeeze(), expected.squeeze(), rtol=0, atol=1e-4 * abs(expected).max()
    )


def test_every_native_network_has_a_class_and_a_case_here():
    listed = set(re.findall(r"^## (\w+)", lockstep("list", "networks", "--markdown").stdout, re.M))
    assert (
        listed - {"python", "torchscript"} == set(CLASSES) == {t["type"] for t in TABLES.values()}
    )


@pytest.mark.parametrize("key", PEERS)
def test_an_export_loads_strictly_and_computes_the_same(run, networks, native, key):
    pixels = np.array(Image.open(run.parent / "pictures/cat/0.png"))
    image = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    assert_same(PEERS[key](networks, image), native[key])


def test_the_metadata_is_enough_to_run_a_vocoder(files, networks, native, speech):
    info = read_export_info(files["vocoder"])
    assert (info.name, info.step, info.ema, info.sample_rate) == ("vocoder", 2, True, 22050)
    assert info.data["speech"]["normalize"]["std"] == 0.5
    assert "mean" in info.data["speech"]["normalize"]
    for name in ("mel", "hifi", "odd"):
        assert_same(info.mel_spectrogram(name)(speech), native[name])
    mel = info.mel_spectrogram("mel")(speech)
    assert_same(networks["vocoder"].synthesize(mel, temperature=0), native["sound"])
    shift, scale = np.array(info.features["standard"]["stats_file"])[..., None]
    assert_same((native["hifi"] - shift) / scale, native["standard"])
    with pytest.raises(InputError, match="hifi"):
        info.mel_spectrogram()


def test_the_metadata_has_normalisation_and_labels_but_no_path(run, files):
    info = read_export_info(files["canvas"])
    assert (info.features["centred"]["shift"], info.features["centred"]["scale"]) == (0.5, 0.25)
    assert info.labels == {"image": ["cat", 'd"og']}
    assert info.data["speech"]["sample_rate"] == 22050
    assert (info.network["start"], info.network["count"]) == ("0.png", 1)
    for file in files.values():
        assert run.parent.name not in str(safe_open(file, "pt").metadata())


def test_raw_and_averaged_weights_are_the_checkpoints(run, files):
    checkpoint = run / "checkpoints" / "step-000000002"
    raw, averaged = load_file(file := export(run, "critic", "--raw")), load_file(files["critic"])
    torch.testing.assert_close(raw, load_file(checkpoint / "network.critic.safetensors"))
    torch.testing.assert_close(averaged, load_file(checkpoint / "ema.critic.safetensors"))
    assert not torch.equal(raw["hidden.weight_orig"], averaged["hidden.weight_orig"])
    assert not read_export_info(file).ema


def test_an_export_goes_neither_over_a_folder_nor_into_a_checkpoint(run):
    inside = run / "checkpoints" / "step-000000002" / "network.mlp.safetensors"
    for out, message in ((run, "is a folder"), (inside, "inside the checkpoint")):
        assert message in lockstep("export", run, "--network", "mlp", "--out", out, code=2).stderr


def test_the_loader_takes_a_class_and_names_what_it_cannot_load(files, tmp_path):
    own = build_network(TABLES["mlp"])
    assert load_export(files["mlp"], own) is own
    weights, metadata = load_file(files["mlp"]), safe_open(files["mlp"], "pt").metadata()
    torch.testing.assert_close(own.state_dict(), weights)

    file = tmp_path / "changed.safetensors"
    save_file({key: value.double() for key, value in weights.items()}, file, metadata)
    assert load_export(file).layer1.weight.dtype == torch.float64
    for change, message in [
        ({"lockstep_export": "2"}, "export version 2"),
        ({"network": '{ type = "torchscript" }'}, "pass your own"),
        ({"network": '{ type = "mlp", novelty = 1 }'}, "novelty"),
        ({"network": "{"}, "lacks the metadata"),
    ]:
        save_file(weights, file, {**metadata, **change})
        with pytest.raises(InputError, match=message):
            load_export(file)
    with pytest.raises(InputError, match="is no file that"):
        load_export(tmp_path / "absent")


@pytest.fixture
def tune(run, tmp_path):
    """Fine-tunes the vocoder at a rate of 0, so that only an initialisation can move a weight."""
    (tmp_path / "tune.toml").write_text(f"""
        run = {{ steps = 1, batch = 2, micro_batch = 2, threads = 1 }}
        data.speech = {{ store = "{run.parent / "audio"}", crop = 256 }}
        shared.small = {SMALL}
        [[phases]]
        name = "tune"
        trains = ["vocoder"]
        optimizer = {{ type = "sgd", lr = 0 }}
        injectors = [{MELS.splitlines()[1]}
          {{ type = "generator", generator = "vocoder", in = ["speech", "mel"], out = ["p", "d"] }}]
        losses = [{{ type = "direct", key = "p" }}]
    """)

    def train(weights, options=True, **how):
        given = [f"{key}={value}" for key, value in TABLES["vocoder"].items() if key != "ema"]
        settings = [f"networks.vocoder.{s}" for s in [*given * options, f"weights={weights}"]]
        result = lockstep("train", "tune.toml", "--run", "t", *sets(*settings), cwd=tmp_path, **how)
        saved = tmp_path / "t/checkpoints/step-000000001/network.vocoder.safetensors"
        return load_file(saved) if saved.exists() else result.stderr

    return train


def test_fine_tuning_from_a_run_takes_its_options_and_its_average(run, files, tune):
    tuned = tune(run, options=False)
    torch.testing.assert_close(tuned, load_file(files["vocoder"]), rtol=0, atol=0)


def test_only_a_skipped_actnorm_is_initialised_again(files, tune, tmp_path):
    file = shutil.copy(files["vocoder"], tmp_path / "start.safetensors")
    tuned = tune(f"{{ from = '{file}', skip = ['blocks.1.flows.0.actnorm.*'] }}")
    moved = {key for key, value in load_file(file).items() if not torch.equal(value, tuned[key])}
    assert moved == {"blocks.1.flows.0.actnorm.loc", "blocks.1.flows.0.actnorm.scale"}
    assert (tuned["blocks.1.flows.0.actnorm.scale"] != 1).all()


def test_weights_that_do_not_fit_say_what_to_try(files, tune, tmp_path):
    weights = load_file(files["vocoder"])
    torch.save(weights, tmp_path / "old.pth")
    assert "python -m lockstep convert" in tune("old.pth", code=2)
    save_file({f"net.{key}": value for key, value in weights.items()}, tmp_path / "a.safetensors")
    assert 'try prefix = "net."' in tune("a.safetensors", code=2)
    assert 'is an export of { type = "mlp"' in tune(files["mlp"], code=2)
