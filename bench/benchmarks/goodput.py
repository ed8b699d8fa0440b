"""The share of the time spent on steps that were kept, while ranks are killed, against torchrun.

Both sides train `flowavenet-small` on two ranks under one command, and get the same kills. The
clock runs from the end of the first step. A kept step counts for as long as an undisturbed step of
the same run takes, so a side's speed does not matter.
"""

import contextlib
import itertools
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from benchkit.measure import (
    LAUNCHER,
    BenchError,
    Context,
    Result,
    lockstep,
    ratio_of,
    say,
    significant,
)
from benchkit.recipes import packed

from benchmarks.flowavenet import HOP, prepare_clip

FLAGS = ("--seconds",)
RANKS = 2
# For each mean time between kills, the share of --seconds for which each side runs.
SHARES = {60: 4 / 13, 15: 2.5 / 13}
DEFAULT_SECONDS = 780
PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Outcome:
    goodput: float
    step_seconds: float


def schedule(mean: float, seconds: float, seed: int) -> list[tuple[float, int]]:
    """The times and ranks of the kills: a Poisson process, given that it has its mean count."""
    draw = random.Random(f"{seed} {mean}")
    count = max(1, round(seconds / mean))
    return sorted((draw.uniform(0, seconds), draw.randrange(RANKS)) for _ in range(count))


def undisturbed_step_seconds(lines: Sequence[dict[str, Any]]) -> float:
    """The mean time between consecutive steps, less those that a restart or a stall lengthened."""
    gaps = [
        after["time"] - before["time"] - before.get("save_seconds", 0)
        for before, after in itertools.pairwise(lines)
        if after["step"] == before["step"] + 1
    ]
    if not gaps:
        raise BenchError("no two steps in a row were made; give more --seconds", code=1)
    longest = 2 * statistics.median_low(gaps)
    return float(statistics.mean(gap for gap in gaps if gap <= longest))


