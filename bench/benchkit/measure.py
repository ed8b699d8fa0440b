"""Measures lockstep through its real commands, and compares it with a peer."""

import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "build" / "bin" / "lockstep"
LAUNCHER = ROOT / "launch" / "run"

type Result = dict[str, Any]
"""Has at least `ratio`, which is higher where lockstep is better, and `spread`."""


class BenchError(Exception):
    """A failure whose text is written for the user."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Context:
    data: Path
    work: Path  # An empty folder, removed afterwards.
    rounds: int | None  # None leaves it to the benchmark.

    def folder(self, name: str) -> Path:
        """The folder that holds one kind of data, such as "speech"."""
        if not (self.data / name).is_dir():
            raise BenchError(
                f"{self.data / name} is not a folder; give --data DIR, where DIR holds {name}/"
            )
        return self.data / name


@dataclass(frozen=True)
class Measurement:
    rate: float  # Units a second, over all ranks.
    peak_memory: int  # Resident bytes of the largest process.


@dataclass(frozen=True)
class Steps:
    warm_up: int
    timed: int

    @property
    def total(self) -> int:
        return self.warm_up + self.timed


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def lockstep(*arguments: object, ranks: int | None = None) -> str:
    """Runs a command, under the launcher if `ranks` is given, and returns its output."""
    start: list[object] = [BINARY] if ranks is None else [LAUNCHER, "-n", ranks]
    command = [str(word) for word in (*start, *arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        message = f"`lockstep {arguments[0]}` ended with code {done.returncode}:\n{done.stderr}"
        raise BenchError(message.rstrip(), code=2 if done.returncode == 2 else 1)
    return done.stdout


def training_rate(lines: Sequence[dict[str, Any]], steps: Steps, batch: int) -> Measurement:
    """Samples a second after the warm-up, from the lines of a metrics.jsonl with every step."""
    trained = {line["step"]: line for line in lines if line["kind"] == "train"}
    if any(line["loss"] is None for line in trained.values()):
        raise BenchError("lockstep's loss is not finite, so its steps cannot be timed", code=1)
    first, last = trained[steps.warm_up], trained[steps.total]
    return Measurement(steps.timed * batch / (last["time"] - first["time"]), last["peak_memory"])


class Training:
    """lockstep's side: each call trains a shipped recipe from the start, on one thread a rank."""

    def __init__(
        self, context: Context, recipe: str, settings: Sequence[str], steps: Steps, ranks: int = 2
    ) -> None:
        self.run = context.work / "run"
        self.steps = steps
        self.ranks = ranks
        self.recipe: dict[str, Any] = {}  # As resolved by the last call, for the peer to follow.
        self.arguments = ["train", ROOT / "configs" / f"{recipe}.toml", "--run", self.run]
        fixed = [f"run.steps={steps.total}", "run.threads=1", "run.device=cpu", "log.every=1"]
        # A last validation would follow the timed steps, and only lengthen the wait.
        for setting in (*fixed, "validation.every=0", *settings):
            self.arguments += ["--set", setting]

    def __call__(self) -> Measurement:
        lockstep(*self.arguments, ranks=self.ranks)
        self.recipe = tomllib.loads((self.run / "recipe.toml").read_text())
        lines = [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]
        shutil.rmtree(self.run)
        return training_rate(lines, self.steps, self.recipe["run"]["batch"])


def compare(
    ours: Callable[[], Measurement],
    peer: Callable[[], Measurement],
    rounds: int,
    peer_name: str = "PyTorch DDP",
    unit: str = "samples/s",
) -> Result:
    """Runs the two in turn, lockstep first. Each round gives one ratio, so slow drift cancels."""
    pairs = []
    for number in range(1, rounds + 1):
        pair = []
        for name, side in (("lockstep", ours), (peer_name, peer)):
            pair.append(found := side())
            memory = f"{found.peak_memory / 2**20:.0f} MiB"
            say(f"round {number} of {rounds}: {name}: {found.rate:.4g} {unit}, {memory}")
        pairs.append(pair)
    ratios = [mine.rate / theirs.rate for mine, theirs in pairs]

    def summary(side: int) -> Result:
        return {
            "rate": significant(statistics.median(pair[side].rate for pair in pairs)),
            "peak_memory": max(pair[side].peak_memory for pair in pairs),
        }

    return {
        "ratio": significant(statistics.median(ratios)),
        "spread": [significant(min(ratios)), significant(max(ratios))],
        "rounds": rounds,
        "unit": unit,
        "lockstep": summary(0),
        "peer": {"name": peer_name, **summary(1)},
    }


def significant(number: float) -> float:
    return float(f"{number:.4g}")


def own_peak_memory() -> int:
    """This process's peak resident bytes. getrusage would count its parent's before the exec."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def hardware() -> Result:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "vectors": next((name for name in ("avx512f", "avx2") if name in cpuinfo), "other"),
        "cores": len(os.sched_getaffinity(0)),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }
