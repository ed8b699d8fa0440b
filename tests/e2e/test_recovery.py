"""What the ranks do about failures: rescues, timed saves, bad blocks, audits, stragglers."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import harness
import pytest
from classifier import classifier, column, in_empty_folder, kept, lockstep  # noqa: F401
from continuity import await_training, wait_for
from harness import metrics, sets
from own_code import saved_bytes, store, write_project  # noqa: F401

pytestmark = pytest.mark.usefixtures("classifier")

EXACT = ("run.exact=true", "run.micro_batch=4")
SECOND_PHASE = """
[networks.other]
type = "mlp"
sizes = [4, 4]
[[phases]]
name = "q"
trains = ["other"]
optimizer = { type = "sgd", lr = 0.01, momentum = 0.9 }
injectors = [{ type = "generator", generator = "other", in = "scores", out = "again" }]
losses = [{ type = "cross_entropy", logits = "again", labels = "x_label" }]
"""
TIMES = ("time", "samples_per_second", "peak_memory", "slowest_rank", "data_wait", "rank_wait")


def unsupervised(ranks, *arguments):
    return [str(word) for word in (harness.LAUNCHER, "--restarts", 0, "-n", ranks, *arguments)]


def events(run, name):
    return [line for line in metrics(run, "event") if line["event"] == name]


def logged(run):
    lines = metrics(run, "train") + metrics(run, "validation")
    return [{key: value for key, value in line.items() if key not in TIMES} for line in lines]


def last_logged_step():
    file = Path("run/metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def process_of_rank(rank):
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_ours = (process / "cwd").resolve() == Path.cwd()
            is_ours &= (process / "comm").read_text() == "lockstep\n"  # It is not the warden.
            if is_ours and f"OMPI_COMM_WORLD_RANK={rank}" in (
                process / "environ"
            ).read_text().split("\0"):
                return int(process.name)
        except (OSError, UnicodeDecodeError):
            continue
    raise AssertionError(f"rank {rank} is not running")


def train_until_killed(ranks, victim, steps, settings):
    """Returns the last step that was logged before the kill."""
    words = unsupervised(
        ranks, "train", "recipe.toml", "--run", "run", *sets(*settings, "run.steps=1000000")
    )
    target = max(kept("run"), default=0) + steps
    launched = time.time()
    job = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
    try:
        await_training(Path("run"), since=launched)  # Until then the log may be the last job's.
        wait_for(lambda: last_logged_step() > target, "some steps")
        process = process_of_rank(victim)
        reached = last_logged_step()
        os.kill(process, signal.SIGKILL)
        output = job.communicate(timeout=120)[1]
    finally:
        job.kill()
    assert job.returncode == 1, output
    return reached


@pytest.mark.parametrize("phases", [1, 2])
def test_survivors_save_their_last_whole_step(phases):
    if phases == 2:
        Path("recipe.toml").write_text(Path("recipe.toml").read_text() + SECOND_PHASE)
    settings = (
        *EXACT,
        "checkpoint.every=0",
        "run.audit_every=0",
        "run.check_replicas_every=0",
        "log.every=3",
        "validation.every=7",
    )
    draws = random.Random(phases)
    for ranks, victim in [(2, 0), (3, 1), (2, 1), (3, 0)]:
        reached = train_until_killed(ranks, victim, draws.randrange(5, 30), settings)
        # Between the updates of two phases there is no whole step to save.
        assert phases == 2 or kept("run")[-1] >= reached
    length = f"run.steps={max(last_logged_step(), *kept('run'), 0) + 10}"
    for run in ("run", "clean"):
        lockstep(f"train recipe.toml --run {run}", *settings, length)
    assert saved_bytes(Path("run")) == saved_bytes(Path("clean"))
    assert logged("run") == logged("clean")
    assert not list(Path("run/checkpoints").glob(".*"))


def test_an_interval_saves_between_the_counted_steps():
    lockstep(
        "train recipe.toml --run run",
        "checkpoint.interval=0.001",
        "checkpoint.keep=99",
        "run.steps=200",
        ranks=2,
    )
    assert len(kept("run")) > 3
    lockstep("train recipe.toml --run auto")
    assert kept("auto") == [60]


def damage_block(number):
    with Path("store/shard-00000.h5").open("r+b") as shard:
        shard.seek(4096 * (1 + number) + 100)
        shard.write(b"damage")


def test_other_items_stand_in_for_a_bad_block_up_to_a_limit():
    settings = ("data.x.validation=0", "log.every=1", "run.steps=30")
    damage_block(0)
    told = lockstep("train recipe.toml --run one", *settings).stderr
    assert told.count("block 0 of") == 1 and len(events("one", "bad_block")) == 1
    lockstep("train recipe.toml --run two --stop-at 9", *settings, ranks=2, code=75)
    lockstep("train --run two")
    assert column("two", "loss") == pytest.approx(column("one", "loss"), rel=1e-4)
    assert len(events("two", "bad_block")) == 1

    stopped = lockstep("train recipe.toml --run exact", *settings, *EXACT, code=2)
    assert "is damaged: block 0" in stopped.stderr
    damage_block(1)
    stopped = lockstep("train --run one", "run.steps=60", "run.max_bad_blocks=1", code=2)
    assert "block 1 of" in stopped.stderr and "run.max_bad_blocks" in stopped.stderr


@pytest.mark.parametrize(("exact", "ranks"), [("true", 3), ("false", 2)])
def test_clean_audits_raise_no_alarm_and_change_nothing(exact, ranks):
    Path("recipe.toml").write_text(Path("recipe.toml").read_text() + SECOND_PHASE)
    steps = os.environ.get("LOCKSTEP_AUDITS", 100)
    settings = (f"run.exact={exact}", "run.micro_batch=4", f"run.steps={steps}")
    for every in (0, 1):
        lockstep(
            f"train recipe.toml --run {every}", *settings, f"run.audit_every={every}", ranks=ranks
        )
    assert saved_bytes(Path("0")) == saved_bytes(Path("1"))
    assert logged("0") == logged("1")


# The first backward pass after a file appears flips a gradient's last bit, or dies, on one rank.
FAULTS = """

