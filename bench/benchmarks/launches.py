"""Device operators in a steady step of one micro-batch, for each shipped model at its full size.

On a GPU these models are bound by launches. Both sides run on the stand-in accelerator, which
counts an operator that has a GPU kernel as one, and a view or an allocation as none. The peer is
DDP on one rank with fused optimisers. Inputs are small, since the counts do not depend on them.
`ratio` is the peer's count over ours, for our worst model.
"""

import functools
import shutil
import tomllib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from benchkit import resnet, standin
from benchkit.ddp import Build, Workload, train_step
from benchkit.measure import ROOT, Context, Result, lockstep, say, significant
from benchkit.processes import run_processes
from benchkit.recipes import packed, random_maps
from lockstep.models.mlp import Mlp
from lockstep.models.srgan import Discriminator, Generator
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18

from benchmarks import aesfa, diffusion, flowavenet, hyper

type Recipe = dict[str, Any]
type Step = Callable[[], object]


def ddp_step(build: Build, recipe: Recipe) -> Step:
    work: Workload = build(recipe)
    model = DistributedDataParallel(work.model.to(standin.DEVICE), gradient_as_bucket_view=True)
    return functools.partial(train_step, model, work, 1, recipe["run"]["micro_batch"])


def srgan_step(recipe: Recipe) -> Step:
    """Both phases, as a GAN's usual loop has them."""
    generator, critic = Generator().to(standin.DEVICE), Discriminator().to(standin.DEVICE)
    wrap = functools.partial(DistributedDataParallel, gradient_as_bucket_view=True)
    shared_generator, shared_critic = wrap(generator), wrap(critic)
    optimizers = [torch.optim.Adam(net.parameters(), fused=True) for net in (generator, critic)]
    weights = [parameter.detach() for parameter in generator.parameters()]
    averages = [weight.clone() for weight in weights]
    side = recipe["data"]["image"]["crop"]

    def judged(network: nn.Module, images: torch.Tensor, real: bool) -> torch.Tensor:
        scores = network(images)
        return F.softplus(-scores if real else scores).mean()

    def step() -> None:
        image = torch.rand(recipe["run"]["micro_batch"], 3, side, side).to(standin.DEVICE)
        small = F.interpolate(image, scale_factor=0.25, mode="bicubic", antialias=True)
        fake = shared_generator(small)
        pixel = ((fake - image).square() + 1e-6).sqrt().mean()
        (pixel + 0.01 * judged(critic.requires_grad_(False), fake, real=True)).backward()
        optimizers[0].step()
        torch._foreach_lerp_(averages, weights, 0.001)
        critic.requires_grad_(True)
        caught = judged(shared_critic, image, True) + judged(shared_critic, fake.detach(), False)
        caught.backward()
        optimizers[1].step()
        for optimizer in optimizers:
            optimizer.zero_grad()

    return step


def hyper_step(recipe: Recipe) -> Step:
    model, size = Mlp(activate_output=True).to(standin.DEVICE), recipe["run"]["micro_batch"]
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    with torch.device(standin.DEVICE):
        tower = hyper.GraphAdam(1e-3, hyper.GraphAdam(1e-3))

    def step() -> None:
        x, y = torch.rand(size, 784), torch.randint(10, (size,))
        hyper.train_step(model, weights, tower, x.to(standin.DEVICE), y.to(standin.DEVICE))

    return step


@dataclass(frozen=True)
class Model:
    recipe: str
    settings: Sequence[str]
    peer: Callable[[Recipe], Step]  # It runs in another process, so it must pickle.


def under_ddp(build: Callable[..., Workload], *arguments: object) -> Callable[[Recipe], Step]:
    return functools.partial(ddp_step, functools.partial(build, *arguments))


def shipped_models(context: Context) -> dict[str, Model]:
    work = context.work
    clips = sorted(context.folder("speech").rglob("*.wav"))[:2]
    lockstep("pack", "audio", context.folder("speech"), work / "speech", "--sample-rate", 22050)
    photos, paintings = (packed(context, "images", name) for name in ("photos", "paintings"))
    pictures = [aesfa.pictures_in(context.folder(name))[:2] for name in ("photos", "paintings")]
    maps, on_maps = random_maps(context)
    numpy.save(work / "x.npy", numpy.random.default_rng(0).integers(0, 256, (64, 28, 28), "u1"))
    numpy.save(work / "y.npy", numpy.arange(64) % 10)
    lockstep("pack", "arrays", work / "x.npy", work / "digits", "--labels", work / "y.npy")
    for name in resnet.CLASSES:
        shutil.copytree(context.folder(name), work / "pictures" / name)
    lockstep("pack", "images", work / "pictures", work / "classes", "--labels", "folders")
    with warnings.catch_warnings(action="ignore"):  # TorchScript warns that it is deprecated.
        torch.jit.script(resnet18()).save(work / "resnet18.pt")

    vocoder = [f"data.speech.store={work / 'speech'}", "data.speech.crop=1024"]
    styles = [f"data.content.store={photos}", f"data.style.store={paintings}"]
    styles += ["shared.pictures.resize=[64, 64]", "shared.pictures.crop=32"]
    gan = [f"data.image.store={photos}", "data.image.crop=32", "shared.adversarial.after=0"]
    scripted = [f"data.image.store={work / 'classes'}", "data.image.crop=64"]
    return {
        "flowavenet": Model("flowavenet", vocoder, under_ddp(flowavenet.build_workload, clips)),
        "aesfa": Model(
            "aesfa",
            [*styles, "networks.features.weights=random"],
            under_ddp(aesfa.build_workload, pictures, True),
        ),
        "diffusion": Model("diffusion", on_maps, under_ddp(diffusion.build_workload, maps)),
        "srgan": Model("srgan", gan, srgan_step),
        "hyper": Model("hyper-mlp", [f"data.image.store={work / 'digits'}"], hyper_step),
        "torchscript": Model(
            "../examples/resnet/recipe",
            [*scripted, f"networks.classifier.file={work / 'resnet18.pt'}"],
            under_ddp(resnet.build_workload, False),
        ),
    }


def count_ours(model: Model, run: Path) -> tuple[int, Recipe]:
    settings = [f"run.steps={standin.STEADY_STEP}", "run.batch=2", "run.micro_batch=2"]
    settings += ["run.device=cuda", "validation.every=0", *model.settings]
    words = [word for setting in settings for word in ("--set", setting)]
    with standin.preloaded(report := run.with_suffix(".jsonl")):
        lockstep("train", ROOT / "configs" / f"{model.recipe}.toml", "--run", run, *words)
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    shutil.rmtree(run)
    return standin.steady_operators(report).total(), recipe


def count_peer(_rank: int, job: tuple[Model, Recipe, Path]) -> int:
    model, recipe, report = job
    standin.join_standin(report)
    standin.run_steps(model.peer(recipe))
    return standin.steady_operators(report).total()


def run(context: Context) -> Result:
    counts = {}
    for name, model in shipped_models(context).items():
        ours, recipe = count_ours(model, context.work / f"{name}-ours")
        (peer,) = run_processes(count_peer, (model, recipe, context.work / f"{name}-peer.jsonl"), 1)
        say(f"{name}: lockstep {ours}, PyTorch {peer} operators a step")
        counts[name] = {"lockstep": ours, "peer": peer, "ratio": significant(peer / ours)}
    ratios = [count["ratio"] for count in counts.values()]
    return {"ratio": min(ratios), "spread": [min(ratios), max(ratios)], "models": counts}
