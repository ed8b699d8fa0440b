"""How a job of several ranks starts and ends, above all when one of them fails."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import LAUNCHER, ROOT, lockstep

FAULTS = ROOT / "build" / "tests" / "comm_faults"
HOST = socket.gethostname()


def start(*args, ranks=3, launcher=None, env=None):
    launcher = [LAUNCHER, "-n", ranks, "--program"] if launcher is None else launcher
    return subprocess.Popen(
        [str(word) for word in (*launcher, FAULTS, *args)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
        # A shell's background jobs inherit an ignored SIGINT, which no script can trap.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def processes_in(output):
    return [int(number) for number in re.findall(r"is process (\d+)", output)]


def running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def expect_gone(processes):
    deadline = time.monotonic() + 20
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(running, processes))


def finish(job):
    """The exit code and the messages. The jobs' own timeout is ten minutes unless stated."""
    try:
        output, errors = job.communicate(timeout=60)
    finally:
        job.kill()
    expect_gone(processes_in(output))
    return job.returncode, errors.splitlines()


def await_ranks(job, count):
    return processes_in("".join(job.stdout.readline() for _ in range(count)))


@pytest.mark.parametrize(
    ("args", "code", "lines"),
    [
        (["none"], 0, []),
        (["continue", 1], 75, []),
        (["input"], 2, ["error: the input is wrong"]),
        (["diverge"], 3, ["error: the run diverged"]),
        (["error"], 1, ["error: every rank, step 3: something broke"]),
        (["input", 0], 2, [f"error: rank 0 on {HOST}, step 3: the input is wrong"]),
        (["error", 2], 1, [f"error: rank 2 on {HOST}, step 3: something broke"]),
        (["error-while-computing", 1], 1, [f"error: rank 1 on {HOST}, step 3: something broke"]),
    ],
)
def test_one_message_and_the_right_code(args, code, lines):
    assert finish(start(*args)) == (code, lines)


@pytest.mark.parametrize(
    ("args", "what"),
    [
        (["kill", 0], "the process died"),
        (["crash", 2], "the process died"),
        (["stop", 0, 2], "no answer within the timeout of 2.0s"),
        (["stop", 1, 2], "no answer within the timeout of 2.0s"),
        (["hang", 2, 2], "still busy after the others had waited for 2.0s"),
    ],
)
def test_a_dead_or_stalled_rank_is_named(args, what):
    code, lines = finish(start(*args))
    assert code == 1
    assert len(lines) == 1, lines
    assert re.match(rf"error: rank {args[1]} on {re.escape(HOST)}, step [34]: {what}", lines[0])


def test_the_launcher_names_a_death_that_nobody_survives():
    assert finish(start("kill", ranks=1)) == (1, [f"error: rank 0 on {HOST}: killed by SIGKILL"])


def test_ranks_out_of_step_do_not_hang():
    code, lines = finish(start("return", 1))
    assert code == 1
    assert len(lines) == 1
    assert "out of step: rank 0 has reached an all-gather, and rank 1 the end" in lines[0]


def test_a_bare_process_is_a_group_of_one():
    assert finish(start("continue", launcher=[])) == (75, [])
    assert finish(start("input", launcher=[])) == (2, ["error: the input is wrong"])


@pytest.mark.parametrize(("fault", "code"), [("input", 2), ("diverge", 3), ("continue", 75)])
def test_codes_come_through_plain_mpirun(fault, code):
    pinned = Path(os.environ.get("LOCKSTEP_ENVS", ROOT / ".envs")) / "cpu" / "bin"
    mpirun = shutil.which("mpirun", path=f"{pinned}:{os.environ['PATH']}")
    if mpirun is None:
        pytest.skip("needs mpirun on the PATH")
    launcher = [mpirun, "--allow-run-as-root", "--oversubscribe", "-n", 2]
    assert finish(start(fault, 1 if fault == "input" else "all", launcher=launcher))[0] == code


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
def test_signals_let_the_ranks_stop_themselves(name):
    job = start("await-signal", ranks=2)
    await_ranks(job, 2)
    job.send_signal(signal.Signals[name])
    assert finish(job) == (75, [])


def test_a_second_interrupt_kills():
    job = start("hang", ranks=2)
    processes = await_ranks(job, 2)
    for _ in range(2):
        time.sleep(1)
        job.send_signal(signal.SIGINT)
    assert finish(job)[0] != 0
    expect_gone(processes)


def test_ranks_do_not_outlive_a_killed_launcher():
    job = start("hang", ranks=2)
    processes = await_ranks(job, 2)
    job.kill()
    finish(job)
    expect_gone(processes)


def test_a_suspended_job_does_not_time_out():
    job = start("await-signal", "all", 2, ranks=2)
    processes = await_ranks(job, 2)
    for number, pause in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0.5)):
        for process in processes:
            os.kill(process, number)
            time.sleep(0.1)
        time.sleep(pause)
    job.send_signal(signal.SIGUSR1)
    assert finish(job) == (75, [])


def test_lonely_processes_are_refused():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    jobs = [start("none", launcher=[], env={**step, "SLURM_PROCID": index}) for index in "01"]
    (first_code, lines), second = map(finish, jobs)
    assert (first_code, second) == (2, (2, []))
    assert len(lines) == 1
    assert "srun started 2 processes, but MPI sees 1" in lines[0]
    assert "--mpi=pmix" in lines[0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-n", "0"], "-n needs a positive number of ranks, not '0'"),
        (["-n"], "-n needs a value"),
        (["a", ":", "b"], "mpirun would run what follows a lone ':' as another program; write ./:"),
        (["--hostfile", "no such file"], "cannot read the hostfile 'no such file'"),
        (["--program", "/no/such"], "cannot run '/no/such'; launch/setup builds lockstep"),
    ],
)
def test_the_launcher_checks_its_own_options(args, message):
    result = subprocess.run([LAUNCHER, *args], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, f"error: {message}\n")


def test_arguments_reach_the_ranks_unchanged():
    words = ["two words", "$(echo no)", "it's", "*", "-n", "", "--help", "--mca", "a", "b"]
    result = subprocess.run(
        [LAUNCHER, "-n", "1", "--program", "printf", r"[%s]\n", *words],
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == [f"[{word}]" for word in words]


@pytest.mark.parametrize("ranks", [None, 3])
def test_doctor_maps_the_ranks_and_tests_an_all_reduce(ranks):
    report = lockstep("doctor", "--device", "cpu", "--megabytes", 1, ranks=ranks).stdout
    count = ranks or 1
    for rank in range(count):
        assert report.count(f"{HOST}, local rank {rank} of {count}, cpu") == 1
    for name in ("lockstep", "LibTorch", "MPI", "HDF5"):
        assert re.search(rf"^{name} .*\d+\.\d+", report, re.MULTILINE)
    assert "all-reduce  correct" in report
    assert ("each rank sending" in report) == (count > 1)


def test_a_missing_gpu_is_reported_once():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    result = lockstep("doctor", "--device", "cuda", ranks=2, code=2, env=hidden)
    (line,) = result.stderr.splitlines()
    assert f"rank 0 on {HOST} has no GPU" in line
