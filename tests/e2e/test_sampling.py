"""Fields, mixtures, balance and buckets in whole runs: on several ranks, resumed and fine-tuned."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from classifier import column, export_metadata, in_empty_folder, lockstep  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_empty_folder")

RECIPE = """
run = { steps = 12, batch = 6, micro_batch = 2, exact = true }
log.every = 1
networks.net = { type = "mlp", sizes = [1, 3] }
[data.x]
store = ["a", "b"]
weights = [3, 1]
balance = "who"
bucket_by_length = true
validation = 0.3
split_by = "room"
fields = { who = "class", level = "number" }
[[phases]]
name = "p"
trains = ["net"]
optimizer = { type = "adam", lr = 0.1 }
injectors = [
  { type = "generator", generator = "net", in = "x_level", out = "scores" },
]
losses = [
  { type = "cross_entropy", logits = "scores", labels = "x_who" },
  { type = "direct", key = "x", weight = 0 },
]
"""


def pack_clips(store, speakers, seed, flags=""):
    random = np.random.default_rng(seed)
    folder = Path(f"clips-{seed}")
    folder.mkdir()
    rows = ["file_name,who,room,level"]
    for number in range(40):
        name = f"{seed}-{number}.wav"
        soundfile.write(folder / name, random.normal(0, 0.1, random.integers(20, 200)), 8000)
        rows.append(f"{name},{speakers[number % len(speakers)]},r{number % 7},{random.random()}")
    (folder / "metadata.csv").write_text("\n".join(rows))
    lockstep(f"pack audio {folder} {store} {flags}")


def test_a_resume_on_other_ranks_and_after_an_append_sees_the_same_samples():
    pack_clips("a", ["bo", "bo", "cy"], 0)
    pack_clips("b", ["al", "cy"], 1)
    Path("recipe.toml").write_text(RECIPE)
    lockstep("train recipe.toml --run whole")
    lockstep("train recipe.toml --run cut --stop-at 5", ranks=3, code=75)
    pack_clips("a", ["ab"], 2, "--append")
    lockstep("train --run cut", ranks=2)
    for key in ("loss", "p/loss/x", "validation/loss"):
        assert column("cut", key) == column("whole", key) != []
    assert json.loads(export_metadata("cut")["classes.x_who"]) == ["al", "bo", "cy"]

    # Trained weights keep their numbering of a field's classes, and a new class has no place in it.
    tuning = ("networks.net.weights=export.safetensors", "data.x.weights=[1]")
    lockstep("train recipe.toml --run tuned", *tuning, "data.x.store=b")
    assert json.loads(export_metadata("tuned")["classes.x_who"]) == ["al", "bo", "cy"]
    refused = lockstep("train recipe.toml --run no", *tuning, "data.x.store=a", code=2)
    assert "also has 'ab'" in refused.stderr and "data.x.fields.who.names" in refused.stderr
