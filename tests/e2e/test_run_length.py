"""run.epochs and run.early_stop."""

import json
import shutil
from pathlib import Path

import pytest
from classifier import column, kept, lockstep
from harness import metrics
from vocoder import tensor_files

pytestmark = pytest.mark.usefixtures("classifier")
COSINE = "phases.p.schedule.type=cosine"
# No gain after the first validation is this large, so the run stops at its fourth.
STOPPING = ("run.early_stop={patience=3,min_delta=9}", "validation.every=5", "run.exact=true")


def summary(run):
    return json.loads(lockstep(f"inspect {run} --json").stdout)


def test_epochs_are_the_same_run_as_their_steps():
    # 200 items train, so 0.9 epochs are 11.25 batches of 16.
    whole = ("data.x.validation=0", COSINE)
    assert "0.9 (12 steps)" in lockstep("check recipe.toml", "run.epochs=0.9", *whole).stdout
    lockstep("train recipe.toml --run steps", "run.steps=12", *whole)
    lockstep("train recipe.toml --run epochs --stop-at 5", "run.epochs=0.9", *whole, code=75)
    assert summary("epochs")["steps"] == 12
    lockstep("train --run epochs", ranks=1)
    assert kept("epochs")[-1] == 12 and tensor_files(Path("epochs")) == tensor_files(Path("steps"))
    assert "raise run.epochs" in lockstep("train --run epochs").stderr
    assert "12 steps" in lockstep("replay epochs --step 13", code=2).stderr

    # A longer run would lift the cosine's rate, as with steps.
    assert "2 (25 steps)" in lockstep("train --run epochs", "run.epochs=2", code=2).stderr
    lockstep("train --run epochs --accept-changes", "run.steps=14")
    assert kept("epochs")[-1] == 14 and "\nepoch" not in Path("epochs/recipe.toml").read_text()


def test_a_length_is_stated_once_and_needs_no_store_to_be_checked():
    both = lockstep("check recipe.toml", "run.epochs=2", "run.steps=3", code=2).stderr
    assert "only one" in both
    recipe = Path("recipe.toml").read_text()
    Path("none.toml").write_text(recipe.replace("steps = 60, ", ""))
    assert "'epochs'" in lockstep("check none.toml", code=2).stderr
    Path("child.toml").write_text("extends = 'recipe.toml'\nrun.epochs = 3")
    shutil.rmtree("store")
    warm = ("data.x.shape=[16]", "data.x.classes=4", COSINE, "phases.p.schedule.warmup=30")
    assert "run.epochs" in lockstep("check child.toml --no-files", *warm).stdout


def test_early_stopping_ends_at_the_same_step_however_the_run_is_broken():
    assert "whole@best" in lockstep("train recipe.toml --run whole", *STOPPING).stderr
    losses = column("whole", "validation/loss")
    end = metrics("whole", "event")[-1]
    assert (end["event"], end["step"], end["early_stop"]) == ("finish", 20, "validation/loss")
    assert end["best_value"] == min(losses) and end["best_step"] in kept("whole")

    lockstep("train recipe.toml --run cut --stop-at 17", *STOPPING, code=75)
    lockstep("train --run cut")
    # This is what a kill between the deciding validation and its checkpoint leaves.
    shutil.rmtree("cut/checkpoints/step-000000020")
    lockstep("train --run cut", ranks=2)
    assert column("cut", "validation/loss") == losses
    assert kept("cut")[-1] == 20 and tensor_files(Path("cut")) == tensor_files(Path("whole"))

    assert "stopped early" in lockstep("train --run cut").stderr
    assert summary("cut")["status"] == "finished"
    lockstep("train --run cut --stop-at 26", "run.early_stop.patience=5", code=75)
    assert summary("cut")["status"] == "stopped"
    lockstep("train --run cut")
    assert kept("cut")[-1] == 30


def test_a_gain_renews_the_patience_and_the_mode_decides_what_a_gain_is():
    often = ("validation.every=2", "run.steps=12")
    lockstep("train recipe.toml --run falls", "run.early_stop.patience=1", *often)
    lockstep("train recipe.toml --run rises", "run.early_stop={patience=2,mode='max'}", *often)
    assert kept("falls")[-1] == 12
    assert kept("rises") == [2, 6] and summary("rises")["best"]["step"] == 2


def test_the_best_step_is_still_followed_once_early_stopping_is_removed():
    lockstep("train recipe.toml --run run", *STOPPING)
    lockstep("train recipe.toml --run run", *STOPPING[1:])
    best = min(metrics("run", "validation"), key=lambda line: line["validation/loss"])
    assert summary("run")["best"]["step"] == best["step"] > 20


def test_a_loss_with_another_weight_is_not_compared_with_the_old():
    often = ("validation.every=2", "run.early_stop.patience=1")
    lockstep("train recipe.toml --run run", *often, "run.steps=4")
    heavier = "phases.p.losses.cross_entropy.weight=1000"
    lockstep("train --run run --accept-changes", heavier, "run.steps=10")
    assert summary("run")["best"]["step"] == kept("run")[-1] == 10


def test_a_loss_that_only_trains_may_change_without_losing_the_best_step():
    worst = ("validation.every=2", "checkpoint.best={metric='validation/loss',mode='max'}")
    lockstep("train recipe.toml --run run", *worst, "run.steps=4")
    penalty = '{ type = "cross_entropy", name = "again", logits = "scores", labels = "x_label", '
    penalty += "eval = false }"
    recipe = Path("recipe.toml")
    recipe.write_text(recipe.read_text().replace('"x_label" }]', f'"x_label" }}, {penalty}]'))
    lockstep("train recipe.toml --run run --accept-changes", *worst, "run.steps=8")
    assert summary("run")["best"]["step"] == 2


def test_early_stopping_needs_its_metric():
    command = "train recipe.toml --run run"
    unvalidated = lockstep(command, "run.early_stop.patience=1", "validation.every=0", code=2)
    assert "needs a validation" in unvalidated.stderr
    misspelt = lockstep(command, "run.early_stop={patience=1,metric='validation/los'}", code=2)
    assert "did you mean 'validation/loss'" in misspelt.stderr
