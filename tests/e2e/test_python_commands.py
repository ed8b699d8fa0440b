"""The commands on a recipe that names Python files, on one rank and on several."""

import json
import os
import shutil
import subprocess
import sys

import lockstep
import numpy as np
import pytest
import torch
from harness import LAUNCHER, metrics, sets
from harness import lockstep as command
from own_code import ROWS, TASK, losses, saved_bytes, write_project
from safetensors.torch import load_file


@pytest.fixture
def project(store, tmp_path):
    return write_project(tmp_path / "project", store)


@pytest.fixture(scope="module")
def whole(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    command("train", write_project(folder, store), "--run", folder / "run")
    return folder / "run"


def edit(file, old, new):
    assert old in (text := file.read_text())
    file.write_text(text.replace(old, new))


def test_exact_mode_holds_on_any_ranks_across_resumes_and_after_the_code_has_gone(
    project, whole, tmp_path
):
    run = tmp_path / "run"
    command("train", project, "--run", run, "--stop-at", 2, ranks=2, code=75)
    shutil.rmtree(project.parent)
    resumed = command("train", "--run", run, *sets("run.shard_optimizer=true"), ranks=3)
    assert resumed.stderr.count("task.py is gone") == 1
    assert saved_bytes(run) == saved_bytes(whole)
    assert (
        metrics(run, "validation")[-1]["validation/loss"]
        == metrics(whole, "validation")[-1]["validation/loss"]
    )


def test_infer_and_export_give_the_same_network(whole, tmp_path):
    np.save(tmp_path / "row.npy", ROWS[0].numpy())
    command("infer", whole, "--input", "x=row.npy", "--out", "out", cwd=tmp_path)
    command("export", whole, "--out", tmp_path / "model.safetensors")
    exec(TASK, task := {})
    model = task["Net"]().eval()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    with torch.no_grad():
        expected = model(ROWS[:1])["logits"][0]
    np.testing.assert_allclose(
        np.load(tmp_path / "out/logits/row.npy").ravel(), expected, atol=1e-6
    )

    edit(
        project := write_project(tmp_path / "other", whole.parent / "none").with_name("task.py"),
        "sample, training",
        "sample",
    )
    edit(project, " * training", "")
    settings = sets(f"networks.model.weights={whole}")
    refusal = command(
        "infer",
        "other/recipe.toml",
        *settings,
        "--input",
        "x=row.npy",
        "--out",
        "b",
        cwd=tmp_path,
        code=2,
    )
    assert "validation_transform" in refusal.stderr


def test_inspect_and_export_run_no_code(project, tmp_path):
    marker = tmp_path / "ran"
    edit(
        project.with_name("task.py"),
        "import random\n",
        f"import random\nopen({str(marker)!r}, 'w')\n",
    )
    lockstep.train(project, tmp_path / "run")
    marker.unlink()
    no_python = {"LOCKSTEP_PYTHON": "/bin/false"}
    command("inspect", tmp_path / "run", env=no_python)
    command("export", tmp_path / "run", "--out", tmp_path / "model.safetensors", env=no_python)
    assert not marker.exists()


def test_check_runs_the_code_and_its_backward_pass(project):
    report = command("check", project).stdout
    assert "scores float32 [2, 3]" in report and "No problem found" in report
    edit(project.with_name("task.py"), "x = self.blocks[0](x)", "x = self.blocks[0](x).mul_(2)")
    assert "modified by an inplace operation" in command("check", project, code=2).stderr


def test_replay_names_a_gradient_within_a_reentrant_checkpoint(project, tmp_path):
    task = project.with_name("task.py")
    edit(
        task, "        self.head =", "        self.blocks[1].insert(1, Root())\n        self.head ="
    )
    root = "class Root(nn.Module):\n    def forward(self, x):\n        return x + (x - x).sqrt()\n"
    edit(task, "class Net(", f"{root}class Net(")
    with pytest.raises(lockstep.TrainingError, match="diverged") as failure:
        lockstep.train(project, tmp_path / "run", set={"run.max_skips": 2})
    assert failure.value.code == 3
    report = command("replay", "run", "--step", 1, cwd=tmp_path).stderr
    assert "the gradient of model.blocks." in report


def test_a_resume_names_changed_code_and_takes_it_only_when_told(project, whole, tmp_path):
    task, run = project.with_name("task.py"), tmp_path / "run"
    (project.parent / "helpers").mkdir()
    (helper := project.parent / "helpers" / "late.py").write_text("GAIN = 1\n")
    edit(task, "    return -(", "    from helpers import late\n    return -late.GAIN * (")
    lockstep.train(project, run, stop_at=2)
    record = json.loads((run / "code.json").read_text())
    assert record["modules"].keys() >= {"task", "helpers.late"}
    assert record["packages"]["torch"] == torch.__version__
    assert (run / "code.task.py").read_bytes() == task.read_bytes()

    helper.write_text("GAIN = 100\n")
    lockstep.train(project, run, stop_at=4)
    assert losses(run) == losses(whole)[:4]
    lockstep.train(project, run, accept_changes=True)
    assert losses(run)[4] == pytest.approx(100 * losses(whole)[4])
    kept, taken = (
        line["changes"] for line in metrics(run, "event") if line["event"] == "code_changed"
    )
    assert "late.py has changed, from line 1 on; the run's copy" in kept[0]
    assert "takes the new code" in taken[0]
    assert (run / "code.helpers.late.py").read_text() == "GAIN = 100\n"


def test_a_package_from_elsewhere_is_recorded_too(project, whole, tmp_path):
    (package := tmp_path / "editable" / "lab").mkdir(parents=True)
    (package / "__init__.py").write_text("from lab.models import Net\n")
    (package / "models.py").write_text(TASK)
    edit(project, "task.py:Net", "lab:Net")
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(package.parent)])
    words = ("train", project, "--run", tmp_path / "run")
    command(*words, "--stop-at", 2, env={"PYTHONPATH": path}, code=75)
    edit(package / "models.py", "self.head(x)", "2 * self.head(x)")
    assert "models.py has changed" in command(*words, env={"PYTHONPATH": path}).stderr
    assert losses(tmp_path / "run") == losses(whole)


