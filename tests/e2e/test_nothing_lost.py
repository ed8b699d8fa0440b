"""Nothing is deleted or ignored in silence, and a run saves before a fault or a signal ends it."""

import errno
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from classifier import column, export_metadata, kept, lockstep, pack_rows, write_recipe
from continuity import await_training, events
from harness import BINARY, ROOT, command, sets
from PIL import Image
from safetensors.numpy import save_file
from vocoder import all_files, tensor_files

pytestmark = pytest.mark.usefixtures("classifier")
RUN = Path("run")
MPIRUN = ROOT / ".envs" / "cpu" / "bin" / "mpirun"


def test_the_best_accuracy_is_the_greatest():
    best = "checkpoint.best={metric='validation/accuracy'}"
    plateau = "phases.p.schedule={type='plateau',metric='validation/accuracy',patience=1}"
    often = ("validation.every=1", "log.every=1", "run.steps=5")
    lockstep("train recipe.toml --run run", best, plateau, *often)
    accuracies = column(RUN, "validation/accuracy")
    assert max(accuracies) > accuracies[0]
    assert int(export_metadata("run@best")["step"]) == 1 + np.argmax(accuracies)
    assert column(RUN, "p/lr")[-1] == pytest.approx(3e-2)


def test_settings_that_a_later_command_leaves_out_delete_nothing():
    keeping = "checkpoint={every=10,keep=4,keep_every=25,best={mode='max'}}"
    lockstep("train recipe.toml --run run", keeping, "validation.every=5")
    assert kept(RUN) == [5, 25, 30, 40, 50, 60]
    assert "keep_every=25" in lockstep("train recipe.toml --run run", "run.steps=61").stderr
    assert kept(RUN) == [5, 25, 40, 50, 60, 61]
    lockstep("train recipe.toml --run run", "run.steps=62", "validation.every=0")
    assert export_metadata("run@best")["step"] == "5"
    # Only `keep` lets go of anything, and never of what was kept for good.
    changed = ("checkpoint={keep=1,keep_every=0,best={}}", "validation.every=5")
    lockstep("train --run run", "run.steps=63", *changed)
    assert kept(RUN) == [5, 25, 50, 63]


def test_missing_checkpoints_do_not_erase_the_history():
    lockstep("train recipe.toml --run run", "checkpoint.every=30", "log.every=10")
    history = (RUN / "metrics.jsonl").read_text()
    (RUN / "checkpoints").rename("elsewhere")
    assert "saved step 60" in lockstep("train --run run", code=2).stderr
    (RUN / "checkpoints").symlink_to("not-mounted")
    assert "not-mounted" in lockstep("train --run run", code=1).stderr
    assert (RUN / "metrics.jsonl").read_text() == history

    (RUN / "checkpoints").unlink()
    shutil.rmtree(Path("elsewhere").rename(RUN / "checkpoints") / "step-000000060")
    assert "step 60 is gone" in lockstep("train --run run").stderr
    both = "".join(file.read_text() for file in RUN.glob("metrics*.jsonl"))
    assert set(history.splitlines()) <= set(both.splitlines())


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "lock", "model.net.pt", "checkpoints/last.ckpt", "samples/a.png"]
)
def test_another_programs_folder_is_not_taken_over(name):
    (RUN / name).parent.mkdir(parents=True)
    (RUN / name).write_text("theirs")
    assert "no run folder" in lockstep("train recipe.toml --run run", code=2).stderr
    assert all_files(RUN) == {RUN / name: b"theirs"}


def test_a_key_for_a_lone_array_of_labels_is_refused():
    np.save("y.npy", np.arange(200) % 4)
    done = lockstep("pack arrays store.npy other --labels y.npy --label-key fine", code=2)
    assert "--label-key" in done.stderr


def test_a_store_is_not_packed_into_a_run():
    lockstep("train recipe.toml --run run")
    assert "is a run folder" in lockstep("pack arrays store.npy run", code=2).stderr
    lockstep("export run --out net.safetensors")


