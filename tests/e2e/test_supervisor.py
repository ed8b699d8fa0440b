"""When launch/run starts the ranks again, and where. Scripts stand in for the ranks."""

import os
import signal
import socket
import subprocess

import pytest
from actor import hosts_by_start, is_ready, living_ranks, write_actor
from continuity import wait_for
from harness import LAUNCHER

HOST = socket.gethostname()
KILL_ONE = "die_if $rank = 1"


def start(folder, lines, *options, command="train"):
    program, (_, *arguments) = write_actor(folder, lines)
    words = [LAUNCHER, "-n", 2, *options, "--program", program, command, *arguments]
    return subprocess.Popen(
        [str(word) for word in words],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(job, folder):
    """Returns the exit code, the number of starts and the messages."""
    try:
        errors = job.communicate(timeout=60)[1]
    finally:
        job.kill()
    wait_for(lambda: not living_ranks(folder), "the ranks to end", seconds=5)
    assert "lockstep-status" not in errors and "lockstep-warden" not in errors, errors
    return job.returncode, len(hosts_by_start(folder)), errors


# What each start does, the options, and then the exit code and the number of starts.
RULES = {
    "a death": ([f"begin 0; {KILL_ONE}", "exit 0"], [], 0, 2),
    "an error": (["begin 0; status ended 1; exit 1", "exit 0"], [], 0, 2),
    "bad input": (["begin 0; exit 2"], [], 2, 1),
    "divergence": (["begin 0; exit 3"], [], 3, 1),
    "an orderly stop": (["begin 0; exit 75"], [], 75, 1),
    "the stop file": ([f'begin 0; touch "$run/STOP"; {KILL_ONE}'], [], 1, 1),
    "no restarts": ([f"begin 0; {KILL_ONE}"], ["--restarts", 0], 1, 1),
    "no progress": ([f"begin 5; {KILL_ONE}"], [], 1, 4),
    "progress": (
        [*[f"begin $start; save $((start + 1)); {KILL_ONE}"] * 4, "exit 0"],
        ["--restarts=1"],
        0,
        5,
    ),
    "the same steps again": ([f"begin 0; save 9; {KILL_ONE}"], ["--restarts=1"], 1, 2),
    "deaths in start-up": ([KILL_ONE, f"begin 0; {KILL_ONE}", KILL_ONE, "exit 0"], [], 0, 4),
    "an error before any run": (["exit 1"], [], 1, 1),
    "an error after the run": (["begin 0; status ended 0; sleep 0.5; exit 7"], [], 7, 1),
    "a blamed host that is the only one": (
        ["begin 0; status blame $HOSTNAME; status ended 1; exit 1"],
        [],
        1,
        1,
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_restart_rule(tmp_path, rule):
    lines, options, code, starts = RULES[rule]
    *found, errors = finish(start(tmp_path, lines, *options), tmp_path)
    assert found == [code, starts], errors
    assert errors.count("Restart ") == starts - 1
    assert ("gave up" in errors) == (rule in ("no progress", "the same steps again"))


def test_other_commands_are_not_restarted(tmp_path):
    found = finish(start(tmp_path, [KILL_ONE], command="pack"), tmp_path)
    assert found == (1, 1, f"error: rank 1 on {HOST}: killed by SIGKILL\n")


def test_survivors_get_the_time_that_they_ask_for_and_are_gone_before_the_restart(tmp_path):
    # It saves for longer than mpirun would wait, and then stays.
    save = "on_loss() { status saving 5; sleep 1.5; save 8; status ended 1; kill -STOP $$; }"
    gone = 'for old in $(awk "/^0/ { print \\$4 }" "$run/starts"); do kill -0 $old && exit 2; done'
    lines = [f"{save}; begin 0; {KILL_ONE}", f"{gone} 2>/dev/null; exit 0"]
    code, starts, errors = finish(start(tmp_path, lines), tmp_path)
    assert (code, starts) == (0, 2), errors
    assert errors == f"error: rank 1 on {HOST}: killed by SIGKILL\nRestart 1, on 2 rank(s)\n"
    assert (tmp_path / "run" / "checkpoints" / "step-000000008").is_dir()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_death_after_a_request_to_stop_brings_no_restart(tmp_path, name):
    job = start(tmp_path, ["begin 0; trap 'kill -KILL $$' USR1; touch $run/set-$rank; idle"])
    wait_for(lambda: len(list(tmp_path.glob("run/set-*"))) == 2, "the ranks")
    job.send_signal(signal.Signals[name])
    assert finish(job, tmp_path)[:2] == (1, 1)


def test_a_killed_supervisor_leaves_no_rank_not_even_a_stopped_one(tmp_path):
    job = start(tmp_path, ["begin 0; trap '' TERM; idle"])
    wait_for(lambda: is_ready(tmp_path, 0, 2), "the ranks")
    ranks = living_ranks(tmp_path)
    assert len(ranks) == 2
    os.kill(ranks[0], signal.SIGSTOP)
    job.kill()
    assert finish(job, tmp_path)[:2] == (-signal.SIGKILL, 1)


def test_a_killed_mpirun_is_a_fault_like_any_other(tmp_path):
    mpirun = "$(cut -d ' ' -f 4 /proc/$PPID/stat)"
    lines = [f"begin 0; sleep 0.2; ((rank)) || kill -KILL {mpirun}; idle", "exit 0"]
    code, starts, errors = finish(start(tmp_path, lines), tmp_path)
    assert (code, starts) == (0, 2) and "the launcher was killed by SIGKILL" in errors, errors


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--restarts", "-1"], "--restarts needs a number from 0, not '-1'"),
        (["--host-timeout=0"], "--host-timeout needs a positive whole number of seconds, not '0'"),
        (["--launcher", "ssh"], "--launcher must be srun or mpirun, not 'ssh'"),
        (["--spares", "1"], "--spares 1 needs a hostfile or a Slurm job with more hosts than that"),
    ],
)
def test_mistakes_are_refused(args, message):
    result = subprocess.run([LAUNCHER, *args, "--program", "true"], capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.startswith(f"error: {message}")


def test_a_line_of_output_stays_whole_around_a_line_of_errors():
    script = "printf abc; sleep 0.2; echo warned >&2; sleep 0.2; echo def"
    words = [LAUNCHER, "-n", "1", "--program", "sh", "-c", script]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("abcdef\n", "warned\n")
