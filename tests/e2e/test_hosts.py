"""mpirun across two hosts: sets of namespaces, joined by one link and to nothing else."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from actor import hosts_by_start, write_actor
from benchkit.hosts import ADDRESSES, Hosts, why_no_hosts
from continuity import (
    ENDLESS,
    EXACT,
    assert_as_if_uninterrupted,
    await_training,
    events,
    extend,
    last_line,
    wait_for,
)
from harness import sets
from vocoder import checkpoints

TIMEOUT = 5


class Cluster(Hosts):
    """One rank on alpha and two on beta."""

    def programs(self, name):
        """What runs on a host, less what holds it open, with one process id each."""
        network = os.readlink(f"/proc/{self.processes[name]}/ns/net")
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns" / "net") == network:
                    found[(process / "comm").read_text().strip()] = int(process.name)
        return {key: found[key] for key in found.keys() - {"unshare", "bash", "sleep"}}

    @contextlib.contextmanager
    def training(self, recipe, run, *overrides, options=()):
        arguments = [*options, "train", recipe, "--run", run, *sets(EXACT, *overrides)]
        with subprocess.Popen(
            self.launcher({"alpha": 1, "beta": 2}, *arguments), stderr=subprocess.PIPE, text=True
        ) as job:
            try:
                yield job
            finally:
                job.kill()


@pytest.fixture
def hosts(tmp_path):
    if obstacle := why_no_hosts():
        pytest.skip(obstacle)
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_two_hosts_train_and_a_cut_link_ends_the_job(hosts, speech, tmp_path):
    recipe, run = speech / "tiny.toml", tmp_path / "run"
    with hosts.training(recipe, run, ENDLESS) as job:
        await_training(run)
        assert "lockstep" in hosts.programs("alpha").keys() & hosts.programs("beta").keys()
        job.send_signal(signal.SIGTERM)
        output = job.communicate(timeout=120)[1]
    assert job.returncode == 75 and "3 rank(s)" in output, output

    saved, patient = checkpoints(run)[-1], ["--restarts", 0, "--host-timeout", 600]
    with hosts.training(recipe, run, ENDLESS, f"run.timeout={TIMEOUT}s", options=patient) as job:
        wait_for(lambda: checkpoints(run)[-1] > saved, "a new checkpoint")
        hosts.configure("beta", "ip", "link", "set", "eth0", "down")
        cut = time.monotonic()
        output = job.communicate(timeout=120)[1]
    # TCP alone would take a quarter of an hour.
    assert job.returncode == 1 and time.monotonic() - cut < TIMEOUT + 30, output
    named = (
        rf"error: rank 1 on beta and rank 2 on beta, .*no answer within the timeout of {TIMEOUT}"
    )
    assert re.search(named, output), output
    wait_for(lambda: "lockstep" not in hosts.programs("beta"), "beta's ranks to give up")
    wait_for(lambda: not hosts.programs("alpha"), "alpha's processes to end")


def test_one_command_outlives_a_rank_a_daemon_and_then_a_host(hosts, speech, tmp_path):
    own, run = tmp_path / "own.toml", tmp_path / "run"

    def await_start(number):
        wait_for(lambda: job.poll() or len(events(run, "start", "resume")) >= number, "a start")
        await_training(run, since=time.time())

    extend(own, speech / "tiny.toml", ENDLESS)
    with hosts.training(own, run, "checkpoint.every=0", options=["--host-timeout", 8]) as job:
        await_training(run)
        os.kill(hosts.programs("beta")["lockstep"], signal.SIGKILL)
        await_start(2)
        os.kill(hosts.programs("beta")["prted"], signal.SIGKILL)  # mpirun then exits with 0.
        await_start(3)
        hosts.configure("beta", "ip", "link", "set", "eth0", "down")
        steps = last_line(run)["step"] + 5
        extend(own, speech / "tiny.toml", f"run.steps={steps}")
        output = job.communicate(timeout=120)[1]
    assert job.returncode == 0 and "beta does not answer, and is left out" in output, output
    # Only survivors can have saved.
    starts = events(run, "start", "resume")
    assert [(start["ranks"], start["step"] > 0) for start in starts] == [
        (3, False),
        (3, True),
        (3, True),
        (1, True),
    ], output
    assert_as_if_uninterrupted(run, speech / "tiny.toml", steps)


BLAME_BETA = "begin 0; status blame beta; status ended 1; exit 1"
BOTH = ["alpha", "beta"]
# What each start does, the options, and then the exit code and the hosts of each start.
RULES = {
    "a blamed host": ([BLAME_BETA, "exit 0"], [], 0, [BOTH, ["alpha"]]),
    "too little left": ([BLAME_BETA], ["--min-ranks", 2], 1, [BOTH]),
    "a spare": (
        [BLAME_BETA.replace("beta", "alpha"), "exit 0"],
        ["--spares", 1],
        0,
        [["alpha"], ["beta"]],
    ),
    "a host that fails again and again": (
        [*["begin 0; save $((start + 1)); die_if $HOSTNAME = beta"] * 3, "exit 0"],
        [],
        0,
        [BOTH, BOTH, BOTH, ["alpha"]],
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_which_hosts_are_left_out(hosts, tmp_path, rule):
    lines, options, code, starts = RULES[rule]
    program, arguments = write_actor(tmp_path, lines)
    words = hosts.launcher({"alpha": 1, "beta": 1}, *options, "--program", program, *arguments)
    # The ranks know beta by its name, and the hostfile by its address.
    (tmp_path / "slots").write_text(f"alpha slots=1\n{ADDRESSES['beta']} slots=1\n")
    (tmp_path / f"{ADDRESSES['beta']}.process").write_text(hosts.processes["beta"])
    result = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert (result.returncode, hosts_by_start(tmp_path)) == (code, starts), result.stderr
