"""Checkpoints, resuming, stopping and diverging."""

import json
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from harness import command, lockstep, metrics, sets
from safetensors.numpy import load_file, save_file
from vocoder import Running, all_files, checkpoints, newest, tensor_files, train


@pytest.fixture(scope="module")
def finished(speech, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    train(speech / "tiny.toml", run)
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "a run's folder")


def resume(run, *overrides, flags=(), **options):
    return lockstep("train", "--run", run, *sets(*overrides), *flags, **options)


def events(run, name):
    return [line for line in metrics(run, "event") if line["event"] == name]


def damage(checkpoint):
    file = checkpoint / "network.vocoder.safetensors"
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


def test_a_finished_run_exits_0_and_is_left_alone(run):
    before = all_files(run)
    assert "is finished" in resume(run).stderr
    assert all_files(run) == before
    summary = json.loads(lockstep("inspect", run, "--json", "--verify").stdout)
    assert (summary["step"], summary["checkpoints"]) == (6, [2, 4, 6])


def test_a_damaged_checkpoint_is_passed_over(run, finished):
    damage(newest(run))
    assert "step-000000006" in lockstep("inspect", run, "--verify", code=2).stderr
    assert "passed over the damaged checkpoint step-000000006" in resume(run).stderr
    assert tensor_files(run) == tensor_files(finished)
    assert [line["step"] for line in metrics(run, "train")] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in metrics(run, "validation")] == [3, 6]


def test_with_no_sound_checkpoint_nothing_is_touched(run):
    for checkpoint in (run / "checkpoints").iterdir():
        damage(checkpoint)
    before = all_files(run)
    assert "every checkpoint" in resume(run, ranks=2, code=2).stderr
    assert all_files(run) == before


def test_changes_follow_their_class(run, speech, tmp_path):
    longer, rate = "run.steps=8", "phases.likelihood.optimizer.lr=0.5e-3"
    refused = resume(run, longer, "run.seed=2", flags=["--accept-changes"], code=2)
    assert "run.seed was 1, and is now 2" in refused.stderr
    assert "--accept-changes" in resume(run, longer, rate, code=2).stderr

    wavs = shutil.copytree(speech / "wavs", tmp_path / "wavs")
    (wavs / "0.wav").unlink()
    lockstep("pack", "audio", wavs, tmp_path / "other")
    other = f"data.speech.store={tmp_path / 'other'}"
    assert "data.speech's store" in resume(run, longer, other, code=2).stderr

    moved = f"data.speech.store={shutil.copytree(speech / 'store', tmp_path / 'moved')}"
    resume(run, longer, rate, moved, flags=["--accept-changes"])
    assert metrics(run, "train")[-1]["likelihood/lr"] == 0.5e-3
    assert "optimizer.lr was 0.001" in events(run, "changes")[0]["changes"][0]


def test_from_copies_the_whole_state_and_weights_only_the_weights(finished, speech, tmp_path):
    before = all_files(finished)
    resume(tmp_path / "fork", flags=["--from", f"{finished}@4"])
    assert tensor_files(tmp_path / "fork") == tensor_files(finished)
    assert all_files(finished) == before

    # With a rate of 0, only a second initialisation of ActNorm could change a weight.
    tuned = [f"networks.vocoder.weights={finished}", "phases.likelihood.optimizer.lr=0"]
    train(speech / "tiny.toml", tmp_path / "tuned", *tuned, "run.steps=1")
    name = "network.vocoder.safetensors"
    assert tensor_files(tmp_path / "tuned")[name] == tensor_files(finished)[name]


def test_the_newest_the_best_and_every_nth_are_kept(speech, tmp_path):
    keep = ["checkpoint={every=1,keep=2,keep_every=5}", "checkpoint.best.mode=max"]
    train(speech / "tiny.toml", tmp_path, *keep, "run.steps=12")
    best = max(metrics(tmp_path, "validation"), key=lambda line: line["validation/loss"])["step"]
    assert best < 11
    assert checkpoints(tmp_path) == sorted({best, 5, 10, 11, 12})
    assert json.loads(lockstep("inspect", f"{tmp_path}@best", "--json").stdout)["step"] == best
    assert "no checkpoint of step 7" in lockstep("inspect", f"{tmp_path}@7", code=2).stderr


def test_a_stop_between_log_lines_does_not_show_in_the_metrics(speech, finished, tmp_path):
    train(speech / "tiny.toml", tmp_path, "log.every=6", flags=["--stop-at", 5], code=75)
    resume(tmp_path)
    mean = np.mean([line["loss"] for line in metrics(finished, "train")])
    assert [line["loss"] for line in metrics(tmp_path, "train")] == [pytest.approx(mean)]


@pytest.mark.parametrize("how", [signal.SIGUSR1, signal.SIGTERM, "STOP"])
def test_a_request_to_stop_ends_with_a_checkpoint(speech, tmp_path, how):
    with Running(speech / "tiny.toml", tmp_path, ranks=2) as job:
        if how == "STOP":
            (tmp_path / "STOP").touch()
        else:
            job.process.send_signal(how)
        assert job.wait() == 75, job.output
    assert checkpoints(tmp_path) == [metrics(tmp_path, "train")[-1]["step"]]
    assert not (tmp_path / "lock").exists()


def test_the_run_stops_before_its_deadline(speech, tmp_path):
    endless = "run.steps=1000000"
    train(speech / "tiny.toml", tmp_path, endless, "run.time_limit=2s", code=75)
    train(speech / "tiny.toml", tmp_path, endless, env={"SLURM_JOB_END_TIME": "1"}, code=75)
    first, second = events(tmp_path, "stop")
    assert "time limit" in first["reason"] and second["step"] == first["step"] + 1


