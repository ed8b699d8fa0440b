"""Trains examples/fashion from launch to a held-out accuracy, under lockstep or under torchrun."""

import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
from dataclasses import asdict, dataclass

import numpy

from benchkit.classifying import Plan
from benchkit.fashion import read_split
from benchkit.measure import ROOT, BenchError, Context, lockstep, metric_lines, say

RECIPE = ROOT / "examples" / "fashion" / "classify.toml"
RANKS = 2
VALIDATION_ITEMS = 10_000
WARM_UP, COOLDOWN = 0.03, 0.8  # These are shares of a run with Muon.


@dataclass(frozen=True)
class Side:
    engine: str  # It is "lockstep" or "ddp".
    optimizer: str

    def __str__(self) -> str:
        return f"{self.engine}_{self.optimizer}"


@dataclass(frozen=True)
class Finish:
    epochs: float
    seconds: float
    accuracy: float


class Track:
    """Holds the data in each side's own form: with the test set, or for tuning without it."""

    def __init__(self, context: Context, tuning: bool) -> None:
        self.work = context.work
        x, y = read_split(context, "train")
        cut = len(y) - VALIDATION_ITEMS if tuning else len(y)
        held_x, held_y = (x[cut:], y[cut:]) if tuning else read_split(context, "t10k")
        numpy.savez(self.work / "data.npz", x=x[:cut], y=y[:cut], held_x=held_x, held_y=held_y)
        for name, images, labels in (("store", x[:cut], y[:cut]), ("held", held_x, held_y)):
            files = self.work / "x.npy", self.work / "y.npy"
            numpy.save(files[0], images)
            numpy.save(files[1], labels)
            lockstep("pack", "arrays", files[0], self.work / name, "--labels", files[1])

    def race(self, side: Side, rate: float, epochs: float, seed: int) -> Finish:
        start = time.monotonic()
        train = self._lockstep if side.engine == "lockstep" else self._ddp
        accuracy = train(side.optimizer, rate, epochs, seed)
        finish = Finish(epochs, round(time.monotonic() - start, 2), round(accuracy, 4))
        shutil.rmtree(self.work / "run", ignore_errors=True)
        say(f"{side}, rate {rate}, seed {seed}: {finish}")
        return finish

    def _lockstep(self, optimizer: str, rate: float, epochs: float, seed: int) -> float:
        settings = {
            "run.epochs": epochs,
            "run.seed": seed,
            "run.device": "cpu",
            "data.image.store": self.work / "store",
            "data.image.validation": self.work / "held",
            "phases.classify.optimizer.type": optimizer,
            "phases.classify.optimizer.lr": rate,
            "phases.classify.schedule.warmup": WARM_UP * epochs,
            "phases.classify.schedule.cooldown": COOLDOWN * epochs,
        }
        words = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        lockstep("train", RECIPE, "--run", self.work / "run", *words, ranks=RANKS)
        (last,) = (line for line in metric_lines(self.work / "run") if line["kind"] == "validation")
        return last["validation/accuracy"]

    def _ddp(self, optimizer: str, rate: float, epochs: float, seed: int) -> float:
        recipe = tomllib.loads(RECIPE.read_text())
        plan = Plan(
            str(RECIPE.with_name("models.py")),
            str(self.work / "data.npz"),
            optimizer,
            rate,
            epochs,
            seed,
            recipe["run"]["batch"],
            recipe["phases"][0]["losses"][0]["label_smoothing"],
            WARM_UP,
            COOLDOWN,
        )
        words = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone"]
        words += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS)]
        words += ["-m", "benchkit.classifying", json.dumps(asdict(plan))]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(words, env=env, capture_output=True, text=True)
        if done.returncode != 0:
            raise BenchError(f"the peer failed:\n{done.stderr}", code=1)
        return float(done.stdout.split()[-1])
