"""Training sees the same data however it is sharded and however many ranks read it."""

import numpy as np
import pytest
from harness import lockstep, metrics, sets
from packing import pack
from PIL import Image

RECIPE = """
[run]
steps = 4
batch = 4
micro_batch = 1

[data.high]
store = "high"
crop = 16
flip = true
validation = "held.txt"

[data.low]
store = "low"
paired_with = "high"
ratio = "1/2"

[networks.net]
type = "srgan_generator"
scale = 2
doublings = 1
channels = 4
blocks = 1

[[phases]]
name = "fit"
trains = ["net"]
optimizer = { type = "adam", lr = 1e-2 }
injectors = [
  { type = "generator", generator = "net", in = "low", out = "guess" },
  { type = "interpolate", in = "low", out = "doubled", scale_factor = 2, mode = "nearest" },
]
losses = [
  { type = "pixel", fake = "guess", real = "high" },
  { type = "pixel", name = "misalignment", fake = "doubled", real = "high", weight = 0 },
]

[validation]
every = 2

[log]
every = 1
"""


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Noise, and the same with every pixel doubled: any slip between the two crops shows."""
    folder = tmp_path_factory.mktemp("pairs")
    for name in ("small", "large"):
        (folder / name).mkdir()
    for i in range(13):
        low = np.random.default_rng(i).integers(0, 256, (12 + i, 20, 3), dtype=np.uint8)
        Image.fromarray(low).save(folder / "small" / f"{i:02}.bmp")
        Image.fromarray(low.repeat(2, 0).repeat(2, 1)).save(folder / "large" / f"{i:02}.png")
    pack("images", folder / "small", folder / "low")
    assert len(pack("images", folder / "large", folder / "high").manifest["shards"]) == 1
    uneven = pack("images", folder / "large", folder / "uneven", "--shard-size", 3)
    assert [shard["items"] for shard in uneven.manifest["shards"]] == [3, 3, 3, 3, 1]
    (folder / "held.txt").write_text("02\n07\n12\n")
    (folder / "recipe.toml").write_text(RECIPE)
    return folder


def train(pairs, run, *overrides, **how):
    return lockstep("train", pairs / "recipe.toml", "--run", run, *sets(*overrides), **how)


def losses(run):
    training, validation = metrics(run, "train"), metrics(run, "validation")
    assert [line["fit/loss/misalignment"] for line in training] == [0] * 4
    assert len(validation) >= 2
    return [line["loss"] for line in training] + [line["validation/loss"] for line in validation]


@pytest.fixture(scope="module")
def on_one_rank(pairs):
    train(pairs, pairs / "run")
    return losses(pairs / "run")


@pytest.mark.parametrize(
    ("ranks", "store", "cache"),
    [(4, "high", "none"), (3, "uneven", "none"), (3, "uneven", "memory")],
)
def test_any_shards_on_any_ranks_give_the_metrics_of_one(
    pairs, on_one_rank, tmp_path, ranks, store, cache
):
    overrides = [f"data.high.store={pairs / store}", f"data.high.cache={cache}"]
    train(pairs, tmp_path / "run", *overrides, ranks=ranks)
    assert losses(tmp_path / "run") == pytest.approx(on_one_rank, rel=1e-5)


def test_a_missing_partner_is_named_once(pairs, tmp_path):
    (tmp_path / "some.txt").write_text("".join(f"{i:02}.bmp\n" for i in range(13) if i != 5))
    low = pack("images", pairs / "small", tmp_path / "low", "--files", tmp_path / "some.txt")
    result = train(pairs, tmp_path / "run", f"data.low.store={low.folder}", ranks=3, code=2)
    assert result.stderr.count("05.png") == 1
    assert "has no partner" in result.stderr


def test_a_damaged_block_stops_every_rank_with_the_shards_name(pairs, tmp_path):
    store = pack("images", pairs / "large", tmp_path / "high", "--shard-size", 3).folder
    shard = store / "shard-00001.h5"
    data = bytearray(shard.read_bytes())
    data[4096 + 100] ^= 1
    shard.write_bytes(data)
    result = train(
        pairs, tmp_path / "run", f"data.high.store={store}", "run.max_bad_blocks=0", ranks=2, code=2
    )
    assert "shard-00001.h5 is damaged: block 0" in result.stderr