def descendants(process: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for file in list(Path(f"/proc/{process}/task").glob("*/children")):
            for child in map(int, file.read_text().split()):
                yield child
                yield from descendants(child)


class Job:
    """A command whose ranks write FOLDER/metrics.jsonl, and which runs until it is stopped."""

    def __init__(self, words: Sequence[object], folder: Path, **variables: str) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    def _tries(self, what: str, pause: float) -> Iterator[None]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            yield
            time.sleep(pause)
        raise BenchError(f"waited in vain for {what}:\n{self.log.read_text()[-3000:]}", code=1)

    def steps(self, after: float = 0, count: int = 1) -> list[dict[str, Any]]:
        """Waits for so many steps after a Unix time, and returns the lines of all steps."""
        for _ in self._tries("a step", 0.2):
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                whole = (self.folder / "metrics.jsonl").read_text().split("\n")[:-1]
                lines = [line for line in map(json.loads, whole) if line["kind"] == "train"]
                if sum(line["time"] > after for line in lines) >= count:
                    break
        return lines

    def kill(self, rank: int) -> None:
        """A kill that falls between two starts waits for the rank."""
        names = {f"RANK={rank}".encode(), f"OMPI_COMM_WORLD_RANK={rank}".encode()}
        for _ in self._tries(f"rank {rank}", 0.05):
            for process in descendants(self.process.pid):
                with contextlib.suppress(OSError):
                    variables = Path(f"/proc/{process}/environ").read_bytes().split(b"\0")
                    is_warden = b"\0--warden\0" in Path(f"/proc/{process}/cmdline").read_bytes()
                    if names.intersection(variables) and not is_warden:
                        return os.kill(process, signal.SIGKILL)


def endure(job: Job, kills: Sequence[tuple[float, int]], seconds: float) -> Outcome:
    """The clock stops at the first step after `seconds` that follows the last restart."""
    try:
        first = job.steps()[0]
        for moment, rank in kills:
            time.sleep(max(0, first["time"] + moment - time.time()))
            job.kill(rank)
        end = max(first["time"] + seconds, time.time() + 0.5)
        time.sleep(end - time.time())
        lines = job.steps(after=end, count=2)
    finally:
        job.stop()
    last = next(line for line in lines if line["time"] > end)
    step_seconds = undisturbed_step_seconds(lines)
    kept = (last["step"] - first["step"]) * step_seconds
    return Outcome(kept / (last["time"] - first["time"]), step_seconds)


class Sides:
    def __init__(self, context: Context) -> None:
        self.work, self.prepared = context.work, context.work / "prepared.pt"
        self.store = packed(context, "audio", "speech")
        self.numbers = itertools.count()
        # A first start of each side brings its files into memory, and times the peer's save.
        ours = self.ours()
        try:
            ours.steps()
        finally:
            ours.stop()
        recipe = tomllib.loads((ours.folder / "recipe.toml").read_text())
        self._prepare_peer(sorted(context.folder("speech").rglob("*.wav"))[:32], recipe)
        peer = self.peer(steps_between_saves=1)
        try:
            lines = peer.steps(count=6)
        finally:
            peer.stop()
        self.peer_save_seconds: float = statistics.median(line["save_seconds"] for line in lines)
        self.peer_step_seconds = undisturbed_step_seconds(lines)

    def _prepare_peer(self, files: Sequence[Path], recipe: dict[str, Any]) -> None:
        data, phase = recipe["data"]["speech"], recipe["phases"][0]
        clips = [prepare_clip(file, data["peak"]) for file in files]
        prepared = {
            "clips": [clip for clip in clips if clip[1].shape[1] > data["crop"] // HOP],
            "crop": data["crop"],
            "batch": recipe["run"]["batch"],
            "options": {k: v for k, v in recipe["networks"]["vocoder"].items() if k != "type"},
            "lr": phase["optimizer"]["lr"],
            "clip_norm": phase["clip_norm"],
        }
        torch.save(prepared, self.prepared)

    def best_interval(self, mean: float) -> int:
        """The peer's steps between saves, by Young's rule (1974)."""
        return max(1, round(math.sqrt(2 * self.peer_save_seconds * mean) / self.peer_step_seconds))

    def ours(self) -> Job:
        run = self.work / f"lockstep-{next(self.numbers)}"
        words = [LAUNCHER, "-n", RANKS, "--restarts", 1000, "train", "flowavenet-small"]
        settings = ["run.steps=1000000", "run.threads=1", "log.every=1", "validation.every=0"]
        for setting in (*settings, "run.device=cpu", f"data.speech.store={self.store}"):
            words += ["--set", setting]
        return Job([*words, "--run", run], run)

    def peer(self, steps_between_saves: int) -> Job:
        folder = self.work / f"torchrun-{next(self.numbers)}"
        folder.mkdir()
        words: list[object] = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone"]
        words += ["--local-addr", "127.0.0.1", "--nproc-per-node", RANKS]
        words += ["--max-restarts", 1000, "--monitor-interval", 0.05]
        words += ["-m", "benchkit.restartable", self.prepared, folder, steps_between_saves]
        # With a shared store, restarted workers find the dead ones' addresses there, and fail.
        return Job(words, folder, GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")


def one_round(sides: Sides, mean: int, seconds: float, seed: int) -> dict[str, float]:
    kills = schedule(mean, seconds, seed)
    job = sides.ours()
    ours = endure(job, kills, seconds)
    summary = json.loads(lockstep("inspect", job.folder, "--json"))
    theirs = endure(sides.peer(sides.best_interval(mean)), kills, seconds)
    say(
        f"{len(kills)} kill(s) in {seconds:.0f}s: lockstep keeps {ours.goodput:.1%} of the time, "
        f"torchrun {theirs.goodput:.1%}"
    )
    return {
        "kills": len(kills),
        "seconds": seconds,
        "lockstep": ours.goodput,
        "lockstep_by_inspect": summary["goodput"],
        "lockstep_restarts": summary["restarts"],
        "lockstep_step_seconds": ours.step_seconds,
        "torchrun": theirs.goodput,
        "torchrun_step_seconds": theirs.step_seconds,
        "torchrun_steps_between_saves": sides.best_interval(mean),
    }


def run(context: Context) -> Result:
    sides, rounds = Sides(context), context.rounds or 1
    seconds = context.seconds or DEFAULT_SECONDS
    found = {
        mean: [one_round(sides, mean, share * seconds, seed) for seed in range(rounds)]
        for mean, share in SHARES.items()
    }
    medians = {
        mean: {key: significant(statistics.median(it[key] for it in each)) for key in each[0]}
        for mean, each in found.items()
    }
    return {
        **{f"goodput_{mean}": medians[mean]["lockstep"] for mean in SHARES},
        **ratio_of([(1 - it["torchrun"]) / (1 - it["lockstep"]) for it in found[15]]),
        "rounds": rounds,
        "peer_save_seconds": significant(sides.peer_save_seconds),
        **{f"every_{mean}": medians[mean] for mean in SHARES},
    }
