"""AesFA at the published widths with VGG-19 features, on 128 px crops in micro-batches of 4.

The peer follows the original: three sorts for each distance, and again for each pair that might
give a negative. `sorted_once` in the result compares with a PyTorch version that sorts each map
once, and `compiled` with that version under torch.compile: the original reads values on the host,
which breaks the graph. VGG's weights are random on all sides.
"""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from benchkit.ddp import Peer, Workload
from benchkit.measure import (
    BenchError,
    Context,
    Measurement,
    Result,
    Steps,
    Training,
    add_compiled,
    compare,
    ratio_of,
    say,
    summary_of,
)
from benchkit.recipes import packed
from lockstep.models.aesfa import Decoder, Encoder, conv
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

type Maps = Sequence[Tensor]

FLAGS = ("--device", "--compile", "--blas")
LAYOUT = torch.channels_last


class NormalisedVgg(nn.ModuleDict):
    """VGG-19 up to conv4_1, under the keys of AdaIN's file. It gives four maps, before ReLU."""

    WIDTHS = {2: 64, 5: 64, 9: 128, 12: 128, 16: 256, 19: 256, 22: 256, 25: 256, 29: 512}
    TAPS = (2, 9, 16, 29)

    def __init__(self) -> None:
        super().__init__({"0": conv(3, 3, 1, bias=True)})
        inputs = 3
        for index, outputs in self.WIDTHS.items():
            self[str(index)] = layer = conv(inputs, outputs, 3, bias=True)
            nn.init.kaiming_uniform_(layer.weight)
            inputs = outputs

    def forward(self, pictures: Tensor) -> list[Tensor]:
        maps = [x := self["2"](self["0"](pictures))]
        for index in list(self.WIDTHS)[1:]:
            x = F.relu(x, inplace=x is not maps[-1])
            if index in self.TAPS:
                maps.append(x := self[str(index)](F.max_pool2d(x, 2, ceil_mode=True)))
            else:
                x = self[str(index)](x)
        return maps


def matched_distance(fake: Tensor, real: Tensor) -> Tensor:
    """As the original has it: each value is compared with the other map's of the same rank."""
    fake, real = fake.flatten(2).contiguous(), real.flatten(2).contiguous()
    ranks = fake.argsort().argsort()
    return F.mse_loss(fake, real.sort().values.gather(-1, ranks))


def original_losses(seen: tuple[Maps, Maps], encoded: tuple[Maps, Maps]) -> tuple[Tensor, Tensor]:
    """The style and the contrastive loss. Each argument has the result's maps and the style's."""

    def between(maps: tuple[Maps, Maps], a: int, b: int) -> Tensor:
        pairs = zip(*maps, strict=True)
        return torch.stack([matched_distance(x[a, None], y[b, None]) for x, y in pairs]).sum()

    samples = range(len(seen[0][0]))
    ratios = []
    for a in samples:
        with torch.no_grad():
            _, negative = min((float(between(seen, a, b)), b) for b in samples if b != a)
        ratios.append(between(encoded, a, a) / between(encoded, a, negative))
    style = [matched_distance(x, y) for x, y in zip(*seen, strict=True)]
    return torch.stack(style).sum(), torch.stack(ratios).sum()


def sorted_once_losses(
    seen: tuple[Maps, Maps], encoded: tuple[Maps, Maps]
) -> tuple[Tensor, Tensor]:
    """The values of `original_losses`, from one batched sort of each map."""
    distinct = {id(x): x for maps in (*seen, *encoded) for x in maps}
    rows = {key: x.flatten(2).contiguous().sort().values.flatten(1) for key, x in distinct.items()}

    def pairs(maps: tuple[Maps, Maps]) -> list[tuple[Tensor, Tensor]]:
        return [(rows[id(x)], rows[id(y)]) for x, y in zip(*maps, strict=True)]

    with torch.no_grad():
        # Less each row's own mean square, which cannot change its choice.
        scores = [(y.square().sum(1) - 2 * x @ y.T) / x.shape[1] for x, y in pairs(seen)]
        negatives = torch.stack(scores).sum(0).fill_diagonal_(torch.inf).argmin(1)
    own = [(x - y).square().mean(1) for x, y in pairs(encoded)]
    other = [(x - y[negatives]).square().mean(1) for x, y in pairs(encoded)]
    style = [F.mse_loss(x, y) for x, y in pairs(seen)]
    return torch.stack(style).sum(), (torch.stack(own).sum(0) / torch.stack(other).sum(0)).sum()


