"""The peak memory of `diffusion` with recomputation and a sharded optimiser, against neither.

The ratio is of memory, with both. `settings` has the memory and the relative speed with each.
"""

from benchkit.measure import Context, Measurement, Result, Steps, Training, ratio_of, say
from benchkit.recipes import random_maps

FLAGS = ("--device",)
RECOMPUTE, SHARD = "networks.denoiser.recompute=true", "run.shard_optimizer=true"
SETTINGS = {"neither": [], "recompute": [RECOMPUTE], "shard": [SHARD], "both": [RECOMPUTE, SHARD]}


def run(context: Context) -> Result:
    _, common = random_maps(context)
    steps = Steps(warm_up=3, timed=4)
    found: dict[str, list[Measurement]] = {name: [] for name in SETTINGS}
    for _ in range(context.rounds or 3):
        for name, settings in SETTINGS.items():
            last = Training(context, "diffusion", [*common, "run.batch=64", *settings], steps)()
            say(f"{name}: {last.rate:.4g} samples/s, {last.peak_memory / 2**20:.0f} MiB")
            found[name].append(last)

    pairs = {name: list(zip(runs, found["neither"], strict=True)) for name, runs in found.items()}
    each = {
        name: {
            "peak_memory": max(mine.peak_memory for mine, _ in rounds),
            "speed": ratio_of([mine.rate / plain.rate for mine, plain in rounds]),
        }
        for name, rounds in pairs.items()
    }
    ratios = [plain.peak_memory / mine.peak_memory for mine, plain in pairs["both"]]
    return {**ratio_of(ratios), "settings": each}
