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
# LOCKSTEP names an installed program, which has its launcher beside it.
BINARY = Path(os.environ.get("LOCKSTEP", ROOT / "build" / "bin" / "lockstep"))
LAUNCHER = BINARY.with_name("lockstep-run") if "LOCKSTEP" in os.environ else ROOT / "launch" / "run"
# For each folder of data, the script in data/ that makes one up, and its options.
DATA_MAKERS = {
    "speech": ("make_demo_speech.py",),
    "photos": ("make_demo_pictures.py", "--seed=0"),
    "paintings": ("make_demo_pictures.py", "--seed=1"),
}

type Result = dict[str, Any]
"""Has at least `ratio`, which is higher where lockstep is better, and `spread`."""


class BenchError(Exception):
    """A failure whose text is written for the user."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Context:
    data: Path | None  # The folder of --data. With None, the data is made up.
    work: Path  # An empty folder, removed afterwards.
    rounds: int | None  # None leaves it to the benchmark.
    gpus: int = 0  # The number of GPUs, if the benchmark is to run on them.
    compile_limit: int | None = None  # Seconds for a further peer under torch.compile, if wanted.
    blas: str = "mkl"  # The peer's BLAS library, as benchkit.blas names it.
    seconds: int | None = None  # The length of a round. None leaves it to the benchmark.

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def made_up(self) -> Path:
        """The folder of made-up data, which exists only once a benchmark has asked for some."""
        return self.work / "made-up"

    def folder(self, name: str) -> Path:
        """The folder that holds one kind of data, such as "speech"."""
        if self.data is None:
            if not (self.made_up / name).exists():
                say(f"making up {name}, since there is no --data")
                script, *options = DATA_MAKERS[name]
                command = [sys.executable, str(ROOT / "data" / script), str(self.made_up / name)]
                if subprocess.run([*command, *options]).returncode != 0:
                    raise BenchError(f"data/{script} failed; give --data DIR", code=1)
            return self.made_up / name
        if not (self.data / name).is_dir():
            raise BenchError(
                f"{self.data / name} is not a folder; give --data DIR, where DIR holds {name}/"
            )
        return self.data / name


@dataclass(frozen=True)
class Arithmetic:
    flops: float  # The FLOPs of one unit of work.
    sgemm_rate: float  # FLOP/s of a large matrix product, over all ranks at once.


@dataclass(frozen=True)
class Measurement:
    rate: float  # Units a second, over all ranks.
    peak_memory: int  # The largest process's bytes: resident, or allocated on its GPU.
    arithmetic: Arithmetic | None = None  # A peer may measure this too.


@dataclass(frozen=True)
class Steps:
    warm_up: int
    timed: int

    @property
    def total(self) -> int:
        return self.warm_up + self.timed


GPU_STEPS = Steps(warm_up=20, timed=100)


def absolute_path(text: str) -> Path:
    return Path(text).resolve()


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def lockstep(*arguments: object, ranks: int | None = None) -> str:
    """Runs a command, under the launcher if `ranks` is given, and returns its output."""
    start: list[object] = [BINARY] if ranks is None else [LAUNCHER, "-n", ranks, "--restarts", 0]
    command = [str(word) for word in (*start, *arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        message = f"`lockstep {arguments[0]}` ended with code {done.returncode}:\n{done.stderr}"
        raise BenchError(message.rstrip(), code=2 if done.returncode == 2 else 1)
    return done.stdout


def metric_lines(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def trained_steps(lines: Sequence[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """The lines of training steps, by step."""
    trained = {line["step"]: line for line in lines if line["kind"] == "train"}
    if any(line["loss"] is None for line in trained.values()):
        raise BenchError("lockstep's loss is not finite, so its steps cannot be timed", code=1)
    return trained


def training_rate(lines: Sequence[dict[str, Any]], steps: Steps, batch: int) -> Measurement:
    """Samples a second after the warm-up, from the lines of a metrics.jsonl with every step."""
    trained = trained_steps(lines)
    first, last = trained[steps.warm_up], trained[steps.total]
    return Measurement(steps.timed * batch / (last["time"] - first["time"]), last["peak_memory"])


class Training:
    """lockstep's side: each call trains a shipped recipe from the start, on one thread a rank.

    On GPUs it takes more steps, logs fewer of them, and has no more ranks than there are GPUs.
    """

    def __init__(
        self, context: Context, recipe: str, settings: Sequence[str], steps: Steps, ranks: int = 2
    ) -> None:
        self.run = context.work / "run"
        self.device = context.device
        self.peer_blas = context.blas
        self.steps = GPU_STEPS if context.gpus else steps
        self.ranks = min(ranks, context.gpus or ranks)
        self.recipe: dict[str, Any] = {}  # The last call's resolved recipe, for the peer.
        self.arguments = ["train", ROOT / "configs" / f"{recipe}.toml", "--run", self.run]
        fixed = [f"run.steps={self.steps.total}", "run.threads=1", f"run.device={self.device}"]
        fixed.append(f"log.every={self.steps.warm_up if context.gpus else 1}")
        # A last validation would follow the timed steps, and only lengthen the wait.
        for setting in (*fixed, "validation.every=0", *settings):
            self.arguments += ["--set", setting]

    def __call__(self) -> Measurement:
        lockstep(*self.arguments, ranks=self.ranks)
        return training_rate(self.collect(), self.steps, self.recipe["run"]["batch"])

    def collect(self) -> list[dict[str, Any]]:
        """After a run with `arguments`: keeps its recipe, removes it, and returns its metrics."""
        self.recipe = tomllib.loads((self.run / "recipe.toml").read_text())
        lines = metric_lines(self.run)
        shutil.rmtree(self.run)
        return lines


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
    result = {
        **ratio_of(ratios),
        "rounds": rounds,
        "unit": unit,
        "lockstep": summary_of([mine for mine, _ in pairs]),
        "peer": {"name": peer_name, **summary_of([theirs for _, theirs in pairs])},
    }
    counted = [(mine, theirs, theirs.arithmetic) for mine, theirs in pairs if theirs.arithmetic]
    return {**result, "sgemm": _shares(counted)} if counted else result


def ratio_of(ratios: Sequence[float]) -> Result:
    """The median and the range of the rounds' ratios."""
    return {
        "ratio": significant(statistics.median(ratios)),
        "spread": [significant(min(ratios)), significant(max(ratios))],
    }