def test_a_command_replaces_only_what_lockstep_wrote():
    lockstep("train recipe.toml --run run")
    np.save("a.npy", np.ones((4, 4), "f4"))
    task = "infer.classify.outputs.x.kind=image"
    save_tensors = lambda file: save_file({"a": np.ones(1)}, file)  # noqa: E731
    for words, file, write_theirs in (
        (["export run --out e.safetensors"], "e.safetensors", save_tensors),
        (["infer run --input x=a.npy --out ."], "scores/a.npy", lambda f: np.save(f, [1.0])),
        (["infer run --input x=a.npy --out b", task], "b/x/a.png", Image.new("L", (1, 1)).save),
        (["inspect store --item 0 --out i.npy"], "i.npy", lambda f: np.save(f, [1.0])),
    ):
        lockstep(*words)
        lockstep(*words)
        if file.endswith(".png"):
            Image.open(file).verify()
        write_theirs(file)
        theirs = Path(file).read_bytes()
        assert file in lockstep(*words, code=2).stderr
        assert Path(file).read_bytes() == theirs
    assert "e.safetensors" in lockstep("replay run --step 1 --out e.safetensors", code=2).stderr


def test_two_results_never_share_a_file_and_none_replaces_an_input():
    lockstep("train recipe.toml --run run", "infer.classify.inputs.other.kind=array")
    Path("in/a").mkdir(parents=True)
    for name in ("other", "in/a/b", "in/a_b"):
        np.save(name, np.ones(16, "f4"))
    message = lockstep("infer run --input other=other.npy --input x=in --out out", code=2).stderr
    assert "in/a/b.npy" in message and "in/a_b.npy" in message and not Path("out").exists()
    task = "infer.same={inputs.x.kind='array',outputs.x.kind='array'}"
    lockstep("infer run same --input x=in --out out", task)
    assert "overwrite" in lockstep("infer run same --input x=out/x --out out", task, code=2).stderr


def test_a_path_that_is_not_utf8_is_refused_at_once_or_resumes():
    odd = os.fsdecode(b"donn\xe9es")
    lockstep(f"train recipe.toml --run {odd} --stop-at 5", code=75)
    lockstep(f"train --run {odd}")
    shutil.copy("recipe.toml", Path(odd, "other.toml"))
    shutil.copytree("store", Path(odd, "store"))
    assert "UTF-8" in lockstep(f"train {odd}/other.toml --run run", code=2).stderr
    assert not RUN.exists()


FAILING_OPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
int open(const char* path, int flags, int mode) {
  static int seen, failed;
  if (strstr(path, getenv("FAIL_PATH")) && seen++ >= atoi(getenv("FAIL_AFTER")) &&
      failed++ < atoi(getenv("FAIL_TIMES"))) {
    errno = atoi(getenv("FAIL_ERRNO"));
    return -1;
  }
  return ((int (*)(const char*, int, ...))dlsym(RTLD_NEXT, "open"))(path, flags, mode);
}
"""


def failing_open(part, times, error, after=0):
    """The variables under which `times` opens of paths with `part` fail, once `after` succeeded."""
    words = ["cc", "-xc", "-shared", "-fPIC", "-o", "failing.so", "-", "-ldl"]
    subprocess.run(words, input=FAILING_OPEN, text=True, check=True)
    variables = {"LD_PRELOAD": Path("failing.so").resolve(), "FAIL_PATH": part}
    variables |= {"FAIL_TIMES": times, "FAIL_ERRNO": error, "FAIL_AFTER": after}
    return {name: str(value) for name, value in variables.items()}


def test_an_unreadable_checkpoint_is_not_taken_for_a_damaged_one():
    lockstep("train recipe.toml --run run --stop-at 20", "checkpoint.every=10", code=75)
    before = all_files(RUN)
    for error in (errno.EIO, errno.EACCES):
        lockstep("train --run run", env=failing_open("20/network", 1000, error), code=1)
        assert all_files(RUN) == before
    once = failing_open("20/network", 1, errno.ENOENT)
    assert "after step 20" in lockstep("train --run run", env=once).stderr


@pytest.mark.parametrize("after", [0, 1, 3])
def test_a_failed_write_costs_no_milestone_and_no_best_step(after):
    """The fault strikes the first save's first file, a later one, or one after the tensors."""
    settings = ("checkpoint={keep_every=25,best={mode='max'}}", "validation.every=25")
    once = failing_open(".writing-checkpoint/", 1, errno.ENOSPC, after)
    message = lockstep("train recipe.toml --run run", *settings, env=once).stderr
    assert "saving step 25 again" in message
    lockstep("train recipe.toml --run clean", *settings)
    assert kept(RUN) == kept("clean") == [25, 50, 60]
    clean = list(Path("clean/checkpoints/step-000000025").glob("*.safetensors"))
    assert len(clean) >= 2
    for file in clean:
        assert (RUN / file.relative_to("clean")).read_bytes() == file.read_bytes()
    assert export_metadata("run@best")["step"] == export_metadata("clean@best")["step"]


