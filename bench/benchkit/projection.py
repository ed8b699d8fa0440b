"""Projects step times on 8 to 512 GPUs. The buckets are measured on the CPU; no GPU is used."""

import argparse
import itertools
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchkit.measure import BINARY, ROOT, BenchError, Context, Steps, Training, absolute_path, say
from benchkit.recipes import packed, random_maps
from benchkit.step_model import Bucket, Link, buckets_of, exposed_seconds
from benchkit.watch import reductions

GPUS = (8, 32, 128, 512)
GPUS_A_NODE = 8


@dataclass(frozen=True)
class Cluster:
    """Bytes a second in one direction. docs/communication.md gives the sources."""

    name: str
    nvlink: float  # The rate of one GPU.
    network: float  # The rate of one node.

    def rate(self, gpus: int) -> float:
        """Each of NCCL's rings leaves a node once, so its cards together count as one link."""
        return self.nvlink if gpus <= GPUS_A_NODE else min(self.nvlink, self.network)


CLUSTERS = (
    Cluster("H100, 8 x 400 Gb/s", nvlink=450e9, network=8 * 400e9 / 8),
    Cluster("V100, 25 Gb/s", nvlink=150e9, network=25e9 / 8),
)


def shipped_models(context: Context) -> dict[str, list[str]]:
    """The settings that train each on its smallest batch, which changes no bucket."""
    speech = packed(context, "audio", "speech")
    photos, paintings = (packed(context, "images", name) for name in ("photos", "paintings"))

    def batch(samples: int) -> list[str]:
        return [f"run.batch={samples}", f"run.micro_batch={samples}"]

    pictures = [f"data.content.store={photos}", f"data.style.store={paintings}"]
    return {
        "flowavenet": [f"data.speech.store={speech}", *batch(1)],
        "diffusion": [*random_maps(context)[1], *batch(32)],
        "aesfa": [*pictures, "networks.features.weights=random", *batch(2)],
        "srgan": [f"data.image.store={photos}", *batch(4)],
    }


def measure_buckets(context: Context, recipe: str, settings: Sequence[str]) -> list[Bucket]:
    """The second step's buckets, which have their final order. The run ends before it saves."""
    training = Training(context, recipe, settings, Steps(warm_up=1, timed=2))
    with reductions([BINARY, *training.arguments], context.work) as log:
        second = list(itertools.islice(log, 1, 2))
    shutil.rmtree(training.run)
    return buckets_of(second)


def table(models: dict[str, list[Bucket]], assumed: argparse.Namespace) -> Iterator[str]:
    titles = ["Recipe", "Gradient", "Nodes", "Assumed compute", *(f"{n} GPUs" for n in GPUS)]
    yield f"| {' | '.join(titles)} |"
    yield "|---" * len(titles) + "|"
    for (name, buckets), cluster in itertools.product(models.items(), CLUSTERS):
        gradient = f"{sum(bucket.size for bucket in buckets) / 1e6:.0f} MB, {len(buckets)} buckets"
        sent = [Bucket(it.size // (2 if assumed.compress else 1), it.full) for it in buckets]
        for compute in assumed.compute:
            cells = [f"`{name}`", gradient, cluster.name, f"{compute:g} ms"]
            for gpus in GPUS:
                link = Link(assumed.efficiency * cluster.rate(gpus), assumed.hop / 1e6)
                exposed = exposed_seconds(sent, assumed.backward * compute / 1e3, gpus, link)
                cells.append(f"{compute + 1e3 * exposed:.1f}")
            yield f"| {' | '.join(cells)} |"


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, but is {text!r}")
    return float(text)


def share(text: str) -> float:
    if positive(text) > 1:
        raise argparse.ArgumentTypeError(f"must be at most 1, but is {text!r}")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/project",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=absolute_path, metavar="DIR", help="as for bench/run; None makes data up")
    step = "a step of one micro-batch on one GPU, without communication"
    add("--compute", type=positive, nargs="+", metavar="MS", default=[25, 200], help=step)
    add("--backward", type=share, metavar="SHARE", default=0.6, help="of that step")
    add("--efficiency", type=share, metavar="SHARE", default=0.7, help="of a link's published rate")
    add("--hop", type=positive, metavar="MICROSECONDS", default=5, help="latency between two ranks")
    add("--compress", action="store_true", help="as with run.compress_gradients")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    models = {}
    try:
        if not BINARY.exists():
            raise BenchError(f"{BINARY} is missing; launch/setup builds it")
        with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "build") as work:
            context = Context(arguments.data, Path(work), None)
            for name, settings in shipped_models(context).items():
                say(f"measuring the buckets of {name}")
                models[name] = measure_buckets(context, name, settings)
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return 130
    print("Projected milliseconds a step. No figure was measured on a GPU.\n")
    print("\n".join(table(models, arguments)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
