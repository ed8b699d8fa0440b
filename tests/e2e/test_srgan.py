"""The two-phase GAN, trained and applied through the shipped recipe."""

import numpy as np
import pytest
from harness import SHARED_DATA, lockstep, metrics, needs_shared, sets
from PIL import Image

STEPS = 6
WARM_UP = 2
TINY = sets(
    f"run.steps={STEPS}",
    "run.batch=10",
    "run.threads=1",
    "run.check_replicas_every=1",
    f"shared.adversarial.after={WARM_UP}",
    "data.image.crop=16",
    "networks.generator.channels=8",
    "networks.generator.blocks=1",
    "networks.discriminator.channels=4",
    "log.every=1",
    "validation.every=2",
)
# Second derivatives, random draws and a step condition in the discriminator's phase.
PENALTIES = sets(
    """phases.discriminator.losses=[
      { type = "discriminator_gan", network = "discriminator", fake = "upscaled", real = "image" },
      { type = "gradient_penalty", network = "discriminator", fake = "upscaled", real = "image" },
      { type = "r1_penalty", network = "discriminator", real = "image", every = 2 },
    ]"""
)


def picture(seed, width, height):
    blocks = np.random.default_rng(seed).integers(40, 216, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def tensor_files(run, step=STEPS):
    folder = run / "checkpoints" / f"step-{step:09}"
    files = {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}
    assert any(b"weight_u" in data for data in files.values())
    return files


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("srgan")
    (folder / "pictures").mkdir()
    for i in range(18):
        picture(i, 33 + i, 40).save(folder / "pictures" / f"{i}.png")
    lockstep("pack", "images", folder / "pictures", folder / "store")

    def run(name, *args, **how):
        store = sets(f"data.image.store={folder / 'store'}")
        lockstep("train", "srgan-small", "--run", folder / name, *store, *TINY, *args, **how)
        return folder / name

    return run


@pytest.fixture(scope="module")
def exact_run(train):
    return train("exact", *PENALTIES, *sets("run.exact=true"))


@pytest.fixture(scope="module")
def plain_run(train):
    return train("plain")


def test_the_discriminator_joins_after_the_warm_up(plain_run):
    lines = metrics(plain_run, "train")
    for key in ("generator/loss/generator_gan", "discriminator/loss/discriminator_gan"):
        assert [line["step"] for line in lines if key in line] == [3, 4, 5, 6]
    assert all(line["discriminator/grad_norm"] > 0 for line in lines[WARM_UP:])

    first, *_, last = metrics(plain_run, "validation")
    assert first["validation/loss"] == pytest.approx(first["validation/loss/pixel"])
    assert last["validation/loss/psnr_bicubic"] == first["validation/loss/psnr_bicubic"]
    assert last["validation/loss/psnr"] != first["validation/loss/psnr"]
    with Image.open(plain_run / "samples" / "comparison" / f"step-{STEPS:09}.png") as grid:
        assert grid.size == (3 * 48 + 2 * 2, 16)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_keep_equal_replicas_and_follow_one_process(train, plain_run, ranks):
    lines = metrics(train(f"plain-{ranks}", ranks=ranks), "train")
    for key in ("loss", "generator/grad_norm", "discriminator/grad_norm"):
        alone = [line.get(key, 0) for line in metrics(plain_run, "train")]
        assert [line.get(key, 0) for line in lines] == pytest.approx(alone, rel=1e-3)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_exact_mode_gives_the_same_bytes_on_any_number_of_ranks(train, exact_run, ranks):
    run = train(f"exact-{ranks}", *PENALTIES, *sets("run.exact=true"), ranks=ranks)
    assert tensor_files(run) == tensor_files(exact_run)
    assert metrics(run, "validation")[-1]["validation/loss/r1_penalty"] > 0


def test_exact_mode_survives_resumes_on_other_numbers_of_ranks(train, exact_run):
    options = (*PENALTIES, *sets("run.exact=true"))
    train("resumed", *options, "--stop-at", 1, ranks=4, code=75)  # Before the discriminator joins.
    train("resumed", *options, "--stop-at", 4, ranks=1, code=75)
    assert tensor_files(train("resumed", *options, ranks=3)) == tensor_files(exact_run)


def test_infer_upscales_any_size(plain_run, tmp_path):
    (tmp_path / "in").mkdir()
    sizes = [(1, 1), (1, 9), (37, 23), (431, 7)]  # The last is wider than two tiles.
    for width, height in sizes:
        picture(0, width, height).save(tmp_path / "in" / f"{width}x{height}.png")
    lockstep("infer", plain_run, "--input", f"image={tmp_path / 'in'}", "--out", tmp_path / "out")
    for width, height in sizes:
        with Image.open(tmp_path / "out" / "upscaled" / f"{width}x{height}.png") as large:
            assert large.size == (4 * width, 4 * height)
            bicubic = picture(0, width, height).resize(large.size, Image.Resampling.BICUBIC)
            assert np.abs(np.asarray(large, float) - np.asarray(bicubic)).mean() < 4


@needs_shared
def test_beats_bicubic_on_held_out_photos(tmp_path):
    lockstep("pack", "images", SHARED_DATA / "photos", tmp_path / "store")
    options = sets(f"data.image.store={tmp_path / 'store'}", "run.steps=200")
    lockstep("train", "srgan-small", "--run", tmp_path / "run", *options)
    last = metrics(tmp_path / "run", "validation")[-1]
    assert last["validation/loss/psnr"] > last["validation/loss/psnr_bicubic"] + 0.3
