"""Public architectures train as in plain PyTorch, and with the same bits on one and two ranks.

Importing their libraries takes longer than training them. So this file is also the script of two
launches, which each train them all, and the tests read what those leave behind.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import LAUNCHER, ROOT
from own_code import losses, pack_rows
from zoo import ZOO, samples

STEPS, BATCH, MICRO_BATCH, MOMENTUM = 5, 8, 2, 0.9
ROWS, LABELS = map(torch.from_numpy, samples(STEPS * BATCH))


def plain_loss(case, model, start):
    x, label = ROWS[start : start + MICRO_BATCH], LABELS[start : start + MICRO_BATCH]
    inputs = case.inputs(x.clone(), label)
    result = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    if isinstance(result, Mapping):
        result = [result[key] for key in case.out]
    elif isinstance(result, torch.Tensor):
        result = [result]
    loss = case.loss(*result, x, label) if case.loss else result[0]
    return loss * MICRO_BATCH / BATCH


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def train_plainly(case):
    """The oracle, which uses nothing of lockstep."""
    model = case.build(random=False).train()
    first, losses = weights(model), []
    last_batch = range((STEPS - 1) * BATCH, STEPS * BATCH, MICRO_BATCH)
    untrained_loss = sum(plain_loss(case, model, start).item() for start in last_batch)
    model.load_state_dict(first)
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr, momentum=MOMENTUM)
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(0.0)
        for offset in range(0, BATCH, MICRO_BATCH):
            loss = plain_loss(case, model, step * BATCH + offset)
            loss.backward()
            losses[-1] += loss.item()
            if offset == 0:
                kept = [buffer.clone() for buffer in model.buffers()]
        optimizer.step()
        # A step keeps the batch statistics of its first micro-batch. No loss here reads them.
        for buffer, value in zip(model.buffers(), kept, strict=True):
            buffer.copy_(value)
    return dict(losses=losses, untrained_loss=untrained_loss, first=first, last=weights(model))


def recipe(case, store, random):
    inputs = case.inputs(ROWS[:MICRO_BATCH], LABELS[:MICRO_BATCH])
    if isinstance(inputs, dict):
        passed = {name: f"in_{name}" for name in inputs}
        made = {key: name for name, key in passed.items()}
    else:
        passed = made = [f"in_{place}" for place in range(len(inputs))]
    call = {"type": "generator", "generator": "model", "in": passed, "out": list(case.out)}
    loss = {"type": "python", "function": case.loss, "in": [*case.out, "x", "x_label"]}
    phase = {
        "name": "learn",
        "trains": ["model"],
        "optimizer": {"type": "sgd", "lr": case.lr, "momentum": MOMENTUM},
        "injectors": [
            {"type": "python", "function": case.inputs, "in": ["x", "x_label"], "out": made},
            {**call, "args": case.random_args if random else {}},
        ],
        "losses": [loss if case.loss else {"type": "direct", "key": "loss"}],
    }
    run = {"steps": STEPS, "batch": BATCH, "micro_batch": MICRO_BATCH, "threads": 1}
    # The buckets are small, so that all-reduces overlap the backward pass as in a large model.
    run |= {"device": "cpu", "bucket_mb": 1 if case is ZOO["googlenet"] else 0.005}
    data = {"x": {"store": str(store), "shuffle": False}}
    return {"run": run, "log": {"every": 1}, "data": data, "phases": [phase]}


def run_job(folder, job):
    import lockstep

    name, kind = job.split("/")
    case, result = ZOO[name], folder / f"{job}.pt"
    if kind == "plain":
        torch.save(train_plainly(case), result)
    elif kind == "parity":
        model = case.build(random=False)
        lockstep.train(
            recipe(case, folder / "store", False), folder / job, networks={"model": model}
        )
        if is_first_rank():
            torch.save(weights(model), result)
    else:
        exact = recipe(case, folder / "store", True)
        exact["run"]["exact"] = True
        network = {"type": "python", "factory": case.build, "args": {"random": True}}
        lockstep.train({**exact, "networks": {"model": network}}, folder / job)


def is_first_rank():
    return os.environ["OMPI_COMM_WORLD_RANK"] == "0"


def main(folder, *jobs):
    for job in jobs:
        if is_first_rank():
            print(f"\nzoo: {job}", file=sys.stderr, flush=True)
        run_job(Path(folder), job)


def run_script(*words, ranks=None):
    start = [] if ranks is None else [LAUNCHER, "-n", ranks, "--program"]
    return subprocess.run(
        [str(word) for word in (*start, sys.executable, *words)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
        env={**os.environ, "PYTHONPATH": str(ROOT / "python"), "HF_HUB_OFFLINE": "1"},
    )


def launch(folder, ranks, jobs):
    """Returns what each failed job printed. A failure ends a launch, so the rest get another."""
    failures = {}
    while jobs:
        result = run_script(__file__, folder, *jobs, ranks=ranks)
        if result.returncode == 0:
            break
        assert "\nzoo: " in result.stderr, result.stdout + result.stderr
        job, _, said = result.stderr.rpartition("\nzoo: ")[2].partition("\n")
        failures[job] = f"{job} ended its launch with exit code {result.returncode}\n{said}"
        jobs = jobs[jobs.index(job) + 1 :]
    return failures


@pytest.fixture(scope="module")
def result(request, tmp_path_factory):
    """Trains the architectures that pytest has selected, and looks up a job's folder."""
    tests = [item for item in request.session.items if item.path == request.path]
    names = list(dict.fromkeys(item.callspec.params["name"] for item in tests))
    folder = tmp_path_factory.mktemp("zoo")
    for name in names:
        (folder / name).mkdir()
    pack_rows(folder, ROWS, LABELS)
    failures = {}
    for ranks, kinds in ((1, ["plain", "exact-1"]), (2, ["parity", "exact-2"])):
        failures |= launch(folder, ranks, [f"{name}/{kind}" for name in names for kind in kinds])

    def look_up(name, kind):
        if f"{name}/{kind}" in failures:
            pytest.fail(failures[f"{name}/{kind}"], pytrace=False)
        return folder / name / kind

    return look_up


