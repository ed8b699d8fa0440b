"""Strikes the ranks of one command at random, and compares its result with a clean run's.

    .envs/tools/bin/python tests/e2e/chaos.py --faults 200 --seed 1
    .envs/tools/bin/python tests/e2e/chaos.py --faults 50 --seed 1 --python

The seed fixes the faults and the damage. The instruction at which a signal lands is up to the
scheduler.
"""

import argparse
import contextlib
import ctypes
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGSTOP

from continuity import ENDLESS, EXACT, assert_as_if_uninterrupted, extend, last_line, wait_for
from harness import LAUNCHER, lockstep, sets
from vocoder import checkpoints, make_speech, newest

MOMENTS = ("start-up", "step", "save", "validation")
# Each eight faults hold all of these.
KINDS = ("kill",) * 4 + ("kill two", "stop", "damage", "damage")
VALIDATION_EVERY = 3
SETTINGS = ("checkpoint.every=2", f"validation.every={VALIDATION_EVERY}")


@dataclass
class Fault:
    kind: str
    moment: str
    victim: int
    delay: float  # From 0 to 1, as a share of the moment's length.
    seed: int  # For the second victim, or the damage.

    def __str__(self):
        return f"{self.kind} at rank {self.victim} in {self.moment}"


def plan(seed, ranks):
    draw = random.Random(seed)
    while True:
        for kind, moment in zip(draw.sample(KINDS, 8), draw.sample(MOMENTS * 2, 8), strict=True):
            # Start-up has a timeout of minutes, and reads the checkpoint that would be damaged.
            if moment == "start-up" and kind in ("stop", "damage"):
                moment = draw.choice(MOMENTS[1:])
            # Rank 0 does all the writing, so it gets more than its share.
            victim = draw.choice([0, *range(ranks)])
            yield Fault(kind, moment, victim, draw.random(), draw.getrandbits(32))


def descendants(process="self"):
    """Returns pairs of a parent and a child."""
    found = []
    with contextlib.suppress(OSError):
        for file in list(Path(f"/proc/{process}/task").glob("*/children")):
            with contextlib.suppress(OSError):
                for child in map(int, file.read_text().split()):
                    found += [(process, child), *descendants(child)]
    return found


def living_ranks():
    """Returns the restart that they belong to, and their process ids by rank."""
    restarts, ranks = set(), {}
    for parent, process in descendants():
        with contextlib.suppress(OSError, KeyError):
            text = Path(f"/proc/{process}/environ").read_text(errors="replace")
            variables = dict(pair.partition("=")[::2] for pair in text.split("\0"))
            restarts.add(int(variables["LOCKSTEP_ATTEMPT"].split(":")[1]))
            if b"\0--warden\0" in Path(f"/proc/{parent}/cmdline").read_bytes():
                ranks[int(variables["OMPI_COMM_WORLD_RANK"])] = process
    assert len(restarts) <= 1, f"processes of the restarts {restarts} live side by side"
    return max(restarts, default=-1), ranks


def send(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)


def stands_still(process):
    """Whether each thread has stopped or ended. One that waits for the disk takes its time."""
    states = set()
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{process}/task").glob("*/stat"):
            with contextlib.suppress(OSError):
                states.update(file.read_text().rpartition(")")[2].split()[:1])
    return states <= set("TZX")


def no_process_is_left():
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


