"""The diffusion recipes from end to end, on made-up pictures and with few steps."""

import shutil

import numpy as np
import pytest
import torch
from benchmarks.diffusion import build_model
from harness import lockstep, metrics, sets
from lockstep.models.diffusion import Denoiser, vp_loss
from PIL import Image
from safetensors.torch import load_file, save_file

TINY = [f"networks.denoiser.{option}" for option in ("width=32", "depth=1", "heads=2")]
QUICK = ["samples.grid.count=4", "samples.grid.injectors.grid.steps=3", "run.threads=1"]


def boxes(count, seed):
    """A white box on black, whose class says whether it is wide or tall."""
    random = np.random.default_rng(seed)
    pictures, labels = np.zeros((count, 28, 28), np.uint8), np.arange(count) % 2
    for picture, label in zip(pictures, labels, strict=True):
        near, far = random.integers(2, 5), random.integers(9, 12)
        (picture.T if label else picture)[far:-far, near:-near] = 255
    return pictures, labels


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    for name, array in zip(("pictures", "labels"), boxes(400, seed=0), strict=True):
        np.save(folder / f"{name}.npy", array)
    labels = ("--labels", folder / "labels.npy")
    lockstep("pack", "arrays", folder / "pictures.npy", folder / "store", *labels)
    return folder / "store"


def train(store, run, *overrides, more=(), **options):
    settings = sets(f"data.image.store={store}", *TINY, *QUICK, *overrides)
    return lockstep("train", "diffusion-small", "--run", run, *settings, *more, **options)


def distill(prior, run, *overrides, **options):
    settings = sets(f"networks.prior.weights={prior}", "run.threads=1", *overrides)
    return lockstep("train", "distill", "--run", run, *settings, **options)


@pytest.fixture(scope="module")
def prior(store, tmp_path_factory):
    run = tmp_path_factory.mktemp("prior") / "run"
    train(store, run, "run.steps=200", "validation.every=50", "log.every=50")
    return run


def tensor_files(run):
    newest = max((run / "checkpoints").glob("step-*"))
    return {file.name: file.read_bytes() for file in newest.glob("*.safetensors")}


def exported(run, network, *flags):
    file = run.parent / f"{run.name}-{network}{''.join(flags)}.safetensors"
    lockstep("export", run, "--network", network, "--out", file, *flags)
    return load_file(file)


def test_the_held_out_loss_falls_and_grids_are_drawn(prior):
    losses = [line["validation/loss"] for line in metrics(prior, "validation")]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.8 * losses[0]
    assert len(list((prior / "samples" / "grid").glob("*.png"))) == len(losses)


def test_a_sample_is_the_same_whichever_rank_draws_it(prior, tmp_path):
    def draw(name, count, *flags, ranks=None):
        churn = sets("infer.sample.injectors.sample.churn=5")
        arguments = ["--out", tmp_path / name, "--count", count, *churn, *flags]
        lockstep("infer", prior, *arguments, ranks=ranks, env={"OMP_NUM_THREADS": "1"})
        return [file.read_bytes() for file in sorted((tmp_path / name / "array").iterdir())]

    alone = draw("alone", 4)
    assert len(set(alone)) == 4
    assert draw("shared", 3, "--ema", ranks=2) == alone[:3]
    assert draw("raw", 1, "--raw") != alone[:1]


def test_distillation_cleans_a_noised_picture_and_outlives_its_file(prior, tmp_path):
    Image.fromarray(boxes(1, seed=1)[0][0]).save(tmp_path / "clean.png")
    distill(prior, tmp_path / "run", f"networks.canvas.start={tmp_path / 'clean.png'}")
    psnr = [line["distill/loss/psnr_to_start"] for line in metrics(tmp_path / "run", "train")]
    assert psnr[-1] > psnr[0] + 3
    (tmp_path / "clean.png").unlink()
    lockstep("infer", tmp_path / "run", "--out", tmp_path / "out")
    assert Image.open(next((tmp_path / "out" / "image").iterdir())).size == (28, 28)


def test_exact_mode_holds_on_any_ranks_and_across_a_resume(store, prior, tmp_path):
    exact = ["run.exact=true", "run.steps=6"]
    for ranks in (1, 2, 3):
        if ranks == 3:
            train(store, tmp_path / "train3", *exact, "run.steps=3", ranks=2)
        train(store, tmp_path / f"train{ranks}", *exact, ranks=ranks)
        distill(prior, tmp_path / f"distill{ranks}", *exact, ranks=ranks)
    for name in ("train", "distill"):
        first, *others = (tensor_files(tmp_path / f"{name}{ranks}") for ranks in (1, 2, 3))
        assert len(first) >= 3 and others == [first, first]