class Objective(nn.Module):
    """The four networks, and the published loss of one micro-batch."""

    def __init__(self, recipe: dict[str, Any], sort_once: bool) -> None:
        super().__init__()
        shape = [recipe["networks"]["netG"][key] for key in ("channels", "alpha", "style_kernel")]
        self.netE, self.netS, self.netG = Encoder(*shape), Encoder(*shape), Decoder(*shape)
        self.features = NormalisedVgg().requires_grad_(False)
        self.losses = sorted_once_losses if sort_once else original_losses

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        first, second = self.netS(style)
        code = self.netS.pool(second)
        result = self.netG(self.netE(content)[1], code)
        seen = self.features(result)
        by_e, by_s = self.netE(result), self.netS(result)
        style_loss, contrast = self.losses(
            (seen, self.features(style)),
            (
                [*by_e[0], *by_e[1], *by_s[0], *by_s[1], *self.netS.pool(by_s[1])],
                [*first, *second, *first, *second, *code],
            ),
        )
        return F.mse_loss(seen[2], self.features(content)[2]) + 10 * style_loss + 5 * contrast


def read_picture(path: Path, size: Sequence[int] | None = None) -> Tensor:
    picture = Image.open(path).convert("RGB")
    if size:
        picture = picture.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return pil_to_tensor(picture) / 255


def pictures_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".png"))
    if not files:
        raise BenchError(f"{folder} holds no .jpg or .png file; give --data DIR")
    return files


def build_workload(
    files: Sequence[Sequence[Path]], sort_once: bool, recipe: dict[str, Any]
) -> Workload:
    data = recipe["data"]["content"]
    # The peer's pictures are decoded and resized ahead; lockstep's are not.
    sets = [[read_picture(path, data["resize"]) for path in paths[:64]] for paths in files]

    def crop(pictures: Sequence[Tensor]) -> Tensor:
        picture = pictures[int(torch.randint(len(pictures), ()))]
        top, left = (int(torch.randint(side - data["crop"] + 1, ())) for side in data["resize"])
        return picture[:, top : top + data["crop"], left : left + data["crop"]]

    def draw(count: int) -> list[Tensor]:
        batches = (torch.stack([crop(pictures) for _ in range(count)]) for pictures in sets)
        return [batch.contiguous(memory_format=LAYOUT) for batch in batches]

    model = Objective(recipe, sort_once).to(memory_format=LAYOUT)  # type: ignore[call-overload]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=1e-4, betas=(0.0, 0.99), fused=True)
    return Workload(model, optimizer, draw, lambda wrapped, batch: wrapped(*batch))


def run(context: Context) -> Result:
    settings = ["run.batch=8", "run.micro_batch=4", "validation.every=0"]
    settings += ["shared.pictures.resize=[256, 256]", "shared.pictures.crop=128"]
    settings += ["networks.features.weights=random"]
    files = []
    for key, name in (("content", "photos"), ("style", "paintings")):
        files.append(pictures_in(context.folder(name)))
        settings += [f"data.{key}.store={packed(context, 'images', name)}"]
    ours = Training(context, "aesfa", settings, Steps(warm_up=2, timed=4))
    rates: list[float] = []
    others: list[Measurement] = []

    def measure_ours() -> Measurement:
        found = ours()
        rates.append(found.rate)
        return found

    def peer(sort_once: bool) -> Peer:
        fewer = copy.copy(ours)
        if not context.gpus:  # The peers' steps are long enough to time one.
            fewer.steps = Steps(warm_up=1, timed=1)
        # One size of pass: the loss couples its samples, so a larger one would be another loss.
        found = Peer(functools.partial(build_workload, files, sort_once), fewer)
        found.pass_size = ours.recipe["run"]["micro_batch"]
        return found

    def measure_peers() -> Measurement:
        others.append(peer(sort_once=True)())
        say(f"PyTorch DDP, sorting each map once: {others[-1].rate:.4g} samples/s")
        return peer(sort_once=False)()

    result = compare(measure_ours, measure_peers, context.rounds or 2)
    ratios = [rate / other.rate for rate, other in zip(rates, others, strict=True)]
    result["sorted_once"] = {**ratio_of(ratios), **summary_of(others)}
    if limit := context.compile_limit:
        add_compiled(result, ours, lambda: peer(sort_once=True).compiled(limit))
    return {**result, "ranks": ours.ranks}
