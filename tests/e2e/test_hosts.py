"""mpirun across two hosts: sets of namespaces, joined by one link and to nothing else."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from continuity import ENDLESS, EXACT, assert_as_if_uninterrupted, await_training, wait_for
from harness import LAUNCHER, metrics, sets
from vocoder import checkpoints

ADDRESSES = {"alpha": "10.213.1.1", "beta": "10.213.1.2"}
SPACES = ["--net", "--uts", "--mount", "--pid"]
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
TIMEOUT = 10

# Stands in for ssh: leaves the options, enters the host, and gives the rest to a shell.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
process=$(cat "$(dirname "$0")/$1.process")
shift
exec nsenter --target "$process" --net --uts --mount --pid sh -c "$*"
"""


class Hosts:
    """mpirun runs on alpha, in the machine's own process space so that it can enter beta."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.processes = {}
        (folder / "slots").write_text("alpha slots=1\nbeta slots=2\n")
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (folder / "names").write_text(f"127.0.0.1 localhost\n{names}")
        (folder / "agent").write_text(AGENT)
        (folder / "agent").chmod(0o755)
        self.create("alpha", ["--net", "--uts", "--mount"], stack)
        self.create("beta", [*SPACES, "--fork", "--kill-child", "--mount-proc"], stack)
        peer = ["peer", "name", "eth0", "netns", self.processes["beta"]]
        self.ip("alpha", "link", "add", "eth0", "type", "veth", *peer)
        for name, address in ADDRESSES.items():
            self.ip(name, "address", "add", f"{address}/24", "dev", "eth0")
            self.ip(name, "link", "set", "lo", "up")
            self.ip(name, "link", "set", "eth0", "up")

    def create(self, name, options, stack):
        script = 'hostname "$1" && mount --bind names /etc/hosts && echo && { sleep 3600 & wait; }'
        holder = subprocess.Popen(
            ["unshare", *options, "bash", "-c", script, "-", name],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        stack.enter_context(holder)
        stack.callback(os.killpg, holder.pid, signal.SIGKILL)
        assert holder.stdout.readline()
        children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
        self.processes[name] = children.read_text().strip() if "--fork" in options else holder.pid
        (self.folder / f"{name}.process").write_text(str(self.processes[name]))

    def ip(self, name, *words):
        enter = ["nsenter", "--target", str(self.processes[name]), "--net"]
        subprocess.run([*enter, "ip", *words], check=True, env={"PATH": PATH})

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
    def training(self, recipe, run, *overrides):
        enter = ["nsenter", "--target", self.processes["alpha"], "--net", "--uts", "--mount"]
        launch = [LAUNCHER, "--hostfile", self.folder / "slots"]
        words = [*enter, *launch, "train", recipe, "--run", run, *sets(EXACT, *overrides)]
        agent = {"LOCKSTEP_MPIRUN_OPTIONS": f"--prtemca plm_ssh_agent {self.folder / 'agent'}"}
        with subprocess.Popen(
            map(str, words), env=os.environ | agent, stderr=subprocess.PIPE, text=True
        ) as job:
            try:
                yield job
            finally:
                job.kill()


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0 or not shutil.which("ip", path=PATH):
        pytest.skip("needs root and iproute2, to make network namespaces")
    if subprocess.run(["unshare", *SPACES, "--fork", "--mount-proc", "true"]).returncode != 0:
        pytest.skip("needs namespaces, which this machine or container forbids")
    with contextlib.ExitStack() as stack:
        yield Hosts(tmp_path, stack)


def test_two_hosts_train_and_a_cut_link_ends_the_job(hosts, speech, tmp_path):
    recipe, run = speech / "tiny.toml", tmp_path / "run"
    with hosts.training(recipe, run, ENDLESS) as job:
        await_training(run)
        assert "lockstep" in hosts.programs("alpha").keys() & hosts.programs("beta").keys()
        job.send_signal(signal.SIGTERM)
        output = job.communicate(timeout=120)[1]
    assert job.returncode == 75 and "3 rank(s)" in output, output

    saved = checkpoints(run)[-1]
    with hosts.training(recipe, run, ENDLESS, f"run.timeout={TIMEOUT}s") as job:
        wait_for(lambda: checkpoints(run)[-1] > saved, "a new checkpoint")
        hosts.ip("beta", "link", "set", "eth0", "down")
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

    hosts.ip("beta", "link", "set", "eth0", "up")
    steps = metrics(run, "train")[-1]["step"] + 3
    with hosts.training(recipe, run, f"run.steps={steps}") as job:
        output = job.communicate(timeout=120)[1]
    assert job.returncode == 0, output
    assert_as_if_uninterrupted(run, recipe, steps)


def test_a_lost_host_is_a_failure_though_mpirun_exits_with_0(hosts, speech, tmp_path):
    with hosts.training(speech / "tiny.toml", tmp_path / "run", ENDLESS) as job:
        await_training(tmp_path / "run")
        os.kill(hosts.programs("beta")["prted"], signal.SIGKILL)
        output = job.communicate(timeout=120)[1]
    assert job.returncode == 1 and re.search("error: .*beta", output), output