def test_labels_guide_the_sampler(store, tmp_path):
    labelled = [
        "networks.denoiser.classes=2",
        "phases.denoise.injectors.denoised.labels=image_label",
    ]
    train(store, tmp_path / "run", "run.steps=300", *labelled)
    for label in (0, 1):
        out = tmp_path / str(label)
        options = [f"infer.sample.injectors.sample.{o}" for o in (f"labels={label}", "guidance=3")]
        lockstep("infer", tmp_path / "run", "--out", out, "--count", 6, *sets(*options))
        mean = np.mean([np.load(file).squeeze() for file in (out / "array").iterdir()], 0)
        wide, tall = mean[12:16, 5:8].mean(), mean[5:8, 12:16].mean()
        assert (tall - wide if label else wide - tall) > 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"preconditioning": "iddpm", "input_size": 30, "patch": 5},
        {"preconditioning": "edm", "input_size": [6, 9], "patch": 3, "channels": 2, "classes": 3},
        {"preconditioning": "ve", "input_size": 4},
    ],
)
def test_pytorch_computes_the_same(tmp_path, options):
    options = {**options, "width": 24, "depth": 2, "heads": 2}
    torch.manual_seed(0)
    model = build_model({"networks": {"denoiser": options}}).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    x = torch.rand(1, options.get("channels", 1), *np.broadcast_to(options["input_size"], 2))
    np.save(tmp_path / "x.npy", x[0].numpy())
    (tmp_path / "recipe.toml").write_text(
        '[networks.net]\ntype = "dit"\nweights = "weights.safetensors"\n'
        + "".join(f"{key} = {value!r}\n" for key, value in options.items())
        + """[infer.denoise]
        inputs.x.kind = "array"
        injectors = [{ type = "generator", generator = "net", in = ["x", 0.7], out = "y" }]
        outputs.y.kind = "array"
        """
    )
    lockstep("infer", "recipe.toml", "--input", "x=x.npy", "--out", "out", cwd=tmp_path)
    expected = model(x, torch.tensor([0.7]))[0].detach().numpy()
    np.testing.assert_allclose(np.load(tmp_path / "out" / "y" / "x.npy"), expected, atol=1e-4)


def test_the_published_recipe_and_the_benchmarks_peer_compute_the_same_loss(tmp_path):
    np.save(tmp_path / "maps.npy", np.random.default_rng(0).random((1, 30, 30), np.float32))
    lockstep("pack", "arrays", tmp_path / "maps.npy", tmp_path / "store")
    # The one item is also the whole validation set, so the samples show that loss's own draws.
    shown = [f"samples.{key}={{kind='array',count=1}}" for key in ("image", "noisy", "sigma")]
    settings = [f"data.image.{key}={tmp_path / 'store'}" for key in ("store", "validation")]
    settings += [
        "run.steps=5",
        "run.batch=1",
        "run.micro_batch=1",
        "phases.denoise.schedule.warmup=0",
    ]
    run = tmp_path / "run"
    lockstep("train", "diffusion", "--run", run, *sets(*TINY, *QUICK, *shown, *settings))
    x, noisy, sigma = (
        torch.from_numpy(np.load(max((run / "samples" / key).iterdir())))
        for key in ("image", "noisy", "sigma")
    )
    model = Denoiser("iddpm", input_size=30, patch=5, width=32, depth=1, heads=2)
    model.load_state_dict(exported(run, "denoiser", "--ema"))
    loss = vp_loss(model, x, sigma, (noisy - x) / sigma).item()
    assert metrics(run, "validation")[-1]["validation/loss"] == pytest.approx(loss, rel=1e-4)


def test_non_finite_guidance_is_zeroed_counted_and_logged(prior, tmp_path):
    weights = exported(shutil.copytree(prior, tmp_path / "prior"), "denoiser")
    weights["model.final_layer.linear.bias"][0] = float("nan")  # One pixel of each patch.
    save_file(weights, tmp_path / "bad.safetensors")
    options = [
        option.replace("denoiser", "prior") for option in (*TINY, "networks.denoiser.patch=4")
    ]
    result = distill(tmp_path / "bad.safetensors", tmp_path / "run", "run.steps=3", *options)
    assert result.stderr.count("392 values a micro-batch were not finite") == 1
    counts = [line["distill/guidance_non_finite"] for line in metrics(tmp_path / "run", "train")]
    assert counts == [8 * 49] * 3
    assert exported(tmp_path / "run", "canvas")["value"].isfinite().all()


def test_mistakes_get_clear_errors(store, prior, tmp_path):
    run = tmp_path / "run"
    patch = train(store, run, "networks.denoiser.patch=5", code=2)
    assert "networks.denoiser.patch: must divide 'input_size' (28), but is 5" in patch.stderr
    warmup = train(store, run, "run.steps=10", "phases.denoise.schedule.warmup=100", code=2)
    assert "schedule.warmup: is 100 steps, longer than the run's 10 steps" in warmup.stderr
    shape = distill(prior, tmp_path / "shape", "networks.canvas.shape=[1,32,32]", code=2)
    assert "samples of shape [1, 28, 28]" in shape.stderr and "1, 32, 32]" in shape.stderr
    assert "absent" in distill(tmp_path / "absent", tmp_path / "none", code=2).stderr

    raw = ["networks.denoiser.ema=false", "phases.denoise.injectors.averaged.ema=false"]
    train(store, run, "run.steps=1", *raw, "samples.grid.injectors.grid.ema=false")
    for refused in (
        lockstep("infer", run, "--ema", "--out", tmp_path / "out", code=2),
        distill(f"{{from='{run}',ema=true}}", tmp_path / "ema", code=2),
    ):
        assert "no averaged (EMA) weights" in refused.stderr