def test_a_live_run_is_locked_and_a_killed_one_is_not(speech, tmp_path):
    with Running(speech / "tiny.toml", tmp_path) as job:
        assert "is in use" in train(speech / "tiny.toml", tmp_path, code=2).stderr
        job.process.kill()
        job.wait()
    assert (tmp_path / "lock").exists()
    train(speech / "tiny.toml", tmp_path)
    assert [line["step"] for line in metrics(tmp_path, "train")] == [1, 2, 3, 4, 5, 6]


def test_a_full_disk_costs_no_checkpoint(run):
    before = all_files(run / "checkpoints")
    limit = (newest(run) / "optimizer.likelihood.safetensors").stat().st_size - 1
    result = subprocess.run(
        command("train", "--run", run, *sets("run.steps=8", "checkpoint.keep=1")),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "step 8 was not saved" in result.stderr, result.stderr
    assert all_files(run / "checkpoints") == before


def test_a_resume_on_another_platform_says_that_exactness_ended(speech, tmp_path):
    train(speech / "tiny.toml", tmp_path, "run.exact=true", flags=["--stop-at", 2], code=75)
    assert "exactness ended at step 2" in resume(tmp_path, "run.threads=2").stderr


OVERFLOW_RECIPE = """
run = { steps = 12, batch = 2, micro_batch = 1, max_skips = 3 }
data.audio = { store = "store", shuffle = false }
networks.vocoder = { type = "flowavenet", blocks = 1, flows = 1, width = 8 }
checkpoint.every = 2
log.every = 1
[[phases]]
name = "p"
trains = ["vocoder"]
optimizer = { type = "adam" }
injectors = [
  { type = "noise", in = "audio", shape = [80, 1], out = "mel" },
  { type = "generator", generator = "vocoder", in = ["audio", "mel"], out = ["log_p", "logdet"] },
]
losses = [{ type = "direct", key = "log_p", weight = -1 }]
"""


def test_bad_items_are_skipped_named_and_replayed(tmp_path):
    (tmp_path / "items").mkdir()
    random = np.random.default_rng(0)
    for number in range(24):  # Two a step: steps 2, 5, 6 and 7 overflow, on the second rank only.
        scale = 1e30 if number in (3, 9, 11, 13) else 1
        values = (scale * random.normal(size=(1, 256))).astype(np.float32)
        np.save(tmp_path / "items" / f"{number:02}.npy", values)
    lockstep("pack", "arrays", tmp_path / "items", tmp_path / "store")
    (tmp_path / "overflow.toml").write_text(OVERFLOW_RECIPE)
    run = tmp_path / "run"

    result = train(tmp_path / "overflow.toml", run, ranks=2, code=3)
    assert result.stderr.count("error:") == 1 and "--step 7" in result.stderr
    assert [skip["step"] for skip in events(run, "skip")] == [2, 5, 6, 7]
    assert events(run, "skip")[0]["items"] == ["audio: 03.npy"]
    assert "p/loss/log_p" in (run / "train.log").read_text()
    assert metrics(run, "train")[1]["loss"] is None
    assert checkpoints(run) == [4]
    weights = load_file(newest(run) / "network.vocoder.safetensors")
    assert all(np.isfinite(tensor).all() for tensor in weights.values())

    before = all_files(run)
    report = lockstep("replay", run, "--step", 7, cwd=tmp_path).stderr
    assert "micro-batch 1" in report and "'log_p'" in report and "13.npy" in report
    saved = load_file(tmp_path / "replay-step-7.safetensors")["audio"]
    assert np.array_equal(saved[0], np.load(tmp_path / "items" / "13.npy"))
    assert "is finite" in lockstep("replay", run, "--step", 3, ranks=2, cwd=tmp_path).stderr
    assert all_files(run) == before


def test_validation_leaves_training_as_it_was(speech, finished, tmp_path):
    train(speech / "tiny.toml", tmp_path, "validation.every=0")
    assert tensor_files(tmp_path) == tensor_files(finished)


def test_first_weights_must_fit_outside_prefix_and_skip(speech, finished, tmp_path):
    name = "network.vocoder.safetensors"
    trained = load_file(newest(finished) / name)
    foreign = {f"module.{key}": value for key, value in trained.items()}
    foreign["module.extra"] = foreign.pop("module.upsample_conv.0.bias")
    foreign["module.upsample_conv.2.bias"] = np.zeros(2, np.float32)
    save_file(foreign, tmp_path / "foreign.safetensors")
    weights = f"networks.vocoder.weights={{from='{tmp_path}/foreign.safetensors',prefix='module.'}}"

    refused = train(speech / "tiny.toml", tmp_path / "run", weights, code=2).stderr
    for kind in (
        "missing: upsample_conv.0.bias",
        "unexpected: extra",
        "misshapen: upsample_conv.2",
    ):
        assert kind in refused
    skip = "networks.vocoder.weights.skip=['extra', 'upsample_conv.?.bias']"
    still = ["phases.likelihood.optimizer.lr=0", "run.steps=1"]
    train(speech / "tiny.toml", tmp_path / "run", weights, skip, *still)
    for key, value in load_file(newest(tmp_path / "run") / name).items():
        skipped = key.startswith("upsample_conv") and key.endswith("bias")
        assert np.array_equal(value, trained[key]) != skipped, key
