"""What it means that an interrupted run is the same as one that never stopped."""

import json
import time

from harness import metrics
from vocoder import tensor_files, train

EXACT = "run.exact=true"
ENDLESS = "run.steps=1000000"


def wait_for(condition, what, seconds=180, pause=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def extend(file, recipe, *settings):
    """Writes a recipe that a test can change under a running command: each start reads it anew."""
    file.write_text("\n".join([f"extends = {json.dumps(str(recipe))}", *settings]))


def last_line(run):
    """The last whole line of a metrics file that is being written, or {}."""
    try:
        with (run / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 4096))
            return json.loads(file.read().split(b"\n")[-2])
    except (FileNotFoundError, IndexError):
        return {}


def await_training(run, since=0.0):
    """Waits until a step or a validation has been logged after the Unix time `since`."""

    def logged():
        line = last_line(run)
        return line.get("kind") in ("train", "validation") and line["time"] > since

    wait_for(logged, f"a step of {run}", pause=0.005)


def events(run, *names):
    return [line for line in metrics(run, "event") if line["event"] in names]


def curve(run, kind):
    """The lines of one kind, less what depends on the clock or the ranks."""
    wanted = ("step", "loss", "likelihood/", "validation/")
    return [{k: v for k, v in line.items() if k.startswith(wanted)} for line in metrics(run, kind)]


def samples(run):
    return {path.name: path.read_bytes() for path in (run / "samples").rglob("*.*")}


def assert_as_if_uninterrupted(run, recipe, steps, *overrides):
    """Trains the same on one rank in one go, beside `run`, and compares all that it leaves."""
    clean = run.with_name("uninterrupted")
    train(recipe, clean, EXACT, *overrides, f"run.steps={steps}", "checkpoint.every=0", timeout=900)
    assert tensor_files(run) == tensor_files(clean), "the weights or the optimiser's state differ"
    assert [line["step"] for line in metrics(run, "train")] == list(range(1, steps + 1))
    for kind in ("train", "validation"):
        for ours, theirs in zip(curve(run, kind), curve(clean, kind), strict=True):
            assert ours == theirs, f"{ours} is not {theirs}"
    assert samples(run) == samples(clean), "the samples differ"
    litter = [path for path in run.rglob("*") if path.name[0] == "." or path.name == "lock"]
    assert not litter, litter
