"""transformers' ViT-S/16 and wav2vec2-base, as the same Python under lockstep and under DDP.

lockstep has PyTorch as it is installed, and reads and crops its samples as it goes. The peer gets
the faster BLAS library, and has its samples ready in memory. `ratio` is the lower of the two.
"""

import functools
import pkgutil
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from benchkit.ddp import Peer, Workload
from benchkit.measure import Context, Result, Steps, Training, compare, lockstep, say
from torch import Tensor, nn

FLAGS = ("--blas",)
STEPS = Steps(warm_up=3, timed=5)
READY_SAMPLES = 64


def ready_samples(recipe: dict[str, Any]) -> dict[str, Tensor]:
    """The model's arguments by name. The arithmetic is the same whatever they hold."""
    if "image" in recipe["data"]:
        side = recipe["data"]["image"]["crop"]
        images = torch.randn(READY_SAMPLES, 3, side, side)
        return {"pixel_values": images, "labels": torch.randint(2, (READY_SAMPLES,))}
    prepare = pkgutil.resolve_name(recipe["phases"][0]["injectors"][0]["function"])
    wave, letters = prepare(torch.randn(READY_SAMPLES, 1, recipe["data"]["speech"]["crop"]))
    return {"input_values": wave, "labels": letters}


def own_loss(names: Sequence[str], model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return model(**dict(zip(names, batch, strict=True))).loss


def build_workload(recipe: dict[str, Any]) -> Workload:
    network, phase = recipe["networks"]["model"], recipe["phases"][0]
    model = pkgutil.resolve_name(network["factory"])(**network["args"]).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=phase["optimizer"]["lr"], fused=True)
    samples = ready_samples(recipe)

    def draw(count: int) -> list[Tensor]:
        start = int(torch.randint(READY_SAMPLES - count + 1, ()))
        return [values[start : start + count] for values in samples.values()]

    loss = functools.partial(own_loss, list(samples))
    return Workload(model, optimizer, draw, loss, phase["clip_norm"])


def pack_stores(context: Context) -> dict[str, str]:
    """For each model, the setting that gives it its data."""
    folder, pictures, speech = (context.work / name for name in ("classes", "pictures", "speech"))
    for name in ("paintings", "photos"):
        shutil.copytree(context.folder(name), folder / name)
    lockstep("pack", "images", folder, pictures, "--labels", "folders", "--short-side", 256)
    lockstep("pack", "audio", context.folder("speech"), speech, "--sample-rate", 16000)
    return {"vit": f"data.image.store={pictures}", "wav2vec2": f"data.speech.store={speech}"}


def compare_model(context: Context, name: str, setting: str) -> Result:
    say(f"{name}:")
    training = Training(context, f"../bench/benchmarks/python_{name}", [setting], STEPS)
    return compare(training, Peer(build_workload, training), context.rounds or 3)


def lower_of(models: dict[str, Result]) -> Result:
    lower = min(models.values(), key=lambda result: result["ratio"])
    return {"ratio": lower["ratio"], "spread": lower["spread"], "models": models}


def run(context: Context) -> Result:
    settings = pack_stores(context)
    models = {name: compare_model(context, name, setting) for name, setting in settings.items()}
    return lower_of(models)