@pytest.mark.parametrize(("every", "failures"), [(0, 1), (0, 4), (10, 4)])
def test_a_failed_save_is_tried_again(every, failures):
    """Four failures use up the writer's own attempts, so the ranks take a new snapshot."""
    full = failing_open(".writing-checkpoint/", failures, errno.EROFS)
    settings = (f"checkpoint.every={every}", "run.shard_optimizer=true", "run.exact=true")
    message = lockstep("train recipe.toml --run run", *settings, env=full, ranks=2).stderr
    assert "saving step" in message and ("was not saved" in message) == (failures == 4)
    lockstep("train recipe.toml --run clean", *settings)
    assert tensor_files(RUN) == tensor_files(Path("clean"))


def flip_a_bit(store, row):
    shard = Path(store, "shard-00000.h5")
    data = bytearray(shard.read_bytes())
    data[4096 + 64 * row] ^= 1
    shard.chmod(0o644)
    shard.write_bytes(data)


@pytest.mark.parametrize("bad", ["store", "held"])
def test_a_bad_block_on_one_rank_costs_no_step(bad):
    pack_rows("store", count=1200, flags="--overwrite")
    pack_rows("held", count=256)
    write_recipe("shuffle = false, validation = 'held'")
    settings = ("run={exact=true,batch=128,micro_batch=64,steps=8}", "checkpoint.best={}")
    lockstep("train recipe.toml --run clean", *settings)
    row, last_step = {"store": (5 * 128 + 70, 5), "held": (200, 8)}[bad]  # In rank 1's half.
    flip_a_bit(bad, row)
    message = lockstep("train recipe.toml --run run", *settings, ranks=2, code=2).stderr
    assert message.count("error:") == 1 and "rank 1" in message and "is damaged" in message
    assert kept(RUN) == [last_step]
    flip_a_bit(bad, row)
    lockstep("train --run run")
    assert tensor_files(RUN) == tensor_files(Path("clean"))
    assert column(RUN, "validation/loss") == column("clean", "validation/loss")
    assert export_metadata("run@best")["step"] == "8"


def test_a_log_that_cannot_be_written_costs_no_step():
    failing = failing_open("samples/x/", 1000, errno.ENOSPC)
    settings = ("samples.x.kind=array", "validation.every=7")
    assert (
        "samples" in lockstep("train recipe.toml --run run", *settings, env=failing, code=1).stderr
    )
    assert kept(RUN) == [7]


@pytest.mark.skipif(not MPIRUN.exists(), reason="needs the environment's mpirun")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_plain_mpirun_leaves_time_to_save(how):
    """A step and a save take longer than the quarter of a second that mpirun gives."""
    slow = (
        "run={steps=1000000,batch=2048,micro_batch=1024}",
        "networks.net.sizes=[16,2048,2048,4]",
    )
    words = [MPIRUN, "--allow-run-as-root", "--oversubscribe", "-n", "2", BINARY, "train"]
    words += ["recipe.toml", "--run", RUN, *sets(*slow, "log.every=1")]
    with subprocess.Popen(words, start_new_session=True, stdin=subprocess.DEVNULL) as job:
        try:
            await_training(RUN)
            os.killpg(job.pid, how)
            job.wait(timeout=120)
        finally:
            job.kill()
    assert kept(RUN) == [column(RUN, "step")[-1]] == [events(RUN, "stop")[0]["step"]]
    assert not (RUN / "lock").exists()