import os, signal
from pathlib import Path


def strike(gradient):
    rank = os.environ.get("OMPI_COMM_WORLD_RANK")
    for fault in Path().glob(f"*.{rank}.{STEP[0]}"):
        fault.unlink()
        if fault.name.startswith("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = gradient.clone()
        gradient.view(torch.int32)[1] ^= 1
    return gradient


STEP = np.zeros(1, int)
plain_smooth, PlainNet = smooth, Net


def smooth(label, step):
    STEP[0] = step + 1
    return plain_smooth(label, step)


class Net(PlainNet):
    def __init__(self, **options):
        super().__init__(**options)
        self.head.bias.register_hook(strike)
"""


def test_a_flipped_bit_is_caught_and_its_rank_named(store):  # noqa: F811
    recipe = write_project(Path("project"), store)
    with Path("project/task.py").open("a") as task:
        task.write(FAULTS)
    settings = sets(
        "run.batch=6",
        "run.steps=10",
        "run.audit_every=4",
        "checkpoint.every=3",
        "checkpoint.interval=3600",
        "checkpoint.keep=1",
    )

    def train(run, ranks, code):
        done = subprocess.run(
            unsupervised(ranks, "train", recipe, "--run", run, *settings),
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == code, done.stderr
        return done.stderr

    Path("flip.1.8").touch()
    assert "the audit of step 8 failed: rank 1 on" in train("run", 3, 1)
    assert [(line["rank"], line["verdict"]) for line in events("run", "audit_failed")] == [
        (1, "faulty")
    ]
    # The audit of step 4 vouches for step 3, which was kept for that, and not for step 6.
    assert kept("run") == [3] and Path("run/checkpoints/doubted-step-000000006").is_dir()

    # A rescue puts back the buffers of the step that it abandons.
    Path("die.0.6").touch()
    assert "Rank 1 has saved step 5" in train("run", 2, 1)
    for run in ("run", "clean"):
        train(run, 1, 0)
    assert saved_bytes(Path("run")) == saved_bytes(Path("clean"))
    assert logged("run") == logged("clean")


SLOW = """
import os, time
from pathlib import Path


def dawdle(cause):
    is_slow = os.environ["OMPI_COMM_WORLD_RANK"] == "1"
    log = Path("run/metrics.jsonl")
    told = log.read_text() if log.exists() else ""
    here = "loading" if "computing" in told else "computing"
    time.sleep(0.1 if is_slow and cause == here else 0)
    if "loading" in told:
        Path("run/STOP").touch()


def compute(x):
    dawdle("computing")
    return x


def load(sample):
    dawdle("loading")
    return sample
"""


def test_a_straggler_is_named_with_its_cause():
    Path("slow.py").write_text(SLOW)
    slowed = '{ type = "python", function = "slow.py:compute", in = "x", out = "late" }'
    slowed += ', { type = "generator"'
    Path("recipe.toml").write_text(
        Path("recipe.toml").read_text().replace('{ type = "generator"', slowed, 1)
    )
    settings = (
        "run.steps=1000",
        "run.batch=2",
        "run.micro_batch=1",
        "data.x.transform=slow.py:load",
    )
    told = lockstep("train recipe.toml --run run", *settings, ranks=2, code=75).stderr
    named = [(line["rank"], line["cause"]) for line in events("run", "straggler")]
    assert named == [(1, "computing"), (1, "loading")]
    assert f"rank 1 on {events('run', 'straggler')[0]['host']} holds the others up" in told
