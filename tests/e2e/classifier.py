"""A classifier of four classes that trains in milliseconds. Paths are in the working folder."""

import json
from pathlib import Path

import harness
import numpy as np
import pytest
from safetensors import safe_open

ANIMALS = ["cat", "dog", "fox", "owl"]
RECIPE = """
run = {{ steps = 60, batch = 16, micro_batch = 8, threads = 1 }}
data.x = {{ store = "store", {data} }}
networks.net = {{ type = "mlp", {network} }}
[[phases]]
name = "p"
trains = ["net"]
optimizer = {{ type = "adam", lr = 3e-2 }}
injectors = [{{ type = "generator", generator = "net", in = "x", out = "scores" }}]
losses = [{{ type = "cross_entropy", logits = "scores", labels = "x_label" }}]
[infer.classify]
inputs = {{ x = {{ kind = "{kind}" }} }}
injectors = [{{ type = "generator", generator = "net", in = "x", out = "scores" }}]
outputs = {{ scores = {{ kind = "array" }} }}
"""


def lockstep(line, *overrides, **options):
    return harness.lockstep(*line.split(), *harness.sets(*overrides), **options)


def write_recipe(data="validation = 0.1", network="sizes = [16, 8, 4]", kind="array"):
    Path("recipe.toml").write_text(RECIPE.format(data=data, network=network, kind=kind))


def pack_rows(store, names=ANIMALS, count=200, flags=""):
    """A row of the class `names[c]` peaks in column c. A name of None leaves that class out."""
    random = np.random.default_rng(0)
    columns = np.array([c for c in np.arange(count) % len(names) if names[c]])
    rows = random.normal(size=(len(columns), 16)).astype("f4")
    rows[np.arange(len(columns)), columns] += 6
    np.save(f"{store}.npy", rows)
    table = "".join(f"{row},{names[column]}\n" for row, column in enumerate(columns))
    Path(f"{store}.csv").write_text("name,label\n" + table)
    lockstep(f"pack arrays {store}.npy {store} --labels {store}.csv {flags}")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def classifier(in_empty_folder):
    pack_rows("store")
    write_recipe()


def column(run, key):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def kept(run):
    return [int(path.name[5:]) for path in sorted(Path(run).glob("checkpoints/step-*"))]


def export_metadata(run, flags=""):
    lockstep(f"export {run} --out export.safetensors {flags}")
    return safe_open("export.safetensors", "np").metadata()


def exported_classes(run):
    return json.loads(export_metadata(run).get("labels.x", "null"))


def cross_entropy_of_results(folder, classes):
    """Of the scores that `infer` wrote, which lie in a folder for each class."""
    losses = []
    for file in Path(folder, "scores").rglob("*.npy"):
        scores = np.load(file).astype("f8").ravel()
        losses.append(np.log(np.exp(scores).sum()) - scores[classes.index(file.parent.name)])
    assert losses
    return np.mean(losses)