def test_from_is_the_one_that_began_the_run_or_is_refused():
    lockstep("train recipe.toml --run first --stop-at 20", "checkpoint.every=10", code=75)
    lockstep("train recipe.toml --run run --from first@10 --stop-at 15", code=75)
    for run, source in (("run", "first@20"), ("run", "first"), ("first", "run")):
        assert "--from" in lockstep(f"train --run {run} --from {source}", code=2).stderr
    Path("first").rename("moved")
    lockstep("train --run run --from moved@10 --stop-at 16", code=75)
    lockstep("train --run run --from ./first/@10")  # As a requeued job repeats it.
    assert "nothing would be trained" in lockstep("train --run more --from run", code=2).stderr


@pytest.mark.parametrize("schedule", ["type='cosine'", "type='linear',unit='epochs'"])
def test_a_longer_run_does_not_lift_its_rate_unasked(schedule):
    lockstep(
        "train recipe.toml --run run --stop-at 50", f"phases.p.schedule={{{schedule}}}", code=75
    )
    message = lockstep("train --run run", "run.steps=70", code=2).stderr
    assert "run.steps is 70, not 60" in message and "--accept-changes" in message
    lockstep("train --run run --accept-changes", "run.steps=70")
    assert "its rate" in events(RUN, "changes")[0]["changes"][0]


def test_a_stated_length_lets_a_run_grow():
    lockstep("train recipe.toml --run run", "phases.p.schedule={type='cosine',length=60}")
    lockstep("train --run run", "run.steps=70")


def test_a_smaller_micro_batch_goes_on_with_the_same_samples():
    lockstep("train recipe.toml --run clean", "log.every=1")
    lockstep("train recipe.toml --run run --stop-at 30", "log.every=1", code=75)
    assert "--accept-changes" in lockstep("train --run run", "run.micro_batch=2", code=2).stderr
    lockstep("train --run run --accept-changes", "run.micro_batch=2")
    assert column(RUN, "loss") == pytest.approx(column("clean", "loss"), rel=1e-3, abs=1e-6)


def test_a_result_that_is_not_finite_fails_its_file_alone():
    lockstep("train recipe.toml --run run", "networks.net={sizes=[16,4]}")
    Path("in").mkdir()
    np.save("in/fine.npy", np.ones(16, "f4"))
    np.save("in/vast.npy", np.full(16, 1e30, "f4"))
    message = lockstep("infer run --input x=in --out out", "data.x.scale=1e30", code=2).stderr
    assert "in/vast.npy" in message and "not finite" in message
    assert [file.name for file in Path("out/scores").iterdir()] == ["fine.npy"]


def test_what_would_be_ignored_is_refused():
    lockstep("train recipe.toml --run run --stop-at 5", code=75)
    lockstep("export run --out e.safetensors")
    Path("empty.toml").write_text("# Nothing yet.\n")
    np.save("a.npy", np.ones(16, "f4"))
    infer = "infer run --input x=a.npy --out out"
    for words, message in (
        (["check empty.toml"], "is empty"),
        (["train empty.toml --run run"], "is empty"),
        (["train --run run --accept-changes", "networks.net.weights=e.safetensors"], "not be read"),
        ([infer, "networks.net.weights=e.safetensors"], "does not read"),
        ([infer, "run.seed=3"], "--seed"),
        (["inspect store --threads 2"], "--speed"),
        (["list --markdown"], "needs a kind"),
        (["train --run run", "checkpoint.best.metric=validation/acuracy"], "validation/accuracy"),
    ):
        assert message in lockstep(*words, code=2).stderr, words
    assert kept(RUN) == [5, 60]  # The run saved before it ended on the misspelt metric.
    empty = subprocess.run(command("train", "", "--run", RUN), capture_output=True, text=True)
    assert empty.returncode == 2 and "recipe is empty" in empty.stderr
