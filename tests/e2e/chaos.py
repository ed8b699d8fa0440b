"""Signals the ranks of an exact run at random, and compares the result with a clean run's.

    .envs/tools/bin/python tests/e2e/chaos.py --faults 200 --seed 1

The seed fixes the faults, the rank counts and the damage. The instruction at which a signal lands
is up to the scheduler.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

from continuity import ENDLESS, EXACT, assert_as_if_uninterrupted, last_line, wait_for
from harness import BINARY, command, sets
from vocoder import checkpoints, make_speech, newest, train

SIGNALS = (SIGKILL, SIGTERM, SIGUSR1, SIGSTOP)
MOMENTS = ("start-up", "step", "save", "validation")
VALIDATION_EVERY = 3
# Five micro-batches fall unevenly on 2, 3 and 4 ranks.
RECIPE = ("run.batch=5", "checkpoint.every=2", f"validation.every={VALIDATION_EVERY}")


@dataclass
class Fault:
    number: signal.Signals
    moment: str
    ranks: int
    victim: int
    delay: float  # From 0 to 1, as a share of the moment's length.
    then_kill: int | None  # A rank to kill while the run obeys TERM or USR1.
    damage: int | None  # Seeds the damage done to the newest checkpoint afterwards.

    @property
    def is_pause(self):
        """Start-up has a timeout of minutes, so a rank stopped there is let go on."""
        return self.number == SIGSTOP and self.moment == "start-up"

    def __str__(self):
        return f"{self.number.name[3:]} to rank {self.victim} of {self.ranks} in {self.moment}"


def plan(seed):
    """Each four faults hold every signal and every moment, and each sixteen every pair."""
    draw = random.Random(seed)
    while True:
        signals, moments = draw.sample(SIGNALS, 4), draw.sample(MOMENTS, 4)
        for shift, i in itertools.product(range(4), range(4)):
            number = signals[i]
            # One rank waits for nobody, so it has no timeout.
            ranks = draw.randint(2 if number == SIGSTOP else 1, 4)
            # Rank 0 does all the writing, so it gets more than its share.
            victim = draw.choice([0, *range(ranks)])
            second = number in (SIGTERM, SIGUSR1) and draw.random() < 0.25
            yield Fault(
                number,
                moments[(i + shift) % 4],
                ranks,
                victim,
                delay=draw.random(),
                then_kill=draw.randrange(ranks) if second else None,
                damage=draw.getrandbits(32) if draw.random() < 0.25 else None,
            )


def descendants(process="self"):
    found = []
    for file in Path(f"/proc/{process}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, file.read_text().split()):
                found += [child, *descendants(child)]
    return found


def send(rank, number):
    """Whether the rank was there."""
    for process in descendants():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{process}/exe").samefile(BINARY):
                variables = Path(f"/proc/{process}/environ").read_bytes().split(b"\0")
                if f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
                    os.kill(process, number)
                    return True
    return False


def no_process_is_left():
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


class Chaos:
    def __init__(self, folder):
        self.recipe = make_speech(folder) / "tiny.toml"
        self.run = folder / "run"
        self.log = folder / "last-try.log"
        self.staging = self.run / "checkpoints" / ".writing-checkpoint"
        self.start_up_seconds = 1.0
        self.counts = Counter()

    def await_moment(self, fault, job):
        """Returns at the fault's moment, or when the job has ended."""
        began = time.time()

        def until(condition, what, pause=0.002):
            wait_for(lambda: job.poll() is not None or condition(), what, pause=pause)

        def validating():
            line = last_line(self.run)
            return line.get("kind") == "train" and line["step"] % VALIDATION_EVERY == 0

        if fault.moment == "start-up":
            until(lambda: send(fault.victim, 0), "the rank to start", pause=0.01)
            latest = time.time() + fault.delay * self.start_up_seconds
            until(lambda: time.time() > latest or self.has_begun(began), "the moment")
            return
        until(lambda: self.has_begun(began), "start-up to end", pause=0.01)
        self.start_up_seconds = time.time() - began
        # Every job adds to the run, or damage would undo most of what the faults had touched.
        saved = max(checkpoints(self.run), default=0)
        until(lambda: max(checkpoints(self.run), default=0) > saved, "a checkpoint", pause=0.01)
        if fault.moment == "step":
            time.sleep(0.1 * fault.delay)
        else:
            until(self.staging.exists if fault.moment == "save" else validating, fault.moment)
            time.sleep(0.01 * fault.delay)

    def has_begun(self, since):
        return last_line(self.run).get("time", 0) > since

    def strike(self, fault):
        """Runs one job and ends it with the fault. Returns whether the job lasted until then."""
        freeze = fault.number == SIGSTOP and not fault.is_pause
        settings = sets(EXACT, ENDLESS, *RECIPE, f"run.timeout={2 if freeze else 120}s")
        words = command("train", self.recipe, "--run", self.run, *settings, ranks=fault.ranks)
        with self.log.open("w") as log:
            job = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        began = time.time()
        self.await_moment(fault, job)
        struck = send(fault.victim, fault.number)
        if fault.is_pause:
            time.sleep(fault.delay)
            send(fault.victim, SIGCONT)
            wait_for(lambda: self.has_begun(began) or job.poll(), "the paused rank to go on")
            job.send_signal(SIGTERM)
        if fault.then_kill is not None:
            time.sleep(0.1 * fault.delay)
            self.counts["kills during a stop"] += send(fault.then_kill, SIGKILL)
        code = job.wait(timeout=180)
        wait_for(no_process_is_left, "the job's processes to end", seconds=30)

        if fault.number == SIGKILL or freeze:
            allowed = {1}
        elif fault.then_kill is not None or (fault.moment == "start-up" and not fault.is_pause):
            allowed = {1, 75}  # Until main begins, TERM and USR1 kill.
        else:
            allowed = {75}
        output = self.log.read_text()
        assert code in allowed, f"exit {code} after {fault}\n{output}"
        # On a busy machine the short timeout may pass with no help.
        assert struck or (freeze and "error:" in output), f"ended before {fault}\n{output}"
        if code == 75:
            saved = checkpoints(self.run)[-1]
            assert saved == last_line(self.run)["step"], f"{fault} lost steps\n{output}"
        else:
            assert "error: " in output, f"no message after {fault}\n{output}"
        self.counts[f"exits with {code}"] += 1
        self.counts["saves cut short"] += self.has_begun(began) and self.staging.exists()
        return struck

    def set_aside(self):
        return len(list(self.run.glob("checkpoints/damaged-*")))

    def damage(self, seed):
        """Spoils the newest checkpoint, provided that a sound one remains."""
        if self.set_aside() < self.counts["damaged checkpoints"] or len(checkpoints(self.run)) < 2:
            return
        draw = random.Random(seed)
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
        steps = last_line(self.run).get("step", 0) + 5
        train(self.recipe, self.run, EXACT, *RECIPE, f"run.steps={steps}", ranks=3)
        wait_for(no_process_is_left, "the job's processes to end", seconds=30)
        assert self.set_aside() == self.counts["damaged checkpoints"], "some damage went unnoticed"
        assert_as_if_uninterrupted(self.run, self.recipe, steps, *RECIPE)
        return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    # Orphans then become children of this process, where they can be seen.
    set_child_subreaper = 36
    assert ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0) == 0

    folder = Path(tempfile.mkdtemp(prefix="lockstep-chaos-"))
    print(f"Working in {folder}, which a failure leaves in place", flush=True)
    chaos = Chaos(folder)
    try:
        for number, fault in zip(range(options.faults), plan(options.seed), strict=False):
            assert any(chaos.strike(fault) for _ in range(10)), f"no job lasted until {fault}"
            print(f"{number + 1}: {fault}, at step {last_line(chaos.run).get('step')}", flush=True)
            if fault.damage is not None:
                chaos.damage(fault.damage)
        steps = chaos.finish()
    finally:
        for process in descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, SIGKILL)
    shutil.rmtree(folder)
    print(", ".join(f"{count} {what}" for what, count in sorted(chaos.counts.items())))
    print(f"After {options.faults} faults in {steps} steps, the run is byte-identical")


if __name__ == "__main__":
    main()
