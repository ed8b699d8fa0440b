"""A rank's start-up time and memory on a store of ten million small items, and of a thousand.

There is no peer. `ratio` is the time from launch to the end of the first step on the small store
over that on the large one, with 1% held out, so 1 is independence of the store's size.
"""

import shutil
import statistics
import time
from pathlib import Path

import numpy as np
from benchkit.measure import Context, Result, lockstep, metric_lines, ratio_of, say, trained_steps

SIZES = (1000, 10_000_000)
# So many samples that the cache of the index is full when memory is read.
STEPS, BATCH = 200, 256
CASES = {
    "whole": [],
    "split": ["data.x.validation=0.01"],
    "balanced": ["data.x.validation=0.01", "data.x.balance=label"],
}
RECIPE = f"""
run = {{ steps = {STEPS}, batch = {BATCH}, micro_batch = {BATCH} }}
log.every = 1
validation.every = 0
data.x.store = "store"
networks.net = {{ type = "mlp", sizes = [8, 10] }}
[[phases]]
name = "p"
trains = ["net"]
optimizer = {{ type = "sgd", lr = 0.01 }}
injectors = [{{ type = "generator", generator = "net", in = "x", out = "scores" }}]
losses = [{{ type = "cross_entropy", logits = "scores", labels = "x_label" }}]
"""


def pack_rows(work: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    rows, labels, store = work / "rows.npy", work / "labels.npy", work / f"store-{count}"
    np.save(rows, random.standard_normal((count, 8), dtype=np.float32))
    np.save(labels, random.integers(0, 10, count))
    lockstep("pack", "arrays", rows, store, "--labels", labels)
    return store


def start_on(work: Path, store: Path, settings: list[str]) -> tuple[float, int]:
    """The seconds from launch to the end of the first step, and the run's most resident bytes."""
    flags = [
        word for setting in (f"data.x.store={store}", *settings) for word in ("--set", setting)
    ]
    launched = time.time()
    lockstep("train", work / "recipe.toml", "--run", work / "run", *flags)
    steps = trained_steps(metric_lines(work / "run"))
    shutil.rmtree(work / "run")
    return steps[1]["time"] - launched, steps[STEPS]["peak_memory"]


def run(context: Context) -> Result:
    (context.work / "recipe.toml").write_text(RECIPE)
    stores = [pack_rows(context.work, count) for count in SIZES]
    result: Result = {}
    for case, settings in CASES.items():
        rounds = [
            [start_on(context.work, store, settings) for store in stores]
            for _ in range(context.rounds or 5)
        ]
        result[case] = {
            "seconds_small": round(statistics.median(small[0] for small, _ in rounds), 3),
            "seconds_large": round(statistics.median(large[0] for _, large in rounds), 3),
            "extra_memory": max(large[1] - small[1] for small, large in rounds),
        }
        say(f"{case}: {result[case]}")
        if case == "split":
            result |= ratio_of([round(small[0] / large[0], 3) for small, large in rounds])
    return result