def summary_of(rounds: Sequence[Measurement]) -> Result:
    """One side's median rate and largest memory."""
    return {
        "rate": significant(statistics.median(found.rate for found in rounds)),
        "peak_memory": max(found.peak_memory for found in rounds),
    }


def _shares(rounds: Sequence[tuple[Measurement, Measurement, Arithmetic]]) -> Result:
    """Each side's rate times the peer's FLOPs, as a share of the same round's SGEMM rate."""
    figures = {
        "gflops_per_second": [work.sgemm_rate / 1e9 for _, _, work in rounds],
        "gflops_per_unit": [work.flops / 1e9 for _, _, work in rounds],
        "lockstep_share": [mine.rate * work.flops / work.sgemm_rate for mine, _, work in rounds],
        "peer_share": [theirs.rate * work.flops / work.sgemm_rate for _, theirs, work in rounds],
    }
    return {name: significant(statistics.median(values)) for name, values in figures.items()}


def add_compiled(
    result: Result, ours: Callable[[], Measurement], peer: Callable[[], Measurement]
) -> None:
    """Adds "compiled": as many rounds again against `peer`, or why that failed.

    lockstep runs second, so that minutes of compiling do not come between a round's two timings.
    """
    ratios, peers = [], []
    for _ in range(result["rounds"]):
        try:
            theirs = peer()
        except BenchError as error:
            say(f"no ratio to torch.compile: {error}")
            result["compiled"] = {"ratio": None, "reason": str(error)}
            return
        mine = ours()
        say(f"torch.compile: {theirs.rate:.4g}, lockstep: {mine.rate:.4g} {result['unit']}")
        ratios.append(mine.rate / theirs.rate)
        peers.append(theirs)
    result["compiled"] = {**ratio_of(ratios), **summary_of(peers)}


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