def test_a_resume_names_a_changed_package(project, tmp_path, monkeypatch):
    lockstep.train(project, tmp_path / "run", stop_at=2)
    monkeypatch.setattr(np, "__version__", "99.0")
    lockstep.train(project, tmp_path / "run")
    assert "and now has 99.0" in (tmp_path / "run" / "train.log").read_text()


def test_a_file_may_have_the_name_of_another_module(project, whole, tmp_path):
    project.with_name("task.py").rename(project.with_name("torch.py"))
    edit(project, "task.py", "torch.py")
    lockstep.train(project, tmp_path / "run")
    assert losses(tmp_path / "run") == losses(whole)


def test_an_exception_on_one_rank_ends_all_and_is_shown_once(project, tmp_path):
    planted = "    assert step < 2 or os.environ['OMPI_COMM_WORLD_RANK'] == '0', 'on' + 'ly here'\n"
    edit(
        project.with_name("task.py"),
        "def smooth(label, step):\n",
        f"import os\ndef smooth(label, step):\n{planted}",
    )
    result = command("train", project, "--run", tmp_path / "run", ranks=2, code=2, timeout=100)
    assert (result.stderr.count("Traceback"), result.stderr.count("only here")) == (1, 1)
    assert "rank 1 on" in result.stderr and "task.py" in result.stderr


def test_the_program_without_python_says_how_to_get_it(project, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_PYTHON")
    assert "launch/setup --python" in command("check", project, code=2).stderr


SCRIPT = """\
import os, sys, time
from pathlib import Path

import lockstep
import torch
from own_code import recipe


def fetch():
    if not Path("downloaded").exists():
        with open("downloads", "a") as log:
            log.write("one\\n")
        time.sleep(0.5)
        Path("downloaded").touch()
    return torch.nn.Linear(6, 3)


class Greedy(torch.nn.Linear):
    def forward(self, x):
        self.bias.data += x.mean()
        return super().forward(x)


store = sys.argv[1]
lockstep.train(recipe(store, {"factory": fetch}), "first")
model = torch.nn.Linear(6, 3)  # No seed is set, so each rank has its own.
result = lockstep.train(recipe(store), "second", networks={"model": model})
torch.save(model.state_dict(), f"{result.rank}.pt")
lockstep.train(recipe(store), "third", networks={"model": Greedy(6, 3)})
"""


def test_a_script_trains_several_runs_on_two_ranks(store, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), os.path.dirname(__file__)])
    result = subprocess.run(
        [LAUNCHER, "-n", "2", "--program", sys.executable, "train.py", store],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 2, result.stderr
    assert result.stderr.count("changes a parameter from what one rank sees") == 1
    assert "Traceback" not in result.stderr
    assert (tmp_path / "downloads").read_text() == "one\n"
    torch.testing.assert_close(
        *(torch.load(tmp_path / f"{rank}.pt") for rank in "01"), rtol=0, atol=0
    )
    assert (tmp_path / "first" / "code.train.py").read_text() == SCRIPT