class Chaos:
    def __init__(self, folder, python):
        if python:
            from own_code import pack_rows, write_project  # It imports torch, which is slow.

            self.recipe, self.ranks = write_project(folder, pack_rows(folder)), 2
            self.settings = SETTINGS
        else:
            # Five micro-batches fall unevenly on three ranks.
            self.recipe, self.ranks = make_speech(folder) / "tiny.toml", 3
            self.settings = (*SETTINGS, "run.batch=5")
        self.own_recipe, self.run, self.log = folder / "own.toml", folder / "run", folder / "log"
        self.staging = self.run / "checkpoints" / ".writing-checkpoint"
        self.restart = -1  # The last one that was struck.
        self.furthest = 0
        self.start_up_seconds = 1.0
        self.counts = Counter()

        extend(self.own_recipe, self.recipe, ENDLESS)
        words = [LAUNCHER, "-n", self.ranks, "--restarts", 10, "train", self.own_recipe]
        words += ["--run", self.run, *sets(EXACT, *self.settings, f"run.timeout={1 + python}s")]
        with self.log.open("w") as log:
            self.job = subprocess.Popen(
                [str(word) for word in words], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def until(self, condition, what, pause=0.002):
        def holds():
            assert self.job.poll() is None, f"exit {self.job.returncode}\n{self.log.read_text()}"
            return condition()

        return wait_for(holds, what, pause=pause)

    def await_ranks(self):
        """Returns the ranks of a start that has not been struck."""

        def are_new():
            restart, ranks = living_ranks()
            return restart > self.restart and len(ranks) == self.ranks and (restart, ranks)

        return self.until(are_new, "a restart", pause=0.03)

    def await_moment(self, fault):
        def is_validating():
            line = last_line(self.run)
            return line.get("kind") == "train" and line["step"] % VALIDATION_EVERY == 0

        def has_begun():
            return last_line(self.run).get("time", 0) > began

        self.await_ranks()
        began = time.time()
        if fault.moment == "start-up":
            latest = began + fault.delay * self.start_up_seconds
            self.until(lambda: time.time() > latest or has_begun(), "the moment", pause=0.01)
            return
        self.until(has_begun, "start-up to end", pause=0.01)
        self.start_up_seconds = time.time() - began
        # Each start adds to the run, or damage would undo most of what the faults had touched.
        self.furthest = max([self.furthest, *checkpoints(self.run)])
        self.until(lambda: max([0, *checkpoints(self.run)]) > self.furthest, "progress", 0.01)
        if fault.moment == "step":
            time.sleep(0.1 * fault.delay)
        else:
            self.until(self.staging.exists if fault.moment == "save" else is_validating, "it")
            time.sleep(0.01 * fault.delay)

    def strike(self, fault):
        # On a busy machine the short timeout may end a start with no help.
        self.await_moment(fault)
        self.restart, ranks = self.await_ranks()
        if fault.kind == "damage":
            for process in ranks.values():
                send(process, SIGSTOP)
            wait_for(lambda: all(map(stands_still, ranks.values())), "the ranks to stop")
            self.damage(random.Random(fault.seed))
            for process in ranks.values():
                send(process, SIGKILL)
        else:
            send(ranks[fault.victim], SIGSTOP if fault.kind == "stop" else SIGKILL)
        if fault.kind == "kill two":  # The second dies while the survivors save.
            time.sleep(0.1 * fault.delay)
            send(ranks[(fault.victim + 1 + fault.seed % (self.ranks - 1)) % self.ranks], SIGKILL)
        self.counts["stopped ranks" if fault.kind == "stop" else "kills"] += 1
        self.counts["faults in start-up"] += fault.moment == "start-up"

    def set_aside(self):
        return len(list(self.run.glob("checkpoints/damaged-*")))

    def damage(self, draw):
        """Spoils the newest checkpoint, provided that a sound one remains."""
        if len(checkpoints(self.run)) < 2:
            return
        self.furthest = max([self.furthest, *checkpoints(self.run)])
        file = draw.choice(sorted(newest(self.run).iterdir()))
        data = bytearray(file.read_bytes())
        place = int(draw.random() * (len(data) - 1))
        match draw.choice(["flip", "cut", "delete"]):
            case "flip":
                data[place] ^= 1 << draw.randrange(8)
                file.write_bytes(data)
            case "cut":
                file.write_bytes(data[:place])
            case "delete":
                file.unlink()
        self.counts["damaged checkpoints"] += 1

    def finish(self):
        """A last kill makes the command read that the run is to end."""
        self.await_moment(Fault("kill", "step", 0, 0, 0))
        ranks = self.await_ranks()[1]
        send(ranks[0], SIGSTOP)
        steps = last_line(self.run)["step"] + 5
        extend(self.own_recipe, self.recipe, f"run.steps={steps}")
        send(ranks[0], SIGKILL)
        assert self.job.wait(timeout=180) == 0, self.log.read_text()
        wait_for(no_process_is_left, "the job's processes to end", seconds=30)
        assert self.set_aside() == self.counts["damaged checkpoints"], "some damage went unnoticed"
        assert_as_if_uninterrupted(self.run, self.recipe, steps, *self.settings)
        summary = json.loads(lockstep("inspect", self.run, "--json").stdout)
        self.counts["restarts"] = self.log.read_text().count("\nRestart ")
        assert summary["restarts"] == self.counts["restarts"] and 0 < summary["goodput"] < 1
        return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--python", action="store_true", help="train a network written in Python")
    options = parser.parse_args()
    # Orphans then become children of this process, where they can be seen.
    set_child_subreaper = 36
    assert ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0) == 0

    folder = Path(tempfile.mkdtemp(prefix="lockstep-chaos-"))
    print(f"Working in {folder}, which a failure leaves in place", flush=True)
    try:
        chaos = Chaos(folder, options.python)
        faults = plan(options.seed, chaos.ranks)
        for number, fault in zip(range(options.faults), faults, strict=False):
            chaos.strike(fault)
            print(f"{number + 1}: {fault}, at step {last_line(chaos.run).get('step')}", flush=True)
        steps = chaos.finish()
    finally:
        for _, process in descendants():
            send(process, SIGKILL)
    shutil.rmtree(folder)
    print(", ".join(f"{count} {what}" for what, count in sorted(chaos.counts.items())))
    print(f"After {options.faults} faults in {steps} steps, the run is byte-identical")


if __name__ == "__main__":
    main()