def saved(job):
    return torch.load(job.with_suffix(".pt"))


@pytest.mark.parametrize("name", ZOO)
def test_two_ranks_train_as_plain_pytorch(result, name, record_property):
    plain, run = saved(result(name, "plain")), result(name, "parity")
    assert abs(plain["losses"][-1] - plain["untrained_loss"]) > 1e-3, "the updates do not show"
    assert losses(run) == pytest.approx(plain["losses"], rel=0, abs=1e-5)
    record_property("difference", float(np.abs(np.subtract(losses(run), plain["losses"])).max()))

    # The loss hardly depends on some tensors, so each is also held to its own movement.
    ours = saved(run)
    assert ours.keys() == plain["last"].keys()
    for key, expected in plain["last"].items():
        moved = (expected.double() - plain["first"][key].double()).abs().max()
        error = (expected.double() - ours[key].double()).abs().max()
        # A mean of activations near 1 is rounded as they are, even where it is 0 itself.
        size = max(expected.abs().max(), 1 if key.endswith("running_mean") else 0)
        assert error <= ZOO[name].drift * moved + 3e-7 * size + 1e-8, key


@pytest.mark.parametrize("name", ZOO)
def test_exact_mode_gives_the_same_bits_on_one_and_two_ranks(result, name):
    one, two = result(name, "exact-1"), result(name, "exact-2")
    assert losses(one) == losses(two)
    last = Path("checkpoints", f"step-{STEPS:09}")
    for file in ("network.model.safetensors", "optimizer.learn.safetensors"):
        assert (one / last / file).read_bytes() == (two / last / file).read_bytes(), file

    # The weights start as in the plain run, so only randomness can change the losses.
    plain = saved(result(name, "plain"))["losses"]
    if ZOO[name].random:
        assert losses(one) != pytest.approx(plain, rel=0, abs=1e-4), "nothing random was drawn"
    else:
        assert losses(one) == pytest.approx(plain, rel=0, abs=1e-5)


if __name__ == "__main__":
    main(*sys.argv[1:])
