"""What is validated is what is delivered: the classes, the inputs' preparation and the weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from classifier import (
    ANIMALS,
    column,
    cross_entropy_of_results,
    export_metadata,
    exported_classes,
    kept,
    lockstep,
    pack_rows,
    write_recipe,
)
from PIL import Image
from safetensors.numpy import load_file, save_file

pytestmark = pytest.mark.usefixtures("in_empty_folder")
ONE_STEP = ("run.steps=1", "log.every=1", "phases.p.optimizer.lr=0")


@pytest.fixture
def first(classifier):
    lockstep("train recipe.toml --run first")


@pytest.mark.parametrize("source", ["first", "export.safetensors"])
def test_fine_tuning_keeps_the_numbers_of_the_classes(first, source):
    lockstep("export first --out export.safetensors")
    pack_rows("fewer", ["cat", None, "fox", "owl"])
    shutil.move("store", "all")  # The record needs no store, and validation has one class more.
    tuning = (f"networks.net.weights={source}", "data.x={store='fewer',validation='all'}")
    lockstep("train recipe.toml --run tuned", *tuning, *ONE_STEP, ranks=2)
    assert column("tuned", "p/accuracy") == [1]
    assert column("tuned", "validation/accuracy")[0] > 0.97
    shutil.rmtree("first")
    Path("export.safetensors").unlink()
    lockstep("train recipe.toml --run tuned", *tuning, *ONE_STEP, "run.steps=2")
    assert column("tuned", "p/accuracy") == [1, 1]
    assert exported_classes("tuned") == ANIMALS


@pytest.mark.parametrize("source", ["first", "export.safetensors"])
def test_fine_tuning_prepares_inputs_as_the_weights_were_trained(classifier, source):
    prepared = "data.x={scale='1/3',normalize={mean=2,std=0.25}}"
    lockstep("train recipe.toml --run first", prepared)
    lockstep("export first --out export.safetensors")
    validated = pytest.approx(column("first", "validation/loss")[-1], rel=1e-5)
    tuning = (f"networks.net.weights={source}", *ONE_STEP)
    assert "data.x takes" in lockstep("train recipe.toml --run tuned", *tuning, ranks=2).stderr
    assert column("tuned", "validation/loss")[-1] == validated

    Path("renamed.toml").write_text(
        Path("recipe.toml")
        .read_text()
        .replace("data.x", "data.y")
        .replace('"x', '"y')
        .split("[infer")[0]
    )
    lockstep("train renamed.toml --run renamed", *tuning)
    assert "normalize" in (Path("renamed") / "recipe.toml").read_text()

    own = lockstep("train recipe.toml --run own", *tuning, "data.x.scale=1")
    assert "data.x takes" not in own.stderr
    assert column("own", "validation/loss")[-1] != validated

    np.save("a.npy", np.ones(16, "f4"))
    lockstep("infer first --input x=a.npy --out expected")
    lockstep("infer recipe.toml --input x=a.npy --out of_recipe", tuning[0])
    shutil.rmtree("first")
    Path("export.safetensors").unlink()
    lockstep("train recipe.toml --run tuned", *tuning, "run.steps=2")
    assert column("tuned", "validation/loss")[-1] == validated
    lockstep("infer tuned --input x=a.npy --out of_run")
    for out in ("of_recipe", "of_run"):
        scores = np.load(f"{out}/scores/a.npy")
        np.testing.assert_allclose(scores, np.load("expected/scores/a.npy"), rtol=1e-5)


def test_classes_in_another_spelling_are_not_renumbered(first):
    pack_rows("fewer", ["Cat", None, "Fox", "Owl"])
    pack_rows("all", ["Cat", "Dog", "Fox", "Owl"])
    tuning = ("networks.net.weights=first", *ONE_STEP)
    refused = lockstep("train recipe.toml --run tuned", *tuning, "data.x.store=fewer", code=2)
    assert "'Cat'" in refused.stderr
    lockstep("train recipe.toml --run tuned", *tuning, "data.x.store=all")
    assert column("tuned", "p/accuracy") == [1]


@pytest.mark.parametrize(("trained", "tuned"), [("folders", "table"), ("table", "folders")])
def test_numbered_folders_and_bare_numbers_are_not_mixed(trained, tuned):
    pack_rows("table", ["1", "2", "3", "4"], count=40)
    for number, row in enumerate(np.load("table.npy")):
        Path(f"files/{number % 4 + 1}").mkdir(parents=True, exist_ok=True)
        np.save(f"files/{number % 4 + 1}/{number}.npy", row)
    lockstep("pack arrays files folders --labels folders")
    write_recipe(network="sizes = [16, 8, 5]")
    lockstep("train recipe.toml --run first", f"data.x.store={trained}", *ONE_STEP)
    tuning = ("networks.net.weights=first", f"data.x.store={tuned}")
    assert "by their order" in lockstep("train recipe.toml --run tuned", *tuning, code=2).stderr


def test_from_keeps_the_numbers_of_the_classes(first):
    pack_rows("fewer", [None, "dog", "fox", "owl"])
    lockstep("train --run branch --from first", "data.x.store=fewer", *ONE_STEP, "run.steps=61")
    assert column("branch", "p/accuracy") == [1]
    assert exported_classes("branch") == ANIMALS


def test_a_new_class_is_refused_until_it_has_a_number_or_a_new_layer(first):
    pack_rows("other", ["cat", "dog", "fox", "ant"])
    tuning = ("networks.net.weights={from='first'}", "data.x.store=other", *ONE_STEP)
    for command in ("check recipe.toml", "train recipe.toml --run tuned"):
        message = lockstep(command, *tuning, code=2).stderr
        assert "'ant'" in message and "class_names" in message and "skip" in message
    stated = ["cat", "dog", "fox", "ant"]
    lockstep("train recipe.toml --run tuned", *tuning, f"data.x.class_names={stated}")
    assert column("tuned", "p/accuracy") == [1] and exported_classes("tuned") == stated
    changed = f"data.x.class_names={sorted(stated)}"
    refused = lockstep("train --run tuned --accept-changes", changed, code=2)
    assert "order of data.x's classes" in refused.stderr

    pack_rows("two", [None, "dog", None, "owl"])
    smaller = ("networks.net.weights.skip=['layer2.*']", "networks.net.sizes=[16,8,2]")
    lockstep("train recipe.toml --run small", *tuning, *smaller, "data.x.store=two")
    assert exported_classes("small") == ["dog", "owl"]


def test_an_export_names_the_trained_classes_whatever_became_of_the_store(first):
    pack_rows("store", ["cat", "dog", "fox", "ant"], flags="--overwrite")
    assert exported_classes("first") == ANIMALS
    shutil.rmtree("store")
    assert exported_classes("first") == ANIMALS


def test_other_validation_items_are_a_change_and_begin_a_new_best(classifier):
    pack_rows("easy", count=8)
    pack_rows("hard", ANIMALS[::-1], count=8)
    lockstep("train recipe.toml --run run", "data.x.validation=easy", "checkpoint={best={},keep=1}")
    longer = ("data.x.validation=hard", "run.steps=61")
    assert "validation items" in lockstep("train --run run", *longer, code=2).stderr
    lockstep("train --run run --accept-changes", *longer)
    assert export_metadata("run@best")["step"] == "61" and kept("run") == [60, 61]


@pytest.mark.parametrize(
    ("data", "packing", "ending", "size"),
    [
        ("resize = 6, crop = 4, flip = true, filter = 'bicubic'", "", "png", (30, 41)),
        ("resize = { short_side = [5, 9] }, crop = 4", "", "jpg", (96, 64)),
        ("resize = [4, 4]", "", "png", (9, 20)),
        ("crop = 4", "--short-side 5", "png", (40, 50)),
        ("crop = 4, short_items = 'pad', pad_value = 2", "", "png", (3, 9)),
        ("crop = 4, short_items = 'repeat'", "", "png", (9, 3)),
    ],
)
def test_infer_prepares_a_picture_as_validation_does(data, packing, ending, size):
    random = np.random.default_rng(0)
    for number, name in enumerate(ANIMALS):
        Path("pictures", name).mkdir(parents=True)
        pixels = random.integers(0, 256, (size[0], size[1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"pictures/{name}/{number}.{ending}")
    lockstep(f"pack images pictures store --labels folders {packing}")
    data += ", normalize = { mean = 0.5, std = 0.2 }, validation = 'store'"
    write_recipe(data, "sizes = [48, 4]", "image")
    lockstep("train recipe.toml --run run", "run.steps=5")
    shutil.rmtree("store")
    lockstep("infer run --input x=pictures --out out")
    validated = column("run", "validation/loss")[-1]
    assert cross_entropy_of_results("out", ANIMALS) == pytest.approx(validated, rel=1e-5)

    # A recipe for inference alone has nothing but the weights to go by.
    lockstep("export run --out export.safetensors")
    task = Path("recipe.toml").read_text().partition("[infer")
    Path("alone.toml").write_text("".join(task[1:]))
    for source in ("run", "export.safetensors"):
        shutil.rmtree("out")
        network = f"networks.net={{type='mlp',sizes=[48,4],weights='{source}'}}"
        lockstep("infer alone.toml --input x=pictures --out out", network)
        assert cross_entropy_of_results("out", ANIMALS) == pytest.approx(validated, rel=1e-5)


SHOWING = """
data.x = { store = "store", resize = 8, crop = 4 }
data.half = { store = "store", paired_with = "x", ratio = "1/2" }
[infer.show]
inputs.INPUT = { kind = "image" }
outputs.shown = { kind = "array", key = "INPUT" }
"""


def test_a_picture_stays_whole_for_a_picture_and_an_input_must_name_its_table():
    Image.new("RGB", (30, 20)).save("a.png")

    def shown(key, *overrides, **options):
        Path("recipe.toml").write_text(SHOWING.replace("INPUT", key))
        overrides = [f"infer.show.{override}" for override in overrides]
        done = lockstep(f"infer recipe.toml --input {key}=a.png --out out", *overrides, **options)
        return done.stderr if done.returncode else np.load("out/shown/a.npy").shape

    assert shown("x") == (3, 4, 4) and shown("half") == (3, 2, 2)
    assert shown("x", "inputs.x.whole=true") == (3, 20, 30)
    assert shown("x", "outputs.x.kind=image") == (3, 20, 30)
    assert 'like = "x"' in shown("photo", code=2)
    assert shown("photo", "inputs.photo.like=x") == (3, 4, 4)
    assert shown("photo", "inputs.photo.like=none") == (3, 20, 30)


def test_infer_resamples_audio_to_the_stores_rate_and_never_crops_it():
    for name in ANIMALS:
        Path("clips", name).mkdir(parents=True)
        soundfile.write(f"clips/{name}/0.wav", np.sin(np.arange(400) / 9) / 2, 16000)
    lockstep("pack audio clips store --labels folders --sample-rate 8000")
    write_recipe("crop = 16", kind="audio")
    lockstep("train recipe.toml --run run", "run.steps=1")
    shutil.rmtree("store")
    task = "infer.same={inputs.x.kind='audio',outputs.x.kind='audio'}"
    for _ in range(2):
        lockstep("infer run same --input x=clips/cat/0.wav --out out", task)
    written = soundfile.info("out/x/0.wav")
    assert (written.samplerate, written.frames) == (8000, 200)


def test_infer_refuses_audio_where_the_rate_of_training_is_unknown():
    soundfile.write("a.wav", np.sin(np.arange(400) / 9) / 2, 16000)
    Path("recipe.toml").write_text(
        "data.x.store = 'gone'\n"
        "infer.same = { inputs.x.kind = 'audio', outputs.x.kind = 'array' }\n"
    )
    command = "infer recipe.toml --input x=a.wav --out out"
    assert "State it as sample_rate" in lockstep(command, code=2).stderr
    for setting, length in (("sample_rate=8000", 200), ("like=none", 400)):
        lockstep(command, f"infer.same.inputs.x.{setting}")
        assert np.load("out/x/a.npy").shape[-1] == length


BOTH = (
    "phases.p.injectors=[{type='generator',generator='net',in='x',out='scores'},"
    "{type='generator',generator='net',in='x',out='teacher',ema=true}]"
)


@pytest.mark.parametrize(
    ("override", "weights"),
    [("run.seed=1", "ema"), ("networks.net.ema.deliver=false", "raw"), (BOTH, "raw")],
)
def test_validation_samples_infer_and_export_take_the_same_weights(override, weights):
    rows = np.random.default_rng(1).normal(size=(4, 16)).astype("f4")
    for name, row in zip(ANIMALS, rows, strict=True):
        Path("rows", name).mkdir(parents=True)
        np.save(f"rows/{name}/0.npy", row)
    pack_rows("store")
    lockstep("pack arrays rows held --labels folders")
    write_recipe("validation = 'held'", "sizes = [16, 4], ema = { rate = 0.99, warmup = false }")
    lockstep("train recipe.toml --run run", override, "samples.scores.kind=array")
    lockstep("infer run --input x=rows --out out")
    validated = column("run", "validation/loss")[-1]
    assert cross_entropy_of_results("out", ANIMALS) == pytest.approx(validated, rel=1e-5)

    assert export_metadata("run")["weights"] == weights
    exported = load_file("export.safetensors")
    scores = rows @ exported["layer1.weight"].T + exported["layer1.bias"]
    inferred = [np.load(f"out/scores/{name}/0.npy") for name in ANIMALS]
    np.testing.assert_allclose(inferred, scores, atol=1e-5)
    np.testing.assert_allclose(np.load("run/samples/scores/step-000000060.npy"), scores, atol=1e-5)
    other = "raw" if weights == "ema" else "ema"
    assert export_metadata("run", f"--{other}")["weights"] == other
    assert not np.allclose(load_file("export.safetensors")["layer1.bias"], exported["layer1.bias"])


def test_weights_load_from_shards(first):
    weights = load_file("first/checkpoints/step-000000060/network.net.safetensors")
    places = {key: f"model-0000{key[5]}-of-00002.safetensors" for key in weights}
    Path("model").mkdir()
    for shard in set(places.values()):
        save_file({k: v for k, v in weights.items() if places[k] == shard}, f"model/{shard}")
    index = Path("model/model.safetensors.index.json")
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    for run, source in (("a", "model"), ("b", index)):
        lockstep(f"train recipe.toml --run {run}", f"networks.net.weights={source}", *ONE_STEP)
        loaded = load_file(f"{run}/checkpoints/step-000000001/network.net.safetensors")
        np.testing.assert_equal(loaded, weights)

    for shard, message in (
        ("lost.safetensors", "lost.safetensors"),
        ("../export.safetensors", "must lie beside it"),
        (places["layer2.bias"], "lacks it"),
    ):
        index.write_text(json.dumps({"weight_map": places | {"layer1.bias": shard}}))
        assert message in lockstep("check recipe.toml", "networks.net.weights=model", code=2).stderr
