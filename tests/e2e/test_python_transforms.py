"""A data table's Python transform, which runs in worker processes."""

import multiprocessing
import os
import signal
import time

import lockstep
import numpy as np
import pytest
import soundfile
import torch
from harness import lockstep as command
from harness import metrics
from own_code import LABELS, ROWS, losses, recipe, saved_bytes
from test_python_training import Base
from torch import nn


def spy(tables, seen, keys):
    """Has the run append the keys of each micro-batch to `seen`, with whether it is training."""

    def look(*values, training):
        seen.append((training, *values))
        return 0

    entry = {"type": "python", "function": look, "in": keys, "out": "unused"}
    tables["phases"][0]["injectors"].append(entry)
    return tables


def test_it_runs_elsewhere_and_knows_when_it_trains(store, tmp_path):
    parent, seen = os.getpid(), []

    def transform(sample, training):
        assert os.getpid() != parent
        return {
            "x": sample["x"].numpy() + (100 if training else 0),
            "x_label": 2 - sample["x_label"],
        }

    data = {"transform": transform, "validation": store}
    tables = spy(recipe(store, {"factory": Base}, data=data), seen, ["x", "x_label"])
    lockstep.train(tables, tmp_path)
    for training, shift, count in ((True, 100, 48), (False, 0, 160)):
        x, labels = (torch.cat([call[i] for call in seen if call[0] == training]) for i in (1, 2))
        assert torch.equal(x[-count:], ROWS[:count] + shift)
        assert torch.equal(labels[-count:], 2 - LABELS[:count])
    assert multiprocessing.active_children() == []


def noisy(sample):
    return {"x": sample["x"] + torch.randn(6) + np.random.rand()}


def test_draws_follow_the_sample_and_not_the_worker(store, tmp_path):
    seen = []
    for workers, stops in ((0, [None]), (3, [2, None])):
        tables = recipe(store, {"factory": Base}, {"loader_threads": workers}, {"transform": noisy})
        for stop in stops:
            lockstep.train(
                spy(tables, seen, ["x"]) if workers == 0 else tables,
                tmp_path / str(workers),
                stop_at=stop,
            )
    assert saved_bytes(tmp_path / "0") == saved_bytes(tmp_path / "3")
    noise = torch.cat([x for _, x in seen])[-48:] - ROWS[:48]
    assert len(noise[:, 0].unique()) == 48


def test_audio_comes_unpadded_and_may_change_its_length(tmp_path):
    (tmp_path / "clips").mkdir()
    for index in range(8):
        soundfile.write(tmp_path / "clips" / f"{index}.wav", np.full(100 + 10 * index, 0.5), 8000)
    command("pack", "audio", "clips", "store", cwd=tmp_path)

    def halve(sample):
        assert sample["x"].shape == (1, sample["x_length"]) and (sample["x"] == 0.5).all()
        return {**sample, "x": sample["x"][:, ::2]}

    def one():
        layer = nn.Conv1d(1, 1, 1, bias=False)
        nn.init.ones_(layer.weight)
        return layer

    seen = []
    loss = [{"type": "direct", "key": "logits"}]
    tables = recipe(
        tmp_path / "store", {"factory": one}, {"steps": 1}, {"transform": halve}, losses=loss
    )
    lockstep.train(spy(tables, seen, ["x", "x_length"]), tmp_path / "run")
    assert torch.cat([lengths for _, _, lengths in seen[-4:]]).tolist() == list(range(50, 90, 5))
    assert seen[-1][1][0, 0].tolist() == [0.5] * 80 + [0] * 5
    assert losses(tmp_path / "run") == pytest.approx([0.5])  # The padding is in no mean.


def at_row_20(action):
    def transform(sample):
        return action(sample) if torch.equal(sample["x"], ROWS[20]) else sample

    return transform


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (
            lambda _: os.kill(os.getpid(), signal.SIGKILL),
            lockstep.TrainingError,
            "killed by SIGKILL",
        ),
        (lambda _: os._exit(3), lockstep.TrainingError, "exited with 3"),
        (lambda _: time.sleep(100), lockstep.TrainingError, "has not finished in 1s"),
        (lambda _: 1 / 0, lockstep.InputError, "ZeroDivisionError"),
        (lambda sample: sample["x"], lockstep.InputError, "must return a dict"),
        (lambda sample: {**sample, "y": 1}, lockstep.InputError, "the key 'y'"),
        (lambda _: {"x": "text"}, lockstep.InputError, "must be a tensor"),
    ],
)
def test_a_failure_names_the_item_after_the_last_step_is_saved(
    store, tmp_path, action, error, message
):
    run = {"timeout": "2s"} if "not finished" in message else {}
    tables = recipe(store, {"factory": Base}, run, {"transform": at_row_20(action)})
    with pytest.raises(error, match=rf"(?s)data\.x: the transform .*, on \S*20\b.*{message}"):
        lockstep.train(tables, tmp_path)
    assert [line["of_step"] for line in metrics(tmp_path, "event") if "of_step" in line] == [2]
    assert multiprocessing.active_children() == []


OWN_GENERATOR = np.random.default_rng(0)


def unkeyed(sample):
    return {"x": sample["x"] + OWN_GENERATOR.random()}


def test_exact_mode_refuses_a_generator_of_its_own(store, tmp_path):
    tables = recipe(store, {"factory": Base}, {"exact": True}, {"transform": unkeyed})
    with pytest.raises(lockstep.InputError, match="OWN_GENERATOR"):
        lockstep.train(tables, tmp_path)
